"""`Segments` that `jax.tree.map` has rearranged beside their data, as a data loader does."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.compilers import exported_for
from benchmarks.traffic import collectives
from jaxops import Segments
from jaxops._dispatch import Context
from tests.segment import catalogue
from tests.segment.catalogue import EVERY_OP, PER_ROW, make_inputs
from tests.segment.meshes import both_kinds, make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")

# One op for each way in which a result depends on where its rows stand.
TELLING = ("sum", "argmax", "decayed", "to_dense")
# Every function, but not each `pooltype` and `reduce`, which read their ids alike.
ALIKE = (*catalogue.POOLS[1:], "gather_mean", "gather_min", "gather_std")
EVERY_FUNCTION = tuple(name for name in EVERY_OP if name not in ALIKE)
X = np.float32([[1, 1], [10, 10], [100, 100]])
LEAST = np.iinfo(np.int32).min


def packed(rng, shape=(4, 6)):
    ids = np.sort(rng.integers(1, 3, shape), 1) * (np.arange(shape[1]) < rng.integers(2, 8, (4, 1)))
    return Segments.from_packed(ids, 2, padding=0)


def masked(rng, shape=(8, 3)):
    return Segments.from_mask((rng.random(shape) < 0.7) | (np.arange(shape[1]) == 0))


def lengths(rng):
    return rng.integers(0, 4, 8)


KINDS = {
    "packed": packed,
    "square packed": functools.partial(packed, shape=(4, 4)),
    "mask": masked,
    "square mask": functools.partial(masked, shape=(8, 8)),
    "lengths": lambda rng: Segments.from_lengths(lengths(rng), 24),
    "offsets": lambda rng: Segments.from_offsets(np.cumsum([1, *lengths(rng)]).clip(0, 24), 24),
    "starts": lambda rng: Segments.from_starts(np.cumsum(lengths(rng)), 24),
    "unsorted": lambda rng: Segments.from_unsorted(rng.integers(-1, 9, 24), 8)[0],
    "ids": lambda rng: Segments.from_ids(rng.integers(-1, 9, 24), 8),
    "keys": lambda rng: Segments.from_keys(rng.integers(-4, 4, 24) * 1000, 8)[0],
}
# Each takes an array and a permutation of each length.
MOVES = {
    "shuffle": lambda a, order: a[order[len(a)]],
    "resample": lambda a, order: a[order[len(a)] // 2],
    "flip": lambda a, order: a[::-1],
    "shuffle the tokens": lambda a, order: a[..., order[a.shape[-1]]],
    "flip the tokens": lambda a, order: a[..., ::-1],
    "transpose": lambda a, order: a.T,
    "slice": lambda a, order: a[len(a) // 2 :],
    "tile": lambda a, order: np.concatenate([a, a]),
    "tile the tokens": lambda a, order: np.concatenate([a, a], -1),
    "ravel": lambda a, order: a.ravel(),
    "stack": lambda a, order: np.stack([a, a[::-1]]),
}
OF_THE_BATCH = ("shuffle", "resample", "flip")


def rearranged(kind, move, seed):
    """The rearranged `Segments`, and the ids that they must stand for."""
    rng = np.random.default_rng(seed)
    made, order = KINDS[kind](rng), [rng.permutation(length) for length in range(25)]
    ids = MOVES[move](np.asarray(made.ids), order)
    if made.per_row and move in OF_THE_BATCH:
        for row, tokens in enumerate(ids := ids.copy()):
            tokens[tokens >= 0] = row * made.per_row + tokens[tokens >= 0] % made.per_row
    return jax.tree.map(lambda leaf: MOVES[move](np.asarray(leaf), order), made), ids


def values(names, inputs, **options):
    """The ops' results on `Segments` of any shape, given and returned with a row for each id."""
    shape = inputs.ids.ids.shape
    per_row = {name: getattr(inputs, name) for name in ("x", "weights", "sources")}
    inputs = inputs._replace(**{n: a.reshape(shape + a.shape[1:]) for n, a in per_row.items()})
    out = {name: catalogue.call(name, inputs, **options) for name in names}
    return {n: jax.lax.collapse(a, 0, len(shape)) if n in PER_ROW else a for n, a in out.items()}


@functools.cache
def program(names, **options):
    return jax.jit(functools.partial(values, names, **options))


def case(names, kind, move, seed):
    segments, ids = rearranged(kind, move, seed)
    np.testing.assert_array_equal(segments.ids, ids)
    inputs = make_inputs(seed, ids.size, segments.num_segments)._replace(ids=ids.ravel())
    desired = {name: out[0] for name, out in catalogue.expected(names, inputs).items()}
    return inputs._replace(ids=segments), desired


def check(names, kind, moves, **options):
    for seed, move in enumerate([*moves] * 3):
        inputs, desired = case(names, kind, move, seed)
        for name, out in program(names, **options)(inputs).items():
            catalogue.assert_close(out, desired[name], label=f"{name} after a {move}, seed {seed}")


