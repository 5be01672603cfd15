"""Programs that XLA's own partitioner splits: those for several TPU chips, and exports."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from benchmarks import hlo, plain, traffic
from jaxops._backends.xla import tuning
from tests.segment import catalogue
from tests.segment.catalogue import EVERY_OP, Inputs, make_inputs, stack
from tests.segment.meshes import BY_ROWS, both_kinds, make_mesh, place

from .programs import PROGRAMS, traced

pytestmark = pytest.mark.usefixtures("quick_compiles")
slow = pytest.mark.slow
SHARDED = Inputs(*[P("d")] * 7)
BY_FEATURES = Inputs(*[P(None, "d")] * 7)._replace(weights=P(), ids=P(), sources=P())


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_the_overflow_check_calls_back_from_four_tpu_chips(name):
    mesh = AbstractMesh((4,), ("d",), (AxisType.Auto,))
    text = traced(name, mesh).lower(lowering_platforms=("tpu",)).as_text()
    assert "num_partitions = 4" in text
    assert "custom_call" not in text
    assert ("stablehlo.send" in text) == (name == "overflow")


def split_by_xla(function, *arguments, platform="tpu", **shardings):
    """Exports the program for that platform, and compiles it for CPU devices."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(
        jax.jit(function, **shardings), platforms=[platform], disabled_checks=anywhere
    )
    return jax.jit(export(*arguments).call, **shardings).lower(*arguments).compile()


def collectives_in_loops(program):
    module = hlo.Module(program.as_text())
    callees = {"while": "body", "call": "to_apply", "conditional": "branch_computations"}

    def within(step):
        bodies = module.called(step, callees[step.op]) if step.op in callees else []
        return [op for body in bodies for own in body for op in (own.op, *within(own))]

    loops = [step for body in module.computations.values() for step in body if step.op == "while"]
    return [op for loop in loops for op in within(loop) if op in traffic.COLLECTIVES]


@pytest.fixture
def short_chunks(monkeypatch):
    """Makes a call of a few hundred edges loop."""
    monkeypatch.setattr(tuning, "ACCELERATOR_CHUNK", 32)
    monkeypatch.setattr(tuning, "CPU_CHUNK", 32)


CUT = ("mean", "argmax", "std", "softmax", "gather_sum", "gather_max", "dot", "matmul")
OTHERS = tuple(name for name in EVERY_OP if name not in (*CUT, *catalogue.CHUNKED))


@pytest.mark.parametrize(
    ("names", "kind", "platform", "options"),
    [
        (CUT, AxisType.Auto, "tpu", {}),
        pytest.param(OTHERS, AxisType.Auto, "tpu", {}, marks=slow),
        pytest.param(CUT, AxisType.Explicit, "cuda", {}, marks=slow),
        pytest.param(CUT, AxisType.Auto, "cpu", {"deterministic": True}, marks=slow),
        pytest.param(("max", "gather_min"), AxisType.Auto, "tpu", {"ties": "first"}, marks=slow),
    ],
)
def test_parts_give_the_values_of_one_device(names, kind, platform, options, short_chunks):
    inputs = make_inputs(rows=252, width=4)  # which 8 parts do not divide
    inputs = inputs._replace(table=np.round(inputs.table), weights=np.sign(inputs.weights))
    placed = place(inputs, make_mesh(kind, (4, 2), ("d", "t")))[:]

    def evaluate(*arrays):
        return catalogue.evaluate(names, Inputs(*arrays), **options)

    results = split_by_xla(evaluate, *placed, platform=platform)(*placed)
    ties = {key: value for key, value in options.items() if key == "ties"}
    catalogue.assert_results(results, catalogue.expected(names, inputs, **ties))


