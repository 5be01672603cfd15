"""`gather_map_reduce` and `gather_map` on a mesh, with parameters that the function closes over."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jaxops
from benchmarks.traffic import collectives

from .test_edgewise import (
    NODES,
    WIDTH,
    assert_same,
    chunked,
    derivatives,
    expected,
    gradients,
    graph,
    program,
    unchunked,
)
from .test_sharding import both_kinds, make_mesh

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]
BY_EDGES = (P("d"), P("d"), {"x": P(), "w": P(), "r": P("d")})


@both_kinds
@pytest.mark.parametrize("form", ["mean", "map"])
def test_each_device_loops_over_its_own_edges(kind, form):
    whole = graph(edges=4096)
    with jax.set_mesh(make_mesh(kind, (4,))):
        placed = jax.device_put(whole, BY_EDGES)
        compiled = program(form, chunk_size=100).lower(*placed).compile()
    assert_same(compiled(*placed), program(form, chunk_size=100)(*whole), 1e-4)
    sizes = [size for _, size in collectives(compiled)]
    assert len(sizes) <= 12
    assert max(sizes) <= 4 * NODES * WIDTH * 4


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
        floats = floats | {"x": jax.numpy.tile(floats["x"], (4 if x else 1, 1))}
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


def constrained(rows):
    return jax.lax.with_sharding_constraint(np.float32(2) * rows, P(None, "t"))


def on_the_host(rows):
    return jax.pure_callback(lambda a: 2 * a, jax.ShapeDtypeStruct(rows.shape, rows.dtype), rows)


@pytest.mark.parametrize("doubled", [constrained, on_the_host])
def test_a_function_that_needs_the_mesh_or_the_host(doubled):
    def sums(rows, index):
        return jaxops.gather_map_reduce(lambda s, t, e: doubled(e), index, index, 4, edge_data=rows)

    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Auto, (4, 2), ("d", "t"))):
        arrays = jax.device_put((np.ones((8, 2), np.float32), np.arange(8) % 4), P("d"))
        assert jax.jit(sums)(*arrays).tolist() == [[4, 4]] * 4