on_the_cpu = pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)


@on_the_cpu
@pytest.mark.parametrize("kind", ["square packed", "lengths"])
def test_moves_that_keep_the_shape(kind, implementation):
    check(TELLING, kind, list(MOVES)[:6], implementation=implementation)


@pytest.mark.slow
@on_the_cpu
@pytest.mark.parametrize("kind", KINDS)
def test_every_op_after_every_move(kind, implementation):
    """A square batch differs from the others only where it stays square."""
    moves = list(MOVES)[: 6 if "square" in kind else None]
    check(EVERY_FUNCTION, kind, moves, implementation=implementation)


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_with_one_device_visible(marks, python):
    """The other tests see eight devices, and most users one."""
    tests = [f"{__file__}::{name}" for name in ONE_DEVICE[marks]]
    options = ["-q", "-pno:cacheprovider", "-m", marks]
    assert " passed" in python("-m", "pytest", *options, *tests, JAX_NUM_CPU_DEVICES="1")


ONE_DEVICE = {
    "not slow": ["test_moves_that_keep_the_shape", "test_a_reversed_batch_pools_in_its_new_order"],
    "slow": [
        f"test_every_op_after_every_move[{kind}-{implementation}]"
        for kind in ("packed", "square mask", "lengths")
        for implementation in ("xla", "native")
    ],
}


def test_a_reversed_batch_pools_in_its_new_order():
    def pooled(x, segments):
        x, segments = jax.tree.map(lambda a: a[::-1], (x, segments))
        return jaxops.segment_sum(x, segments), segments

    for function in (pooled, jax.jit(pooled)):
        sums, segments = function(X, Segments.from_mask(X > 0))
        assert sums.tolist() == [200, 20, 2]
    for same in (segments, pickle.loads(pickle.dumps(segments)), Segments.from_ids(segments)):
        assert same.ids.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert jaxops.segment_sum(X[::-1], segments, mode="clip").tolist() == [200, 20, 2]
    assert jaxops.gather_reduce([5, 6, 7], segments, segments).tolist() == [10, 12, 14]
    with jaxops.plain_jax():
        assert jaxops.segment_sum(X[::-1], segments).tolist() == [200, 20, 2]


@pytest.mark.parametrize("backend", ["xla", "native", "plain"], indirect=True)
def test_a_transposed_batch_keeps_every_row(backend):
    """On a GPU its rows count as out of order, and give NaN."""
    segments = jax.tree.map(jnp.transpose, Segments.from_mask(np.ones((3, 4), bool)))
    x = np.ones((4, 3), np.float32)
    assert jaxops.segment_cumsum(x, segments, **backend)[:, 0].tolist() == [1, 2, 3, 4]
    assert jaxops.segment_to_dense(x, segments, **backend)[0].tolist() == [[1] * 4] * 3


def test_the_gradient_of_a_transposed_square_batch():
    segments = jax.tree.map(jnp.transpose, Segments.from_mask([[1, 1], [1, 0]]))
    slopes = jax.grad(lambda x: jaxops.segment_mean(x, segments) @ np.float32([2, 10]))(X[:2])
    assert slopes.tolist() == [[1, 10], [1, 0]]


def test_tokens_that_changed_rows_in_a_batch_of_the_same_shape_give_nan():
    segments = jax.tree.map(lambda a: a.T.reshape(a.shape), Segments.from_mask(X > 0))
    sums, pullback = jax.vjp(lambda x: jaxops.segment_sum(x, segments), X)
    assert np.isnan(sums).all() and np.isnan(pullback(X[:, 0])).all()
    assert (jaxops.segment_count(segments) == LEAST).all()
    assert jaxops.segment_sum(X, Segments.from_ids(segments.ids)).tolist() == [11, 101, 110]


@pytest.mark.parametrize("platform", ["cuda", pytest.param("tpu", marks=pytest.mark.slow)])
def test_a_gpu_or_tpu_is_right_or_gives_nan(platform):
    names = ("sum", "cumsum", "shift", "decayed", "positions", "to_dense", "from_dense")
    inputs, desired = case(names, "lengths", "ravel", 0)
    run = jax.jit(exported_for(platform, program(names), inputs))
    jax.tree.map(catalogue.assert_close, run(inputs), desired)
    for seed, move in enumerate(OF_THE_BATCH):
        inputs, desired = case(names, "lengths", move, seed)
        for name, out in jax.device_get(run(inputs)).items():
            is_spoiled = np.isnan(out) | (out == LEAST)
            assert is_spoiled.any() == (name != "sum")
            catalogue.assert_close(out[~is_spoiled], desired[name][~is_spoiled], label=name)