@pytest.mark.slow
@pytest.mark.parametrize("batch", [8, pytest.param(4, marks=slow)])
@pytest.mark.parametrize("table", [0, None], ids=["own tables", "one table"])
def test_a_sharded_batch_sends_only_the_gradient_of_a_shared_table(batch, table, short_chunks):
    names, mesh = (
        ("gather_mean", "dot", "matmul"),
        make_mesh(AxisType.Auto, (batch, 8 // batch), ("d", "t")),
    )
    entries = [make_inputs(seed, rows=96) for seed in range(batch)]
    if table is None:
        entries = [entry._replace(table=entries[0].table) for entry in entries]
    axes = Inputs(*[0] * 7)._replace(table=table)
    inputs = stack(entries) if table == 0 else stack(entries)._replace(table=entries[0].table)
    placed = place(inputs, mesh, [P() if axis is None else P("d") for axis in axes])[:]

    def evaluate(*arrays):
        inputs, results = Inputs(*arrays), {}
        for name in names:

            def op(table, name=name):
                return jax.vmap(functools.partial(catalogue.call, name), (axes,))(
                    inputs._replace(table=table)
                )

            out, pullback = jax.vjp(op, inputs.table)
            results[name] = out, *pullback(catalogue.cotangent(name, inputs))
        return results

    program = split_by_xla(evaluate, *placed)
    desired = stack([catalogue.expected(names, entry) for entry in entries])
    for name, (out, *gradients) in desired.items():
        gradient = gradients[catalogue.operand_names(name).index("table")]
        desired[name] = out, gradient.sum(0) if table is None else gradient
    catalogue.assert_results(program(*placed), desired)
    assert not collectives_in_loops(program)
    assert {kind for kind, _ in traffic.collectives(program)} <= (
        {"all-reduce"} if table is None else set()
    )


@slow
def test_a_sharded_batch_sends_nothing_in_any_op():
    names = tuple(name for name in EVERY_OP if name not in catalogue.CHUNKED)
    batch = stack([make_inputs(seed, rows=128) for seed in range(8)])
    placed = place(batch, make_mesh(AxisType.Auto, (8,)), SHARDED)[:]
    evaluate = jax.vmap(lambda *arrays: catalogue.evaluate(names, Inputs(*arrays)))
    assert not traffic.collectives(split_by_xla(evaluate, *placed))


def stock(name, inputs):
    """The op as a user of `jax.ops` writes it."""
    x, table, weights, ids, sources, *_ = inputs
    grouping, messages = (ids, len(table)), weights[:, None] * table[sources]
    return {
        "sum": lambda: jax.ops.segment_sum(x, *grouping),
        "max": lambda: jax.ops.segment_max(x, *grouping),
        "var": lambda: plain.mean((x - plain.mean(x, *grouping)[ids]) ** 2, *grouping),
        "softmax": lambda: plain.softmax(x, *grouping),
        "gather_sum": lambda: jax.ops.segment_sum(messages, *grouping),
        "gather_max": lambda: jax.ops.segment_max(messages, *grouping),
    }[name]()


def both_programs(name, rows, segments, specs, platform="tpu", width=32):
    """Ours and plain JAX's, for the value and gradients on 8 devices, from the shapes alone."""
    mesh = make_mesh(AxisType.Auto, (8,))
    shardings = Inputs(*(NamedSharding(mesh, spec) for spec in specs))
    small = make_inputs(rows=2, segments=1, width=width)
    types = [
        jax.ShapeDtypeStruct((rows if len(a) == 2 else segments, *a.shape[1:]), a.dtype)
        for a in small
    ]

    def program(op):
        def both_passes(*arrays):
            inputs, fields = Inputs(*arrays), catalogue.operand_names(name)
            moving = {field: getattr(inputs, field) for field in fields}
            out, pullback = jax.vjp(lambda own: op(name, inputs._replace(**own)), moving)
            return out, *pullback(catalogue.cotangent(name, inputs))

        out = catalogue.cotangent(name, shardings)
        outs = out, {field: getattr(shardings, field) for field in catalogue.operand_names(name)}
        options = {"in_shardings": shardings[:], "out_shardings": outs}
        placed = (a.update(sharding=s) for a, s in zip(types, shardings, strict=True))
        return split_by_xla(both_passes, *placed, platform=platform, **options)

    return program(catalogue.call), program(stock)


@pytest.mark.slow
def test_a_graph_sends_its_tables_once_and_holds_no_row_for_each_edge():
    ours, theirs = both_programs("gather_sum", 2**24, 2**15, SHARDED)
    assert " while(" in ours.as_text() and not collectives_in_loops(ours)
    assert traffic.bytes_sent(ours) <= 1.01 * traffic.bytes_sent(theirs)
    assert ours.memory_analysis().temp_size_in_bytes < 2**24 * 32 * 4 / 8 / 2


@slow
@pytest.mark.parametrize(
    ("segments", "platform", "specs"),
    [
        (2**12, "cuda", SHARDED),
        (2**19, "tpu", SHARDED),
        (2**21, "tpu", SHARDED),
        (2**12, "tpu", BY_FEATURES),
    ],
    ids=["long segments", "short segments", "too short to cut", "features"],
)
@pytest.mark.parametrize("name", ["sum", "max", "var", "softmax", "gather_sum", "gather_max"])
def test_at_most_half_as_much_again_is_sent_as_by_plain_jax(name, segments, platform, specs):
    ours, theirs = both_programs(name, 2**22, segments, specs, platform)
    assert traffic.bytes_sent(ours) <= 1.5 * traffic.bytes_sent(theirs)


@pytest.mark.parametrize("segments", [4, pytest.param(8, marks=slow), pytest.param(64, marks=slow)])
def test_experts_run_in_parts_or_with_no_loop(segments):
    inputs = make_inputs(rows=128, segments=segments, width=48)
    placed = place(inputs, make_mesh(AxisType.Auto, (8,)))[:]

    def evaluate(*arrays):
        return catalogue.evaluate(["matmul"], Inputs(*arrays))

    program = split_by_xla(evaluate, *placed, platform="cpu")
    catalogue.assert_results(program(*placed), catalogue.expected(["matmul"], inputs))
    assert not collectives_in_loops(program)


def test_shardings_that_only_jit_knows(short_chunks):
    names, inputs = ("max", "gather_sum"), make_inputs(rows=256)
    rows = NamedSharding(make_mesh(AxisType.Auto, (8,)), P("d"))
    program = split_by_xla(
        lambda *arrays: catalogue.evaluate(names, Inputs(*arrays)), *inputs, in_shardings=rows
    )
    catalogue.assert_results(program(*inputs), catalogue.expected(names, inputs))
    assert not collectives_in_loops(program)


@both_kinds
def test_a_partly_manual_mesh(kind):
    mesh, names = make_mesh(kind, (2, 4), ("m", "d")), ("max", "gather_sum")
    halves = [make_inputs(seed, rows=128) for seed in range(2)]
    specs = Inputs(*(P(("m", "d")) if spec else P("m") for spec in BY_ROWS))
    by_hand = {"in_specs": P("m")} if kind == AxisType.Auto else {}
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(
            lambda *arrays: catalogue.evaluate(names, Inputs(*arrays)),
            out_specs=P("m"),
            axis_names={"m"},
            **by_hand,
        )
        placed = place(stack(halves, np.concatenate), mesh, specs)[:]
        results = split_by_xla(mapped, *placed)(*placed)
    desired = stack([catalogue.expected(names, half) for half in halves], np.concatenate)
    catalogue.assert_results(results, desired)
