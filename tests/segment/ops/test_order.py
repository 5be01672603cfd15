"""Top k, ranks and quantiles, beyond what the shared tests ask of every op."""

import functools
from fractions import Fraction

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import export
from jax.experimental import checkify

import jaxops
from jaxops._segment.quantile import _exact_place
from tests.segment import reference
from tests.segment.catalogue import SEGMENTS, assert_close, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiles")

METHODS = ("linear", "lower", "higher", "midpoint", "nearest")
# Around each length at which the compiled kernel changes method.
LENGTHS = np.array([*range(50), 63, 64, 65, 127, 128, 129, 700, 2047, 2048, 2049, 4100, 9000])
IDS = np.repeat(np.arange(len(LENGTHS), dtype=np.int32), LENGTHS)


def columns(rng, dtype):
    """Values that each defeat some way to select: by samples, by a bound, or by leading bits."""
    size, is_float = len(IDS), np.issubdtype(dtype, np.floating)
    limits, ramp = (np.finfo if is_float else np.iinfo)(dtype), np.arange(size)
    ends = [limits.min, limits.max, 0, *([np.nan, np.inf, -np.inf, -0.0] if is_float else [])]
    normal = (1e6 * rng.standard_normal(size)).astype(dtype)
    yield from (normal, ramp, -ramp, ramp % 24, np.ones(size), rng.integers(3, size=size))
    yield 2 ** rng.integers(30, size=size) + rng.integers(2, size=size)
    yield rng.choice(np.array(ends, dtype), size)
    yield np.where(rng.random(size) < 0.01, rng.choice(np.array(ends[:3], dtype), size), normal)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_every_length_and_awkward_values(dtype, implementation, x64):
    size, options = len(LENGTHS), {"implementation": implementation}
    levels = ([0.5], [0, 0.25, 0.5, 1])

    @jax.jit
    def results(x, ids):
        return (
            jaxops.segment_rank(x, ids, size, **options),
            [jaxops.segment_top_k(x, ids, size, k=k, **options)[1] for k in (10, 100)],
            [jaxops.segment_quantile(x, ids, size, q=q, method="lower", **options) for q in levels],
        )

    rng = np.random.default_rng(0)
    for number, column in enumerate(columns(rng, dtype)):
        x, ids = column.astype(dtype), rng.permutation(IDS) if number % 4 == 3 else IDS
        ranks, tops, quantiles = jax.device_get(results(x, ids))
        for segment, rows in reference.members(ids, size).items():
            rising, falling = (rows[reference.order(x[rows], down)] for down in (False, True))
            assert (ranks[rising] == range(len(rows))).all()
            for top in tops:
                assert (top[segment, : len(rows)] == falling[: top.shape[1]]).all()
                assert (top[segment, len(rows) :] == -1).all()
            for q, out in zip(levels, quantiles, strict=True):
                desired = np.quantile(x[rows], q, method="lower").astype(out.dtype)
                assert np.array_equal(out[:, segment], desired, equal_nan=True)


def test_nan_comes_first_and_zeros_tie(backend):
    x, ids = np.float32([0.0, np.inf, -np.nan, -0.0, -np.inf, np.nan, 0.0]), np.zeros(7, np.int32)

    @jax.jit
    def results(x, ids):
        ranks = [jaxops.segment_rank(x, ids, 1, descending=d, **backend) for d in (False, True)]
        return ranks, jaxops.segment_top_k(x, ids, 1, k=8, largest=False, **backend)

    (rising, falling), (values, rows) = results(x, ids)
    assert rising.tolist() == [3, 6, 0, 4, 2, 1, 5]
    assert falling.tolist() == [3, 2, 0, 4, 6, 1, 5]
    assert rows.tolist() == [[2, 5, 4, 0, 3, 6, 1, -1]]
    assert np.asarray(values).tobytes() == np.float32([*x[rows[0, :7]], np.inf]).tobytes()


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, jnp.bfloat16])
def test_the_first_of_the_top_is_the_extreme(dtype, implementation):
    x, _, _, ids, *_ = make_inputs()
    arguments = np.abs(2 * x).round().astype(dtype), ids, SEGMENTS

    @jax.jit
    def both():
        top = functools.partial(jaxops.segment_top_k, implementation=implementation)
        tops = top(*arguments, k=1), top(*arguments, k=2, largest=False)
        return [[out[:, 0] for out in pair] for pair in tops], [
            [jaxops.segment_max(*arguments), jaxops.segment_argmax(*arguments)],
            [jaxops.segment_min(*arguments), jaxops.segment_argmin(*arguments)],
        ]

    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), *both())


