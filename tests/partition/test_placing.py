"""`place_nodes`, `place_edges` and `collect_nodes`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from benchmarks.traffic import collectives
from jaxops._partition import rows

from .cases import CASES, MIXED, both_kinds, make_mesh, noise

pytestmark = pytest.mark.usefixtures("quick_compiles")
both_layouts = pytest.mark.parametrize("case", [MIXED, CASES["ranges"]], ids=["owners", "ranges"])
SMALL = jaxops.partition_graph([2, 9, 0, 1], [0, 0, 1, 0], 3, 2, owners=[1, 0, 1])


def placed(array, ids):
    return np.array([array[i] if i >= 0 else np.zeros(array.shape[1:], array.dtype) for i in ids])


def assert_identical(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def test_by_hand_on_the_host_with_no_device():
    tree = {"list": [1, 2, 3], "rows": [[1, 2], [3, 4], [5, 6]], "pair": (np.arange(3.0), None)}
    with jax.transfer_guard("disallow_explicit"):
        nodes, edges = SMALL.place_nodes(tree), SMALL.place_edges([np.array([5, 6, 7, 2**40])])
        back = SMALL.collect_nodes(nodes)
    assert {type(leaf) for leaf in jax.tree.leaves((nodes, edges, back))} == {np.ndarray}
    assert nodes["list"].tolist() == [2, 0, 1, 3]
    assert nodes["rows"].tolist() == [[3, 4], [0, 0], [1, 2], [5, 6]]
    assert edges[0].tolist() == [7, 0, 5, 2**40]
    assert back["rows"].tolist() == tree["rows"]
    assert_identical(back["pair"][0], tree["pair"][0])


@pytest.mark.parametrize("name", ["no edges", "no nodes", "more parts than nodes"])
@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
def test_little_or_nothing_to_place(name, xp):
    case, graph = CASES[name], CASES[name].partition()
    x, w = noise(case.num_nodes, 2), noise(len(case.sources))
    assert_identical(graph.place_nodes(xp.asarray(x)), placed(x, graph.node_ids))
    assert_identical(graph.place_edges(xp.asarray(w)), placed(w, graph.edge_ids))
    assert_identical(graph.collect_nodes(graph.place_nodes(xp.asarray(x))), x)


@pytest.mark.slow
@both_layouts
def test_every_dtype_under_jit(case):
    graph, x = case.partition(), np.abs(noise(23, 2)) * 3
    dtypes = bool, np.uint8, jnp.int4, jnp.float8_e4m3fn, jnp.bfloat16, np.complex64
    tree = [x.astype(dtype) for dtype in dtypes] + [np.full(23, 2**31 - 1, np.int32)]
    tree += [np.resize(np.float32([np.nan, np.inf, 1]), 23)]
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 23)

    @jax.jit
    def there_and_back(graph, tree):
        there = graph.place_nodes(tree)
        return there, graph.collect_nodes(there)

    (there, _), (back, keys_back) = there_and_back(graph, (tree, keys))
    for original, a, b in zip(tree, there, back, strict=True):
        assert_identical(a, placed(original, graph.node_ids))
        assert_identical(b, original)
    assert (keys_back == keys).all()


def test_segments_are_padded_with_padding():
    molecules = SMALL.place_nodes(jaxops.Segments.from_lengths([2, 1]))
    assert molecules.ids.tolist() == [0, -1, 0, 1]
    assert not molecules.in_order
    assert SMALL.collect_nodes(molecules).ids.tolist() == [0, 0, 1]


@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
def test_edges_of_several_dimensions(xp):
    graph = jaxops.partition_graph(*(ids.reshape(30, 3) for ids in MIXED[:2]), 23, 4)
    w = noise(30, 3, 2)
    assert_identical(graph.place_edges(xp.asarray(w)), placed(w.reshape(90, 2), graph.edge_ids))


def test_gradients_skip_dropped_edges_and_padding():
    def loss(x, w):
        return SMALL.place_nodes(x) @ jnp.arange(1.0, 5) + SMALL.place_edges(w) @ jnp.arange(1.0, 5)

    dx, dw = jax.grad(loss, (0, 1))(jnp.ones(3), jnp.ones(4))
    assert (dx.tolist(), dw.tolist()) == ([3, 1, 4], [3, 0, 1, 4])


def test_under_vmap():
    x = noise(2, 3)
    assert_identical(jax.vmap(SMALL.place_nodes)(x), [placed(row, SMALL.node_ids) for row in x])


@pytest.mark.slow
@both_kinds
@both_layouts
@pytest.mark.parametrize("is_set", [False, True], ids=["mesh in types", "mesh set"])
def test_placed_rows_lie_as_the_graph_does(kind, case, is_set):
    mesh, host, x = make_mesh(kind, d=4, t=2), case.partition(), noise(23, 2)
    by_rows, whole = jax.NamedSharding(mesh, P("d")), jax.NamedSharding(mesh, P())
    graph, expected = jax.device_put(host, by_rows), placed(x, host.node_ids)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        results = [graph.place_nodes(x), host.place_nodes(x, out_sharding=by_rows)]
        results += [host.place_nodes(jnp.asarray(x), out_sharding=P("d") if is_set else by_rows)]
        results += [jax.jit(lambda graph, x: graph.place_nodes(x))(graph, x)]
        for result in results:
            assert_identical(result, expected)
            assert result.sharding.is_equivalent_to(by_rows, 2)
        for either in (host, graph):
            assert_identical(either.collect_nodes(results[0]), x)
        assert graph.collect_nodes(results[0], out_sharding=whole).is_fully_replicated


def test_numpy_rows_go_straight_to_their_devices(monkeypatch):
    host, sharding = MIXED.partition(), jax.NamedSharding(make_mesh(d=4), P("d"))
    graph, x, take, sizes = jax.device_put(host, sharding), noise(23, 2), rows._take_on_host, []
    monkeypatch.setattr(rows, "_take_on_host", lambda a, i: sizes.append(len(i)) or take(a, i))
    for result in (graph.place_nodes(x), host.place_nodes(x, out_sharding=sharding)):
        assert result.sharding == sharding
        assert_identical(result, placed(x, host.node_ids))
    assert sizes == [host.nodes_per_part] * 8


def test_feature_axes_keep_their_sharding():
    with jax.set_mesh(make_mesh(AxisType.Explicit, d=4, t=2)):
        graph = jax.device_put(MIXED.partition(), P("d"))
        there = graph.place_nodes(jax.device_put(noise(23, 2), P(None, "t")))
        assert there.sharding.spec == P("d", "t")
        assert graph.collect_nodes(there).sharding.spec == P(None, "t")
        from_host = MIXED.partition().place_nodes(noise(23, 2), out_sharding=there.sharding)
        assert_identical(from_host, there)


@both_kinds
def test_ranges_that_divide_the_nodes_move_nothing(kind):
    graph = CASES["all read all"].partition()
    with jax.set_mesh(make_mesh(kind, d=8)):
        both = jax.jit(lambda x: graph.collect_nodes(graph.place_nodes(x), out_sharding=P("d")))
        assert not collectives(both.lower(jax.device_put(noise(24, 2), P("d"))).compile())


@pytest.mark.parametrize(
    ("method", "tree", "error", "message"),
    [
        ("place_nodes", {"x": np.ones(4)}, ValueError, r"tree\['x'\] has shape \(4,\).*\(3,\)"),
        ("place_nodes", 1.0, ValueError, r"tree has shape \(\).*a row for each node"),
        ("place_nodes", ["a", "b", "c"], TypeError, "must be a JAX or NumPy array of numbers"),
        ("place_edges", np.ones(3), ValueError, r"start with \(4,\).*padding edges included"),
        ("collect_nodes", np.ones(3), ValueError, r"start with \(4,\).*all 2 parts"),
    ],
)
def test_bad_data(method, tree, error, message):
    with pytest.raises(error, match=f"^GraphPartition.{method}: .*{message}"):
        getattr(SMALL, method)(tree)


def test_integers_that_a_device_would_cut_are_refused():
    with pytest.raises(ValueError, match="do not fit 32 bits"):
        SMALL.place_nodes([1, 2, 2**40], out_sharding=jax.NamedSharding(make_mesh(d=2), P("d")))


def test_placing_inside_shard_map_is_refused():
    inside = jax.shard_map(
        lambda graph: graph.place_nodes(np.ones(3)),
        mesh=make_mesh(d=2),
        in_specs=P("d"),
        out_specs=P("d"),
    )
    with pytest.raises(ValueError, match="Call it outside shard_map"):
        jax.eval_shape(inside, SMALL)
