"""Flax layers over jaxops: `flax_layers.linen` and `flax_layers.nnx` hold the same classes."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError(
        'flax_layers needs Flax, which is not installed. Run: pip install "flax>=0.12"', name="flax"
    )

from flax_layers import linen, nnx

__all__ = ["linen", "nnx"]