@pytest.mark.slow
def test_each_method_is_that_of_jnp_quantile(backend):
    """These levels land on a row, or midway, only as float32 rounds them."""
    x, q = make_inputs(rows=22).x, np.float32([0, 0.05, 0.1, 0.25, 0.3, 0.7, 0.95, 1])
    ids = np.arange(22) % 2

    @jax.jit
    def results(x, q):
        ours = functools.partial(jaxops.segment_quantile, x.T, ids, q=q, axis=1, **backend)
        theirs = functools.partial(jnp.quantile, x.T.reshape(3, 11, 2), q, 1)
        return [[f(method=method) for method in METHODS] for f in (ours, theirs)]

    assert_close(*results(x, q), 1e-6)


def test_quantiles_of_equal_infinite_and_huge_values(backend):
    x = np.float32([0.1, 0.1, np.inf, np.inf, 1, np.inf, 3e38, -3e38, 3e38, 3.2e38])
    out = jaxops.segment_quantile(x, np.arange(10) // 2, q=[0, 0.1, 0.5], **backend)
    np.testing.assert_array_equal(out[:, :2], [x[[0, 2]]] * 3)
    desired = [[1, -3e38, 3e38], [np.inf, -2.4e38, 3.02e38], [np.inf, 0, 3.1e38]]
    np.testing.assert_allclose(out[:, 2:], desired, 1e-6)


def test_traced_levels_and_fills():
    @jax.jit
    def results(q, fill):
        x, ids = np.int32([4, 0, 8]), [0, 0, 0]
        levels = jax.vmap(lambda q: jaxops.segment_quantile(x, ids, 2, q=q, fill_value=fill))(q)
        return levels, jaxops.segment_top_k(x, ids, k=4, fill_value=fill)[0]

    levels, top = results(np.float32([-1, 0.25, 7, np.nan]), 9)
    np.testing.assert_array_equal(levels, [[np.nan, 9], [2, 9], [np.nan, 9], [np.nan, 9]])
    np.testing.assert_array_equal(top, np.int32([[8, 4, 0, 9]]), strict=True)


@pytest.mark.parametrize(("dtype", "invalid"), [(np.float16, np.nan), (np.int8, -128)])
def test_a_traced_level_out_of_range_gives_no_row(dtype, invalid, backend):
    def lower(q):
        x = np.array([4, 1, 8], dtype)
        return jaxops.segment_quantile(x, [0, 0, 0], q=q, method="lower", **backend)[:, 0]

    out = jax.jit(lower)(np.float32([0, 1, 50, -0.1, np.nan]))
    np.testing.assert_array_equal(out, np.array([1, 8] + [invalid] * 3, dtype), strict=True)


def test_checkify_reports_a_traced_level_out_of_range():
    checked = jax.jit(checkify.checkify(lambda q: jaxops.segment_quantile([1.0], [0], q=q)))
    assert checked(0.5)[0].get() is None
    assert "q must be between 0 and 1" in checked(50.0)[0].get()


def test_no_places_at_all(backend):
    x, ids = np.ones((3, 2), np.float32), [0, 0, 1]
    assert [out.shape for out in jaxops.segment_top_k(x, ids, k=0, **backend)] == [(2, 0, 2)] * 2
    assert jaxops.segment_quantile(x, ids, q=[], **backend).shape == (0, 2, 2)


@pytest.mark.huge
def test_the_median_of_more_rows_than_float32_can_count(native):
    x = np.int32([0, 1, 2]).repeat([2**24 + 1, 1, 2**24 + 1])
    assert jaxops.segment_median(x, np.zeros_like(x)).tolist() == [1]


def test_symbolic_rows_segments_and_k():
    def results(x, ids, like):
        size, k = like.shape
        return jaxops.segment_top_k(x, ids, size, k=k)[1], jaxops.segment_median(x, ids, size)

    x, _, _, ids, *_ = make_inputs()
    arguments = x, ids, np.zeros((SEGMENTS, 2), np.float32)
    types = export.symbolic_args_specs(arguments, ("rows, width", "rows", "segments, k"))
    rows, medians = export.export(jax.jit(results))(*types).call(*arguments)
    np.testing.assert_array_equal(rows, reference.top_rows(x, ids, SEGMENTS, 2))
    assert_close(medians, reference.value("median", x, ids, SEGMENTS))


finite = st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False)


@hypothesis.given(finite, finite)
@hypothesis.example(3.0, float(np.float32(3.0000002)))
def test_quantiles_rise_with_q_and_stay_within_the_data(a, b):
    out = np.asarray(jaxops.segment_quantile(np.float32([a, b]), [0, 0], q=np.arange(11) / 10))[
        :, 0
    ]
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
