"""`gather_map_reduce` and `gather_map` on a mesh, with parameters that the function closes over."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from benchmarks.traffic import collectives
from tests.segment.meshes import both_kinds, make_mesh

from .cases import (
    CHUNK,
    NODES,
    WIDTH,
    assert_same,
    blocks_of,
    chunked,
    derivatives,
    expected,
    gradients,
    graph,
    program,
    unchunked,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]
BY_EDGES = (P("d"), P("d"), {"x": P(), "w": P(), "r": P("d")})


def assert_loops_send_nothing(compiled):
    lines = compiled.as_text().splitlines()
    assert any(" while(" in line for line in lines)
    sends = r" (all-\w+|all-to-all|reduce-scatter|collective-permute)\(.*while/body"
    assert not [line for line in lines if re.search(sends, line)]


@both_kinds
@pytest.mark.parametrize("form", ["mean", "map"])
@pytest.mark.parametrize("chunk_size", [100, None])
def test_each_device_computes_its_own_edges(kind, form, chunk_size):
    whole = graph(edges=4096)
    with jax.set_mesh(make_mesh(kind, (4,))):
        placed = jax.device_put(whole, BY_EDGES)
        compiled = program(form, chunk_size=chunk_size).lower(*placed).compile()
    assert_same(compiled(*placed), program(form, chunk_size=100)(*whole), 1e-4)
    sizes = [size for _, size in collectives(compiled)]
    assert len(sizes) <= 12
    assert max(sizes) <= 4 * NODES * WIDTH * 4
    if chunk_size:
        assert_loops_send_nothing(compiled)


@pytest.mark.parametrize("how", ["exported for a TPU", "in_shardings", "mapped"])
def test_the_devices_sums_are_added_once(how):
    sources, targets, floats = graph(edges=4096)
    arrays, specs = (floats["x"], floats["w"], sources, targets), (P("d"), P(), P("d"), P("d"))
    loss = functools.partial(blocks_of, chunk_size=100)
    if how == "mapped":
        arrays = (np.stack([floats["x"]] * 4), floats["w"], *(a.reshape(4, -1) for a in arrays[2:]))
        loss = lambda *a, one=loss: jax.vmap(one, (0, None, 0, 0))(*a).sum()  # noqa: E731
    mesh = make_mesh(jax.sharding.AxisType.Auto, (4,))
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    step, placed = jax.value_and_grad(loss, (0, 1)), jax.device_put(arrays, shardings)
    split = jax.jit(step, in_shardings=shardings)
    if how == "exported for a TPU":
        anywhere = [jax.export.DisabledSafetyCheck.platform()]
        saved = jax.export.export(split, platforms=["tpu"], disabled_checks=anywhere)(*placed)
        split = jax.jit(saved.call)
    compiled = split.lower(*arrays if how == "in_shardings" else placed).compile()
    assert_loops_send_nothing(compiled)
    assert_same(compiled(*placed), jax.jit(step)(*arrays), 1e-4)


def test_functions_that_differ_only_in_a_constant_of_an_inner_jit():
    def sums(scale, rows, index):
        scaled = jax.jit(lambda rows: rows @ (scale * np.eye(64, dtype=np.float32)))
        options = {"edge_data": rows, "chunk_size": 2}
        return jaxops.gather_map_reduce(lambda s, t, e: scaled(e), index, index, 1, **options)

    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Auto, (2,))):
        arrays = jax.device_put((np.ones((8, 64), np.float32), np.zeros(8, np.int32)), P("d"))
        both = jax.jit(lambda *a: [sums(scale, *a)[0, 0] for scale in (1, 3)])(*arrays)
    assert both == [8, 24]


@pytest.mark.parametrize("devices", [1, 2])
def test_a_backward_rule_may_print(devices, capsys):
    def backward(_, cotangent):
        jax.debug.print("backward", ordered=devices == 1)
        return (2 * cotangent,)

    doubled = jax.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), backward)

    def total(rows, index):
        options = {"edge_data": rows, "chunk_size": 2}
        return jaxops.gather_map(lambda s, t, e: doubled(e), index, index, **options).sum()

    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Auto, (devices,))):
        arrays = jax.device_put((np.ones(8, np.float32), np.zeros(8, np.int32)), P("d"))
        assert jax.jit(jax.grad(total))(*arrays).tolist() == [2] * 8
    jax.effects_barrier()
    assert capsys.readouterr().out.count("backward") == 4


@both_kinds
@pytest.mark.parametrize("form", ["sum", "map"])
def test_sharded_nodes_at_second_order_with_no_mesh_set(kind, form):
    mesh = make_mesh(kind, (4, 2), ("d", "t"))
    specs = (*BY_EDGES[:2], {"x": P("t"), "w": P(), "r": P("d")})
    placed = jax.device_put(
        graph(), jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs)
    )
    assert_same(program(form, derivatives)(*placed), expected(form, derivatives))


@pytest.mark.parametrize("plain", [False, True], ids=["default", "plain"])
@pytest.mark.parametrize("x", [P(), P("d")], ids=["shared", "own nodes"])
@pytest.mark.parametrize("shape", [(4,), (4, 2)], ids=["whole", "partly"])
def test_inside_shard_map(shape, x, plain):
    sources, targets, floats = graph()
    targets[:6] = -1 if not plain else targets[:6]  # the first device has no real edge
    mesh = make_mesh(jax.sharding.AxisType.Auto, shape, ("d", "t")[: len(shape)])

    def on_device(sources, targets, floats):
        return jax.lax.psum(chunked("sum", sources, targets, floats, chunk_size=4), "d")

    def sums(floats):
        floats = floats | {"x": jnp.tile(floats["x"], (4 if x else 1, 1))}
        specs = {"in_specs": (*BY_EDGES[:2], BY_EDGES[2] | {"x": x}), "out_specs": P()}
        return jax.shard_map(on_device, mesh=mesh, axis_names={"d"}, **specs)(
            sources, targets, floats
        )

    with jaxops.plain_jax() if plain else jax.named_scope("default"):
        results = jax.jit(functools.partial(gradients, sums))(floats)
    desired = functools.partial(unchunked, "sum", sources, targets)
    assert_same(results, jax.jit(functools.partial(gradients, desired))(floats))


def test_a_function_that_closes_over_varying_and_shared_arrays():
    def total(scales, w, x):
        def on_device(scale, w, x):
            def fn(source, *_):
                return scale * w * source

            index = np.int32([0, 1, 1])
            return jaxops.gather_map_reduce(fn, index, index, 2, source_data=x, chunk_size=2)

        mesh = make_mesh(jax.sharding.AxisType.Auto, (2,))
        specs = {"in_specs": (P("d"), P(), P()), "out_specs": P("d")}
        return jax.shard_map(on_device, mesh=mesh, **specs)(scales, w, x).sum()

    arrays = np.float32([1, 2]), np.float32([10]), np.float32([100, 1000])
    slopes = jax.jit(jax.grad(total, (0, 1, 2)))(*arrays)
    assert [slope.tolist() for slope in slopes] == [[21000, 21000], [6300], [30, 60]]


@pytest.mark.parametrize("chunk_size", [2, None])
def test_a_device_without_edges_spoils_no_gradient(chunk_size):
    def on_device(w, own, x, index):
        options = {"source_data": x, "chunk_size": chunk_size}
        slope = jax.grad(lambda w: total(w, own, index, **options))(w)
        return jax.lax.pcast(slope, "d", to="varying")

    def total(w, own, index, **options):
        fn = lambda s, t, e: jax.checkpoint(lambda s: w * own / s)(s)  # noqa: E731
        return jax.lax.psum(jaxops.gather_map_reduce(fn, index, index, 1, **options)[0], "d")

    mesh = make_mesh(jax.sharding.AxisType.Auto, (2,))
    specs = {"in_specs": (P(), P("d"), P(), P("d")), "out_specs": P("d")}
    arrays = np.float32([5]), np.float32([7, 2]), np.float32([2]), np.int32([-1] * 3 + [0] * 3)
    compiled = jax.jit(jax.shard_map(on_device, mesh=mesh, **specs)).lower(*arrays).compile()
    assert compiled(*arrays).tolist() == [3, 3]
    if chunk_size:
        assert_loops_send_nothing(compiled)


@pytest.mark.parametrize("chunk_size", [CHUNK, None])
def test_a_sum_over_a_tensor_parallel_axis_in_fn(chunk_size):
    sources, targets, floats = graph()

    def layer(propagate, total, x, first, second):
        def fn(source, *_):
            return total(jnp.tanh(source @ first) @ second)

        return (propagate(fn, x) ** 2).sum()

    def ours(fn, x):
        options = {"source_data": x, "chunk_size": chunk_size}
        return jaxops.gather_map_reduce(fn, sources, targets, NODES, **options)

    def plain(fn, x):
        real = (sources >= 0) & (sources < NODES) & (targets >= 0)
        return jax.ops.segment_sum(fn(x[sources[real]]), targets[real], NODES)

    split = jax.shard_map(
        functools.partial(layer, ours, lambda rows: jax.lax.psum(rows, "d")),
        mesh=make_mesh(jax.sharding.AxisType.Auto, (2,)),
        in_specs=(P(), P(None, "d"), P("d")),
        out_specs=P(),
    )
    arrays, whole = (
        (floats["x"], floats["w"], floats["w"].T),
        functools.partial(layer, plain, jnp.copy),
    )
    assert_same(*(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*arrays) for f in (split, whole)))


@pytest.mark.parametrize("chunk_size", [CHUNK, None])
@pytest.mark.parametrize("w", [P(None, "t"), P(None, "d")], ids=["own axis", "the edges' axis"])
def test_parameters_that_are_sharded_on_an_explicit_mesh(w, chunk_size):
    sources, targets, floats = graph(edges=96)
    arrays = floats["x"], floats["w"], sources, targets
    step = jax.jit(jax.value_and_grad(functools.partial(blocks_of, chunk_size=chunk_size), 1))
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, (4, 2), ("d", "t"))):
        results = step(*jax.device_put(arrays, (P(), w, P("d"), P("d"))))
    assert_same(results, step(*arrays))


def constrained(rows):
    return jax.lax.with_sharding_constraint(np.float32(2) * rows, P(None, "t"))


def on_the_host(rows):
    return jax.pure_callback(lambda a: 2 * a, jax.ShapeDtypeStruct(rows.shape, rows.dtype), rows)


@pytest.mark.parametrize("doubled", [constrained, on_the_host])
@pytest.mark.parametrize("chunk_size", [2, None])
def test_a_function_that_needs_the_mesh_or_the_host(doubled, chunk_size):
    def sums(rows, index):
        options = {"edge_data": rows, "chunk_size": chunk_size}
        return jaxops.gather_map_reduce(lambda s, t, e: doubled(e), index, index, 4, **options)

    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Auto, (4, 2), ("d", "t"))):
        arrays = jax.device_put((np.ones((32, 2), np.float32), np.arange(32) % 4), P("d"))
        assert jax.jit(sums)(*arrays).tolist() == [[16, 16]] * 4


@both_kinds
@pytest.mark.parametrize("chunk_size", [3, None])
def test_sharded_edges_read_a_table_that_is_on_no_mesh(kind, chunk_size):
    def total(x, index):
        options = {"source_data": x, "chunk_size": chunk_size}
        return jaxops.gather_map_reduce(
            lambda a, *_: jax.nn.relu(a), index, index, 5, **options
        ).sum()

    x, rows = np.float32([[1], [-1], [2], [3], [-2]]), jax.NamedSharding(make_mesh(kind), P("d"))
    value, slopes = jax.jit(jax.value_and_grad(total))(x, jax.device_put(np.arange(40) % 5, rows))
    assert (value, slopes.ravel().tolist()) == (48, [8, 0, 8, 8, 0])


def test_inside_a_shard_map_that_leaves_an_axis_explicit():
    x, w = np.float32(np.arange(32).reshape(8, 4) / 32), np.eye(4, dtype=np.float32) / 2
    sources, targets = np.arange(24) % 8, np.arange(24) // 3

    def total(*arrays):
        specs = {"in_specs": (P(), P(), P("d"), P("d")), "out_specs": P("d")}
        return jax.shard_map(lambda *a: blocks_of(*a)[None], axis_names={"d"}, **specs)(
            *arrays
        ).sum()

    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, (2, 2), ("d", "t"))):
        ends = jax.device_put((sources, targets), P("d"))
        results = jax.jit(jax.value_and_grad(total, (0, 1)))(x, w, *ends)

    def plainly(x, w):  # each target's edges are on one device
        rows = jnp.tanh((x[sources] - 2 * x[targets]) @ w)
        return (jax.ops.segment_sum(rows, targets, 8) ** 2).sum()

    assert_same(results, jax.jit(jax.value_and_grad(plainly, (0, 1)))(x, w))


TABLE = np.float32(np.arange(16).reshape(4, 4) / 8)
# JAX cannot `vmap` these over an axis that is explicitly sharded.
HARD_TO_MAP = {
    "a constant in a jit": lambda x: jnp.where(x > 0, x, TABLE[:1]),
    "a constant in a loop": lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y * TABLE[1:2], x),
    "a constant in a stack": lambda x: jnp.stack([jnp.ones_like(x), x]).sum(0),
    "an embedding": lambda x: x * jnp.take(TABLE, x.argmax(1), axis=0),
    "a product": lambda x: x.prod(1),
    "a sort": lambda x: jnp.sort(x, 1),
    "a convolution": jax.vmap(lambda row: jnp.convolve(row, row, "same")),
}


@pytest.mark.parametrize("name", HARD_TO_MAP)
@pytest.mark.parametrize("chunk_size", [3, None])
def test_an_explicit_mesh_takes_the_functions_that_one_device_does(name, chunk_size):
    def ours(x, index):
        options = {"edge_data": x, "chunk_size": chunk_size}
        return jaxops.gather_map(lambda *rows: HARD_TO_MAP[name](rows[2]), index, index, **options)

    def slopes(f):
        return jax.jit(jax.value_and_grad(lambda *arrays: (f(*arrays) ** 2).sum()))

    x = np.random.default_rng(0).standard_normal((24, 4), np.float32)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, (4,))):
        placed = jax.device_put((x, np.zeros(24, np.int32)), P("d"))
        compiled = slopes(ours).lower(*placed).compile()
    assert_same(compiled(*placed), slopes(HARD_TO_MAP[name])(x))
    assert max(size for _, size in collectives(compiled)) < x.nbytes / 4


def test_a_small_graph_on_an_explicit_mesh_is_one_chunk_where_it_can_be():
    def stacked(x, index):
        def fn(source, target, edge):
            return jnp.stack([edge, edge**2], 1)

        return jaxops.gather_map(fn, index, index, edge_data=x)

    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, (4,))):
        placed = jax.device_put((np.ones((24, 4), np.float32), np.zeros(24, np.int32)), P("d"))
        assert "jaxops_chunks" not in str(jax.make_jaxpr(stacked)(*placed))


def test_a_branch_on_weights_that_are_sharded_on_an_explicit_mesh():
    def layer(w, x, index):
        def fn(source, target, edge):
            return jax.lax.cond(w.sum() > 0, jnp.negative, jnp.cos, edge @ w)

        return jaxops.gather_map(fn, index, index, edge_data=x, chunk_size=3)

    arrays = TABLE, np.ones((24, 4), np.float32), np.zeros(24, np.int32)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, (2, 2), ("d", "t"))):
        out = jax.jit(layer)(*jax.device_put(arrays, (P(None, "t"), P("d"), P("d"))))
    np.testing.assert_array_equal(out, [[-3, -3.5, -4, -4.5]] * 24)
