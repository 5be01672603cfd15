"""Bad arguments to the vision ops."""

import jax
import numpy as np
import pytest

from jaxops import (
    channel_shuffle,
    channel_unshuffle,
    init_shift_cache,
    pixel_shuffle,
    pixel_unshuffle,
    temporal_shift,
    temporal_shift_step,
)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


CHUNK = {"frame": zeros(2, 3, 8), "data_format": "NTC"}
IDS = zeros(8, dtype=int)


@pytest.mark.parametrize("function", [channel_shuffle, channel_unshuffle])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"groups": 0}, ValueError, "groups=0 is too small"),
        ({"groups": -2}, ValueError, "groups=-2 is too small"),
        ({"groups": 4}, ValueError, 'groups=4 does not divide the 6 .* data_format="NHWC"'),
        ({"groups": 7}, ValueError, r"groups=7 does not divide .* Pass a divisor of 6\.$"),
        ({"groups": 2.0}, TypeError, "groups=2.0"),
        ({"groups": True}, TypeError, "groups=True"),
        ({"x": "image"}, TypeError, "x must be a JAX or NumPy array"),
        ({"data_format": None}, TypeError, "data_format=None is not a string"),
        ({"data_format": "channel_last"}, ValueError, '"channel_last" is not known'),
        ({"data_format": "NDHW"}, ValueError, "exactly one C"),
        ({"data_format": "NCCW"}, ValueError, "exactly one C"),
        ({"data_format": "TCTW"}, ValueError, "one T"),
        ({"data_format": "NCL"}, ValueError, "names 3 axes, but x has rank 4"),
        ({"x": zeros(6), "data_format": "channels_last"}, ValueError, 'data_format="C"'),
    ],
)
def test_shuffle(function, changes, error, message):
    with pytest.raises(error, match=f"^{function.__name__}: .*{message}"):
        function(**{"x": zeros(2, 6, 8, 8), "groups": 2} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": zeros(7, 4, 1, 1)}, ValueError, "seg_num=4 does not divide the 7 frames"),
        ({"seg_num": None}, ValueError, "seg_num=None.* Pass the number of frames"),
        ({"seg_num": 0}, ValueError, "seg_num=0 is too small"),
        ({"seg_num": IDS}, TypeError, "by keyword, as segment_ids="),
        ({"seg_num": 0.25}, TypeError, "seg_num=0.25"),
        ({"data_format": "TCHW"}, ValueError, "seg_num=4 differs from the 8 frames"),
        ({"data_format": "CNHW"}, ValueError, "no time axis"),
        ({"data_format": "HCWN"}, ValueError, "no time axis"),
        ({"x": zeros(4, 4, 4), "data_format": "NLC"}, ValueError, "no time axis.*NTC"),
        (
            {"x": zeros(4, 4, 2, 2, 4), "data_format": "channels_last"},
            ValueError,
            "no time axis.*NTHWC",
        ),
        ({"x": zeros(4, 4, 2, 2, 4)}, ValueError, "x has rank 5.*NTHWC"),
        ({"shift_ratio": -0.1}, ValueError, "shift_ratio=-0.1 is out of range"),
        ({"shift_ratio": 8}, ValueError, "shift_ratio=8 is out of range.*1/8"),
        ({"shift_ratio": np.nan}, ValueError, "shift_ratio=nan is out of range"),
        ({"shift_ratio": "NHWC"}, TypeError, "shift_ratio='NHWC' is not a number"),
        ({"convention": "torch"}, ValueError, "convention='torch'.*'paddle', 'mit'"),
        ({"shift_ratio": 1}, ValueError, "from 0 to 0.5.*causal=True it goes up to 1"),
        ({"shift_ratio": 1.5, "causal": True}, ValueError, "from 0 to 1:"),
        ({"segment_ids": IDS[:7]}, ValueError, r"segment_ids has shape \(7,\).*shape \(8,\)"),
        ({"segment_ids": IDS[:, None]}, ValueError, r"segment_ids has shape \(8, 1\)"),
        ({"segment_ids": IDS, "data_format": "NTWC"}, ValueError, r"shape \(8, 4\), that of the N"),
        ({"segment_ids": zeros(8, 4, dtype=int), "data_format": "BTWC"}, ValueError, "axis N"),
        ({"segment_ids": IDS, "data_format": "CNHW"}, ValueError, "no time axis"),
        ({"segment_ids": IDS, "seg_num": 3}, ValueError, "seg_num=3 does not divide"),
        ({"segment_ids": IDS * 1.0}, TypeError, "segment_ids must have an integer dtype"),
        ({"causal": "no"}, TypeError, "causal='no'"),
    ],
)
def test_shift(changes, error, message):
    with pytest.raises(error, match=f"^temporal_shift: .*{message}"):
        temporal_shift(**{"x": zeros(8, 4, 1, 1), "seg_num": 4} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache": zeros(3, 2)}, ValueError, r"cache has shape \(3, 2\).*init_shift_cache"),
        ({"cache": zeros(2)}, ValueError, r"cache has shape \(2,\)"),
        ({"cache": zeros(2, 9)}, ValueError, r"shape \(2, fold\).* share of the 8 channels"),
        ({"cache": zeros(2, 2, dtype=np.float16)}, TypeError, "dtype float16, but .* float32"),
        ({"cache": None}, TypeError, "cache is None.*init_shift_cache"),
        ({"data_format": "TC"}, ValueError, r"cache has shape \(2, 2\).*have shape \(fold\)"),
        ({"active": np.ones(2, int)}, TypeError, "active has dtype int"),
        ({"active": zeros(3, dtype=bool)}, ValueError, r"active has shape \(3,\).*shape \(2,\)"),
        (CHUNK | {"active": zeros(3, 2, dtype=bool)}, ValueError, r"active has shape \(3, 2\)"),
        (CHUNK | {"reset": zeros(3, 2, dtype=bool)}, ValueError, r"\(2, 3\) for the N and T axes"),
        (CHUNK | {"cache": zeros(2, 3, 2)}, ValueError, r"have shape \(2, fold\)"),
        ({"reset": 1}, TypeError, "reset has dtype int"),
        ({"reset": zeros(3, dtype=bool)}, ValueError, r"reset has shape \(3,\)"),
        ({"reset": zeros(2, dtype=bool), "data_format": "LC"}, ValueError, "the N axis"),
    ],
)
def test_step(changes, error, message):
    arguments = {"frame": zeros(2, 8), "cache": zeros(2, 2), "data_format": "NC"} | changes
    with pytest.raises(error, match=f"^temporal_shift_step: .*{message}"):
        temporal_shift_step(**arguments)


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        (pixel_shuffle, {}, ValueError, 'a multiple of 4 channels, but .* has 6.*"NHWC"'),
        (pixel_unshuffle, {}, ValueError, "factor=2 does not divide the height 3 and the width 8"),
        (pixel_shuffle, {"factor": 0}, ValueError, "factor=0 is too small"),
        (pixel_unshuffle, {"factor": 2.0}, TypeError, "factor=2.0"),
        (pixel_shuffle, {"data_format": "NCLW"}, ValueError, "one H and one W"),
        (pixel_shuffle, {"x": zeros(4, 4, 4), "data_format": "channels_first"}, ValueError, "CHW"),
        (pixel_shuffle, {"convention": "onnx"}, ValueError, "'torch', 'tensorflow'"),
    ],
)
def test_pixels(function, changes, error, message):
    with pytest.raises(error, match=f"^{function.__name__}: .*{message}"):
        function(**{"x": zeros(2, 6, 3, 8), "factor": 2} | changes)


def test_symbolic_pixels_must_be_declared_as_multiples():
    image = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 1, h, w"), np.float32)
    with pytest.raises(ValueError, match=r'^pixel_unshuffle: .* such as "2\*h"'):
        jax.eval_shape(lambda x: pixel_unshuffle(x, 2), image)


def test_init():
    with pytest.raises(ValueError, match=r"^init_shift_cache: shift_ratio=1\.5 is out of range"):
        init_shift_cache(zeros(2, 8), 1.5, data_format="NC")


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (channel_shuffle, (2,), "groups"),
        (temporal_shift, (2,), "seg_num"),
        (lambda x, ratio: temporal_shift(x, 2, ratio), (0.25,), "shift_ratio"),
    ],
)
def test_a_traced_option_points_to_static_argnames(function, arguments, name):
    with pytest.raises(TypeError, match=f"{name} must be known at trace time.*static_argnames"):
        jax.jit(function)(zeros(2, 4, 1, 1), *arguments)
