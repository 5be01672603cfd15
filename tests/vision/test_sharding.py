"""The vision ops on four devices."""

import contextlib
import math
import re

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._vision.platforms import Platform
from tests.vision import reference
from tests.vision.catalogue import SHAPE, aimed, every_op, one_of_each
from tests.vision.reference import COLLECTIVES, assert_same_bits, make_mesh, normal

pytestmark = pytest.mark.slow

X, Y = normal((2, *SHAPE))


def check(op, call, mesh, spec):
    """Compares values and gradients, and returns their shardings and the collectives used."""

    def both(x, cotangent):
        out, pullback = jax.vjp(call, x)
        return out, *pullback(cotangent)

    with jax.set_mesh(mesh):
        arguments = jax.device_put((X, Y), NamedSharding(mesh, spec))
        compiled = jax.jit(both).lower(*arguments).compile()
        results = compiled(*arguments)
    chex.assert_trees_all_equal(jax.device_get(results), (op.expected(X), op.transposed(Y)))
    kept = all(result.sharding.is_equivalent_to(arguments[0].sharding, 4) for result in results)
    return kept, re.findall(COLLECTIVES, compiled.as_text())


@every_op
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_whole_clips_on_each_device_communicate_nothing(op, kind):
    assert check(op, op.call, make_mesh(data=kind), P("data")) == (True, [])


@one_of_each
def test_shard_map_communicates_nothing(op):
    call = jax.shard_map(op.call, in_specs=P("data"), out_specs=P("data"))
    assert check(op, call, make_mesh(data=AxisType.Auto), P("data")) == (True, [])


@one_of_each
def test_a_mesh_that_is_partly_manual_and_partly_explicit(op):
    mesh = make_mesh(data=AxisType.Explicit, rows=AxisType.Explicit)
    call = jax.shard_map(op.call, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    kept, _ = check(op, call, mesh, P("data", None, "rows"))
    assert kept


@every_op
def test_channels_and_time_may_be_sharded(op):
    mesh = make_mesh(one=AxisType.Explicit, other=AxisType.Explicit)
    kept, _ = check(op, op.call, mesh, P(None, "one", None, "other"))
    assert kept


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_clip_may_span_devices_with_no_mesh_set(kind):
    x = jax.device_put(X, NamedSharding(make_mesh(data=kind), P("data")))
    expected = reference.shift(X, 8, [-1] * 3 + [1] * 3, 0, 1)
    assert_same_bits(jaxops.temporal_shift(x, 8), expected)


def test_the_transpose_of_a_clip_that_spans_devices():
    y = jax.device_put(Y, NamedSharding(make_mesh(data=AxisType.Auto), P("data")))
    transpose = jax.jit(jax.linear_transpose(lambda x: jaxops.temporal_shift(x, 8), X))
    np.testing.assert_array_equal(*transpose(y), reference.shift(Y, 8, [1] * 3 + [-1] * 3, 0, 1))


def test_a_replicated_clip_whose_result_spans_devices():
    mesh, x = make_mesh(time=AxisType.Auto), normal((8, 4))
    shardings = NamedSharding(mesh, P()), NamedSharding(mesh, P("time"))
    call = jax.jit(
        lambda x: jaxops.temporal_shift(x, None, 1, "TC", causal=True),
        in_shardings=shardings[0],
        out_shardings=shardings[1],
    )
    assert_same_bits(call(x), reference.shift(x, 8, [-1] * 4, 0, 1))


@pytest.mark.parametrize(
    ("kind", "given_by", "data_format", "target"),
    [
        (AxisType.Auto, "mesh", "NHWC", None),
        (AxisType.Auto, "operand", "NTWC", None),
        (AxisType.Auto, "in_shardings", "NHWC", None),
        (AxisType.Auto, "mesh", "NCHW", None),
        (AxisType.Auto, "mesh", "NHWC", Platform.ACCELERATOR),
        (AxisType.Explicit, "mesh", "NHWC", None),
        (AxisType.Explicit, "operand", "NTWC", None),
    ],
)
def test_a_clip_that_spans_devices_sends_one_frame_of_each_fold(
    kind, given_by, data_format, target
):
    def shift(x):
        return jaxops.temporal_shift(x, 8, 0.25, data_format)

    def both(x, cotangent):
        out, pullback = jax.vjp(aimed(shift, target) if target else shift, x)
        return out, *pullback(cotangent)

    time, channel = max(data_format.find("T"), 0), data_format.index("C")
    arrays = x, y = X.swapaxes(0, time), Y.swapaxes(0, time)
    mesh = make_mesh(time=kind)
    sharding = NamedSharding(mesh, P(*[None] * time, "time"))
    options = {"in_shardings": sharding} if given_by == "in_shardings" else {}
    arrays = arrays if options else jax.device_put(arrays, sharding)
    with jax.set_mesh(mesh) if given_by == "mesh" else contextlib.nullcontext():
        compiled = jax.jit(both, **options).lower(*arrays).compile()
        out, gradient = compiled(*arrays)
    assert_same_bits(out, reference.shift(x, 8, [-1] * 3 + [1] * 3, time, channel))
    assert_same_bits(gradient, reference.shift(y, 8, [1] * 3 + [-1] * 3, time, channel))
    sent = re.findall(rf"= (.*?) ({COLLECTIVES})[-a-z]*\(", compiled.as_text())
    assert {name for _, name in sent} == {"collective-permute"}
    shapes = [shape for types, _ in sent for shape in re.findall(r"f32\[([\d,]+)\]", types)]
    one_frame_of_a_fold = x.size // 8 // 4
    assert [math.prod(map(int, s.split(","))) for s in shapes] == [one_frame_of_a_fold] * 4


@every_op
@pytest.mark.parametrize("spec", [P("data"), P("data", None, "rows")], ids=["rows", "split_rows"])
def test_grad_of_a_partly_manual_shard_map(op, spec):
    call = jax.shard_map(op.call, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    with jax.set_mesh(make_mesh(data=AxisType.Explicit, rows=AxisType.Explicit)):
        gradient = jax.jit(jax.grad(lambda x, y: (call(x) * y).sum()))
        np.testing.assert_array_equal(gradient(*jax.device_put((X, Y), spec)), op.transposed(Y))


@every_op
def test_numpy_operands_under_vmap_of_grad_on_an_explicit_mesh(op):
    def loss(x, scale):
        return (op.call(scale * x) * Y).sum() + op.call(X).sum()

    scales = np.array([1, 2, 4, 8], np.float32)
    with jax.set_mesh(make_mesh(data=AxisType.Explicit)):
        mapped = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))
        gradients = mapped(X, jax.device_put(scales, P("data")))
    np.testing.assert_array_equal(gradients, [scale * op.transposed(Y) for scale in scales])


