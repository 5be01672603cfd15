"""The layers and values that `make.py` stored, and that the tests expect to find."""

import jax
import numpy as np
from flax import nnx

import flax_layers
import jaxops

KERNEL = np.float32([[np.log(3), 0], [0, 0]])
TABLE = np.float32([[1, -8], [2, -2], [4, -5], [50, 60]])
FRAME = np.float32([[10, 11, 12, 13]])
ROWS, IDS = np.float32([[1, 4], [0, 2], [5, 7]]), np.int32([0, 0, 2])
MATRICES = np.float32([[[1], [10]], [[7], [7]], [[-1], [2]]])
LENGTHS, NUM_ROWS = [2, 0, 1], 4
TOKENS = np.float32([[1, 2, 4], [8, 16, 32]])
MASK, PACKED = np.bool_([[1, 1, 0], [0, 1, 0]]), np.int32([[5, 7, 7], [3, 3, 0]])

# No setting has its default, so one that is lost shows. Flax's default initialisers are closures,
# which pickle cannot store.
_OPTIONS = {"implementation": "xla", "deterministic": True}
SETTINGS = {
    "ChannelShuffle": {"groups": 2, "data_format": "CN"},
    "ChannelUnshuffle": {"groups": 2, "data_format": "CN"},
    "PixelShuffle": {"factor": 2, "data_format": "CHW", "convention": "tensorflow"},
    "PixelUnshuffle": {"factor": 2, "data_format": "CHW", "convention": "tensorflow"},
    "TemporalShift": {
        "seg_num": 2,
        "shift_ratio": 0.5,
        "data_format": "TC",
        "convention": "mit",
        "causal": True,
    },
    "StreamingTemporalShift": {"shift_ratio": 0.5, "data_format": "NC", "convention": "mit"},
    "SegmentPool": {"pooltype": "MAX", "num_segments": 4, "fill_value": -9, "ties": "first"}
    | _OPTIONS,
    "SegmentReduce": {"reduce": ("sum", "min"), "num_segments": 4} | _OPTIONS,
    "AttentionPool": {"in_features": 2, "num_heads": 2, "kernel_init": jax.nn.initializers.zeros}
    | _OPTIONS,
    "EmbeddingBag": {
        "num_embeddings": 4,
        "features": 2,
        "mode": "sum",
        "padding_idx": -1,
        "embedding_init": jax.nn.initializers.zeros,
    }
    | _OPTIONS,
    "SegmentNorm": {"features": 2, "epsilon": 0.0} | _OPTIONS,
    "SegmentDense": {
        "num_segments": 3,
        "in_features": 2,
        "features": 1,
        "precision": "highest",
        "kernel_init": jax.nn.initializers.zeros,
    }
    | _OPTIONS,
}

# For each layer with state: its Linen collection, and the stored value of each variable.
STATE = {
    "AttentionPool": ("params", {"kernel": KERNEL}),
    "EmbeddingBag": ("params", {"embedding": TABLE}),
    "SegmentDense": ("params", {"kernel": MATRICES, "bias": np.float32([[100], [200], [300]])}),
    "SegmentNorm": ("params", {"scale": np.float32([2, 3]), "bias": np.float32([10, 20])}),
    "StreamingTemporalShift": ("cache", {"fold": FRAME[:, :2]}),
}

INPUTS = {
    "ChannelShuffle": (np.arange(6)[:, None],),
    "ChannelUnshuffle": (np.arange(6)[:, None],),
    "PixelShuffle": (np.arange(8).reshape(8, 1, 1),),
    "PixelUnshuffle": (np.arange(8).reshape(2, 2, 2),),
    "TemporalShift": (np.vstack([FRAME, FRAME + 10]),),
    "StreamingTemporalShift": (FRAME + 10,),
    "SegmentPool": (ROWS, IDS),
    "SegmentReduce": (ROWS, IDS),
    "AttentionPool": (ROWS, IDS),
    "SegmentNorm": (ROWS, IDS),
    "SegmentDense": (ROWS, IDS),
    "EmbeddingBag": (np.int32([[0, 1, 3], [2, 2, 3]]),),
}


def new_batches(mask=MASK, packed=PACKED):
    """Returns both kinds of `Segments` in which each row of a batch has segments of its own."""
    return {
        "mask": jaxops.Segments.from_mask(mask),
        "packed": jaxops.Segments.from_packed(packed, 2, padding=0),
    }


def new_graph():
    """Returns a graph in two parts, whose nodes are not in the order of their parts."""
    return jaxops.partition_graph([1, 2, 0, 2], [0, 0, 1, 2], 3, 2, owners=[1, 0, 1])


def new_layer(flavour, name):
    """Returns a layer with the stored settings. An NNX layer's state is zeros."""
    rngs = {"rngs": nnx.Rngs(0)} if name in STATE and STATE[name][0] == "params" else {}
    layer_class = getattr(getattr(flax_layers, flavour), name)
    if flavour == "linen":
        return layer_class(**SETTINGS[name])
    layer = layer_class(**SETTINGS[name], **rngs)
    if name == "StreamingTemporalShift":
        layer.init_cache(FRAME.shape)
    return layer


def new_variables(name):
    """Returns what a Linen layer's `init` gives."""
    return new_layer("linen", name).init(jax.random.key(0), *INPUTS[name])
