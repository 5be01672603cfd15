"""`Segments`: its constructors, its attributes, and its life as a pytree."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxops
from jaxops import Segments
from tests.segment import catalogue
from tests.segment.catalogue import EVERY_OP, ROWS, SEGMENTS, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiles")

# (constructor, its array, its other arguments, num_segments, each row's segment or -1)
CASES = {
    "ids": (Segments.from_ids, [2, -3, 0, 7], (4,), 4, [2, -1, 0, -1]),
    "ids promised sorted": (Segments.from_ids, [1, 0, 1], (2, True), 2, [1, 0, 1]),
    "lengths": (Segments.from_lengths, [0, 2, 0, 1, 0], (3,), 5, [1, 1, 3]),
    "short lengths": (Segments.from_lengths, [2, 1], (5,), 2, [0, 0, 1, -1, -1]),
    "no lengths": (Segments.from_lengths, [], (2,), 0, [-1, -1]),
    "zero lengths": (Segments.from_lengths, [0, 0], (0,), 2, []),
    "offsets": (Segments.from_offsets, [0, 2, 2, 3, 3], (3,), 4, [0, 0, 2]),
    "inner offsets": (Segments.from_offsets, [1, 2, 4], (5,), 2, [-1, 0, 1, 1, -1]),
    "one offset": (Segments.from_offsets, [0], (2,), 0, [-1, -1]),
    "starts": (Segments.from_starts, [0, 0, 3], (5,), 3, [1, 1, 1, 2, 2]),
    "late starts": (Segments.from_starts, [1, 3], (3,), 2, [-1, 0, 0]),
    "no starts": (Segments.from_starts, [], (2,), 0, [-1, -1]),
}


def owners(segments):
    """Each row's segment, or -1 for padding. The id that padding holds is not specified."""
    ids, mask = np.asarray(segments.ids), np.asarray(segments.mask)
    assert mask.dtype == bool
    np.testing.assert_array_equal(mask, (ids >= 0) & (ids < segments.num_segments))
    return np.where(mask, ids, -1).tolist()


@pytest.mark.parametrize("traced", [False, True], ids=["known", "traced"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_constructors(case, traced):
    constructor, array, arguments, num_segments, desired = case

    def build(array):
        return constructor(array, *arguments)

    segments = (jax.jit(build) if traced else build)(np.int32(array))
    assert (segments.num_segments, segments.num_rows) == (num_segments, len(desired))
    assert type(segments.num_segments) is int
    assert owners(segments) == desired


def test_sizes_are_inferred_from_known_values():
    for segments in (
        Segments.from_ids(np.int32([0, 0, 2])),
        Segments.from_lengths(np.int32([2, 0, 1])),
        Segments.from_offsets(jax.numpy.int32([0, 2, 2, 3])),
    ):
        assert (segments.num_segments, segments.num_rows, owners(segments)) == (3, 3, [0, 0, 2])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["known", "traced"])
def test_narrow_lengths_do_not_overflow(transform):
    segments = transform(lambda lengths: Segments.from_lengths(lengths, 400))(np.uint8([200, 200]))
    assert owners(segments) == [0] * 200 + [1] * 200


@pytest.mark.parametrize(
    "constructor, array, desired",
    [
        (Segments.from_offsets, [0, 2, 5], [0, 0, 1]),
        (Segments.from_offsets, [-4, 1, 2], [0, 1, -1]),
        (Segments.from_starts, [0, 2, 9], [0, 0, 1]),
        (Segments.from_lengths, [2, 5, 1], [0, 0, 1]),
        (Segments.from_lengths, [1, 2**31 - 1, 2**31 - 1], [0, 1, 1]),
        (Segments.from_lengths, [1, -1, 2], [0, 2, 2]),
    ],
)
def test_traced_boundaries_are_clipped(constructor, array, desired):
    assert owners(jax.jit(lambda array: constructor(array, 3))(np.int32(array))) == desired


def test_any_traced_offsets_give_results_that_agree_with_the_ids(implementation):
    x = np.float32([1, 2, 4, 8])

    @jax.jit
    def total(offsets):
        segments = Segments.from_offsets(offsets, len(x))
        return segments, jaxops.segment_sum(x, segments, implementation=implementation)

    for offsets in itertools.product([-(2**31), 0, 1, 3, 2**31 - 1], repeat=3):
        segments, out = total(np.int32(offsets))
        ids = np.array(owners(segments))
        assert out.tolist() == [x[ids == 0].sum(), x[ids == 1].sum()], offsets


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["known", "traced"])
def test_a_mask_pools_each_batch_row(transform, implementation):
    mask = np.array([[True, False, True], [False] * 3, [False, True, False]])
    x = np.where(mask, np.arange(9, dtype=np.float32).reshape(3, 3), np.nan)[..., None]
    segments = transform(Segments.from_mask)(mask)
    assert (segments.num_segments, segments.num_rows) == (3, 9)
    assert owners(segments) == [[0, -1, 0], [-1] * 3, [-1, 2, -1]]

    options = {"implementation": implementation}
    mean = jaxops.segment_pool(x, segments, "MEAN", **options)
    np.testing.assert_array_equal(mean, [[1], [0], [7]])
    bags = jaxops.gather_reduce(
        np.float32([1, 10, 100]), np.int32([[0, 1, 2]] * 3), segments, **options
    )
    np.testing.assert_array_equal(bags, [101, 0, 10])


