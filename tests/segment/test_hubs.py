"""Sums stay accurate for ids in any order, however many rows one segment has."""

import jax
import numpy as np
import pytest

import jaxops
from benchmarks.compilers import exported_for
from tests.cuda import emulator

pytestmark = pytest.mark.slow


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


def test_a_million_rows(implementation):
    check(2**20, SKEWS, implementation)


@pytest.mark.parametrize("rows", [65_536, 65_600, 2**20])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_programs_for_a_gpu_and_a_tpu(platform, rows):
    check(rows, SKEWS, None, platform)


def test_more_rows_than_one_level_of_spare_rows_can_take():
    rows = 2**24 + 2**20
    ids = SKEWS["one hub"](rows, 2**18, np.random.default_rng(0)).astype(np.int32)
    out = jaxops.segment_sum(np.float32(0.1), ids, 2**18, implementation="xla")
    np.testing.assert_allclose(out, 0.1 * np.bincount(ids, minlength=2**18), rtol=2e-4)


@pytest.mark.huge
def test_ten_million_rows(implementation):
    check(10_000_000, SKEWS, implementation)


@pytest.mark.parametrize("hint", [False, True])
def test_the_forms_that_xla_has_for_a_gpu(hint):
    ids = SKEWS["one hub"](2**20, 2**17, np.random.default_rng(0)).astype(np.int32)
    with emulator.card_or_emulator():
        out = jaxops.segment_sum(np.float32(0.1), ids, 2**17, hint, implementation="xla")
    np.testing.assert_allclose(out, 0.1 * np.bincount(ids, minlength=2**17), rtol=2e-4)


def test_an_exported_sum_of_any_length():
    types = jax.export.symbolic_args_specs((np.float32([0]), np.int32([0])), "rows")
    total = jax.export.export(jax.jit(lambda x, ids: jaxops.segment_sum(x, ids, 2**17)))(*types)
    ids = SKEWS["a few hubs"](10**6, 2**17, np.random.default_rng(0)).astype(np.int32)
    out = total.call(np.full(len(ids), 0.1, np.float32), ids)
    np.testing.assert_allclose(out, 0.1 * np.bincount(ids, minlength=2**17), rtol=2e-4)


def test_sharded_rows():
    ids = SKEWS["one hub"](2**20, 2**17, np.random.default_rng(0)).astype(np.int32)
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        x, sharded = jax.device_put((np.full((2**20, 20), 0.1, np.float32), ids), jax.P("d"))
        out = jaxops.segment_sum(x, sharded, 2**17)
    np.testing.assert_allclose(out[:, 0], 0.1 * np.bincount(ids, minlength=2**17), rtol=2e-4)


def test_the_gradient_of_a_popular_matrix():
    ids = SKEWS["one hub"](2**20, 2**19, np.random.default_rng(0)).astype(np.int32)
    x, matrices = np.full((2**20, 1), 0.1, np.float32), np.ones((2**19, 1, 1), np.float32)
    out = jax.grad(lambda matrices: jaxops.segment_matmul(x, matrices, ids).sum())(matrices)
    np.testing.assert_allclose(out.ravel(), 0.1 * np.bincount(ids, minlength=2**19), rtol=2e-4)
