"""Packed batches, sorting once, running sums with decay, and `ddof` in `segment_normalize`."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxops
from benchmarks.traffic import collectives
from jaxops import Segments

from . import reference
from .catalogue import ROWS, SEGMENTS, assert_close, make_inputs
from .test_sharding import both_kinds, make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")
PACKED = np.array([[1, 1, 2, 2, 1, 0], [0, 5, 5, -1, 5, 5], [0, 0, 0, 0, 0, 0]])
NUMBERED = [[0, 0, 1, 1, 2, -1], [-1, 3, 3, -1, 4, 4], [-1] * 6]
packed = jax.jit(Segments.from_packed, static_argnames=("max_per_row", "padding", "overflow"))


@pytest.mark.parametrize("convert", [np.int64, np.ndarray.tolist, jnp.int8, lambda a: a * 2**40])
def test_known_packed_ids(convert):
    segments = Segments.from_packed(convert(PACKED), padding=0)
    assert (segments.ids.tolist(), segments.num_segments) == (NUMBERED, 9)


@given(arrays(np.int32, (3, 6), elements=st.integers(-1, 2)))
def test_traced_packed_ids(ids):
    desired = np.full(ids.shape, -1)
    for row, tokens in enumerate(ids):
        runs = itertools.groupby(range(6), tokens.__getitem__)
        for run, places in enumerate(list(places) for key, places in runs if key in (0, 1)):
            desired[row, places] = 6 * row + run
    segments = packed(ids, padding=2)
    assert (segments.ids.tolist(), segments.num_segments) == (desired.tolist(), 18)


def test_surplus_runs_raise_unless_they_are_dropped():
    for make in (Segments.from_packed, packed):
        with pytest.raises(Exception, match=r"has 3 segments.*max_per_row=2.*overflow"):
            jax.block_until_ready(make(PACKED, 2, padding=0))
        kept = make(PACKED, 2, padding=0, overflow="drop").ids
        assert kept[:2].tolist() == [[0, 0, 1, 1, -1, -1], [-1, 2, 2, -1, 3, 3]]
    with pytest.raises(ValueError, match=r"shape \(6,\).*ids\[None\]"):
        Segments.from_packed(PACKED[0])


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_an_empty_packed_batch(shape):
    for make in (Segments.from_packed, packed):
        segments = make(np.zeros(shape, int), 3)
        assert jaxops.segment_sum(np.ones(shape), segments).tolist() == [0] * 3 * shape[0]


def packed_ops(x, ids, **placed):
    segments = Segments.from_packed(ids, 3, padding=0, overflow="drop")
    dense, _ = jaxops.segment_to_dense(x, segments, max_length=6, **placed)
    ends = jaxops.segment_first(x, segments, **placed) - jaxops.segment_last(x, segments, **placed)
    return (
        jaxops.segment_cumsum(x, segments),
        jaxops.segment_cumsum(x, segments, decay=x, reverse=True),
        jaxops.segment_positions(segments).astype(x.dtype),
        jaxops.segment_from_dense(dense, segments),
        jaxops.segment_broadcast(ends, segments),
        jaxops.segment_normalize(x, segments, ddof=1),
    )


def with_gradient(x, ids, **placed):
    out, pullback = jax.vjp(lambda x: packed_ops(x, ids, **placed), x)
    return out, pullback(out)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_ids_sorted_by_construction_need_no_sort(platform):
    exported = jax.export.export(jax.jit(with_gradient), platforms=[platform])
    assert "stablehlo.sort" not in exported(np.float32(PACKED), np.int32(PACKED)).mlir_module()


@both_kinds
@pytest.mark.slow
def test_a_sharded_packed_batch_sends_nothing(kind):
    x, ids = np.float32(np.cos(np.arange(24))).reshape(4, 6), np.int32(PACKED[[0, 1, 2, 0]])
    with jax.set_mesh(make_mesh(kind, (4,))):
        placed = jax.device_put((x, ids), jax.P("d"))
        function = functools.partial(with_gradient, out_sharding=jax.P("d"))
        program = jax.jit(function).lower(*placed).compile()
    assert not collectives(program)
    jax.tree.map(assert_close, program(*placed), jax.jit(with_gradient)(x, ids))


def test_padding_within_sorted_runs(backend):
    ids = np.repeat(np.arange(4, dtype=np.int32), 25)
    ids[[0, 1, 24, 25, 30, 31, 32, 99]] = [-1, 4, -1, 4, 4, -1, -1, 4]
    x = np.where((ids >= 0) & (ids < 4), np.cos(np.arange(100)), np.nan).astype(np.float32)
    for op, options in [("cumsum", {}), ("decayed", {"decay": 0.5, "reverse": True})]:
        sums = jaxops.segment_cumsum(x, Segments(ids, 4, True), **options, **backend)
        assert_close(sums, reference.value(op, x, ids, 4, **options))


@pytest.mark.parametrize("segments", [SEGMENTS, 1000], ids=["dense", "sparse"])
@pytest.mark.parametrize("how", ["default", "plain", "exported"])
def test_sorting_once(how, segments):
    ids = np.stack([make_inputs(seed, segments=segments).ids for seed in range(2)])
    sort = jax.jit(jax.vmap(lambda ids: Segments.from_unsorted(ids, segments)))
    with jaxops.plain_jax() if how == "plain" else jax.named_scope(how):
        found, order = (jax.export.export(sort)(ids).call if how == "exported" else sort)(ids)
    keys = np.where(ids < 0, segments, ids)
    assert (order.dtype, found.num_segments, found.in_order) == (np.int32, segments, True)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(found.ids, np.where(np.sort(keys) < segments, np.sort(keys), -1))


def test_sorting_nothing_and_a_column():
    assert Segments.from_unsorted([], 3)[1].shape == (0,)
    assert Segments.from_unsorted([-1, 7], 0)[1].tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"\(2, 1\).*ravel"):
        Segments.from_unsorted([[1], [0]])


def recurrence(x, decay, ids, reverse):
    """One row at a time, in operations that JAX differentiates."""
    rows, last = [jnp.zeros_like(x[0])] * len(ids), {}
    for i in range(len(ids))[:: -1 if reverse else 1]:
        if 0 <= ids[i] < SEGMENTS:
            rows[i] = last[ids[i]] = x[i] + decay[i] * last.get(ids[i], 0)
    return jnp.stack(rows)


@functools.cache
def decay_case(reverse, **options):
    inputs = make_inputs(rows=12, segments=3)
    ids = np.where(inputs.ids == 3, -1, inputs.ids)
    x = np.where(ids[:, None] < 0, np.nan, inputs.x)
    decay = x if reverse else x[:, 0]
    function = functools.partial(recurrence, ids=ids, reverse=reverse)
    if options.pop("ours", None):

        def function(x, decay):
            return jaxops.segment_cumsum(x, ids, SEGMENTS, decay=decay, reverse=reverse, **options)

    def slopes(x, decay):
        return jax.grad(lambda *a: jnp.sum(jnp.sin(function(*a))), (0, 1))(x, decay)

    return jax.jit(lambda *a: (function(*a), jax.jvp(slopes, a, a)))(x, decay)


@pytest.mark.parametrize(
    "reverse",
    [False, pytest.param(True, marks=pytest.mark.slow)],
    ids=["by row", "reversed, by feature"],
)
def test_decay_and_its_derivatives(reverse, backend):
    jax.tree.map(assert_close, decay_case(reverse, ours=True, **backend), decay_case(reverse))


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_decay_across_devices(reverse):
    inputs, mesh = make_inputs(rows=48), make_mesh(jax.sharding.AxisType.Auto, (6,))
    decay = np.where(inputs.ids < 0, np.nan, inputs.weights)
    arrays = jax.device_put((inputs.x, inputs.ids, decay), jax.NamedSharding(mesh, jax.P("d")))
    sums = jaxops.segment_cumsum(*arrays[:2], SEGMENTS, decay=arrays[2], reverse=reverse)
    assert_close(sums, recurrence(inputs.x, decay, inputs.ids, reverse))


def test_decay_stays_finite_at_any_length(backend):
    ids, x = np.zeros(5000, np.int32), np.zeros((5000, 2), np.float32)
    x[:, 0], x[-2:, 1] = 1, 1
    decay = np.broadcast_to(np.float32([0.5, 3]), x.shape)
    assert_close(jaxops.segment_cumsum(x, ids, decay=decay, **backend)[-1], [2, 4])


@pytest.fixture(params=["xla", "native", "plain", "mesh"])
def decayed_sum(request):
    """Sums one segment. On the mesh, its rows lie on four devices."""
    way = request.param
    if way == "native" and way not in jaxops.available_implementations():
        pytest.skip("needs the compiled kernels")

    def run(x, decay, reverse=False):
        ids = jnp.zeros(len(x), np.int32)
        if way == "mesh":
            rows = jax.NamedSharding(make_mesh(jax.sharding.AxisType.Auto, (4,)), jax.P("d"))
            x, ids, decay = jax.lax.with_sharding_constraint((x, ids, decay), rows)
        options = {"implementation": way} if way in ("xla", "native") else {}
        with jaxops.plain_jax() if way == "plain" else contextlib.nullcontext():
            return jaxops.segment_cumsum(x, ids, 1, decay=decay, reverse=reverse, **options)

    run.way = way
    return run


@pytest.mark.slow
def test_nothing_crosses_a_decay_of_zero(decayed_sum):
    x = np.float32([1, 2, 4, 8, np.inf, 1, np.nan, 3])
    decay = np.float32([0.5, 0, 0.5, 0, 0.5, 0, np.nan, 0.5])

    @jax.jit
    def run(x, decay, cotangent):
        function = functools.partial(decayed_sum, reverse=True)
        sums, pullback = jax.vjp(function, x, decay)
        return sums, pullback(cotangent), jax.jvp(function, (x, decay), (0 * x + 1, decay))[1]

    sums, (by_x, by_decay), tangents = run(x, decay, np.float32([1, 1, 1, 1, 0, 0, 0, 0]))
    np.testing.assert_array_equal(sums, [2, 2, 8, 8, np.inf, 1, np.nan, 3])
    assert by_x[:6].tolist() == [1, 1.5, 1, 1.5, 0, 0]
    # The second decay is 0 before a finite sum, so it keeps its derivative: 1.5 * 8.
    assert by_decay[:3].tolist() == [2, 12, 8]
    assert np.isfinite(by_decay[3])
    assert tangents[:4].tolist() == [2.5, 1, 5.5, 1]
    if decayed_sum.way != "plain":  # where JAX's own rule multiplies the cotangent by the 0
        by_x, _ = run(x, decay, np.float32([np.inf, np.nan, 1, 1, 0, 0, 0, 0]))[1]
        assert by_x[2:6].tolist() == [1, 1.5, 0, 0]


def test_an_infinity_outlasts_a_product_of_decays_that_underflows(decayed_sum):
    x = np.zeros((800, 4), np.float32)
    x[0] = -np.inf, -np.inf, np.nan, 3e38
    decay = np.tile(np.float32([0.25, -0.25, 0.25, 0.25]), (800, 1))
    decay[700] = 0
    desired = np.zeros_like(x)
    desired[:700, :3] = x[0, :3]
    desired[1:700:2, 1] = np.inf
    np.testing.assert_array_equal(jax.jit(decayed_sum)(x, decay)[150:], desired[150:])


def test_the_dtype_and_shape_of_decay():
    def sums(x, decay):
        return jaxops.segment_cumsum(x, [0, 0, 0], decay=decay)

    narrow = sums(jnp.full(3, 256, jnp.bfloat16), 0.999)
    assert (narrow.dtype, narrow[2]) == (jnp.bfloat16, 768)
    assert sums([1, 2, 3], [[True], [True], [False]]).tolist() == [1, 3, 3]
    np.testing.assert_array_equal(sums([0, 1, 1], [0.5, np.nan, 0.5]), [0, np.nan, np.nan])
    with pytest.raises(ValueError, match=r"decay of shape \(2,\).*\(3,\)"):
        sums(np.ones((3, 2)), [0.5, 0.5])


def test_normalize_gives_0_for_at_most_ddof_rows(backend):
    def normalized(x):
        return jaxops.segment_normalize(x, [0, 0, 1, 1, 1], ddof=2, **backend)

    x = np.float32([1, 5, 0, 3, 6])
    out, slopes = jax.jit(lambda x: (normalized(x), jax.vjp(normalized, x)[1](x)[0]))(x)
    assert_close(out, [0, 0, -(0.5**0.5), 0, 0.5**0.5])
    assert slopes[:2].tolist() == [0, 0]


def test_normalize_with_ddof(backend):
    inputs = make_inputs()

    def normalized(x):
        return jaxops.segment_normalize(x, inputs.ids, SEGMENTS, ddof=1, **backend)

    def desired(x):
        return reference.value("normalize", x, inputs.ids, SEGMENTS, ddof=1)

    out, tangent = jax.jvp(normalized, (inputs.x,), (inputs.row_probe,))
    step = 1e-6 * np.float64(inputs.row_probe)
    assert_close(out, desired(inputs.x))
    assert_close(tangent, (desired(inputs.x + step) - desired(inputs.x - step)) / 2e-6, 1e-4)


@pytest.mark.parametrize(
    "rows",
    [
        np.float32([1e6, 1e6 + 0.125, 1e6 + 0.5]),
        np.float32([1e30, -2e30, 0]),
        np.float32([1e-30, 3e-30, 0]),
        np.int32([2**30, 2**30 + 1, 2**30 + 3]),
        np.complex64([1, 2j, 3 + 1j]),
    ],
    ids=["offset", "huge", "tiny", "integers", "complex"],
)
def test_gathered_std_is_as_accurate_as_segment_std(rows):
    sources, targets = np.tile([0, 1, 2, 1], ROWS), np.tile([0, 0, 0, 1], ROWS)
    out = jaxops.gather_reduce(rows, sources, targets, 3, reduce="std", fill_value=-1)
    np.testing.assert_allclose(out, [np.complex128(rows).std(), 0, -1], rtol=1e-5)


def test_gathered_variance():
    inputs = make_inputs()
    operands = inputs.table, inputs.sources, inputs.ids, SEGMENTS
    out, pullback = jax.vjp(
        lambda x: jaxops.gather_reduce(x, *operands[1:], reduce="var"), inputs.table
    )
    assert_close(out, reference.gather_reduce(*operands, reduce="var"))
    desired = reference.gather_reduce_gradient(*operands, inputs.segment_probe, reduce="var")
    assert_close(pullback(inputs.segment_probe)[0], desired[0])
