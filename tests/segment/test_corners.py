"""Inputs at the edge of what the ops take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops


@pytest.mark.parametrize(("zeros", "first"), [(1, np.inf), (2, 0)])
def test_a_zero_outweighs_an_overflow_in_a_products_gradient(zeros, first, implementation):
    x, ids = np.full(200, 2, np.float32), np.zeros(200, np.int32)
    x[:zeros] = 0
    gradient = jax.grad(lambda x: jaxops.segment_prod(x, ids, implementation=implementation)[0])(x)
    np.testing.assert_array_equal(gradient, [first] + [0] * 199)


def test_integer_variance_keeps_its_digits(implementation):
    data = np.int32([2**30, 2**30 + 2, 2**30 + 4, -(2**31), 2**31 - 1])
    out = jaxops.segment_var(data, [0, 0, 0, 1, 1], implementation=implementation)
    np.testing.assert_allclose(out, [8 / 3, data[3:].var()], rtol=1e-6)


def test_a_long_unsorted_sum_over_few_segments(implementation):
    ids = np.zeros(2**20 + 1, np.int32)
    ids[0] = 1
    out = jaxops.segment_sum(
        np.full(ids.shape, 0.1, np.float32), ids, implementation=implementation
    )
    np.testing.assert_allclose(out, [104857.6, 0.1], rtol=1e-4)


def test_a_long_sum_of_wide_rows_among_many_segments(implementation):
    data, ids = jnp.full((2**20, 20), 0.1), np.full(2**20, 7, np.int32)
    out = jaxops.segment_sum(data, ids, 2**17, implementation=implementation)
    np.testing.assert_allclose(out[7], 104857.6, rtol=1e-4)


def test_an_array_marked_as_reduced_on_an_explicit_mesh():
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), explicit, devices=jax.devices("cpu"))):
        x = jax.device_put(np.arange(8, dtype=np.float32).reshape(2, 4), jax.P(reduced={"d"}))
        assert jaxops.segment_sum(x, [0, 0]).tolist() == [[4, 6, 8, 10]]
        assert jaxops.channel_shuffle(x, 2, "NC").tolist() == [[0, 2, 1, 3], [4, 6, 5, 7]]


def test_segments_made_by_hand_are_checked():
    with pytest.raises(ValueError, match="num_segments=-1"):
        jaxops.segment_sum([1.0], jaxops.Segments(jnp.zeros(1, int), -1))
