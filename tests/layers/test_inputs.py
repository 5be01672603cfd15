"""Bad arrays and ids are refused in the layer's own name."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from tests.layers.flavours import apply, both, create

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, IDS = np.ones((2, 4), np.float32), np.int32([0, 1])
TABLE = {"embedding": X}

# For each layer: its arguments, its parameters and the arguments of a call.
CALLS = {
    "ChannelShuffle": ((2,), {}, {"x": X}),
    "ChannelUnshuffle": ((2,), {}, {"x": X}),
    "TemporalShift": ((2, 0.25, "TC"), {}, {"x": X}),
    "SegmentPool": ((), {}, {"x": X, "segment_ids": IDS}),
    "SegmentReduce": ((("sum", "max"),), {}, {"x": X.astype(np.float16), "segment_ids": IDS}),
    "AttentionPool": ((4,), {"kernel": X.T[:, :1]}, {"x": X, "segment_ids": IDS}),
    "EmbeddingBag": ((2, 4, "sum"), TABLE, {"tokens": IDS, "segment_ids": IDS, "weights": X[:, 0]}),
}


def masked(array):
    return np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) == 0)


@both
@pytest.mark.parametrize("name", CALLS)
def test_a_masked_array_raises(flavour, name):
    arguments, params, inputs = CALLS[name]
    layer = create(flavour, name, *arguments)
    for key, array in inputs.items():
        with pytest.raises((TypeError, ValueError), match=f"{key} .*mask"):
            apply(layer, params=params, **inputs | {key: masked(array)})


@both
@pytest.mark.parametrize("key", ["frame", "reset"])
def test_a_masked_array_in_a_stream_raises(flavour, key):
    layer, inputs = create(flavour, "StreamingTemporalShift"), {"frame": X, "reset": IDS > 0}
    inputs[key] = masked(inputs[key])
    if flavour == "nnx":
        layer.init_cache(X.shape)
    with pytest.raises((TypeError, ValueError), match=f"{key} .*mask"):
        layer(**inputs) if flavour == "nnx" else layer.apply({}, **inputs, mutable=["cache"])


@both
@pytest.mark.parametrize("name", ["SegmentReduce", "AttentionPool", "EmbeddingBag"])
def test_errors_about_ids_name_the_layer(flavour, name):
    arguments, params, inputs = CALLS[name]
    layer = create(flavour, name, *arguments)
    with pytest.raises(TypeError, match=f"^{name}: segment_ids must have an integer dtype"):
        apply(layer, params=params, **inputs | {"segment_ids": IDS * 1.0})
    with pytest.raises(ValueError, match=f"^{name}: num_segments=-1"):
        apply(layer, params=params, **inputs, num_segments=-1)


def test_an_nnx_variable_counts_as_an_array():
    total = nnx.jit(lambda x: jaxops.segment_sum(x, [0, 0, 1]))(nnx.Param(jnp.arange(3.0)))
    assert total.tolist() == [1, 2]
