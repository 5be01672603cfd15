"""Automatic meshes, explicit meshes and `shard_map`, on four CPU devices."""

import contextlib
import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.segment import catalogue, reference
from tests.segment.catalogue import BASIC, DISTINCT, PER_ROW, Inputs, make_inputs, stack
from tests.segment.meshes import BY_ROWS, both_kinds, make_mesh, place

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]

# A sort has to see all the rows, and so does a shift, whose segment may go on at any device.
LOCAL = tuple(
    name for name in (*DISTINCT, "count", "pool_min") if name not in ("quantile", "shift")
)
FEW, MANY = 28, 4 * 2_053


def check_sharded(names, inputs, mesh, specs=BY_ROWS, **options):
    """Checks values and gradients, and returns them with the partitioned program's text."""
    placed = place(inputs, mesh, specs)
    program = catalogue.compiled(names, **options).lower(placed).compile()
    results = program(placed)
    catalogue.assert_results(results, catalogue.expected(names, inputs))
    return results, program.as_text()


def assert_rows_stay_put(text, rows):
    """No device holds an array with all the rows, however it came by them."""
    assert not re.findall(rf"\w+\[(?:\d+,)*{rows}(?:,\d+)*\]", text)
    assert "all-to-all" not in text


@pytest.mark.parametrize(
    "kind, ambient, names, rows",
    [
        (AxisType.Auto, False, BASIC, FEW),
        (AxisType.Auto, True, LOCAL, MANY),
        (AxisType.Explicit, True, BASIC, FEW),
        (AxisType.Explicit, False, (*LOCAL, "top_k", "last"), MANY),
    ],
    ids=["auto, few rows", "auto, set_mesh", "explicit, set_mesh, few rows", "explicit"],
)
def test_sharded_rows_are_never_gathered(kind, ambient, names, rows):
    mesh, inputs = make_mesh(kind), make_inputs(rows=rows)
    # Near 1, so that long products stay in range, and on a grid, so that ties span devices.
    inputs = inputs._replace(x=1 + np.round(inputs.x) / 16)
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        results, text = check_sharded(names, inputs, mesh)
    assert "all-gather" not in text
    assert_rows_stay_put(text, rows)
    for array in jax.tree.leaves(results):
        assert len(array) != rows or array.addressable_shards[0].data.shape[0] == rows // 4


@both_kinds
def test_results_that_depend_on_row_order(kind):
    mesh, inputs = make_mesh(kind), make_inputs()
    inputs = inputs._replace(x=np.sign(inputs.x), table=np.sign(inputs.table))
    inputs = inputs._replace(weights=np.sign(inputs.weights))
    placed = place(inputs, mesh)
    for names, options in [
        (("cumsum", "shift", "argmin", "rank", "median", "to_dense", "from_dense"), {}),
        (("max", "gather_min"), {"ties": "first"}),
    ]:
        results = catalogue.compiled(names, **options)(placed)
        catalogue.assert_results(results, catalogue.expected(names, inputs, **options))


@both_kinds
def test_nan_and_infinity_cross_devices(kind):
    inputs = make_inputs()._replace(ids=np.arange(24, dtype=np.int32) % 6)
    # Segment i has its NaN on device i.
    inputs.x[[0, 7, 14, 21]], inputs.x[4::6] = np.nan, -np.inf
    check_sharded(("sum", "max", "pool_min", "argmax"), inputs, make_mesh(kind))


@both_kinds
def test_rows_and_features_on_a_two_dimensional_mesh(kind):
    mesh = make_mesh(kind, (2, 2), ("d", "f"))
    rows, table = P("d", "f"), P(None, "f")
    specs = Inputs(rows, table, P("d"), P("d"), P("d"), rows, table)
    _, text = check_sharded(BASIC, make_inputs(rows=FEW, width=6), mesh, specs)
    assert "all-gather" not in text


@both_kinds
def test_replicated_ids_with_sharded_rows(kind):
    specs = BY_ROWS._replace(ids=P())
    _, text = check_sharded(("mean", "max", "softmax"), make_inputs(), make_mesh(kind), specs)
    assert "all-gather" not in text


@both_kinds
def test_deterministic_on_sharded_rows(kind):
    check_sharded(("sum", "gather_sum"), make_inputs(), make_mesh(kind), deterministic=True)


