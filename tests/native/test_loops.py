"""The C++ loops that only thousands of rows reach, against NumPy."""

import functools

import jax
import numpy as np
import pytest

import jaxops

pytestmark = pytest.mark.usefixtures("native", "quick_compiles")
ROWS, SEGMENTS = 40_000, 6_000  # several tasks, even for a single column
NATIVE = {"implementation": "native"}


def layouts(rng):
    """Short runs around a few long ones, then ways to pad them and to break their order."""
    chances = rng.permutation(np.arange(1, SEGMENTS + 1) ** -0.9)
    ids = np.sort(rng.choice(SEGMENTS, ROWS, p=chances / chances.sum())).astype(np.int32)
    rows = np.arange(ROWS)
    yield "sorted", ids
    yield "padded ends", np.where(rows < 1500, -1, np.where(rows > ROWS - 3, SEGMENTS, ids))
    yield "whole runs padded", np.where(ids % 50 == 0, np.where(ids % 100, -1, 2**31 - 1), ids)
    yield "holes", np.where(rows % 997 == 0, -1, ids)
    yield "one late row", np.where(rows == ROWS - 5000, ids[100], ids)
    yield "sorted twice", np.tile(ids[::2], 2)
    yield "one run", np.full(ROWS, 7, np.int32)
    yield "shuffled", rng.permutation(ids)
    yield "shuffled, with padding", rng.permutation(np.where(rows % 100, ids, -1))


def table_of(ufunc, start, x, ids):
    """Each segment's reduction, then that of the padding."""
    table = np.full((SEGMENTS + 1, *x.shape[1:]), start, np.float64)
    ufunc.at(table, slots(ids), np.float64(x))
    return table


def slots(ids):
    return np.where((ids >= 0) & (ids < SEGMENTS), ids, SEGMENTS)


def with_gradient(op, **options):
    def run(x, ids, cotangent):
        out, pullback = jax.vjp(lambda x: op(x, ids, SEGMENTS, **options, **NATIVE), x)
        return out, *pullback(cotangent)

    return jax.jit(run)


@pytest.fixture(autouse=True)
def _quiet_nan():
    with np.errstate(invalid="ignore", over="ignore"):
        yield


@pytest.mark.parametrize(
    "width, dtype",
    [(1, "float32"), (2, "float32"), (11, "float32"), (1, "float64")]
    + [pytest.param(width, "float32", marks=pytest.mark.slow) for width in (3, 4, 8, 16)],
)
def test_softmax_by_runs(width, dtype):
    rng, run = np.random.default_rng(width), with_gradient(jaxops.segment_softmax)
    x, cotangent = 4 * rng.standard_normal((2, ROWS, width)).astype(dtype)
    x[20_000:20_100] = -np.inf
    x.flat[rng.integers(x.size, size=40)] = np.tile([np.nan, np.inf, -np.inf, 3e38, -3e38], 8)
    tolerance = 2e-5 if dtype == "float32" else 1e-12
    for name, ids in layouts(rng):
        at, limits = slots(ids), np.finfo(dtype)
        real = (at < SEGMENTS)[:, None]
        peaks = table_of(np.maximum, limits.min, x, ids).clip(max=limits.max)
        powers = np.exp(x.clip(max=limits.max) - peaks[at])
        shares = np.where(real, powers / table_of(np.add, 0, powers, ids).clip(1)[at], 0)
        slopes = shares * (cotangent - table_of(np.add, 0, shares * cotangent, ids)[at])
        with jax.enable_x64(dtype == "float64"):
            out, gradient = run(np.where(real, x, np.nan), ids, np.where(real, cotangent, np.inf))
        np.testing.assert_allclose(out, shares, tolerance, 1e-36, err_msg=name)
        np.testing.assert_allclose(gradient, slopes, 0, tolerance, err_msg=name)


def test_softmax_of_a_hub_does_not_drift():
    ids = np.arange(8 * 100_000, dtype=np.int32) // 50_000
    x = np.where(np.arange(ids.size) % 50_000, np.log(0.1), 0).astype(np.float32)
    shares = np.float64(jaxops.segment_softmax(x, ids, 16, **NATIVE))
    np.testing.assert_allclose(shares.reshape(16, -1).sum(1), 1, 2e-5)


