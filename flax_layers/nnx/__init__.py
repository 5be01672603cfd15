"""Flax NNX layers. They are channels-last by default, unlike the functions of `jaxops`.

Each takes the arguments of its namesake in `flax_layers.linen`, and names its variables alike.
Those with parameters also take `rngs`.
"""

try:
    import flax.nnx  # noqa: F401
except (AttributeError, ImportError, TypeError) as error:
    raise ImportError(
        f"flax_layers.nnx needs flax.nnx, which cannot be imported ({error}). Usually Flax is too "
        "old for this JAX. Run: pip install --upgrade flax. If there is no newer Flax yet, install "
        "the JAX release before this one."
    ) from error

from flax_layers.nnx._caches import init_caches
from flax_layers.nnx._segments import (
    AttentionPool,
    EmbeddingBag,
    SegmentDense,
    SegmentNorm,
    SegmentPool,
    SegmentReduce,
)
from flax_layers.nnx._vision import (
    ChannelShuffle,
    ChannelUnshuffle,
    PixelShuffle,
    PixelUnshuffle,
    StreamingTemporalShift,
    TemporalShift,
)

__all__ = [
    "AttentionPool",
    "ChannelShuffle",
    "ChannelUnshuffle",
    "EmbeddingBag",
    "PixelShuffle",
    "PixelUnshuffle",
    "SegmentDense",
    "SegmentNorm",
    "SegmentPool",
    "SegmentReduce",
    "StreamingTemporalShift",
    "TemporalShift",
    "init_caches",
]

# A pickle names its class's module, so that must be the public one.
for _name in __all__:
    globals()[_name].__module__ = __name__
