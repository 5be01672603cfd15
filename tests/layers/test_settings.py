"""A layer refuses a bad setting when it is made."""

import numpy as np
import pytest

from tests.layers.flavours import both, create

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
