"""Message passing on a partitioned graph, against indexing and `jax.ops` on one device."""

import collections
import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from benchmarks import graphs, hlo, traffic

from .cases import CASES, MIXED, Case, both_kinds, make_mesh, noise

pytestmark = pytest.mark.usefixtures("quick_compiles")
TOLERANCES = {jnp.bfloat16: 2e-2, np.float32: 1e-5, np.float64: 1e-12}


def message(source, target, edge):
    return jnp.sin(source["x"] - target) * jnp.where(source["odd"], edge, 1)[:, None]


def in_parts(op, axis, graph, x, w, **options):
    edges = graph.sources, graph.targets
    table = graph.with_halo({"x": x, "odd": graph.node_ids % 2 == 1}, axis, **options)
    if op == "gather_map_reduce":
        data = {"source_data": table, "target_data": x, "edge_data": w}
        return jaxops.gather_map_reduce(message, *edges, **data, **options)
    if op == "attention":
        scores = jaxops.gather_dot(table["x"], graph.sources, x, graph.targets, **options)
        w = jaxops.segment_softmax(scores + w, graph.targets, **options)
    return jaxops.gather_reduce(table["x"], *edges, weights=w, **options)


def on_one_device(op, case, x, w):
    real = np.all([(ids >= 0) & (ids < len(x)) for ids in case[:2]], axis=0)
    sources, targets, w = case.sources[real], case.targets[real], w[real]
    if op == "attention":
        powers = jnp.exp((x[sources] * x[targets]).sum(1) + w)
        w = powers / jax.ops.segment_sum(powers, targets, len(x))[targets]
    messages = x[sources] * w[:, None]
    if op == "gather_map_reduce":
        messages = message({"x": x[sources], "odd": sources % 2 == 1}, x[targets], w)
    return jax.ops.segment_sum(messages, targets, len(x))


def derivatives(f, *inputs):
    """The value, the gradient, and the gradient's own derivatives in both modes."""
    gradient = jax.grad(lambda inputs: jnp.sin(f(*inputs)).sum())
    second = jax.grad(lambda inputs: sum(jnp.sin(g).sum() for g in gradient(inputs)))
    return f(*inputs), jax.jvp(gradient, (inputs,), (inputs,)), second(inputs)


def value_and_gradient(f, *inputs):
    value, pullback = jax.vjp(f, *inputs)
    return value, pullback(value)


def check(op, case, mesh, axis="d", orders=value_and_gradient, dtype=np.float32, **options):
    inputs = (noise(case.num_nodes, 2) / 2).astype(dtype), noise(len(case.sources)).astype(dtype)
    layer = functools.partial(in_parts, op, axis, **options)
    layer = jax.shard_map(layer, mesh=mesh, in_specs=P(axis), out_specs=P(axis))

    def whole(graph, x, w):
        return graph.collect_nodes(layer(graph, graph.place_nodes(x), graph.place_edges(w)))

    with jax.set_mesh(mesh):
        arguments = jax.device_put(case.partition(), P(axis)), *jax.device_put(inputs, P())
        actual = jax.jit(lambda g, *xs: orders(functools.partial(whole, g), *xs))(*arguments)
    reference = functools.partial(orders, functools.partial(on_one_device, op, case))
    expected = jax.jit(reference)(
        *(array.astype(np.float64 if dtype == np.float64 else np.float32) for array in inputs)
    )
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (dtype, b.shape)
        tolerance = TOLERANCES[dtype] * np.abs(b).max(initial=1)
        np.testing.assert_allclose(
            np.asarray(a, b.dtype), b, atol=tolerance, rtol=0, equal_nan=False
        )


OPS = ["gather_reduce", "attention", "gather_map_reduce"]
every_op = pytest.mark.parametrize("op", OPS)


def test_values_and_gradients_on_one_axis_of_a_mesh():
    check("gather_reduce", MIXED, make_mesh(AxisType.Explicit, t=2, d=4))


@pytest.mark.slow
@every_op
@both_kinds
def test_second_derivatives(op, kind, implementation):
    check(op, MIXED, make_mesh(kind, t=2, d=4), orders=derivatives, implementation=implementation)


@pytest.mark.slow
@every_op
@pytest.mark.parametrize("name", CASES)
def test_every_shape_of_graph(op, name, x64):
    """In float64, since the sums of a hub make second derivatives ill-conditioned."""
    kind = [AxisType.Auto, AxisType.Explicit][(OPS.index(op) + list(CASES).index(name)) % 2]
    check(
        op, CASES[name], make_mesh(kind, d=CASES[name].parts), orders=derivatives, dtype=np.float64
    )


@pytest.mark.slow
@every_op
def test_bfloat16(op):
    check(op, MIXED, make_mesh(d=4), dtype=jnp.bfloat16)


@pytest.mark.slow
def test_plain_jax_and_deterministic():
    with jaxops.plain_jax():
        check("attention", MIXED, make_mesh(d=4), orders=derivatives)
    check("attention", MIXED, make_mesh(d=4), implementation="xla", deterministic=True)


def read_sources(graph, tree, mesh, axis="d", **options):
    """A program that gives each edge its source's row of every leaf."""

    def read(graph, tree):
        return jax.tree.map(lambda table: table[graph.sources], graph.with_halo(tree, axis))

    read = jax.shard_map(read, mesh=mesh, in_specs=P(axis), out_specs=P(axis), **options)
    arguments = jax.device_put((graph, graph.place_nodes(tree)), jax.NamedSharding(mesh, P(axis)))
    return read, arguments


