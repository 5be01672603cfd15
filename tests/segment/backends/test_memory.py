"""Bounds on temporaries: XLA's, read from the compiler, and the C++ kernels' own, from a run."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.cpu.library import take_scratch_peak
from tests.segment import catalogue
from tests.segment.lowering import shaped, temporaries

pytestmark = pytest.mark.usefixtures("quick_compiles")

DTYPES = [jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn, jnp.int8]
BATCH, ROWS, TABLE, WIDTH = 16, 5_000, 2_000_000, 64

# The ops that read a few rows of a large table: the table's shape, and the call.
READERS = {
    "broadcast": ((TABLE, WIDTH), lambda t, x, i, j, **o: jaxops.segment_broadcast(t, i, **o)),
    "from_dense": (
        (TABLE // 4, 4, WIDTH),
        lambda t, x, i, j, **o: jaxops.segment_from_dense(t, i, overflow="drop", **o),
    ),
    "dot by source": ((TABLE, WIDTH), lambda t, x, i, j, **o: jaxops.gather_dot(t, i, x, j, **o)),
    "dot by target": ((TABLE, WIDTH), lambda t, x, i, j, **o: jaxops.gather_dot(x, j, t, i, **o)),
    "map": (
        (TABLE, WIDTH),
        lambda t, x, i, j, **o: jaxops.gather_map(
            lambda a, _, b: a * b, i, j, source_data=t, edge_data=x, **o
        ),
    ),
    "matmul": ((TABLE // 4, WIDTH, 4), lambda t, x, i, j, **o: jaxops.segment_matmul(x, t, i, **o)),
} | {
    f"gather_{reduce}": (
        (TABLE, WIDTH),
        lambda t, x, i, j, reduce=reduce, **o: jaxops.gather_reduce(
            t, i, j, 100, reduce=reduce, weights=x[:, 0], **o
        ),
    )
    for reduce in ("sum", "mean", "weighted_mean", "max")
}
# Whether the rows and weights, the table's index and the other index are mapped.
MAPPINGS = [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)]


def with_pullback(function):
    def both(*operands):
        out, pullback = jax.vjp(function, *operands)
        return out, pullback(out) if jnp.issubdtype(out.dtype, jnp.inexact) else None

    return both


def batched(operands, axes):
    pairs = zip(operands, axes, strict=True)
    return [a if axis is None else shaped(BATCH, *a.shape, dtype=a.dtype) for a, axis in pairs]


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", READERS)
def test_a_large_table_is_only_read(name, dtype, implementation):
    shape, op = READERS[name]
    # Each dtype takes half of the mappings, and the two implementations take those in turn.
    mappings = [None, *MAPPINGS][DTYPES.index(dtype) % 2 :: 2]
    mappings = mappings[(DTYPES.index(dtype) // 2 + (implementation == "xla")) % 2 :: 2]
    if dtype == jnp.int8 and "dot" in name and implementation == "native":
        implementation = None  # the kernels have no dot product of integers
    op = functools.partial(op, implementation=implementation)
    table, index = shaped(*shape, dtype=dtype), shaped(ROWS, dtype=np.int32)
    others = (shaped(ROWS, WIDTH, dtype=dtype), index, index)
    for axes in mappings:
        mapped = op if axes is None else jax.vmap(op, (None, *axes))
        operands = others if axes is None else batched(others, axes)
        # Any copy of the table takes a byte for each value at the least.
        assert temporaries(with_pullback(mapped), table, *operands) < table.size, axes


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [n for n in catalogue.EVERY_OP if not n.startswith("pool")])
def test_every_op_holds_a_few_arrays_of_its_own_size(name, dtype):
    def op(inputs):
        function, operands = catalogue.as_function(name, inputs)
        return with_pullback(function)(*operands)

    rows, segments, width = 2_000, 500, 16
    inputs = catalogue.make_inputs(0, rows, segments, width)
    inputs = jax.tree.map(
        lambda a: shaped(*a.shape, dtype=dtype if a.dtype.kind == "f" else a.dtype), inputs
    )
    # The catalogue makes matrices and slots from its table, which are larger than the rows.
    own = 4 * BATCH * max(rows * width, segments * width * width * (name == "matmul"))
    own *= len(catalogue.SLOTS) if name == "chunked_dot" else 1  # whose one chunk has all the slots
    # The dtypes take the mappings in turn, so that each op meets all of both.
    turn = (DTYPES.index(dtype) + catalogue.EVERY_OP.index(name)) % 3
    fields = [("x", "table", "weights"), ("ids", "sources"), inputs._fields][turn]
    axes = catalogue.Inputs(*(0 if field in fields else None for field in inputs._fields))
    size = temporaries(jax.vmap(op, (axes,)), catalogue.Inputs(*batched(inputs, axes)))
    assert size < (24 if name == "prod" else 8) * own, fields


@pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)
def test_negative_sampling_shares_its_table(implementation):
    def scores(x, y, sources, targets):
        return jaxops.gather_dot(x, sources, y, targets, implementation=implementation)

    table, index = shaped(100_000, 64), shaped(256, 512, dtype=np.int32)
    both = with_pullback(jax.vmap(scores, (None, None, 0, 0)))
    assert temporaries(both, table, table, index, index) < 4 * table.size * 4


@pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)
def test_tables_of_two_dtypes(implementation):
    x, y = shaped(10**6, 64, dtype=jnp.bfloat16), shaped(1000, 64)
    index = shaped(20_000, dtype=np.int32)
    dot = functools.partial(jaxops.gather_dot, implementation=implementation)
    assert temporaries(with_pullback(dot), x, index, y, index) < x.size / 2


def test_a_few_rows_convert_only_their_own_matrices():
    x, matrices = shaped(8, 512, dtype=jnp.bfloat16), shaped(256, 512, 512, dtype=jnp.bfloat16)
    size = temporaries(jaxops.segment_matmul, x, matrices, shaped(8, dtype=np.int32))
    assert size < matrices.size / 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_few_rows_of_a_large_table_give_the_same_values(dtype, mapped, implementation):
    names = ("sum", "broadcast", "dot", "gather_sum", "gather_max")
    inputs = catalogue.make_inputs(rows=8, segments=40)
    # Small whole numbers are exact in every dtype.
    whole = jax.tree.map(lambda a: np.sign(a) if a.dtype.kind == "f" else a, inputs)
    whole = whole._replace(ids=whole.ids // 8, sources=whole.sources // 8)
    narrow = jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, whole)

    def evaluate(inputs, name):
        def op(table, ids, sources):
            own = inputs._replace(table=table, ids=ids, sources=sources)
            return catalogue.call(name, own, implementation=implementation)

        indices = inputs.ids, inputs.sources
        if mapped:
            op, indices = jax.vmap(op, (None, 0, 0)), [jnp.stack([i, i[::-1]]) for i in indices]
        out, pullback = jax.vjp(lambda table: op(table, *indices), inputs.table)
        return out, *pullback(jnp.ones_like(out))

    for name in names:
        actual, desired = (jax.jit(evaluate, static_argnums=1)(i, name) for i in (narrow, whole))
        for a, b in zip(actual, desired, strict=True):
            np.testing.assert_allclose(
                np.float32(a), b, rtol=float(jnp.finfo(dtype).eps), err_msg=name
            )


EDGES, NODES, FEATURES = 2_000_000, 50_000, 128


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("pooltype", ["SUM", "MEAN", "MAX"])
def test_native_pooling_holds_no_copy_of_its_input(pooltype, dtype, implementation):
    def both_passes(x, ids, cotangent):
        def pool(x):
            return jaxops.segment_pool(x, ids, pooltype, NODES, implementation=implementation)

        out, pullback = jax.vjp(pool, x)
        return out, pullback(cotangent)

    x, ids = shaped(EDGES, FEATURES, dtype=dtype), shaped(EDGES, dtype=jnp.int32)
    size = temporaries(both_passes, x, ids, shaped(NODES, FEATURES, dtype=dtype))
    assert size < math.prod(x.shape) * x.dtype.itemsize / 4


@pytest.mark.parametrize(
    "reduce, ties, weight_shape",
    [
        ("sum", "split", None),
        ("mean", "split", (EDGES,)),
        ("sum", "split", (EDGES, 4)),
        ("max", "split", (EDGES,)),
        ("min", "first", None),
    ],
    ids=["sum", "weighted mean", "heads", "weighted max", "first min"],
)
def test_the_gradient_of_gather_reduce_holds_no_row_per_edge(
    reduce, ties, weight_shape, implementation
):
    def loss(x, weights, sources, ids):
        options = {"reduce": reduce, "ties": ties, "implementation": implementation}
        return (jaxops.gather_reduce(x, sources, ids, NODES, weights=weights, **options) ** 2).sum()

    x, indices = shaped(NODES, 4, FEATURES // 4), shaped(EDGES, dtype=jnp.int32)
    weights = None if weight_shape is None else shaped(*weight_shape)
    size = temporaries(jax.grad(loss, (0, 1)), x, weights, indices, indices)
    assert size < EDGES * FEATURES * 4 / 8


def scratch(function, *arguments):
    take_scratch_peak()
    jax.block_until_ready(function(*arguments))
    return take_scratch_peak()


@pytest.mark.parametrize("order", [np.sort, np.asarray], ids=["sorted", "unsorted"])
@pytest.mark.parametrize("segments", [3, 2_000, 20_000])
def test_the_kernels_own_scratch_is_a_fraction_of_the_rows(segments, order, native):
    ids = order(np.random.default_rng(0).integers(0, segments, 200_000, np.int32))
    x = np.ones((len(ids), 16), jnp.bfloat16)

    def gradients(x):
        def total(op, *arguments, **options):
            return op(*arguments, ids, segments, **options).astype(np.float32).sum()

        gathered = jax.grad(lambda x: total(jaxops.gather_reduce, x, ids, reduce="mean"))
        return jax.grad(lambda x: total(jaxops.segment_sum, x))(x), gathered(x[:segments])

    assert 0 < scratch(jax.jit(gradients), x) < 4 * x.size / 3


@pytest.mark.parametrize("op", [jaxops.segment_cumsum, jaxops.segment_softmax])
def test_scratch_follows_the_rows_and_not_the_number_of_segments(op, native):
    x = np.ones((2_000, 64), np.float32)
    assert 0 < scratch(op, x, np.arange(len(x))[::-1] * 1_000, 2_000_000) < 3 * x.nbytes