@pytest.mark.parametrize(
    "op, ties, width, dtype",
    [
        ("max", "split", 1, "float32"),
        ("min", "first", 1, "bfloat16"),
        ("max", "split", 8, "float32"),
        pytest.param("min", "all", 1, "float32", marks=pytest.mark.slow),
        pytest.param("max", "first", 48, "float32", marks=pytest.mark.slow),
    ],
)
def test_maxima_that_most_rows_lose(op, ties, width, dtype):
    rng, sign = np.random.default_rng(0), 1 if op == "max" else -1
    run = with_gradient(getattr(jaxops, f"segment_{op}"), ties=ties)
    x = rng.integers(-99, 100, (ROWS, width)).astype(np.float64)
    x.flat[rng.integers(x.size, size=9)] = np.tile([np.nan, np.inf, -np.inf], 3)
    cotangent = rng.integers(1, 9, (SEGMENTS, width)).astype(dtype)
    rows = np.arange(ROWS)[:, None]
    for name, ids in layouts(rng):
        ids = np.where(slots(ids) < SEGMENTS, ids // 30, ids)  # many rows for each segment
        at, best = slots(ids), table_of(np.maximum, -np.inf, sign * x, ids)
        wins = ((sign * x == best[at]) | np.isnan(x)) & (at < SEGMENTS)[:, None]
        if ties == "first":
            wins = rows == table_of(np.minimum, ROWS, np.where(wins, rows, ROWS), ids)[at]
        shared = table_of(np.add, 0, wins, ids).clip(1)[at] if ties == "split" else 1
        out, gradient = map(np.float64, run(x.astype(dtype), ids, cotangent))
        np.testing.assert_array_equal(out, sign * best[:-1], name)
        desired = wins * np.float64(cotangent)[at % SEGMENTS] / shared
        np.testing.assert_allclose(gradient, desired, 1e-6, err_msg=name)


@pytest.mark.parametrize("width", [1, 3, 48])
def test_sums_and_their_broadcast(width):
    rng, run = np.random.default_rng(0), with_gradient(jaxops.segment_sum)
    broadcast = jax.jit(functools.partial(jaxops.segment_broadcast, **NATIVE))
    x, table = (np.float32(rng.integers(-9, 10, (rows, width))) for rows in (ROWS, SEGMENTS))
    for name, ids in layouts(rng):
        rows = np.pad(table, [(0, 1), (0, 0)])[slots(ids)]
        out, gradient = run(x, ids, table)
        np.testing.assert_array_equal(out, table_of(np.add, 0, x, ids)[:-1], name)
        np.testing.assert_array_equal(gradient, rows, name)
        np.testing.assert_array_equal(broadcast(table, ids), rows, name)


@pytest.mark.parametrize("width, is_weighted", [(32, False), (19, True)])
def test_wide_gathered_sums_of_short_runs(width, is_weighted):
    rng = np.random.default_rng(0)
    run = jax.jit(functools.partial(jaxops.gather_reduce, num_segments=SEGMENTS, **NATIVE))
    x = np.float32(rng.integers(-9, 10, (50, width)))
    sources = rng.integers(-2, 52, ROWS, np.int32)
    weights = np.float32(rng.integers(-3, 4, ROWS)) if is_weighted else None
    terms = np.pad(x, [(0, 4), (0, 0)])[sources] * (weights[:, None] if is_weighted else 1)
    for name, ids in layouts(rng):
        desired = table_of(np.add, 0, terms, ids)[:-1]
        np.testing.assert_array_equal(run(x, sources, ids, weights=weights), desired, name)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype, decays", [("int32", False), ("float32", False), ("float32", True)])
def test_running_sums_of_a_batch_of_long_runs(dtype, decays, reverse):
    rng, shape = np.random.default_rng(0), (70, 1001)
    ids = (rng.random(shape) < 0.01).cumsum(1, np.int32) % 6 - 1  # segments come back, and padding
    x = rng.integers(-9, 10, shape).astype(dtype)
    decay = np.float32(rng.choice([0, 0.5, -0.75, 1], shape, p=[0.02, 0.2, 0.2, 0.58]))
    if dtype == "float32":
        x.flat[rng.integers(x.size, size=30)] = np.tile([np.nan, np.inf, -np.inf], 10)

    def sums(x, ids, decay):
        decay = decay if decays else None
        return jaxops.segment_cumsum(x, ids, 4, decay=decay, reverse=reverse, **NATIVE)

    desired, totals, entries = np.zeros(shape), np.zeros((shape[0], 6)), np.arange(shape[0])
    for i in range(shape[1])[:: -1 if reverse else 1]:
        before, factor = totals[entries, ids[:, i]], decay[:, i] if decays else 1
        desired[:, i] = x[:, i] + np.where(factor == 0, 0, factor * before)
        totals[entries, ids[:, i]] = desired[:, i]
    desired[(ids < 0) | (ids > 3)] = 0
    np.testing.assert_allclose(jax.jit(jax.vmap(sums))(x, ids, decay), desired, 1e-6, 1e-5)
