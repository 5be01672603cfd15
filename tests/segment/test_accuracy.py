"""Long sums, half precision, and variance under an offset."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

from . import reference

pytestmark = pytest.mark.slow


def one_segment(rows):
    return np.zeros(rows, np.int32)


def test_half_precision_sums_do_not_stall(implementation):
    options = {"implementation": implementation}

    @jax.jit
    def totals(ones, ids):
        def broadcast(values):
            return jaxops.segment_broadcast(values, ids, **options)

        def gather(x):
            return jaxops.gather_reduce(x, ids, ids, 1, **options)

        def total(x):
            return jaxops.segment_sum(x, ids, 1, **options)

        one = ones[:1]
        return {
            "sum": total(ones),
            "pool": jaxops.segment_pool(ones, ids, "SUM", 1, **options),
            "cumsum": jaxops.segment_cumsum(ones, ids, 1, **options)[-1:],
            "gather": gather(one),
            "jvp of sum": jax.jvp(total, (ones,), (ones,))[1],
            "jvp of gather": jax.jvp(gather, (one,), (one,))[1],
            "vjp of broadcast": jax.vjp(broadcast, one)[1](ones)[0],
            "vjp of gather": jax.vjp(gather, one)[1](one)[0],
        }

    results = totals(np.ones(5000, jnp.bfloat16), one_segment(5000))
    assert {name: out.item() for name, out in results.items()} == dict.fromkeys(results, 4992)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_counts_do_not_stall(dtype, implementation):
    @jax.jit
    def results(x, ids):
        options = {"num_segments": 1, "implementation": implementation}
        mean = functools.partial(jaxops.segment_mean, segment_ids=ids, **options)
        largest = functools.partial(jaxops.segment_max, segment_ids=ids, **options)
        return {
            "mean": mean(x),
            "pool": jaxops.segment_pool(x, ids, "MEAN", **options),
            "var": jaxops.segment_var(x, ids, **options),
            "jvp of mean": jax.jvp(mean, (x,), (x,))[1],
            "jvp of tied max": jax.jvp(largest, (x,), (x / 2,))[1],
        }

    out = results(np.repeat([2, 0], 4096).astype(dtype), one_segment(8192))
    assert {name: value.item() for name, value in out.items()} == dict.fromkeys(out, 1)


def test_bfloat16_mean_of_600_twos_and_600_zeros(implementation):
    x = np.repeat([2, 0], 600).astype(jnp.bfloat16)
    assert jaxops.segment_mean(x, one_segment(1200), implementation=implementation).item() == 1


def test_a_float16_mean_survives_a_sum_and_a_count_beyond_float16(implementation):
    rows = 2**17
    x, ids = np.full(rows, 60000, np.float16), one_segment(rows)

    @jax.jit
    def mean_and_gradient(x, ids):
        def mean(x):
            return jaxops.segment_mean(x, ids, 1, implementation=implementation)

        out, pullback = jax.vjp(mean, x)
        return out, *pullback(np.float16([1024]))

    out, gradient = mean_and_gradient(x, ids)
    assert out.item() == 60000
    np.testing.assert_array_equal(gradient, 1024 / rows)


@pytest.mark.parametrize("features", [(), (8,)], ids=str)
def test_a_long_float32_sum_does_not_drift(features, implementation):
    x, ids = np.full((2**20, *features), 0.1, np.float32), one_segment(2**20)
    options = {"implementation": implementation}
    np.testing.assert_allclose(jaxops.segment_sum(x, ids, **options), 104857.6, rtol=1e-4)
    np.testing.assert_allclose(jaxops.segment_pool(x, ids, "MEAN", **options), 0.1, rtol=1e-4)


def test_long_gathered_and_running_sums_do_not_drift(implementation):
    x, ids = np.full(2**20, 0.1, np.float32), one_segment(2**20)
    options = {"implementation": implementation}
    np.testing.assert_allclose(jaxops.gather_reduce(x[:1], ids, ids, 1, **options), 104857.6, 1e-4)
    np.testing.assert_allclose(jaxops.segment_cumsum(x, ids, **options)[-1], 104857.6, 1e-4)


def test_counts_are_exact_beyond_float32(implementation):
    ids = np.zeros(2**24 + 1, np.int8)
    assert jaxops.segment_count(ids, 1, implementation=implementation).tolist() == [2**24 + 1]


@pytest.mark.parametrize("offset", [1e3, 1e6])
def test_variance_keeps_its_digits_under_an_offset(offset, implementation):
    rng = np.random.default_rng(0)
    x = np.float32(offset + rng.standard_normal((3000, 2)))
    ids = rng.integers(0, 3, 3000)
    out = jaxops.segment_var(x, ids, implementation=implementation)
    np.testing.assert_allclose(out, reference.value("var", x, ids, 3), rtol=1e-4)


def test_a_long_gathered_sum_of_wide_rows_does_not_drift(implementation):
    x, edges = np.full((1, 256), 0.1, np.float32), one_segment(2**20)
    out = jaxops.gather_reduce(x, edges, edges, 1, implementation=implementation)
    np.testing.assert_allclose(out, 104857.6, 1e-4)


@pytest.mark.parametrize("place", [0, 2**19, 2**20], ids=["first", "middle", "last"])
def test_an_edge_without_a_source_does_not_count_against_order(place, implementation):
    ids = np.insert(np.full(2**20, 7, np.int32), place, 0 if place else 9)
    sources = np.insert(one_segment(2**20), place, -1)
    out = jaxops.gather_reduce(
        np.float32([0.1]), sources, ids, 10**6, implementation=implementation
    )
    np.testing.assert_allclose(out[7], 104857.6, 1e-4)


@pytest.mark.parametrize("order", ["sorted with padding", "unsorted"])
def test_long_sums_in_few_segments_do_not_drift(order, implementation):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 3, 2**20, np.int32)
    ids = np.where(rng.random(2**20) < 0.1, -1, np.sort(ids) if "padding" in order else ids)
    out = jaxops.segment_sum(np.full(2**20, 0.1, np.float32), ids, 3, implementation=implementation)
    np.testing.assert_allclose(out, 0.1 * np.bincount(ids + 1)[1:], 1e-4)


@pytest.mark.parametrize("far", [1e4, -1e4])
def test_variance_keeps_its_digits_beside_a_far_row(far, implementation):
    x = np.float32(0.01 + 0.001 * np.random.default_rng(0).standard_normal(2**20))
    x[0], ids = far, one_segment(2**20)
    out, gradient = variance_and_gradient(x, ids, implementation)
    np.testing.assert_allclose(out, np.float64(x).var(), 1e-4)
    desired = reference.gradient("var", x, ids, 1, [1])
    np.testing.assert_allclose(gradient, desired, 1e-4, 1e-4 * np.median(np.abs(desired)))


@functools.partial(jax.jit, static_argnums=2)
def variance_and_gradient(x, ids, implementation):
    variance = functools.partial(jaxops.segment_var, implementation=implementation)
    return jax.value_and_grad(lambda x: variance(x, ids, 1)[0])(x)


@pytest.mark.parametrize(
    "rows",
    [
        [1e25, 1e-21, 1e-20, 1e-19, 1e19],
        [1e30, -1e30, 1e30, 1e-30, 1e-30, 1e-25],
        [1e30, 1e30, 1e30, 0],
        [np.inf, -2, 3],
        [np.nan, 2, 3],
        [1.4] * 300 + [-0.72] * 301,
    ],
    ids=["extremes", "three large", "a zero", "infinity", "NaN", "many"],
)
def test_the_gradient_of_a_product_at_extreme_scales(rows, backend):
    x = np.float32(rows + [1] * (601 - len(rows)))
    ids = one_segment(len(x))
    gradient = jax.grad(lambda x: jaxops.segment_prod(x, ids, 1, **backend)[0])(x)
    with np.errstate(over="ignore"):
        desired = np.float32(reference.gradient("prod", x, ids, 1, [1]))
    np.testing.assert_allclose(gradient, desired, 1e-4, 1e-37)
