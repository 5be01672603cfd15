"""Every segment op behind one signature, so that one compiled program can check them all."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxops

from . import reference

REDUCTIONS = ("sum", "mean", "max", "min")
POOLS = tuple(f"pool_{name}" for name in REDUCTIONS)
# "gather_chunked" is "gather_sum" by `gather_map_reduce`, and "chunked_dot" "dot" by `gather_map`.
GATHERS = tuple(f"gather_{name}" for name in (*REDUCTIONS, "std", "chunked"))
DOTS = ("dot", "chunked_dot")
CHUNKED = ("gather_std", "gather_chunked", "chunked_dot")
OF_IDS = ("count", "positions")  # which take no data
OF_TABLE = ("broadcast", "from_dense")
PRODUCTS = (*DOTS, "matmul")
PER_ROW = (*reference.PER_ROW, *OF_TABLE, *PRODUCTS, "positions")
INTEGER = ("argmax", "argmin", "rank", *OF_IDS)
EVERY_OP = (
    *(*REDUCTIONS, "prod", "var", "std", "logsumexp", "argmax", "argmin", "count"),
    *(*PER_ROW, *reference.CHOOSING, *POOLS, *GATHERS),
)
# The ops that sort, and those that depend on the order in which rows stand.
SORTING = ("top_k", "rank", "quantile", "median")
PLACING = ("positions", "first", "last", "to_dense", "from_dense", "shift")

# Compiling is the cost of these tests, so costly ones leave out ops that mirror or are part of
# others (DISTINCT), or keep only one op of each kind (BASIC).
DISTINCT = (
    *("prod", "mean", "max", "std", "logsumexp", "argmax", "softmax", "log_softmax", "cumsum"),
    *("broadcast", "quantile", "normalize", "dot", "matmul", "gather_sum", "gather_max"),
    *("decayed", "shift", "gather_chunked"),
)
BASIC = ("sum", "max", "softmax", "broadcast", "gather_sum")

ROWS, SEGMENTS, WIDTH = 24, 8, 3
# A result with several entries for each segment has one for each of these factors of its probe.
SLOTS = (1, -2, 4, 2)
SLOTTED = ("top_k", "to_dense")
KEYWORDS = {
    "top_k": {"k": len(SLOTS)},
    "to_dense": {"max_length": len(SLOTS), "overflow": "drop"},
    "quantile": {"q": 0.375},
    "decayed": {"decay": 0.75},
}


class Inputs(NamedTuple):
    """Operands for any op. The probes serve as cotangents and as tangents."""

    x: Any  # (rows, width)
    table: Any  # (segments, width): what segment_broadcast and gather_reduce read
    weights: Any  # (rows,)
    ids: Any  # (rows,)
    sources: Any  # (rows,)
    row_probe: Any  # like x
    segment_probe: Any  # like table


def make_inputs(seed=0, rows=ROWS, segments=SEGMENTS, width=WIDTH, dtype=np.float32):
    """Random operands with unsorted ids, padding of both signs, and segment 2 empty."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, max(segments, 1), rows, np.int32)
    ids[ids == 2] = 0
    ids[3::11], ids[7::13] = -1, segments
    sources = rng.integers(0, max(segments, 1), rows, np.int32)
    sources[5::17], sources[10::19] = segments, -1

    def normal(*shape):
        return rng.standard_normal(shape).astype(dtype)

    return Inputs(
        x=normal(rows, width),
        table=normal(segments, width),
        weights=normal(rows),
        ids=ids,
        sources=sources,
        row_probe=normal(rows, width),
        segment_probe=normal(segments, width),
    )


def function_name(name):
    others = {"gather_chunked": "gather_map_reduce", "chunked_dot": "gather_map"}
    others |= {"dot": "gather_dot", "decayed": "segment_cumsum"}
    families = {"gather": "gather_reduce", "pool": "segment_pool"}
    return others.get(name) or families.get(name.partition("_")[0], f"segment_{name}")


