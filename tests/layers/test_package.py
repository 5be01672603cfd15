"""The two flavours offer the same layers, Flax stays optional, and jaxops stays private."""

import inspect
import pathlib
import re
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

import flax_layers
from flax_layers import linen, nnx

POSITIONAL = {
    "ChannelShuffle": "groups data_format",
    "ChannelUnshuffle": "groups data_format",
    "PixelShuffle": "factor data_format convention",
    "PixelUnshuffle": "factor data_format convention",
    "TemporalShift": "seg_num shift_ratio data_format convention causal",
    "StreamingTemporalShift": "shift_ratio data_format convention",
    "SegmentPool": "pooltype num_segments fill_value ties",
    "SegmentReduce": "reduce num_segments",
    "AttentionPool": "in_features num_heads",
    "EmbeddingBag": "num_embeddings features mode padding_idx",
    "SegmentNorm": "features epsilon",
    "SegmentDense": "num_segments in_features features use_bias",
}
INFERRED = {"AttentionPool": "in_features", "SegmentNorm": "features"}  # by Linen alone


def defaults(function):
    parameters = inspect.signature(function).parameters
    flax_own = ("self", "parent", "name", "rngs")
    return {name: p.default for name, p in parameters.items() if name not in flax_own}


def test_every_layer_is_exported():
    assert linen.__all__ == sorted(POSITIONAL)
    assert nnx.__all__ == [*linen.__all__, "init_caches"]


@pytest.mark.parametrize("name", POSITIONAL)
def test_flavours_take_the_same_arguments(name):
    first, second = getattr(linen, name), getattr(nnx, name)
    inferred = {INFERRED[name]: None} if name in INFERRED else {}
    assert defaults(first.__init__) == defaults(second.__init__) | inferred
    assert list(defaults(first.__call__).items()) == list(defaults(second.__call__).items())
    order = POSITIONAL[name].split()
    for layer in (first, second):
        assert list(defaults(layer.__init__))[: len(order)] == order


@pytest.mark.parametrize("name", INFERRED)
def test_linen_infers_features_and_makes_the_same_parameters(name, quick_compiles):
    layers = [getattr(linen, name)(**given) for given in ({}, {INFERRED[name]: 4})]
    inputs = np.arange(24, dtype=np.float32).reshape(2, 3, 4), np.int32([[0, 0, 1], [1, -1, 0]])
    start = jax.jit(lambda key: [layer.init_with_output(key, *inputs) for layer in layers])
    chex.assert_trees_all_equal(*start(jax.random.key(0)), strict=True)


def test_the_layers_import_one_private_module_of_jaxops():
    files = pathlib.Path(flax_layers.__file__).parent.rglob("*.py")
    found = re.findall(r"jaxops(?:\.| import )(_\w+)", "".join(map(pathlib.Path.read_text, files)))
    assert set(found) == {"_for_layers"}


@pytest.mark.slow
def test_without_flax_jaxops_imports_and_the_layers_say_what_to_install():
    program = (
        "import sys; sys.modules['flax'] = None; "
        "import jaxops; print('imported'); import flax_layers.nnx"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert "ModuleNotFoundError: flax_layers needs Flax" in result.stderr
    assert "pip install" in result.stderr


BROKEN_NNX = """
import sys
sys.modules["flax.nnx"] = None
import flax_layers
assert "flax" not in sys.modules and {"linen", "nnx"} <= set(dir(flax_layers))
assert not hasattr(flax_layers, "other")
print(flax_layers.linen.ChannelShuffle(2).groups)
flax_layers.nnx
"""


@pytest.mark.slow
def test_a_broken_nnx_says_what_to_do_and_leaves_linen_working():
    result = subprocess.run([sys.executable, "-c", BROKEN_NNX], capture_output=True, text=True)
    assert result.stdout == "2\n"
    assert "ImportError: flax_layers.nnx needs flax.nnx" in result.stderr
    assert "pip install --upgrade flax" in result.stderr