def assert_reads(case, result, array):
    edges = case.partition().edge_ids
    expected = array[case.sources[edges[edges >= 0]]]
    np.testing.assert_array_equal(np.asarray(result)[edges >= 0], expected, strict=True)


RING = Case(np.arange(24), np.arange(1, 25) % 24, 24, 8)
both_collectives = pytest.mark.parametrize(
    "case", [RING, CASES["all read all"]], ids=["ppermute", "all_to_all"]
)


@both_collectives
@pytest.mark.parametrize("axis", [("a", "b"), ("b", "a")], ids=str)
def test_a_tuple_of_axes_in_either_order(case, axis):
    x = noise(24)
    read, arguments = read_sources(case.partition(), x, make_mesh(a=2, b=4), axis)
    assert_reads(case, jax.jit(read)(*arguments), x)


@pytest.mark.slow
@both_collectives
def test_every_dtype_arrives_unchanged(case):
    dtypes = bool, np.int8, np.uint32, np.float16, jnp.float8_e4m3fn, np.complex64
    tree = [(np.abs(noise(24, 2, 3)) * 9).astype(int).astype(dtype) for dtype in dtypes]
    tree += [np.resize(np.float32([np.nan, -np.inf, 1, 2, 3]), 24), noise(24, 0)]
    keys = jax.random.split(jax.random.key(0), 24)
    read, arguments = read_sources(case.partition(), (tree, keys), make_mesh(d=8))
    results, read_keys = jax.jit(read)(*arguments)
    for result, array in zip(results, tree, strict=True):
        assert_reads(case, result, array)
    assert_reads(case, jax.random.key_data(read_keys), np.asarray(jax.random.key_data(keys)))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (RING, {"collective-permute": 1}),
        (CASES["all read all"], {"all-to-all": 1}),
        (Case(np.arange(24), np.arange(24), 24, 8), {}),
    ],
    ids=["ring", "all read all", "no halo"],
)
def test_which_collectives_run(case, expected):
    read, arguments = read_sources(case.partition(), noise(24), make_mesh(d=8))
    module = hlo.Module(jax.jit(read).lower(*arguments).compile().as_text())
    ops = collections.Counter(one.op for body in module.computations.values() for one in body)
    assert {op: n for op, n in ops.items() if op.startswith(("all-", "collective"))} == expected


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "unchecked", "partly manual", "vmap"])
def test_other_ways_to_run(way):
    mesh, x = make_mesh(AxisType.Explicit, d=4, t=2), noise(23, 2)
    options = {"unchecked": {"check_vma": False}, "partly manual": {"axis_names": {"d"}}}
    read, (graph, rows) = read_sources(CASES["a line"].partition(), x, mesh, **options.get(way, {}))
    read = jax.vmap(read, (None, 1), 1) if way == "vmap" else read
    with jax.set_mesh(mesh) if way == "partly manual" else contextlib.nullcontext():
        assert_reads(CASES["a line"], (read if way == "eager" else jax.jit(read))(graph, rows), x)


def test_a_gradient_from_many_parts_is_added_in_float32(backend):
    parts = 300  # in bfloat16, 256 + 1 is 256
    graph = jaxops.partition_graph(np.zeros(parts, int), np.arange(parts), parts, parts)

    def read(graph, x):
        return graph.with_halo(x, "d", **backend)[graph.sources]

    graph = jax.tree.map(lambda leaf: leaf.reshape(parts, -1), graph)
    gradient = jax.grad(lambda x: jax.vmap(read, axis_name="d")(graph, x).sum())
    assert jax.jit(gradient)(jnp.ones((parts, 1), jnp.bfloat16))[0, 0] == parts


@pytest.mark.slow
def test_a_lattice_sends_only_its_shell_and_never_holds_all_its_nodes():
    side, features = 32, traffic.FEATURES
    graph = jaxops.partition_graph(*graphs.lattice(side), side**3, 8)
    step = traffic.in_parts(graph, jax.NamedSharding(make_mesh(d=8), P("d"))).compile()
    shell = (side // 2 + 2) ** 3 - (side // 2) ** 3
    assert traffic.bytes_sent(step) == 2 * shell * features * 4
    assert step.memory_analysis().temp_size_in_bytes < side**3 * features * 4


@pytest.mark.parametrize(
    ("sizes", "graph_spec", "axis", "rows", "message"),
    [
        ({"d": 2}, P("d"), "d", 24, "mesh axis 'd' has size 2, but the graph has parts=4"),
        ({"d": 4, "t": 2}, P("d"), ("d", "t"), 24, "has size 8, but the graph has parts=4"),
        ({"d": 4}, P("d"), "e", 24, "axis_name='e' is not a manual axis"),
        ({"d": 4}, P(), "d", 24, "the graph is not split over axis_name='d'"),
        ({"d": 2, "t": 2, "u": 2}, P(("d", "t")), ("d", "u"), 12, "the graph is not split over"),
        ({"d": 4}, P("d"), "d", 20, r"tree has shape \(5,\).*with place_nodes"),
    ],
)
def test_misuse(sizes, graph_spec, axis, rows, message):
    f = jax.shard_map(
        lambda graph, x: graph.with_halo(x, axis),
        mesh=make_mesh(**sizes),
        in_specs=(graph_spec, P("d")),
        out_specs=P("d"),
    )
    with pytest.raises(ValueError, match=f"^GraphPartition.with_halo: .*{message}"):
        jax.eval_shape(f, CASES["a line"].partition(), noise(rows))


def test_outside_shard_map():
    with pytest.raises(ValueError, match="Call it inside shard_map"):
        MIXED.partition().with_halo(noise(23), "d")