@pytest.mark.parametrize("ambient", [True, False], ids=["PartitionSpec", "NamedSharding"])
def test_out_sharding(ambient):
    mesh = make_mesh(AxisType.Explicit)
    names, inputs = (*BASIC, "argmax", "count", "pool_mean"), make_inputs(rows=FEW)
    wanted = NamedSharding(mesh, P("d"))
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        specs = BY_ROWS._replace(segment_probe=P("d"))
        options = {"out_sharding": P("d") if ambient else wanted}
        results, text = check_sharded(names, inputs, mesh, specs, **options)
    assert_rows_stay_put(text, FEW)
    for name, (out, *_) in results.items():
        assert out.sharding.is_equivalent_to(wanted, out.ndim), name


def test_out_sharding_is_honoured_by_every_op():
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        inputs = place(make_inputs(), mesh)
        for name in catalogue.EVERY_OP:
            spec = P(None) if name in PER_ROW else P("d")
            function = functools.partial(catalogue.call, name, out_sharding=spec)
            assert jax.jit(function).eval_shape(inputs).sharding.spec[0] == spec[0], name


@both_kinds
def test_an_eager_call_with_a_segment_across_two_devices(kind):
    rows = NamedSharding(make_mesh(kind, (2,)), P("d"))
    x = jax.device_put(np.arange(1, 9, dtype=np.float32), rows)
    ids = jax.device_put(np.int32([0, 0, 0, 1, 1, 1, 2, 2]), rows)
    np.testing.assert_array_equal(jaxops.segment_pool(x, ids), [6, 15, 15])


@pytest.mark.parametrize(
    "names, replicated",
    [
        ((*BASIC, "to_dense"), ()),
        (DISTINCT, ("x", "table", "weights")),
        (("mean", "max", "top_k", "gather_max"), ("ids", "sources", "table")),
    ],
    ids=["all per device", "replicated data", "replicated ids"],
)
def test_shard_map(names, replicated, implementation):
    """The gradient of a replicated operand is the sum over the devices."""
    shared = {field: getattr(make_inputs(), field) for field in replicated}
    devices = [make_inputs(seed)._replace(**shared) for seed in range(4)]
    specs = Inputs(*(P() if field in replicated else P("d") for field in Inputs._fields))
    mesh = make_mesh(AxisType.Auto)
    evaluate = functools.partial(catalogue.evaluate, names, implementation=implementation)
    program = jax.jit(jax.shard_map(evaluate, mesh=mesh, in_specs=(specs,), out_specs=P("d")))
    placed = place(stack(devices, np.concatenate)._replace(**shared), mesh, specs)

    desired = {}
    for name, (out, *gradients) in stack([catalogue.expected(names, d) for d in devices]).items():
        for gradient, field in zip(gradients, catalogue.operand_names(name), strict=True):
            if field in replicated:
                gradient[:] = gradient.sum(axis=0)
        desired[name] = tuple(np.concatenate(array) for array in (out, *gradients))
    catalogue.assert_results(program(placed), desired)
    assert ("@jaxops_" in program.lower(placed).as_text()) == (implementation == "native")


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradient_of_a_shard_map_that_splits_the_edges(check_vma, implementation):
    mesh, inputs = make_mesh(AxisType.Explicit), make_inputs()

    @jax.shard_map(mesh=mesh, in_specs=(BY_ROWS,), out_specs=P(), check_vma=check_vma)
    def total(inputs):
        part = catalogue.call("gather_sum", inputs, implementation=implementation)
        return jax.lax.psum(part, "d")

    @jax.jit
    def results(inputs):
        def function(table, weights):
            return total(inputs._replace(table=table, weights=weights))

        out, pullback = jax.vjp(function, inputs.table, inputs.weights)
        return {"gather_sum": (out, *pullback(inputs.segment_probe))}

    desired = catalogue.expected(["gather_sum"], inputs)
    catalogue.assert_results(results(place(inputs, mesh)), desired)


@pytest.mark.parametrize("lengths", [[3, 5], [3, 1, 4]], ids=str)
def test_segments_can_be_split_over_devices_like_ids(lengths):
    @jax.shard_map(mesh=make_mesh(AxisType.Auto), in_specs=P("d"), out_specs=P())
    def count(segments):
        return jax.lax.psum(jaxops.segment_count(segments), "d")

    assert jax.jit(count)(jaxops.Segments.from_lengths(np.int32(lengths))).tolist() == lengths


