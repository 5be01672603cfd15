"""Running sums: padding within runs, and `decay`."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import Segments
from tests.segment import reference
from tests.segment.catalogue import SEGMENTS, assert_close, make_inputs
from tests.segment.meshes import make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_padding_within_sorted_runs(backend):
    ids = np.repeat(np.arange(4, dtype=np.int32), 25)
    ids[[0, 1, 24, 25, 30, 31, 32, 99]] = [-1, 4, -1, 4, 4, -1, -1, 4]
    x = np.where((ids >= 0) & (ids < 4), np.cos(np.arange(100)), np.nan).astype(np.float32)
    for op, options in [("cumsum", {}), ("decayed", {"decay": 0.5, "reverse": True})]:
        sums = jaxops.segment_cumsum(x, Segments(ids, 4, True), **options, **backend)
        assert_close(sums, reference.value(op, x, ids, 4, **options))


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