def call(name, inputs, **options):
    """Calls one op. It has as many segments as the table has rows."""
    num_segments = inputs.table.shape[options.get("axis", 0)]
    family, _, reduce = name.partition("_")
    if name in OF_IDS:
        return getattr(jaxops, f"segment_{name}")(inputs.ids, num_segments, **options)
    if name == "from_dense":
        dense = in_slots(inputs.table, options.get("axis", 0))
        return jaxops.segment_from_dense(dense, inputs.ids, overflow="drop", **options)
    if name == "broadcast":
        return jaxops.segment_broadcast(inputs.table, inputs.ids, **options)
    if name == "dot":  # with each feature as a head
        heads = in_slots(inputs.table, -1)
        return jaxops.gather_dot(heads, inputs.sources, heads, inputs.ids, **options)
    if name in ("gather_chunked", "chunked_dot"):
        return _in_chunks(name, inputs, **options)
    if name == "matmul":
        return jaxops.segment_matmul(inputs.x, as_matrices(inputs.table), inputs.ids, **options)
    if family == "pool":
        return jaxops.segment_pool(inputs.x, inputs.ids, reduce, num_segments, **options)
    if family == "gather":
        operands = (inputs.table, inputs.sources, inputs.ids, num_segments)
        return jaxops.gather_reduce(*operands, reduce=reduce, weights=inputs.weights, **options)
    function = getattr(jaxops, function_name(name))
    out = function(inputs.x, inputs.ids, num_segments, **KEYWORDS.get(name, {}) | options)
    return out[0] if name in SLOTTED else out


def _in_chunks(name, inputs, **options):
    edges = inputs.sources, inputs.ids
    count = inputs.sources.size
    options["chunk_size"] = 10 if jax.core.min_dim(count, 100) == count else None
    if name == "chunked_dot":
        heads = in_slots(inputs.table, -1)
        options |= {"source_data": heads, "target_data": heads}
        return jaxops.gather_map(lambda a, b, _: (a * b).sum(-1, a.dtype), *edges, **options)

    def weighted(rows, _, weights):
        return rows * jax.lax.expand_dims(weights, range(weights.ndim, rows.ndim))

    options |= {"source_data": inputs.table, "edge_data": inputs.weights}
    return jaxops.gather_map_reduce(weighted, *edges, inputs.table.shape[0], **options)


def in_slots(table, axis=0):
    """Follows the axis of segments with one of slots."""
    stack = np.stack if isinstance(table, np.ndarray) else jax.numpy.stack
    return stack([table * table.dtype.type(factor) for factor in SLOTS], axis % table.ndim + 1)


def as_matrices(table):
    return table[:, :, None] * np.tri(table.shape[1], dtype=table.dtype)[None]


def operand_names(name):
    """The fields of `Inputs` that the op is differentiable in."""
    if name in GATHERS:
        return ("table", "weights")
    if name in PRODUCTS:
        return ("table",) if name in DOTS else ("x", "table")
    return () if name in INTEGER else ("table",) if name in OF_TABLE else ("x",)


def as_function(name, inputs, **options):
    """The op as a function of its differentiable operands, and those operands."""
    fields = operand_names(name)

    def function(*operands):
        return call(name, inputs._replace(**dict(zip(fields, operands, strict=True))), **options)

    return function, tuple(getattr(inputs, field) for field in fields)


def cotangent(name, inputs, axis=0):
    if name in SLOTTED:
        return in_slots(inputs.segment_probe, axis)
    return inputs.row_probe if name in PER_ROW else inputs.segment_probe


def tangents(name, inputs):
    probes = {
        "x": inputs.row_probe,
        "table": inputs.segment_probe,
        "weights": inputs.row_probe[:, 0],
    }
    return tuple(probes[field] for field in operand_names(name))


def evaluate(names, inputs, wrap=lambda function: function, **options):
    """Maps each op to its result followed by its gradients. `wrap` transforms the op first."""
    results = {}
    for name in names:
        function, operands = as_function(name, inputs, **options)
        if operands:
            out, pullback = jax.vjp(wrap(function), *operands)
            results[name] = (out, *pullback(cotangent(name, inputs, options.get("axis", 0))))
        else:
            results[name] = (wrap(function)(),)
    return results


@functools.cache
def compiled(names, **options):
    """`evaluate` under `jit`. Tests that ask for the same program share its compilation."""
    return jax.jit(functools.partial(evaluate, names, **options))


def expected(names, inputs, **options):
    """What `evaluate` should return, from the float64 loops."""
    return {name: _expected(name, inputs, options) for name in names}