@pytest.mark.parametrize(
    "constructor, desired",
    [
        (jaxops.Segments.from_lengths, [0, 1, 2, 5]),
        (jaxops.Segments.from_starts, [1, 1, 3, 3]),
        (jaxops.Segments.from_offsets, [1, 1, 3]),
    ],
)
def test_segments_from_sharded_boundaries(constructor, desired):
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        boundaries = jax.device_put(np.int32([0, 1, 2, 5]), P("d"))
        counts = jax.jit(lambda array: jaxops.segment_count(constructor(array, 8)))(boundaries)
    assert counts.tolist() == desired


@pytest.mark.parametrize(
    "constructor, boundary", [(jaxops.Segments.from_lengths, 3), (jaxops.Segments.from_starts, 0)]
)
def test_vmap_over_a_sharded_batch_of_segments(constructor, boundary):
    def total(x, boundaries):
        return jaxops.segment_sum(x, constructor(boundaries, 3))

    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    boundaries = np.full((4, 1), boundary, np.int32)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        out = jax.jit(jax.vmap(total))(*jax.device_put((x, boundaries), P("d")))
    np.testing.assert_array_equal(out, [[3], [12], [21], [30]])


@pytest.mark.parametrize("name", ["sum", "pool_sum", "gather_sum"])
def test_an_unreduced_sum_is_each_devices_own(name):
    mesh, inputs = make_mesh(AxisType.Explicit), make_inputs()

    def total(inputs):
        return catalogue.call(name, inputs, out_sharding=P(unreduced={"d"}))

    def reduced(function):
        return lambda *operands: jax.reshard(function(*operands), P())

    with jax.set_mesh(mesh):
        placed = place(inputs, mesh)
        parts = jax.jit(total)(placed)
        results = catalogue.compiled((name,), wrap=reduced, out_sharding=P(unreduced={"d"}))(placed)
    catalogue.assert_results(results, catalogue.expected([name], inputs))
    for device, shard in enumerate(parts.addressable_shards):
        own = inputs._replace(ids=np.where(np.arange(24) // 6 == device, inputs.ids, -1))
        catalogue.assert_close(shard.data, catalogue.expected([name], own)[name][0])


def test_what_is_not_a_sum_cannot_be_unreduced():
    mesh, unreduced = make_mesh(AxisType.Explicit), P(unreduced={"d"})
    others = [(name, {}) for name in catalogue.EVERY_OP if not re.search(r"\bsum|_sum", name)]
    with jax.set_mesh(mesh):
        inputs = place(make_inputs(), mesh)
        for name, options in [*others, ("pool_sum", {"fill_value": 1})]:
            with pytest.raises(ValueError, match=r"unreduced.*add up"):
                jax.eval_shape(
                    functools.partial(catalogue.call, name, out_sharding=unreduced, **options),
                    inputs,
                )
        with pytest.raises(ValueError, match=r"unreduced.*not sharded"):
            catalogue.call("sum", make_inputs(), out_sharding=unreduced)


def test_gradients_through_a_partly_manual_mesh():
    mesh, inputs = make_mesh(AxisType.Explicit, (2, 2), ("d", "f")), make_inputs(width=4)

    def loss(x, ids, name):
        def local(x, ids):
            return catalogue.call(name, inputs._replace(x=x, ids=ids))

        return (
            jax.shard_map(local, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})(x, ids) ** 2
        ).sum()

    names, halves = ("mean", "softmax"), (slice(12), slice(12, None))
    with jax.set_mesh(mesh):
        x, ids = jax.device_put((inputs.x, inputs.ids), (P("d", "f"), P("d")))
        results = jax.jit(lambda x, ids: [jax.grad(loss)(x, ids, name) for name in names])(x, ids)
    for name, gradient in zip(names, results, strict=True):
        for half in halves:
            operands = name, inputs.x[half], inputs.ids[half], catalogue.SEGMENTS
            desired = reference.gradient(*operands, 2 * reference.value(*operands))
            catalogue.assert_close(np.asarray(gradient)[half], desired)


def test_numpy_operands_beside_a_sharded_batch_of_ids():
    inputs, batch = make_inputs(), [make_inputs(seed).ids for seed in range(4)]

    def evaluate(inputs, ids):
        return catalogue.evaluate(("max", "gather_sum"), inputs._replace(ids=ids))

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        results = jax.jit(jax.vmap(evaluate, (None, 0)))(
            inputs, jax.device_put(np.stack(batch), P("d"))
        )
    desired = [catalogue.expected(results, inputs._replace(ids=ids)) for ids in batch]
    catalogue.assert_results(results, stack(desired))
