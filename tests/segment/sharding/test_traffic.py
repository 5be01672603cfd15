"""What runs on each of eight devices, and what passes between them."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding

import jaxops
from benchmarks.traffic import bytes_sent, collectives
from jaxops._sharding import partitioner
from tests.segment import catalogue, reference
from tests.segment.catalogue import BASIC, DISTINCT, EVERY_OP, Inputs, make_inputs, stack
from tests.segment.meshes import BY_ROWS, both_kinds, make_mesh, place

from .programs import PARTITIONED

pytestmark = pytest.mark.usefixtures("quick_compiles")
slow = pytest.mark.slow
NATIVE = {"implementation": "native"} if "native" in jaxops.available_implementations() else {}
some_or_all = pytest.mark.parametrize(
    "names", [BASIC, pytest.param(EVERY_OP, marks=slow)], ids=["basic", "every op"]
)


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def run(function, *arguments):
    program = jax.jit(function).lower(*arguments).compile()
    assert bool(re.search('custom_call_target="jaxops_', program.as_text())) == bool(NATIVE)
    return program(*arguments), program


def largest_sent(program):
    return max((size for _, size in collectives(program)), default=0)


@both_kinds
@some_or_all
def test_a_sharded_batch_sends_nothing(kind, names):
    batch, mesh = [make_inputs(seed) for seed in range(8)], make_mesh(kind, (8,))
    evaluate = jax.vmap(functools.partial(catalogue.evaluate, names, **NATIVE))
    results, program = run(evaluate, put(mesh, stack(batch), "d"))
    catalogue.assert_results(results, stack([catalogue.expected(names, one) for one in batch]))
    assert not collectives(program)


@slow
@both_kinds
def test_sharded_features_send_nothing(kind):
    # A product sums over features, and so does the gradient of a weight for each edge.
    names = tuple(n for n in EVERY_OP if n not in ("matmul", "chunked_dot", *catalogue.GATHERS))
    inputs, wide = make_inputs(width=8), P(None, "d")
    placed = place(inputs, make_mesh(kind, (8,)), Inputs(wide, wide, P(), P(), P(), wide, wide))
    results, program = run(functools.partial(catalogue.evaluate, names, **NATIVE), placed)
    catalogue.assert_results(results, catalogue.expected(names, inputs))
    assert not collectives(program)


@both_kinds
def test_sharded_rows_send_only_results_for_segments(kind, implementation):
    names, inputs = ("sum", "mean", "max", "softmax", "var"), make_inputs(rows=1024)
    inputs = inputs._replace(x=np.round(inputs.x))  # so that ties span devices
    placed = place(inputs, make_mesh(kind, (8,)))
    program = catalogue.compiled(names, implementation=implementation).lower(placed).compile()
    catalogue.assert_results(program(placed), catalogue.expected(names, inputs))
    assert largest_sent(program) == inputs.table.nbytes
    assert ('target="jaxops_' in program.as_text()) == (implementation == "native")


@slow
@pytest.mark.parametrize("seed", range(12))
def test_any_layout_gives_the_values_of_one_device(seed):
    rng = np.random.default_rng(seed)
    shape = [(2, 2, 2), (2, 4), (3, 2), (2, 3)][seed % 4]
    mesh = make_mesh(
        [AxisType.Auto, AxisType.Explicit][seed % 3 == 0], shape, tuple("abc"[: len(shape)])
    )
    inputs = make_inputs(seed, rows=48, segments=int(rng.choice([24, 240])), width=24)
    inputs = inputs._replace(x=np.round(inputs.x) + 0.5, table=np.round(inputs.table))
    inputs = inputs._replace(weights=np.sign(inputs.weights))

    def spec(array):
        names, places = rng.permutation(mesh.axis_names), rng.integers(0, array.ndim + 1, 3)
        on = [[str(n) for n, at in zip(names, places, strict=False) if at == i] for i in range(2)]
        return P(*(tuple(names) or None for names in on[: array.ndim]))

    ties = {"ties": ["split", "first", "all"][seed % 3]}
    others = tuple(map(str, rng.choice([*DISTINCT, "top_k", "to_dense", "first"], 5, False)))
    placed = place(inputs, mesh, map(spec, inputs))._replace(
        row_probe=inputs.row_probe, segment_probe=inputs.segment_probe
    )
    whole = NamedSharding(mesh, P())
    for names, options in [(("max", "gather_min"), ties), (others, {})]:
        results = catalogue.compiled(names, out_sharding=whole, **options)(
            placed._replace(**{n: put(mesh, getattr(inputs, n)) for n in Inputs._fields[-2:]})
        )
        catalogue.assert_results(results, catalogue.expected(names, inputs, **options))


@both_kinds
@pytest.mark.parametrize(
    "rows",
    [None, "d", pytest.param("t", marks=slow), pytest.param(("t", "d"), marks=slow)],
    ids=str,
)
@pytest.mark.parametrize("reduce", ["mean", pytest.param("max", marks=slow)])
def test_a_large_table_and_its_gradient_stay_where_they_are(kind, rows, reduce):
    mesh, rng = make_mesh(kind, (4, 2), ("d", "t")), np.random.default_rng(0)
    table = rng.standard_normal((80_000, 8), np.float32)
    tokens, probe = rng.integers(-1, 40, (32, 6), np.int32) * 2_001, table[:32]

    def bags(table, tokens):
        segments, out = jaxops.Segments.from_mask(tokens >= 0), NamedSharding(mesh, P("d"))
        return jaxops.gather_reduce(table, tokens, segments, reduce=reduce, out_sharding=out)

    def both(table, tokens, probe):
        out, pullback = jax.vjp(lambda table: bags(table, tokens), table)
        return out, *pullback(probe)

    placed = put(mesh, table, rows), put(mesh, tokens, "d"), put(mesh, probe, "d")
    (out, gradient), program = run(both, *placed)
    operands = table, tokens.ravel(), np.arange(32).repeat(6), 32
    catalogue.assert_close(out, reference.gather_reduce(*operands, reduce=reduce))
    desired = reference.gather_reduce_gradient(*operands, probe, reduce=reduce)[0]
    catalogue.assert_close(gradient, desired)
    assert gradient.sharding.is_equivalent_to(placed[0].sharding, 2)
    assert largest_sent(program) <= probe.nbytes
    assert program.memory_analysis().temp_size_in_bytes < table.nbytes / 80
    if rows is None:
        assert not collectives(jax.jit(bags).lower(*placed[:2]).compile())


@both_kinds
def test_a_graph_keeps_its_edges_and_moves_its_nodes(kind):
    mesh, inputs = make_mesh(kind, (8,)), make_inputs(rows=4096, segments=64)
    placed = place(inputs, mesh, Inputs(*[P("d")] * 7))
    options = {"out_sharding": NamedSharding(mesh, P("d"))}
    results, program = run(functools.partial(catalogue.evaluate, ["gather_sum"], **options), placed)
    catalogue.assert_results(results, catalogue.expected(["gather_sum"], inputs))
    assert largest_sent(program) == inputs.table.nbytes


@both_kinds
@some_or_all
def test_masked_rows_sharded_by_batch_send_nothing(kind, names):
    names = [name for name in names if name not in (*catalogue.PRODUCTS, *catalogue.GATHERS)]
    mesh, flat = make_mesh(kind, (8,)), make_inputs()
    mask = np.random.default_rng(0).random((8, 3)) < 0.7
    flat = flat._replace(ids=np.where(mask, np.arange(8)[:, None], -1).ravel().astype(np.int32))
    batched = flat._make(a.reshape(8, 3, *a.shape[1:]) if len(a) == 24 else a for a in flat)

    def evaluate(inputs):
        inputs = inputs._replace(ids=jaxops.Segments.from_mask(inputs.ids >= 0))
        return catalogue.evaluate(names, inputs, out_sharding=NamedSharding(mesh, P("d")), **NATIVE)

    results, program = run(evaluate, put(mesh, batched, "d"))
    desired = catalogue.expected(names, flat)
    results = jax.tree.map(lambda a, like: np.reshape(np.asarray(a), like.shape), results, desired)
    catalogue.assert_results(results, desired)
    assert not collectives(program)


@both_kinds
@pytest.mark.parametrize("rows", [None, "d"])
@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=slow), 2])
def test_matrices_are_never_sent(kind, rows, axis):
    mesh, rng = make_mesh(kind, (8,)), np.random.default_rng(0)
    x, matrices = (rng.standard_normal(s, np.float32) for s in [(16, 64), (8, 64, 128)])
    ids = rng.integers(-1, 8, 16, np.int32)
    placed = put(mesh, x, rows), put(mesh, matrices, *[None] * axis, "d"), put(mesh, ids, rows)
    out, program = run(functools.partial(jaxops.segment_matmul, **NATIVE), *placed)
    catalogue.assert_close(out, reference.matmul(x, matrices, np.zeros((16, 128)), ids)[0])
    assert largest_sent(program) < matrices[0].nbytes
    if (rows, axis) == (None, 2):
        assert out.sharding.spec == P(None, "d") and not collectives(program)


@both_kinds
@pytest.mark.parametrize("rows", [("a", "b"), ("b", "a")], ids=str)
def test_a_partly_manual_mesh(kind, rows):
    mesh, names = make_mesh(kind, (2, 2, 2), ("a", "m", "b")), ("mean", "argmax", "cumsum")
    halves = [make_inputs(seed, rows=256) for seed in range(2)]
    specs = Inputs(*(P(("m", *rows)) if spec else P("m") for spec in BY_ROWS))
    by_hand = {"in_specs": P("m")} if kind == AxisType.Auto else {}
    evaluate = functools.partial(catalogue.evaluate, names, **NATIVE)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(evaluate, out_specs=P("m"), axis_names={"m"}, **by_hand)
        results, _ = run(mapped, place(stack(halves, np.concatenate), mesh, specs))
    desired = stack([catalogue.expected(names, half) for half in halves], np.concatenate)
    catalogue.assert_results(results, desired)


def test_shardings_that_only_jit_knows():
    mesh, inputs = make_mesh(AxisType.Auto, (8,)), make_inputs(rows=1024)
    total = functools.partial(jaxops.segment_sum, num_segments=8, **NATIVE)
    program = jax.jit(total, in_shardings=NamedSharding(mesh, P("d")))
    catalogue.assert_close(
        program(inputs.x, inputs.ids), catalogue.expected(["sum"], inputs)["sum"][0]
    )
    assert largest_sent(program.lower(inputs.x, inputs.ids).compile()) == inputs.table.nbytes


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.int64, jnp.bfloat16, bool])
def test_other_dtypes(dtype):
    mesh, ids = make_mesh(AxisType.Auto, (8,)), np.arange(512, dtype=np.int32) % 7 - 1
    big = 2**40 if np.dtype(dtype).itemsize >= 8 else 0
    x = (np.arange(512) % 3 + big).astype(dtype)

    def ops(x, ids):
        best = jaxops.segment_max(x, ids, 8, fill_value=0)
        return jaxops.segment_sum(x, ids, 8), best, jaxops.segment_broadcast(x, ids[:8] * 70)

    with jax.enable_x64(True):
        results = jax.jit(ops)(*put(mesh, (x, ids), "d"))
    real = [x[ids == i] for i in range(6)]
    sums, peaks = ([f(rows.astype(complex)) for rows in real] + [0, 0] for f in (np.sum, np.max))
    looked_up = np.where(ids[:8] < 0, 0, x[ids[:8] * 70].astype(complex))
    for actual, desired in zip(results, (sums, peaks, looked_up), strict=True):
        np.testing.assert_array_equal(np.asarray(actual).astype(complex), desired)


def test_variance_keeps_its_digits_across_devices():
    steps, last_bit = np.arange(64) % 5, np.resize([1, -1, 0, 0, 0, 0, 0, 0], 64) * 2.0**77
    x = np.stack(
        [np.full(64, 0.1), 1e6 + steps, 1e30 * steps, 1e-30 * steps, 1.5 * 2**100 + last_bit], 1
    )
    placed = put(make_mesh(AxisType.Auto, (8,)), (np.float32(x), np.zeros(64, np.int32)), "d")
    std = jaxops.segment_std(*placed, 2)
    np.testing.assert_allclose(std, [[0, *x[:, 1:].std(0)], [0] * 5], rtol=1e-6)


def test_an_export_holds_no_native_call():
    inputs = make_inputs(rows=1024)
    placed = place(inputs, make_mesh(AxisType.Explicit, (8,)))[:]
    evaluate = jax.jit(lambda *arrays: catalogue.evaluate(BASIC, Inputs(*arrays)))
    exported = jax.export.export(evaluate)(*placed)
    assert "custom_call" not in exported.mlir_module()
    catalogue.assert_results(jax.jit(exported.call)(*placed), catalogue.expected(BASIC, inputs))


def test_without_the_private_name_xla_partitions_the_composition(monkeypatch):
    assert None not in (partitioner._CALLBACKS, partitioner._TO_XLA), "JAX has moved one"
    monkeypatch.setattr(partitioner, "_CALLBACKS", None)
    inputs = make_inputs(rows=1040)
    placed = place(inputs, make_mesh(AxisType.Auto, (8,)))
    program = jax.jit(functools.partial(catalogue.evaluate, BASIC)).lower(placed).compile()
    catalogue.assert_results(program(placed), catalogue.expected(BASIC, inputs))
    assert 'target="jaxops_' not in program.as_text()
    assert bytes_sent(program) < inputs.x.nbytes


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_compiler_that_calls_back_is_asked_to(platform):
    placed = place(make_inputs(), make_mesh(AxisType.Auto, (4,)))
    lowered = catalogue.compiled(PARTITIONED).trace(placed).lower(lowering_platforms=(platform,))
    assert ("CustomSPMDPartitioning" in lowered.as_text()) == (platform != "tpu")


@pytest.mark.parametrize("runtime", [jax.devices()[0].client.runtime_type, "proxy/pathways"])
def test_a_remote_compiler_is_not(runtime):
    module = types.SimpleNamespace(
        backend=types.SimpleNamespace(runtime_type=runtime),
        platforms=("cuda",),
        axis_context=mlir.ShardingContext(4),
        lowering_parameters=mlir.LoweringParameters(),
    )
    lowering = types.SimpleNamespace(module_context=module, avals_in=[], avals_out=[])
    assert partitioner.can_split(lowering) == (runtime != "proxy/pathways")


def test_an_array_marked_as_reduced_on_an_explicit_mesh():
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), explicit, devices=jax.devices("cpu"))):
        x = jax.device_put(np.arange(8, dtype=np.float32).reshape(2, 4), jax.P(reduced={"d"}))
        assert jaxops.segment_sum(x, [0, 0]).tolist() == [[4, 6, 8, 10]]
        assert jaxops.channel_shuffle(x, 2, "NC").tolist() == [[0, 2, 1, 3], [4, 6, 5, 7]]
