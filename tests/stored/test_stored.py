"""Files that an earlier release stored open whole, and give the results worked out here."""

import functools
import pathlib
import pickle

import jax
import numpy as np
import pytest
from flax import nnx

import flax_layers
import jaxops
from tests.layers.flavours import both
from tests.stored import cases

# Orbax uses names that the newest JAX deprecates, from its import on.
pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax"),
    pytest.mark.usefixtures("quick_compiles"),
]

# For each release, the layers that it did not have.
RELEASES = {
    "0bbd136": ("PixelShuffle", "PixelUnshuffle", "SegmentNorm", "SegmentDense"),
    "1eaa656": (),
    "099dd25": (),
    "0.3.0": (),
}
# The releases that stored `cases.new_batches`.
WITH_BATCHES = ("099dd25", "0.3.0")
WITH_GRAPH = ("0.3.0",)
EXPECTED = {
    "ChannelShuffle": [[0], [3], [1], [4], [2], [5]],
    "ChannelUnshuffle": [[0], [2], [4], [1], [3], [5]],
    "PixelShuffle": [[[0, 2], [4, 6]], [[1, 3], [5, 7]]],
    "PixelUnshuffle": [[[n]] for n in (0, 4, 1, 5, 2, 6, 3, 7)],
    "TemporalShift": [[0, 0, 12, 13], [10, 11, 22, 23]],
    "StreamingTemporalShift": [[10, 11, 22, 23]],
    "SegmentPool": [[1, 4], [-9, -9], [5, 7], [-9, -9]],
    "SegmentReduce": [[1, 6, 0, 2], [0, 0, 0, 0], [5, 7, 5, 7], [0, 0, 0, 0]],
    # The first head weights the first segment's rows 3 to 1, and the second evenly.
    "AttentionPool": [[0.75, 3], [0, 0], [5, 7]],
    "SegmentNorm": [[12, 23], [8, 17], [10, 20]],
    "SegmentDense": [[141], [120], [309]],
    "EmbeddingBag": [[3, -10], [8, -10]],
}
PADDED = np.float32([[1, 4], [0, 2], [5, 7], [np.nan, np.nan]])
MEANS = [[0.5, 3], [0, 0], [5, 7]]
BATCH_SUMS = {"mask": [3, 16], "packed": [1, 6, 24, 0]}


each_release = pytest.mark.parametrize("release", RELEASES)
each_with_batches = pytest.mark.parametrize("release", WITH_BATCHES)


def each_stored(names):
    pairs = [(r, name) for r, absent in RELEASES.items() for name in names if name not in absent]
    return pytest.mark.parametrize(("release", "name"), pairs)


def path(release, name):
    return pathlib.Path(__file__).with_name(release) / name


def unpickle(release, name):
    return pickle.loads(path(release, f"{name}.pickle").read_bytes())


def deserialize(release, name):
    return jax.export.deserialize(bytearray(path(release, f"{name}.exported").read_bytes()))


def as_lists(tree):
    return jax.tree.map(lambda array: array.tolist(), tree)


def assert_result(name, layer, variables=None):
    with jax.default_matmul_precision("highest"):
        if isinstance(layer, nnx.Module):
            out = layer(*cases.INPUTS[name])
        else:
            out, _ = layer.apply(variables, *cases.INPUTS[name], mutable=["cache"])
    np.testing.assert_allclose(out, EXPECTED[name], rtol=1e-6)


def assert_segments(segments):
    assert isinstance(segments, jaxops.Segments)
    assert (segments.num_segments, segments.in_order) == (3, True)
    assert segments.mask.tolist() == [True, True, True, False]
    assert jax.jit(jaxops.segment_mean)(PADDED, segments).tolist() == MEANS
    # Before 0.3, releases marked the padding of `from_lengths` with `num_segments`.
    assert jaxops.segment_cumsum(PADDED[:, 1], segments).tolist() == [4, 6, 7, 0]
    assert jaxops.segment_count(segments).tolist() == [2, 0, 1]


def assert_batches(batches):
    assert jax.tree.structure(batches) == jax.tree.structure(cases.new_batches())
    mask, packed = batches["mask"], batches["packed"]
    assert (mask.num_segments, mask.per_row, packed.num_segments, packed.per_row) == (2, 1, 4, 2)
    assert mask.ids.tolist() == [[0, 0, -1], [-1, 1, -1]]
    assert packed.ids.tolist() == [[0, 1, 1], [2, 2, -1]]
    sums = {kind: jaxops.segment_sum(cases.TOKENS, batch) for kind, batch in batches.items()}
    assert as_lists(sums) == BATCH_SUMS
    assert jaxops.segment_cumsum(cases.TOKENS, packed).tolist() == [[1, 2, 6], [8, 24, 0]]