def _expected(name, inputs, options):
    x, table, weights, ids, sources, *_ = inputs
    size, probe = len(table), cotangent(name, inputs)
    family, _, reduce = name.partition("_")
    options = KEYWORDS.get(name, {}) | options
    options.pop("overflow", None)
    if name in OF_IDS:
        return (getattr(reference, name)(ids, size),)
    if name == "from_dense":
        slots = reference.value("to_dense", probe, ids, size, max_length=len(SLOTS))
        return reference.from_dense(in_slots(table), ids), np.moveaxis(slots, 1, -1) @ SLOTS
    if name == "broadcast":
        return reference.broadcast(table, ids), reference.value("sum", probe, ids, size)
    if name in DOTS:
        out, *gradients = reference.dot(*[in_slots(table, -1)] * 2, probe, sources, ids)
        return out, sum(gradients) @ SLOTS
    if name == "matmul":
        out, of_x, of_matrices = reference.matmul(x, as_matrices(table), probe, ids)
        return out, of_x, np.tril(of_matrices).sum(-1)
    if family == "pool":
        name, options = reduce, {"fill_value": 0, "ties": "all", **options}
    forward = {key: value for key, value in options.items() if key != "ties"}
    backward = {key: value for key, value in options.items() if key != "fill_value"}
    if family == "gather":
        reduce = reduce.replace("chunked", "sum")
        operands, shared = (table, sources, ids, size), {"reduce": reduce, "weights": weights}
        return (
            reference.gather_reduce(*operands, **shared, **forward),
            *reference.gather_reduce_gradient(*operands, probe, **shared, **backward),
        )
    out = reference.value(name, x, ids, size, **forward)
    if name in INTEGER:
        return (out,)
    return out, reference.gradient(name, x, ids, size, probe, **backward)


def assert_close(actual, desired, tolerance=1e-5, label=""):
    """Requires equal shapes, and errors within `tolerance` of the largest finite value."""
    if np.array_equal(actual, desired):  # far cheaper on large arrays
        return
    actual, desired = np.asarray(actual, np.float64), np.asarray(desired, np.float64)
    scale = np.abs(desired[np.isfinite(desired)]).max(initial=0) or 1
    np.testing.assert_allclose(
        actual, desired, rtol=0, atol=tolerance * scale, err_msg=label, strict=True
    )


def assert_results(actual, desired, tolerance=1e-5):
    """Compares two results of `evaluate`, and reports every op that differs."""
    assert actual.keys() == desired.keys()
    failures = []
    for name in desired:
        for i, pair in enumerate(zip(actual[name], desired[name], strict=True)):
            try:
                assert_close(*pair, tolerance, f"{name}: {f'gradient {i}' if i else 'value'}")
            except AssertionError as error:
                failures.append(str(error))
    assert not failures, "\n".join(failures)


def check(names, inputs, tolerance=1e-5, **options):
    """Compares the compiled ops with the reference, and returns their results."""
    results = compiled(names, **options)(inputs)
    neutral = ("implementation", "deterministic", "indices_are_sorted", "wrap")
    meaningful = {key: value for key, value in options.items() if key not in neutral}
    assert_results(results, expected(names, inputs, **meaningful), tolerance)
    return results


def stack(trees, join=np.stack):
    """Joins matching leaves of several `Inputs` or results."""
    return jax.tree.map(lambda *leaves: join(leaves), *trees)


# The ops that go from rows to segments, and `call` can give a batch.
ON_RECTANGLES = tuple(
    name
    for name in EVERY_OP
    if name not in (*PER_ROW, *SLOTTED, "gather_chunked") and not name.startswith("pool")
)


def make_rectangle():
    """Inputs with a row of tokens for each segment and a mask for ids, and the same in one row."""
    flat = make_inputs()
    mask = (flat.ids >= 0) & (flat.ids < SEGMENTS) & (np.arange(ROWS) > 2)
    flat = flat._replace(ids=np.where(mask, np.arange(ROWS, dtype=np.int32) * SEGMENTS // ROWS, -1))
    flat.x[~mask] = flat.weights[~mask] = np.nan

    def batched(array):
        return array.reshape(SEGMENTS, -1, *array.shape[1:]) if len(array) == ROWS else array

    return jax.tree.map(batched, flat._replace(ids=mask)), flat


def call_on_rectangle(name, inputs):
    return call(name, inputs._replace(ids=jaxops.Segments.from_mask(inputs.ids)))
