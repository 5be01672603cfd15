"""Values near the ends of a dtype's range, and places that rounding could move."""

import functools
from fractions import Fraction

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxops
from jaxops._segment.quantile import _exact_place

PAIR = np.int32([0, 0])


def weighted_mean(x, weights, **options):
    options |= {"weights": weights, "reduce": "weighted_mean"}
    return jaxops.gather_reduce(x, [0, 1], PAIR, 1, **options)[0]


def test_a_weighted_mean_has_its_gradient_at_any_scale_of_weights(backend):
    x = np.float32([1, 3])
    gradient = jax.jit(jax.grad(lambda d: weighted_mean(x, jnp.exp(-d), **backend)))
    for distance in (-85, -46, 0, 46, 80):
        np.testing.assert_allclose(gradient(np.float32([distance] * 2)), [0.5, -0.5], rtol=1e-6)


@pytest.mark.parametrize("weights", [[0, 0], [2, -2]], ids=str)
def test_weights_that_total_zero_hide_an_infinite_row(weights, backend):
    both = jax.jit(jax.value_and_grad(functools.partial(weighted_mean, **backend), (0, 1)))
    out, gradients = both(np.float32([np.inf, 3]), np.float32(weights))
    assert (out, np.concatenate(gradients).tolist()) == (0, [0] * 4)


def test_squares_that_leave_the_range(backend):
    @jax.jit
    def results(x):
        def normalized(x):
            return jaxops.segment_normalize(x, [0] * 3, eps=0, **backend)

        std, slope = jax.value_and_grad(lambda x: jaxops.segment_std(x, [0] * 3, **backend)[0])(x)
        return std, slope, normalized(x), jax.grad(lambda x: normalized(x)[1])(x)

    root = np.sqrt(1.5)
    for size in (1e-30, 1e-20, 1, 1e20, 1e37):
        std, slope, normalized, turn = map(np.float64, results(np.float32([-size, 0, size])))
        np.testing.assert_allclose(std, size / root, rtol=1e-6)
        np.testing.assert_allclose(normalized, [-root, 0, root], atol=1e-6)
        np.testing.assert_allclose(slope, normalized / 3, atol=1e-6)
        np.testing.assert_allclose(turn * size / root, [-1 / 3, 2 / 3, -1 / 3], atol=1e-6)


def test_normalising_the_largest_values(backend):
    out = jaxops.segment_normalize(np.float32([-1.2e38, 1.2e38]), PAIR, **backend)
    np.testing.assert_allclose(out, [-1, 1], rtol=1e-6)


def test_a_weighted_mean_of_equal_values_is_that_value(backend):
    options = {"weights": np.ones(3), "reduce": "weighted_mean", **backend}
    assert jaxops.gather_reduce([7.0], [0] * 3, [0] * 3, 1, **options).item() == 7


def test_a_tiny_spread_beside_eps(backend):
    out = jaxops.segment_normalize(np.float32([-1e-25, 1e-25]), PAIR, eps=1e-4, **backend)
    np.testing.assert_allclose(out, [-1e-23, 1e-23], rtol=1e-6)


def test_normalising_equal_rows_has_a_third_derivative():
    def last(t):  # t / sqrt(t^2 + 1)
        return jaxops.segment_normalize(jnp.stack([-t, t]), PAIR, eps=1)[1]

    np.testing.assert_allclose(jax.jit(jax.grad(jax.grad(jax.grad(last))))(0.0), -3, rtol=1e-6)


finite = st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False)


@hypothesis.given(finite, finite)
@hypothesis.example(3.0, float(np.float32(3.0000002)))
def test_quantiles_rise_with_q_and_stay_within_the_data(a, b):
    out = np.asarray(jaxops.segment_quantile(np.float32([a, b]), PAIR, q=np.arange(11) / 10))[:, 0]
    assert (out[0], out[-1]) == (min(a, b), max(a, b))
    assert (out[:-1] <= out[1:]).all()


@pytest.mark.parametrize("q", [0.6, np.float32(0.6), np.linspace(0, 1, 11)[6]], ids=repr)
def test_a_level_is_the_decimal_that_was_typed(q):
    for method in ("lower", "higher", "linear"):
        quantile = functools.partial(
            jaxops.segment_quantile, np.arange(26), [0] * 26, method=method
        )
        assert quantile(q=q).item() == jax.jit(quantile)(q=q).item() == 15


def test_a_third_is_a_third_and_a_tiny_level_is_not_zero():
    for method in ("lower", "higher"):
        assert jaxops.segment_quantile(np.arange(4), [0] * 4, q=1 / 3, method=method).item() == 1
    assert jaxops.segment_quantile(np.arange(4), [0] * 4, q=1e-20, method="higher").item() == 1


@hypothesis.given(st.fractions(0, 1, max_denominator=10**9), st.integers(0, 2**31 - 2))
@hypothesis.example(Fraction(10**9 - 1, 10**9), 2**31 - 2)
def test_places_are_exact_in_the_longest_segment(q, last):
    place = jax.jit(_exact_place, static_argnums=2)
    fraction = np.int32(q.as_integer_ratio())[:, None]
    low, share, is_past_half = place(fraction, np.int32([[last]]), np.dtype(np.float32))
    whole, rest = divmod(q * last, 1)
    assert (low.item(), share.item() > 0, is_past_half.item()) == (whole, rest > 0, rest > 0.5)
    assert share.item() < 1


@pytest.mark.parametrize("method", ["lower", "higher", "nearest"])
def test_a_picked_integer_is_not_rounded(method):
    out = jaxops.segment_quantile(np.int32([16777217]), [0], q=0.5, method=method)
    assert (out.dtype, out.item()) == (np.int32, 16777217)


@pytest.mark.parametrize(("dtype", "wide"), [(np.int8, np.int32), (np.uint8, np.uint32)])
def test_a_narrow_dot_product_does_not_wrap(dtype, wide):
    out = jaxops.gather_dot(np.full((1, 2), 100, dtype), [0], np.full((1, 2), 3, dtype), [0])
    assert (out.dtype, out.item()) == (wide, 600)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_an_integer_mean_of_many_large_rows_is_exact(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    x = limits.max - rng.integers(0, 2**20, (2**21, 2), dtype)
    x[:, 1] = limits.min + (limits.max - x[:, 1])
    out = jaxops.segment_pool(x, np.zeros(len(x), np.int32), "MEAN")
    assert out[0].tolist() == [int(Fraction(int(c.sum(dtype=np.int64)), len(x))) for c in x.T]


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-35, 1e35])
def test_the_gradient_of_normalize_at_extreme_scales(scale, implementation):
    x, ids, probe = np.float32([1, 2, 4]), np.zeros(3, np.int32), np.float32([1, -2, 3])

    def normalized(x):
        return jaxops.segment_normalize(x, ids, 2, eps=0, implementation=implementation)

    (gradient,) = jax.vjp(normalized, x * np.float32(scale))[1](probe)
    y = (x - x.mean()) / x.std()
    desired = (probe - probe.mean() - y * (probe * y).mean()) / x.std()
    np.testing.assert_allclose(np.float64(gradient) * scale, desired, 1e-4)
