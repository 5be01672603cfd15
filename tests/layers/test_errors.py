"""A layer refuses a bad setting when it is made, and a bad array in its own name."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from tests.layers.flavours import apply, both, create, initial_params

pytestmark = pytest.mark.usefixtures("quick_compiles")

FORMATS = {"data_format": ["banana", "N-C", "NCC", None]}
PIXELS = {"factor": [0, 2.0], "convention": ["mit"], "data_format": ["banana", "NLC"]}
SHIFT = FORMATS | {"shift_ratio": [-0.1, 8, "half"], "convention": ["torch"]}
OPTIONS = {"implementation": ["cuda"], "deterministic": ["yes", None]}
PARAMETERS = OPTIONS | {"dtype": ["banana", str], "param_dtype": [32]}

# For each layer: settings that are good, and bad values for each setting.
LAYERS = {
    "ChannelShuffle": ({"groups": 2}, FORMATS | {"groups": [-1, 0, 2.0, None]}),
    "ChannelUnshuffle": ({"groups": 2}, FORMATS | {"groups": [-1]}),
    "PixelShuffle": ({"factor": 2}, PIXELS),
    "PixelUnshuffle": ({"factor": 2}, PIXELS),
    "TemporalShift": ({}, SHIFT | {"seg_num": [0, 1.5], "shift_ratio": [0.75], "causal": ["no"]}),
    "StreamingTemporalShift": ({"shift_ratio": 1}, SHIFT),
    "SegmentPool": (
        {"fill_value": -np.inf},
        OPTIONS
        | {
            "pooltype": ["STD"],
            "num_segments": [-1],
            "fill_value": ["0", [0, 1]],
            "ties": ["last"],
        },
    ),
    "SegmentReduce": ({}, OPTIONS | {"num_segments": [-1, 2.5]}),
    "AttentionPool": ({"in_features": 2}, PARAMETERS | {"kernel_init": [0]}),
    "EmbeddingBag": (
        {"num_embeddings": 2, "features": 2},
        PARAMETERS | {"embedding_init": [np.ones((2, 2))]},
    ),
    "SegmentNorm": ({"features": 2}, PARAMETERS | {"scale_init": [1], "bias_init": ["zeros"]}),
    "SegmentDense": (
        {"num_segments": 1, "in_features": 2, "features": 2},
        PARAMETERS | {"use_bias": ["no"], "precision": ["best"], "kernel_init": [None]},
    ),
}


@both
@pytest.mark.parametrize("name", LAYERS)
def test_the_error_names_the_layer_and_the_setting(flavour, name):
    good, bad = LAYERS[name]
    for setting, values in bad.items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=f"^{name}: {setting}"):
                create(flavour, name, **good | {setting: value})


@both
@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("SegmentReduce", ["median"], ValueError, "reduce='median'"),
        ("SegmentReduce", [("sum", "prod")], ValueError, "reduce='prod'"),
        ("SegmentReduce", [()], ValueError, r"reduce=\(\) is empty"),
        ("AttentionPool", [6, 4], ValueError, "num_heads=4 does not divide in_features=6"),
        ("AttentionPool", [6, 0], ValueError, "num_heads=0"),
        ("AttentionPool", [6.0], TypeError, "in_features=6.0"),
        ("EmbeddingBag", [0, 2], ValueError, "num_embeddings=0"),
        ("EmbeddingBag", [4, -1], ValueError, "features=-1"),
        ("EmbeddingBag", [4, 2, "min"], ValueError, "mode='min'"),
        ("EmbeddingBag", [4, 2, "sum", 4], ValueError, "padding_idx=4"),
        ("EmbeddingBag", [4, 2, "sum", -5], ValueError, "padding_idx=-5"),
        ("SegmentNorm", [0], ValueError, "features=0 "),
        ("SegmentNorm", [2, -1], ValueError, "epsilon=-1 "),
        ("SegmentDense", [0, 2, 1], ValueError, "num_segments=0 "),
    ],
)
def test_the_error_gives_the_value(flavour, name, arguments, error, message):
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        create(flavour, name, *arguments)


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


@pytest.mark.parametrize(
    ("name", "settings", "x", "message"),
    [
        ("SegmentNorm", {}, X[:, 0], r"x has shape \(2,\), with no features"),
        ("AttentionPool", {}, X[:, :0], r"x has shape \(2, 0\), with no features"),
        ("AttentionPool", {"num_heads": 3}, X, "num_heads=3 does not divide in_features=4"),
    ],
)
def test_features_that_linen_cannot_infer(name, settings, x, message):
    with pytest.raises(ValueError, match=f"^{name}: {message}"):
        initial_params(create("linen", name, **settings), x, IDS)