@pytest.mark.parametrize("dtype, decay", [(np.int8, None), (np.int32, 2)])
def test_a_spoiled_integer_does_not_wrap_into_a_likely_one(dtype, decay):
    x, segments = np.ones(4, dtype), Segments(np.int32([1, 0, 0, 1]), 2, True)
    sums = jax.jit(functools.partial(jaxops.segment_cumsum, decay=decay))
    least = np.iinfo(dtype).min
    out = exported_for("cuda", sums, x, segments)(x, segments)
    assert out.tolist() == [1, least, least, 1 + (decay or 1)]


@pytest.mark.slow
def test_a_spoiled_row_spoils_what_it_carries_to_the_next_device(monkeypatch):
    monkeypatch.setattr(Context, "on_cpu", False)
    arrays = np.float32([1, 10, 100, 1000]), Segments(np.int32([1, 0, 0, 0]), 2, True)
    rows = jax.NamedSharding(make_mesh(jax.sharding.AxisType.Auto, (2,)), jax.P("d"))
    out = jaxops.segment_cumsum(*jax.device_put(arrays, rows), decay=0.5, implementation="xla")
    np.testing.assert_array_equal(out, [1, np.nan, np.nan, np.nan])


def test_known_ids_can_be_read_whatever_mesh_is_set():
    mesh, ids = make_mesh(jax.sharding.AxisType.Explicit), jnp.array([0, 1, 5])
    batch = jax.device_put(Segments.from_mask(X > 0), jax.devices()[0])
    for context in (jax.set_mesh, lambda mesh: jax.sharding.use_abstract_mesh(mesh.abstract_mesh)):
        with context(mesh):
            found = batch.ids, Segments.from_ids(ids, 2).ids
        assert [array.tolist() for array in found] == [[[0, 0], [1, 1], [2, 2]], [0, 1, -1]]
    inferring = jax.jit(lambda: jaxops.segment_to_dense(ids, Segments.from_ids(ids, 2))[0])
    assert inferring().tolist() == [[0], [1]]


@pytest.mark.emulated
@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", ["sum", "mean", "max", "softmax"])
def test_the_cuda_kernels_give_nan_for_a_false_order(name, implementation):
    inputs, _ = case((name,), "lengths", "shuffle", 0)
    assert np.isnan(values((name,), inputs, implementation=implementation)[name]).all()


def on_a_batch(x, segments, **placed):
    return jaxops.segment_sum(x, segments, **placed), jaxops.segment_cumsum(x, segments)


@pytest.mark.slow
@both_kinds
def test_a_shuffled_batch_on_a_mesh_sends_nothing(kind):
    (segments, ids), x = rearranged("square packed", "shuffle", 0), np.float32(np.tri(4) + 1)
    with jax.set_mesh(make_mesh(kind)):
        placed = jax.device_put((x, segments), jax.P("d"))
        function = functools.partial(on_a_batch, out_sharding=jax.P("d"))
        compiled = jax.jit(function).lower(*placed).compile()
        transposed = jax.device_put(jax.tree.map(np.transpose, (x, segments)), jax.P("d"))
    assert not collectives(compiled)
    jax.tree.map(catalogue.assert_close, compiled(*placed), on_a_batch(x, Segments(ids, 8)))
    assert all(np.isnan(out).any() for out in compiled(*transposed))


def test_nor_does_a_square_batch_that_only_jit_shards():
    (segments, ids), x = rearranged("square packed", "shuffle", 0), np.float32(np.tri(4) + 1)
    rows = jax.NamedSharding(make_mesh(jax.sharding.AxisType.Auto), jax.P("d"))
    compiled = (
        jax.jit(on_a_batch, in_shardings=rows, out_shardings=rows).lower(x, segments).compile()
    )
    assert not collectives(compiled)
    jax.tree.map(catalogue.assert_close, compiled(x, segments), on_a_batch(x, Segments(ids, 8)))


@pytest.mark.parametrize("kind", KINDS)
def test_every_constructor_marks_padding_with_minus_one(kind):
    segments = KINDS[kind](np.random.default_rng(1))
    np.testing.assert_array_equal(np.asarray(segments.ids)[~segments.mask], -1)


def test_the_ids_of_segments_count_no_padding():
    for make in (Segments.from_lengths, jax.jit(Segments.from_lengths, static_argnums=1)):
        assert jaxops.segment_count(make(np.array([2, 3]), 6).ids).tolist() == [2, 3]
    for make in (Segments.from_ids, jax.jit(Segments.from_ids, static_argnums=1)):
        assert make(jnp.array([-7, 0, 2]), 2).ids.tolist() == [-1, 0, -1]


def test_a_part_of_a_masked_batch_keeps_its_ids():
    segments = jax.tree.map(lambda ids: ids[2:], jaxops.Segments.from_mask(np.ones((4, 2), bool)))
    assert jaxops.segment_sum(np.ones((2, 2)), segments).tolist() == [0, 0, 2, 2]
