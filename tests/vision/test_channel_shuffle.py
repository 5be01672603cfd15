"""The values of channel shuffle."""

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxops import channel_shuffle, channel_unshuffle
from tests.vision import reference
from tests.vision.reference import assert_same_bits, normal, with_gradient

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_the_gradient_is_the_inverse_permutation():
    x = np.arange(6, dtype=np.float32).reshape(1, 6, 1, 1)
    out, gradient = with_gradient(lambda x: channel_shuffle(x, 2))(x, x)
    assert out.ravel().tolist() == [0, 3, 1, 4, 2, 5]
    assert gradient.ravel().tolist() == [0, 2, 4, 1, 3, 5]


@pytest.mark.parametrize(
    ("data_format", "shape", "axis"),
    [
        ("NCHW", (2, 12, 3, 5), 1),
        ("nhwc", (2, 3, 5, 12), 3),
        ("CHW", (12, 3, 5), 0),
        ("NLC", (2, 5, 12), 2),
        ("NCDHW", (2, 12, 2, 3, 5), 1),
        ("NTCHW", (2, 2, 12, 3, 5), 2),
        ("channels_first", (2, 12, 5), 1),
        ("Channels_Last", (5, 12), 1),
    ],
)
def test_layouts(data_format, shape, axis):
    x = normal(shape)
    assert_same_bits(channel_shuffle(x, np.int8(3), data_format), reference.shuffle(x, 3, axis))


@hypothesis.settings(max_examples=10)
@hypothesis.given(st.integers(1, 6), st.integers(1, 6), st.sampled_from(["NCL", "NLC"]))
def test_unshuffle_undoes_shuffle(groups, size, data_format):
    axis = data_format.index("C")
    x = np.moveaxis(normal((2, groups * size, 3)), 1, axis)

    @jax.jit
    def both(x):
        shuffled = channel_shuffle(x, groups, data_format)
        return shuffled, channel_unshuffle(shuffled, groups, data_format)

    assert_same_bits(both(x), (reference.shuffle(x, groups, axis), x))


@pytest.mark.parametrize("shape", [(0, 6, 2, 2), (2, 0, 2, 2), (2, 6, 0, 2)])
def test_zero_size_axes(shape):
    x = np.zeros(shape, np.float32)
    out, pullback = jax.vjp(lambda x: channel_unshuffle(channel_shuffle(x, 2), 3), x)
    assert out.shape == pullback(x)[0].shape == shape
