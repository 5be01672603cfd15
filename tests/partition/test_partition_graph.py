"""The layout that `partition_graph` makes, its arguments, and storing its result."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from benchmarks import graphs

from .cases import CASES, MIXED, Case, make_mesh, noise


def small_world(parts):
    """A ring whose parts read much of their neighbours, and a little of every other part."""
    nodes, rng = np.arange(parts * 50), np.random.default_rng(0)
    far = rng.integers(0, len(nodes), (2, parts**2))
    return Case(*np.concatenate([[np.roll(nodes, 40), nodes], far], axis=1), len(nodes), parts)


def same_graph(a, b):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, a, b)))


LARGE = {"small world": small_world(64), "lattice": Case(*graphs.lattice(8), 512, 64)}


@pytest.mark.parametrize("case", (CASES | LARGE).values(), ids=CASES | LARGE)
@pytest.mark.usefixtures("quick_compiles")
def test_each_real_edge_lives_with_its_target_and_reads_its_source(case):
    graph, (sources, targets, nodes, parts, owners) = case.partition(), case
    owners = np.arange(nodes) // max(-(-nodes // parts), 1) if owners is None else owners
    by_part = jax.tree.map(lambda leaf: leaf.reshape(parts, -1), graph)
    tables = jax.vmap(lambda g: g.with_halo(g.node_ids, "d"), axis_name="d")(by_part)
    assert tables.shape == (parts, graph.nodes_per_part + graph.halo_per_part)

    def padded(values, size):
        return [*values, *[-1] * (size - len(values))]

    real = [e for e in range(len(sources)) if 0 <= sources[e] < nodes and 0 <= targets[e] < nodes]
    for part, table in enumerate(np.asarray(tables)):
        own = jax.tree.map(lambda leaf, part=part: leaf[part], by_part)
        mine = np.flatnonzero(owners == part).tolist()
        edges = sorted((e for e in real if owners[targets[e]] == part), key=lambda e: targets[e])
        assert own.node_ids.tolist() == padded(mine, graph.nodes_per_part)
        assert own.node_mask.sum() == len(mine)
        assert own.edge_ids.tolist() == padded(edges, graph.edges_per_part)
        local = [mine.index(target) for target in targets[edges]]
        assert own.targets.ids.tolist() == padded(local, graph.edges_per_part)
        assert table[own.sources[: len(edges)]].tolist() == sources[edges].tolist()
        assert (own.sources[len(edges) :] == -1).all()
    assert graph.targets.in_order


def test_a_halo_is_padded_little_however_the_parts_are_numbered():
    edges, shell = graphs.lattice(16), 6**3 - 4**3
    assert jaxops.partition_graph(*edges, 16**3, 64).halo_per_part == shell
    owners = np.random.default_rng(0).permutation(64).repeat(4**3)
    assert jaxops.partition_graph(*edges, 16**3, 64, owners=owners).halo_per_part < 1.5 * shell
    # An all_to_all alone would be 40 rows wide, and ppermutes alone would be 63.
    width, rounds = LARGE["small world"].partition()._plan
    assert 0 < width < 4
    assert len(rounds) < 32


@pytest.mark.parametrize("parts", [1, 2, 64])
def test_partitioning_holds_at_most_64_bytes_an_edge(parts):
    edges = np.random.default_rng(0).integers(0, 20_000, (2, 200_000))
    tracemalloc.start()
    try:
        jaxops.partition_graph(*edges, 20_000, parts)
        assert tracemalloc.get_traced_memory()[1] <= 64 * 200_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "form",
    [
        lambda ids, _: ids.tolist(),
        lambda ids, _: ids.astype(np.int8),
        lambda ids, _: ids.astype(np.uint64),  # padding becomes huge
        lambda ids, _: np.where(ids < 0, 2**32, ids),  # which would wrap to node 0
        lambda ids, _: jnp.asarray(ids),
        jaxops.Segments.from_ids,
    ],
    ids=["list", "int8", "uint64", "int64", "jax", "Segments"],
)
def test_indices_in_any_form(form):
    sources, targets = (form(ids, 23) for ids in MIXED[:2])
    graph = jaxops.partition_graph(sources, targets, 23, 4, owners=form(MIXED.owners, 4))
    assert same_graph(graph, MIXED.partition())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"owners": [0, 1, 2]}, ValueError, r"owners\[2\] = 2 is out of range for parts=2"),
        ({"owners": [0, -1, 1]}, ValueError, r"owners\[1\] = -1 is out of range"),
        ({"owners": [0, 1]}, ValueError, r"owners has shape \(2,\), but num_nodes=3"),
        ({"owners": [0.0, 1.0, 1.0]}, TypeError, "owners must have an integer dtype"),
        ({"sources": [0]}, ValueError, r"sources of shape \(1,\) do not match targets"),
        ({"targets": [0.5, 1]}, TypeError, "targets must have an integer dtype"),
        ({"targets": jaxops.Segments(np.arange(2), 4)}, ValueError, "contradicts the 4 segments"),
        ({"parts": 0}, ValueError, "parts=0 is too small"),
        ({"parts": 2.0}, TypeError, "parts must be an integer"),
        ({"num_nodes": -1}, ValueError, "num_nodes=-1 is too small"),
        (
            {"sources": np.zeros(2**18, int), "targets": np.zeros(2**18, int), "parts": 2**13},
            ValueError,
            "one part has 262144 edges",
        ),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"sources": [0, 1], "targets": [1, 2], "num_nodes": 3, "parts": 2}
    with pytest.raises(error, match=f"^partition_graph: .*{message}"):
        jaxops.partition_graph(**arguments | changes)


@pytest.mark.parametrize("name", ["sources", "targets", "owners"])
def test_traced_indices_are_refused(name):
    def partition(ids):
        known = dict.fromkeys(["sources", "targets", "owners"], (0, 1))
        return jaxops.partition_graph(**known | {name: ids}, num_nodes=2, parts=2)

    with pytest.raises(ValueError, match=f"values of {name}, which are traced"):
        jax.jit(partition)(np.arange(2))


def test_the_repr_gives_sizes_whatever_the_leaves_are():
    graph = CASES["a line"].partition()
    sizes = "num_nodes=23, parts=4, nodes_per_part=6, edges_per_part=6, halo_per_part=1"
    assert repr(graph) == repr(jax.tree.map(lambda _: P("d"), graph)) == f"GraphPartition({sizes})"


def test_a_pickle_names_only_public_modules():
    stored = pickle.dumps(MIXED.partition())
    assert b"jaxops._" not in stored
    assert same_graph(pickle.loads(stored), MIXED.partition())


@pytest.mark.usefixtures("quick_compiles")
def test_an_exported_program_takes_the_graph():
    mesh, graph = make_mesh(d=4), MIXED.partition()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    def layer(graph, x):
        return jaxops.gather_reduce(graph.with_halo(x, "d"), graph.sources, graph.targets)

    x = noise(23, 2)
    arguments = jax.device_put((graph, graph.place_nodes(x)), jax.NamedSharding(mesh, P("d")))
    stored = jax.export.export(layer, platforms=("cpu", "cuda", "tpu"))(*arguments).serialize()
    result = jax.export.deserialize(stored).call(*arguments)
    expected = jaxops.gather_reduce(x, *MIXED[:3])
    np.testing.assert_allclose(graph.collect_nodes(result), expected, atol=1e-5)