@pytest.mark.slow
def test_every_op_takes_segments_through_jit(implementation):
    lengths = np.int32([3, 0, 7, 1, 2, 5, 2, 0])
    ids = np.r_[np.repeat(np.arange(SEGMENTS), lengths), [-1] * 4]
    inputs = make_inputs()._replace(ids=Segments.from_lengths(lengths, ROWS))
    # These read their ids exactly as others do.
    names = tuple(n for n in EVERY_OP if n not in ("quantile", "median", "rank", "first", "last"))
    results = catalogue.compiled(names, implementation=implementation)(inputs)
    catalogue.assert_results(results, catalogue.expected(names, inputs._replace(ids=ids)))


def test_new_values_of_the_same_sizes_do_not_retrace():
    traces = []

    @jax.jit
    def count(segments):
        traces.append(segments.num_segments)
        return jaxops.segment_count(segments)

    for lengths in ([1, 3], [2, 0], [1, 1, 1]):
        assert count(Segments.from_lengths(np.int32(lengths), 4)).tolist() == lengths
    assert traces == [2, 3]


def test_segments_can_be_built_under_vmap_and_then_mapped_or_scanned(implementation):
    batch = jax.vmap(lambda lengths: Segments.from_lengths(lengths, 3))(np.int32([[1, 2], [2, 0]]))

    def total(segments):
        return jaxops.segment_sum(np.float32([1, 2, 4]), segments, implementation=implementation)

    np.testing.assert_array_equal(jax.vmap(total)(batch), [[1, 6], [3, 0]])
    np.testing.assert_array_equal(jax.lax.map(total, batch), [[1, 6], [3, 0]])


def test_tree_functions_may_put_anything_in_the_leaves():
    segments = Segments.from_lengths(np.int32([2, 1]))
    assert jax.tree.structure(jax.tree.map(lambda _: "spec", segments)) == jax.tree.structure(
        segments
    )
    assert jax.eval_shape(lambda segments: segments, segments).num_segments == 2
    assert owners(jax.device_get(segments)) == [0, 0, 1]


def test_changing_the_numpy_ids_afterwards_does_not_change_the_segments():
    ids = np.int32([0, 0, 1])
    segments = Segments.from_ids(ids)
    ids[:] = 1
    assert owners(segments) == [0, 0, 1]


def test_num_rows_may_be_a_numpy_integer():
    segments = jax.jit(lambda lengths: Segments.from_lengths(lengths, np.uint8(3)))(
        np.int32([1, 1])
    )
    assert owners(segments) == [0, 1, -1]


def test_known_boundaries_compile_nothing(caplog):
    lengths = jax.device_put(np.int32([5, 0, 72]))
    with jax.log_compiles():
        made = [
            Segments.from_lengths(lengths),
            Segments.from_offsets([0, 5, 5, 77]),
            Segments.from_starts(np.uint8([0, 5, 5]), 77),
            Segments.from_ids([0] * 5 + [2] * 72),
        ]
    assert "Compiling" not in caplog.text
    assert [owners(segments) for segments in made] == [[0] * 5 + [2] * 72] * 4


def test_repr():
    batch, seen = Segments.from_packed([[1, 1, 0], [4, 5, 5]], padding=0), []
    facts = "num_segments=4, num_rows=6, padding=1, sorted, per_row=2"
    assert repr(batch) == f"Segments({facts}, ids=[[0 0 -1] [2 3 3]])"
    jax.eval_shape(seen.append, batch)
    assert repr(*seen) == f"Segments({facts.replace('padding=1, ', '')}, ids=int32[2,3])"
    assert repr(jax.tree.map(lambda _: "spec", batch)) == "Segments(num_segments=4, ids='spec')"
    large = "Segments(num_segments=999, num_rows=999, padding=0, ids=[0 1 2 ... 996 997 998])"
    assert repr(Segments.from_ids(np.arange(999))) == large