@functools.cache
def checkpoint(release):
    import orbax.checkpoint as ocp

    names = [name for name in cases.STATE if name not in RELEASES[release]]
    like = {
        "linen": {name: cases.new_variables(name) for name in names},
        "nnx": {name: nnx.state(cases.new_layer("nnx", name)) for name in names},
        "segments": jaxops.Segments.from_lengths([0, 0, 0], cases.NUM_ROWS),
    }
    if release in WITH_BATCHES:
        like["batches"] = cases.new_batches(~cases.MASK, 0 * cases.PACKED)
    if release in WITH_GRAPH:
        like["graph"] = jax.tree.map(np.zeros_like, cases.new_graph())
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path(release, "checkpoint"), like)


@each_stored(cases.STATE)
def test_a_linen_checkpoint(release, name):
    assert_result(name, cases.new_layer("linen", name), checkpoint(release)["linen"][name])


@each_stored(cases.STATE)
def test_an_nnx_checkpoint(release, name):
    layer = cases.new_layer("nnx", name)
    nnx.update(layer, checkpoint(release)["nnx"][name])
    assert_result(name, layer)


@each_release
def test_segments_in_a_checkpoint(release):
    assert_segments(checkpoint(release)["segments"])


@each_with_batches
def test_batches_in_a_checkpoint(release):
    assert_batches(checkpoint(release)["batches"])


@both
@each_stored(EXPECTED)
def test_a_pickled_layer(flavour, release, name):
    layer, new = unpickle(release, flavour)[name], cases.new_layer(flavour, name)
    assert type(layer) is type(new)
    for key, value in vars(new).items():
        if not key.startswith("_") and not isinstance(value, nnx.Variable):
            assert getattr(layer, key) == value
    variables = dict([cases.STATE[name]]) if name in cases.STATE else {}
    assert_result(name, nnx.clone(layer) if flavour == "nnx" else layer, variables)


@both
@pytest.mark.parametrize("name", EXPECTED)
def test_a_new_pickle_names_only_the_public_module(flavour, name):
    stored = pickle.dumps(cases.new_layer(flavour, name), protocol=2)
    assert stored.count(b"flax_layers") == stored.count(f"flax_layers.{flavour}\n".encode()) == 1


@each_release
def test_pickled_segments(release):
    assert_segments(unpickle(release, "segments"))


@each_with_batches
def test_pickled_batches(release):
    assert_batches(unpickle(release, "batches"))


@pytest.mark.parametrize(("release", "count"), [("1eaa656", 39), ("099dd25", 41), ("0.3.0", 44)])
def test_pickled_functions(release, count):
    functions = unpickle(release, "functions")
    assert functions.pop("partial")(PADDED).tolist() == [[1, 4], [9, 9], [5, 7]]
    assert functions.pop("from_lengths") == jaxops.Segments.from_lengths
    assert functions.pop("init_caches") is flax_layers.nnx.init_caches
    assert len(functions) == count
    assert functions == {name: getattr(jaxops, name) for name in functions}


def test_segments_exported_before_per_row_match_those_from_a_mask():
    def structure(static):
        stored = jax.export.export(jax.jit(jaxops.segment_count))(segments).serialize()
        return jax.export.deserialize(stored.replace(b"[2, true, 1]", static)).in_tree

    segments = jaxops.Segments.from_mask(np.ones((2, 3), bool))
    assert structure(b"[2, true]   ") == jax.tree.structure(((segments,), {}))
    assert structure(b"[3, true]   ") != jax.tree.structure(((segments,), {}))


@each_release
def test_an_exported_program_that_takes_and_returns_segments(release):
    program = deserialize(release, "pool")
    segments = jaxops.Segments.from_lengths(cases.LENGTHS, cases.NUM_ROWS)
    out, pullback, returned = jax.vjp(lambda x: program.call(x, segments), PADDED, has_aux=True)
    assert out.tolist() == MEANS
    assert pullback(np.ones((3, 2), np.float32))[0][:, 0].tolist() == [0.5, 0.5, 1, 0]
    assert_segments(returned)


@each_with_batches
def test_an_exported_program_that_takes_and_returns_batches(release):
    program, batches = deserialize(release, "sum_batches"), cases.new_batches()
    sums, pullback, returned = jax.vjp(
        lambda x: program.call(x, batches), cases.TOKENS, has_aux=True
    )
    assert as_lists(sums) == BATCH_SUMS
    cotangents = {"mask": np.float32([10, 20]), "packed": np.float32([1, 2, 3, 4])}
    assert pullback(cotangents)[0].tolist() == [[11, 12, 2], [3, 23, 0]]
    assert_batches(returned)


@pytest.mark.parametrize("release", WITH_GRAPH)
def test_a_partitioned_graph(release):
    placed, exported = deserialize(release, "place").call(cases.ROWS, cases.new_graph())
    assert placed.tolist() == [[0, 2], [0, 0], [1, 4], [5, 7]]
    for graph in (exported, unpickle(release, "graph"), checkpoint(release)["graph"]):
        assert jax.tree.structure(graph) == jax.tree.structure(cases.new_graph())
        assert as_lists(jax.tree.leaves(graph)) == as_lists(jax.tree.leaves(cases.new_graph()))
        assert graph.collect_nodes(placed).tolist() == cases.ROWS.tolist()
