"""The values of temporal shift, in both conventions."""

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxops import temporal_shift
from jaxops._vision.folds import read_folds
from tests.vision import reference
from tests.vision.reference import assert_same_bits, normal, with_gradient

pytestmark = pytest.mark.usefixtures("quick_compiles")

CLIP = np.array([[10, 11, 12, 13], [20, 21, 22, 23], [30, 31, 32, 33]], np.float32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0, 21, 12, 13], [10, 31, 22, 23], [20, 0, 32, 33]]),
        ({"convention": "MIT"}, [[20, 0, 12, 13], [30, 11, 22, 23], [0, 21, 32, 33]]),
        ({"causal": True}, [[0, 11, 12, 13], [10, 21, 22, 23], [20, 31, 32, 33]]),
        (
            {"causal": True, "convention": "mit"},
            [[0, 11, 12, 13], [10, 21, 22, 23], [20, 31, 32, 33]],
        ),
    ],
)
def test_directions(options, expected):
    assert temporal_shift(CLIP[..., None, None], 3, **options)[..., 0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("channels", "ratio", "convention", "edges"),
    [
        (6, 0.25, "paddle", (1, 3)),
        (6, 0.25, "mit", (1, 2)),
        (100, 0.29, "paddle", (29, 58)),
        (100, 0.29, "mit", (29, 58)),
        (49, 1 / 49, "mit", (1, 2)),
        (7, 0.5, "paddle", (3, 7)),
        (7, 0.5, "mit", (3, 6)),
        (3, 0.25, "paddle", (0, 1)),
        (3, 0.25, "mit", (0, 0)),
        (6, 0, "paddle", (0, 0)),
    ],
)
def test_fold_edges(channels, ratio, convention, edges):
    x = normal((3, channels))
    offset = -1 if convention == "paddle" else 1
    offsets = [offset] * edges[0] + [-offset] * (edges[1] - edges[0])
    out = temporal_shift(x, None, ratio, "TC", convention=convention)
    assert_same_bits(out, reference.shift(x, 3, offsets, 0, 1))


@pytest.mark.parametrize("number", [float, np.float32])
def test_the_papers_rule_for_every_unit_fraction(number):
    for n in range(2, 1025):
        for channels in (n - 1, n, 2 * n - 1, 3 * n, 7 * n, 96, 2048):
            edges = read_folds("temporal_shift", channels, number(1 / n), "mit", False)[:2]
            assert edges == (channels // n, 2 * (channels // n)), (channels, n)


@pytest.mark.parametrize(
    ("data_format", "shape", "seg_num", "axes"),
    [
        ("NCHW", (6, 8, 2, 3), np.int64(3), (0, 1)),
        ("nhwc", (6, 2, 3, 8), 3, (0, 3)),
        ("channels_first", (6, 8, 2, 3), 3, (0, 1)),
        ("channels_last", (6, 2, 3, 8), 3, (0, 3)),
        ("NTHWC", (2, 3, 2, 2, 8), None, (1, 4)),
        ("NCTHW", (2, 8, 3, 2, 2), 3, (2, 1)),
        ("NTC", (2, 3, 8), None, (1, 2)),
        ("TNC", (3, 2, 8), None, (0, 2)),
        ("CT", (8, 3), None, (1, 0)),
    ],
)
def test_layouts(data_format, shape, seg_num, axes):
    x = normal(shape)
    expected = reference.shift(x, 3, [-1, -1, 1, 1], *axes)
    assert_same_bits(temporal_shift(x, seg_num, 0.25, data_format), expected)


@hypothesis.settings(max_examples=10)
@hypothesis.given(st.integers(1, 4), st.integers(1, 20), st.integers(2, 8), st.booleans())
def test_values_and_gradients_of_the_papers_shift(frames, channels, divisor, causal):
    def shift(x):
        return temporal_shift(x, frames, 1 / divisor, convention="mit", causal=causal)

    x, cotangent = normal((2, 2 * frames, channels, 1, 2))
    offsets = np.repeat([-1] if causal else [1, -1], channels // divisor)
    out, gradient = with_gradient(shift)(x, cotangent)
    assert_same_bits(out, reference.shift(x, frames, offsets, 0, 1))
    assert_same_bits(gradient, reference.shift(cotangent, frames, -offsets, 0, 1))


def test_nan_does_not_cross_between_clips():
    x = np.ones((9, 4, 1, 1), np.float32)
    x[3:6] = np.nan
    for result in with_gradient(lambda x: temporal_shift(x, 3))(x, x):
        assert (
            np.isnan(result).any(axis=(1, 2, 3)).tolist() == [False] * 3 + [True] * 3 + [False] * 3
        )


@pytest.mark.parametrize(
    ("shape", "seg_num", "data_format"),
    [
        ((0, 4, 2, 2), 2, "NCHW"),
        ((4, 0, 2, 2), 2, "NCHW"),
        ((4, 4, 0, 2), 2, "NCHW"),
        ((2, 0, 4), None, "NTC"),
    ],
)
def test_zero_size_axes(shape, seg_num, data_format):
    x = np.zeros(shape, np.float32)
    out, pullback = jax.vjp(lambda x: temporal_shift(x, seg_num, 0.25, data_format), x)
    assert out.shape == pullback(x)[0].shape == shape