@pytest.mark.parametrize("segments", [SEGMENTS, 1000], ids=["dense", "sparse"])
@pytest.mark.parametrize("how", ["default", "plain", "exported"])
def test_sorting_once(how, segments):
    ids = np.stack([make_inputs(seed, segments=segments).ids for seed in range(2)])
    sort = jax.jit(jax.vmap(lambda ids: Segments.from_unsorted(ids, segments)))
    with jaxops.plain_jax() if how == "plain" else jax.named_scope(how):
        found, order = (jax.export.export(sort)(ids).call if how == "exported" else sort)(ids)
    keys = np.where(ids < 0, segments, ids)
    assert (order.dtype, found.num_segments, found.in_order) == (np.int32, segments, True)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(found.ids, np.where(np.sort(keys) < segments, np.sort(keys), -1))


def test_sorting_nothing_and_a_column():
    assert Segments.from_unsorted([], 3)[1].shape == (0,)
    assert Segments.from_unsorted([-1, 7], 0)[1].tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"\(2, 1\).*ravel"):
        Segments.from_unsorted([[1], [0]])


@given(lengths=arrays(np.int32, SEGMENTS, elements=st.integers(0, 3)))
def test_lengths_offsets_and_starts_describe_the_same_segments(lengths):
    offsets = np.r_[0, np.cumsum(lengths)]
    for segments in (
        jaxops.Segments.from_lengths(lengths, ROWS),
        jaxops.Segments.from_offsets(offsets, ROWS),
        jaxops.Segments.from_starts(offsets, ROWS),
    ):
        # From starts, the rows left over make one more segment.
        real = np.asarray(segments.ids)[np.asarray(segments.mask)]
        real = real[real < SEGMENTS] if segments.num_segments > SEGMENTS else real
        np.testing.assert_array_equal(real, np.repeat(np.arange(SEGMENTS), lengths))


def test_repr_says_only_what_is_true():
    segments = Segments.from_lengths([1, 2])
    assert "sorted" not in repr(jax.tree.map(lambda ids: np.asarray(ids)[::-1], segments))
    segments.ids.delete()
    assert repr(segments) == "Segments(num_segments=2, deleted)"


def test_a_program_holds_known_lengths_and_not_an_id_for_each_row():
    total = jax.jit(lambda x: jaxops.segment_sum(x, Segments.from_lengths([70_000, 0, 2])))
    x = np.ones(70_002, np.float32)
    assert max(map(np.size, total.trace(x).jaxpr.consts), default=0) <= 4
    assert total(x).tolist() == [70_000, 0, 2]


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_the_ids_of_a_sharded_batch_can_be_read_outside_jit(kind):
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])):
        batch = jax.device_put(Segments.from_mask([[1, 1, 0], [1, 0, 0]]), jax.P("d"))
        found = batch.ids, Segments.from_ids(batch).ids, jax.jit(lambda: batch.ids)()
    assert [ids.tolist() for ids in found] == [[[0, 0, -1], [1, -1, -1]]] * 3


@pytest.mark.parametrize("mapping", ["vmap", "pmap", "shard_map"])
def test_known_segments_stay_known_under_a_named_axis(mapping):
    ids, x = jax.numpy.array([0, 0, 1, 1]), np.arange(8, dtype=np.float32).reshape(2, 4)
    batch = jax.tree.map(lambda ids: ids[::-1], Segments.from_mask(np.ones((2, 2), bool)))

    def sums(row):
        groupings = [
            Segments.from_lengths([2, 2]),
            Segments.from_ids(ids),
            Segments.from_keys([5, 5, 7, 7])[0],
            Segments.from_packed([[1, 1, 2, 2]]),
            Segments.from_ids(batch.ids),
        ]
        rows = (row.reshape(segments.ids.shape) for segments in groupings)
        # The length of a dense batch is inferred, which takes known ids.
        return [dense.sum(1) for dense, _ in map(jaxops.segment_to_dense, rows, groupings)]

    if mapping == "shard_map":
        with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])):
            mapped = jax.jit(jax.shard_map(sums, out_specs=jax.P("d")))
            found = mapped(jax.device_put(x, jax.P("d")))
    else:
        found = getattr(jax, mapping)(sums, axis_name="d")(x)
    assert [np.ravel(np.asarray(own)).tolist() for own in found] == [[1, 5, 9, 13]] * 5


def test_known_ids_keep_their_sharding_under_a_named_vmap():
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])):
        ids = jax.device_put(np.int32([0, 0, 1, 7]), jax.P("d"))
        spread = jax.vmap(
            lambda v: jaxops.segment_broadcast(v, Segments.from_ids(ids, 2)), axis_name="b"
        )
        rows = jax.jit(spread)(np.float32([[3, 5]]))
    assert (rows.tolist(), rows.sharding.spec) == ([[3, 3, 5, 0]], jax.P(None, "d"))


def test_an_edit_of_a_batchs_ids_on_the_host_raises():
    batch = jax.tree.map(np.array, Segments.from_mask(np.ones((2, 3), bool)))
    with pytest.raises(ValueError, match="read-only"):
        batch.ids[0, 0] = -1
