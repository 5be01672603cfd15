"""Long sums stay accurate: in half precision, in any order, and however large a hub."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.compilers import exported_for
from tests.cuda import emulator


def hubs(count, share):
    def make(rows, segments, rng):
        among_hubs = rng.integers(0, count, rows) * (segments // count)
        return np.where(rng.random(rows) < share, among_hubs, rng.integers(0, segments, rows))

    return make


def periodic(rows, segments, rng):
    return np.where(np.arange(rows) % 4 == 1, 7, rng.integers(0, segments, rows))


def in_a_burst(rows, segments, rng):
    ids = rng.integers(0, segments, rows)
    ids[rows // 3 : rows // 3 + 70_000 : 2] = 7
    return ids


def between_padding(rows, segments, rng):
    return np.where(np.arange(rows) % 2, 7, -1)


SKEWS = {
    "one hub": hubs(1, 0.8),
    "a few hubs": hubs(5, 0.3),
    "many hubs": hubs(40, 0.9),
    "power law": lambda rows, segments, rng: rng.zipf(1.2, rows) % segments,
    "periodic": periodic,
    "in a burst": in_a_burst,
    "between padding": between_padding,
    "few segments": lambda rows, segments, rng: rng.integers(0, 3, rows),
}


def check(rows, skews, implementation, platform=None):
    """With a `platform`, the CPU runs the program for that one, which promises 0.1%."""
    segments, options = rows // 8, {"implementation": implementation}

    @jax.jit
    def results(x, ids):
        def gathered(table):
            return jaxops.gather_reduce(table, ids, np.arange(rows) // 8, segments, **options)

        def looked_up(table):  # a batch that shares the table
            look_up = jax.vmap(lambda ids: jaxops.segment_broadcast(table, ids, **options))
            return look_up(ids.reshape(-1, 64)).ravel()

        table = x[:segments]
        return {
            "sum": jaxops.segment_sum(x, ids, segments, **options),
            "mean": jaxops.segment_mean(x, ids, segments, **options),
            "softmax": jaxops.segment_softmax(
                -x * (np.arange(rows) % 3 > 0).astype(x.dtype), ids, segments, **options
            ),
            "gathered": jax.vjp(gathered, table)[1](table)[0],
            "looked up": jax.vjp(looked_up, table)[1](x)[0],
        }

    if platform:
        results = jax.jit(
            exported_for(platform, results, np.zeros(rows, np.float32), np.zeros(rows, np.int32))
        )
    for skew in skews:
        ids = SKEWS[skew](rows, segments, np.random.default_rng(0)).astype(np.int32)
        out, real = jax.device_get(results(np.full(rows, 0.1, np.float32), ids)), ids >= 0
        counts = np.bincount(ids[real], minlength=segments)
        out["softmax"] = np.bincount(ids[real], out["softmax"][real], segments)
        expected = {"mean": 0.1 * (counts > 0), "softmax": counts > 0}
        for name, value in out.items():
            desired = expected.get(name, 0.1 * counts)
            np.testing.assert_allclose(
                value, desired, rtol=1e-3 if platform else 2e-4, err_msg=f"{skew}: {name}"
            )


@pytest.mark.slow
def test_a_million_rows(implementation):
    check(2**20, SKEWS, implementation)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [65_536, 65_600, 2**20])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_programs_for_a_gpu_and_a_tpu(platform, rows):
    check(rows, SKEWS, None, platform)


@pytest.mark.slow
def test_more_rows_than_one_level_of_spare_rows_can_take():
    rows = 2**24 + 2**20
    ids = SKEWS["one hub"](rows, 2**18, np.random.default_rng(0)).astype(np.int32)
    out = jaxops.segment_sum(np.float32(0.1), ids, 2**18, implementation="xla")
    np.testing.assert_allclose(out, 0.1 * np.bincount(ids, minlength=2**18), rtol=2e-4)


@pytest.mark.slow
@pytest.mark.huge
def test_ten_million_rows(implementation):
    check(10_000_000, SKEWS, implementation)


@pytest.mark.slow
@pytest.mark.parametrize("hint", [False, True])
def test_the_forms_that_xla_has_for_a_gpu(hint):
    ids = SKEWS["one hub"](2**20, 2**17, np.random.default_rng(0)).astype(np.int32)
    with emulator.card_or_emulator():
        out = jaxops.segment_sum(np.float32(0.1), ids, 2**17, hint, implementation="xla")
    np.testing.assert_allclose(out, 0.1 * np.bincount(ids, minlength=2**17), rtol=2e-4)


@pytest.mark.slow
def test_an_exported_sum_of_any_length():
    types = jax.export.symbolic_args_specs((np.float32([0]), np.int32([0])), "rows")
    total = jax.export.export(jax.jit(lambda x, ids: jaxops.segment_sum(x, ids, 2**17)))(*types)
    ids = SKEWS["a few hubs"](10**6, 2**17, np.random.default_rng(0)).astype(np.int32)
    out = total.call(np.full(len(ids), 0.1, np.float32), ids)
    np.testing.assert_allclose(out, 0.1 * np.bincount(ids, minlength=2**17), rtol=2e-4)


@pytest.mark.slow
def test_sharded_rows():
    ids = SKEWS["one hub"](2**20, 2**17, np.random.default_rng(0)).astype(np.int32)
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        x, sharded = jax.device_put((np.full((2**20, 20), 0.1, np.float32), ids), jax.P("d"))
        out = jaxops.segment_sum(x, sharded, 2**17)
    np.testing.assert_allclose(out[:, 0], 0.1 * np.bincount(ids, minlength=2**17), rtol=2e-4)


@pytest.mark.slow
def test_the_gradient_of_a_popular_matrix():
    ids = SKEWS["one hub"](2**20, 2**19, np.random.default_rng(0)).astype(np.int32)
    x, matrices = np.full((2**20, 1), 0.1, np.float32), np.ones((2**19, 1, 1), np.float32)
    out = jax.grad(lambda matrices: jaxops.segment_matmul(x, matrices, ids).sum())(matrices)
    np.testing.assert_allclose(out.ravel(), 0.1 * np.bincount(ids, minlength=2**19), rtol=2e-4)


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


def one_segment(rows):
    return np.zeros(rows, np.int32)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("features", [(), (8,)], ids=str)
def test_a_long_float32_sum_does_not_drift(features, implementation):
    x, ids = np.full((2**20, *features), 0.1, np.float32), one_segment(2**20)
    options = {"implementation": implementation}
    np.testing.assert_allclose(jaxops.segment_sum(x, ids, **options), 104857.6, rtol=1e-4)
    np.testing.assert_allclose(jaxops.segment_pool(x, ids, "MEAN", **options), 0.1, rtol=1e-4)


@pytest.mark.slow
def test_long_gathered_and_running_sums_do_not_drift(implementation):
    x, ids = np.full(2**20, 0.1, np.float32), one_segment(2**20)
    options = {"implementation": implementation}
    np.testing.assert_allclose(jaxops.gather_reduce(x[:1], ids, ids, 1, **options), 104857.6, 1e-4)
    np.testing.assert_allclose(jaxops.segment_cumsum(x, ids, **options)[-1], 104857.6, 1e-4)


@pytest.mark.slow
def test_counts_are_exact_beyond_float32(implementation):
    ids = np.zeros(2**24 + 1, np.int8)
    assert jaxops.segment_count(ids, 1, implementation=implementation).tolist() == [2**24 + 1]


@pytest.mark.slow
def test_a_long_gathered_sum_of_wide_rows_does_not_drift(implementation):
    x, edges = np.full((1, 256), 0.1, np.float32), one_segment(2**20)
    out = jaxops.gather_reduce(x, edges, edges, 1, implementation=implementation)
    np.testing.assert_allclose(out, 104857.6, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("place", [0, 2**19, 2**20], ids=["first", "middle", "last"])
def test_an_edge_without_a_source_does_not_count_against_order(place, implementation):
    ids = np.insert(np.full(2**20, 7, np.int32), place, 0 if place else 9)
    sources = np.insert(one_segment(2**20), place, -1)
    out = jaxops.gather_reduce(
        np.float32([0.1]), sources, ids, 10**6, implementation=implementation
    )
    np.testing.assert_allclose(out[7], 104857.6, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["sorted with padding", "unsorted"])
def test_long_sums_in_few_segments_do_not_drift(order, implementation):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 3, 2**20, np.int32)
    ids = np.where(rng.random(2**20) < 0.1, -1, np.sort(ids) if "padding" in order else ids)
    out = jaxops.segment_sum(np.full(2**20, 0.1, np.float32), ids, 3, implementation=implementation)
    np.testing.assert_allclose(out, 0.1 * np.bincount(ids + 1)[1:], 1e-4)