@every_op
def test_forward_mode_and_transposition_under_vmap_on_an_explicit_mesh(op):
    def both(x):
        return jax.jvp(op.call, (x,), (x,))[1], jax.linear_transpose(op.call, x)(x)[0]

    with jax.set_mesh(make_mesh(batch=AxisType.Explicit, data=AxisType.Explicit)):
        results = jax.jit(jax.vmap(both))(jax.device_put(np.stack([X, Y]), P("batch", "data")))
    expected = tuple(np.stack([f(X), f(Y)]) for f in (op.expected, op.transposed))
    chex.assert_trees_all_equal(jax.device_get(results), expected)


@pytest.mark.parametrize("manual", [False, True])
def test_a_stream_of_sharded_rows_with_resets(manual):
    def stream(clip, resets):
        def step(cache, inputs):
            frame, reset = inputs
            return jaxops.temporal_shift_step(frame, cache, data_format="NC", reset=reset)[::-1]

        cache = jaxops.init_shift_cache(clip[0], data_format="NC")
        return jax.lax.scan(step, cache, (clip, resets))[1]

    mesh, rows = make_mesh(data=AxisType.Explicit), P(None, "data")
    clip, resets = normal((4, 4, 4)), np.tile([[True], [False]], (2, 4))
    call = jax.shard_map(stream, in_specs=rows, out_specs=rows) if manual else stream
    with jax.set_mesh(mesh):
        arguments = jax.device_put((clip, resets), rows)
        compiled = jax.jit(call).lower(*arguments).compile()
        assert_same_bits(compiled(*arguments), reference.shift(clip, 2, [-1], 0, 2))
    assert not re.findall(COLLECTIVES, compiled.as_text())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_replicated_cache_gets_the_gradient_of_every_device(kind):
    def step(frame, cache):
        return jaxops.temporal_shift_step(frame, cache, data_format="NC", reset=False)[0]

    with jax.set_mesh(make_mesh(data=kind)):
        frame = jax.device_put(np.ones((4, 4), np.float32), P("data"))
        call = jax.shard_map(step, in_specs=(P("data"), P()), out_specs=P("data"))
        gradient = jax.jit(jax.grad(lambda cache: call(frame, cache).sum()))
        assert gradient(np.ones((1, 1), np.float32)).tolist() == [[4]]


def test_a_sharded_frame_takes_an_unsharded_cache_and_resets():
    frame, cache = normal((4, 4)), np.full((4, 1), 7, np.float32)
    reset = np.array([True, False, False, True])
    sharded = jax.device_put(frame, NamedSharding(make_mesh(data=AxisType.Explicit), P("data")))
    out, _ = jaxops.temporal_shift_step(sharded, cache, data_format="NC", reset=reset)
    np.testing.assert_array_equal(out, np.column_stack([[0, 7, 7, 0], frame[:, 1:]]))
