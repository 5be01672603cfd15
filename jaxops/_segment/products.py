"""Products that hold no operand for each edge or row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._arguments import ArrayLike, Implementation, as_array, read_array
from jaxops._arrays import keeping_64_bits
from jaxops._calls.call import Call, Ids, as_axis, check_call, check_table, table_size
from jaxops._calls.layout import PerRow, Table
from jaxops._common.dtypes import as_factor, product_type, sum_type
from jaxops._common.indices import as_indices, as_size, to_int32
from jaxops._dispatch import Context
from jaxops._grouping.segments import Segments, as_segments
from jaxops._kernels import EdgeContraction, Grouping, Matmul
from jaxops._options import Sharding


def gather_dot(
    x: ArrayLike,
    sources: Ids,
    y: ArrayLike,
    targets: Ids,
    *,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The dot product of `x[sources[e]]` and `y[targets[e]]`, for every edge `e`.

    This scores attention in a graph transformer, and links in link prediction. It gives
    `(x[sources] * y[targets]).sum(-1)` and never holds a row per edge, forward or backward.

    Args:
        x: a table of shape `(nodes, *heads, features)`.
        sources: the row of `x` that each edge reads, or `Segments`.
        y: a table like `x`, with any number of rows. A head axis of size 1 is shared, by a copy
            of the table for each head.
        targets: the row of `y` that each edge reads, or `Segments`. Sorted ones are faster.

    The other arguments are those of `segment_sum`.

    Returns:
        An array of shape `(edges, *heads)`. An edge with either index out of range gives 0. Narrow
        integers are multiplied and added in the dtype that `jnp.sum` gives them.

    Examples:
        >>> x, y = jnp.array([[1, 2], [3, 4]]), jnp.array([[10, 1]])
        >>> jaxops.gather_dot(x, jnp.array([1, 0, -1]), y, jnp.array([0, 0, 0]))
        Array([34, 12,  0], dtype=int32)
    """
    op = "gather_dot"
    left, right = as_array(op, "x", x), as_array(op, "y", y)
    heads = zip(left.shape[1:-1], right.shape[1:-1], strict=False)
    if not (
        left.ndim == right.ndim >= 2
        and left.shape[-1] == right.shape[-1]
        and all(a == b or 1 in (a, b) for a, b in heads)
    ):
        raise ValueError(
            f"{op}: x of shape {left.shape} and y of shape {right.shape} do not match. Pass tables "
            "of (nodes, features) or (nodes, heads, features), alike but for their nodes."
        )
    nodes = as_size(op, "the number of rows of x", table_size(op, "x", left, 0, sources))
    index = as_indices(op, "sources", sources.ids if isinstance(sources, Segments) else sources)
    if not isinstance(targets, Segments):
        targets = as_indices(op, "targets", targets)
    ctx = Context.checked(op, implementation, deterministic, out_sharding)
    call = check_table(ctx, "y", right, targets)
    if index.shape != call.groups.ids.shape:
        raise ValueError(
            f"{op}: sources of shape {index.shape} do not match targets of shape "
            f"{call.groups.ids.shape}. Pass one of each per edge."
        )
    index = to_int32(index, nodes)
    dtype = product_type(left, right)
    if not jnp.issubdtype(dtype, jnp.inexact):
        with keeping_64_bits(scalar := jax.ShapeDtypeStruct((), dtype)):
            dtype = jax.eval_shape(jnp.sum, scalar).dtype
    return call.apply(
        _dot, Table(left), PerRow(index), shapes="segments->rows", contracts=True, dtype=dtype
    )


def segment_matmul(
    data: ArrayLike,
    matrices: ArrayLike,
    segment_ids: Ids,
    *,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Multiplies each row by its segment's matrix: `data[i] @ matrices[segment_ids[i]]`.

    This is a linear layer for each type of edge or node, as in R-GCN, or for each expert. Its work
    is about that of one dense product, and it holds no matrix per row. Gradients reach both.

    Args:
        data: of shape `(rows, in)`. Further axes before the last share their row's matrix.
        matrices: of shape `(segments, in, out)`.
        segment_ids: each row's segment, in any order, or `Segments`. Padding gives 0.
        precision: as in `jnp.matmul`.
        preferred_element_type: the dtype of the result, by default that of the operands, promoted.

    The other arguments are those of `segment_sum`.

    Returns:
        An array of shape `(rows, out)`.

    Examples:
        >>> data, matrices = jnp.array([[1, 2], [3, 4]]), jnp.array([[[1], [1]], [[10], [0]]])
        >>> jaxops.segment_matmul(data, matrices, jnp.array([1, 0])).tolist()
        [[10], [7]]
    """
    op = "segment_matmul"
    ctx = Context.checked(op, implementation, deterministic, out_sharding)
    table = as_array(op, "matrices", matrices)
    if table.ndim != 3:
        raise ValueError(
            f"{op}: matrices has shape {table.shape}. Pass one matrix a segment, as "
            "(segments, in, out)."
        )
    size = table_size(op, "matrices", table, 0, segment_ids)
    data, segments = read_array(op, "data", data), as_segments(op, segment_ids, size)
    _check_routing(op, data.shape[as_axis(op, "data", data, axis) :], segments)
    call = check_call(ctx, data, segments, size, axis=axis)
    shape, ids = call.data.shape, call.groups.ids
    if len(shape) == call.axis + ids.ndim or shape[-1] != table.shape[1]:
        raise ValueError(
            f"{op}: data of shape {shape} does not match matrices of shape {table.shape}. After "
            f"the axes that segment_ids of shape {ids.shape} label, it must end in one of size "
            f"{table.shape[1]}."
        )
    dtype = product_type(call.data, table)
    return call.by_ids().apply(
        _matmul,
        Table(table),
        shapes="rows->rows",
        contracts=True,
        dtype=_result_type(call, dtype, preferred_element_type),
        precision=as_precision(op, precision),
    )


def _check_routing(op: str, shape: tuple[int, ...], segments: Segments) -> None:
    """Names the fix for the two ways in which other libraries route rows to experts."""
    ids = segments.ids.shape
    if len(ids) == len(shape) == 2 and ids[0] == shape[0] and ids[1] != 1:
        fix = (
            f"For {ids[1]} matrices a row, repeat the rows: pass "
            f"jnp.repeat(data, {ids[1]}, axis=0) and segment_ids.ravel()."
        )
    elif ids == (segments.num_segments,) != shape[:1]:
        fix = f"If they are group sizes, pass Segments.from_lengths(sizes, {shape[0]})."
    else:
        return
    raise ValueError(
        f"{op}: segment_ids of shape {ids} are not one id per row of data, whose shape is {shape} "
        f"from its axis of rows on. {fix}"
    )


def _result_type(call: Call, operands: np.dtype, preferred: DTypeLike | None) -> np.dtype:
    if preferred is None:
        return sum_type(operands)
    try:
        dtype = jnp.dtype(preferred)
    except TypeError:
        dtype = np.dtype(bool)
    own = [kind for kind in (jnp.floating, jnp.complexfloating) if jnp.issubdtype(operands, kind)]
    if not any(jnp.issubdtype(dtype, kind) for kind in own or (jnp.integer, jnp.floating)):
        raise TypeError(
            f"{call.ctx.op}: preferred_element_type={preferred!r} cannot hold products of "
            f"{operands}. Pass a dtype of the same kind, such as a wider one."
        )
    with keeping_64_bits(jax.ShapeDtypeStruct((), operands)):
        return jax.dtypes.canonicalize_dtype(dtype)


def as_precision(op: str, value: Any) -> jax.lax.PrecisionLike:
    """Reads `jax.default_matmul_precision` now. The product is only traced at lowering."""
    value = jax.config.values["jax_default_matmul_precision"] if value is None else value
    if isinstance(value, str):
        value = jax.lax.DotAlgorithmPreset.__members__.get(value.upper(), value.lower())
    value = tuple(value) if isinstance(value, list) else value
    try:
        jax.eval_shape(lambda x: jax.lax.dot(x, x, precision=value), np.ones(1, np.float32))
    except (TypeError, ValueError):
        raise ValueError(
            f'{op}: precision={value!r} is not known. Pass "default", "high", "highest", or '
            "anything else that jnp.matmul takes."
        ) from None
    return value


def _dot(
    ctx: Context,
    y: jax.Array,
    groups: Grouping,
    x: jax.Array,
    sources: jax.Array,
    *,
    dtype: np.dtype,
) -> jax.Array:
    features = jnp.broadcast_shapes(x.shape[1:], y.shape[1:])
    x, y = (jnp.broadcast_to(as_factor(a, dtype), (a.shape[0], *features)) for a in (x, y))
    kernel = EdgeContraction.on(
        groups,
        output="weights",
        shape=(groups.ids.size, *features[:-1]),
        dtype=dtype,
        sources=sources,
        x=x,
        y=y,
    )
    return ctx.run(kernel)[0]


def _matmul(
    ctx: Context,
    x: jax.Array,
    groups: Grouping,
    matrices: jax.Array,
    *,
    dtype: np.dtype,
    precision: jax.lax.PrecisionLike,
) -> jax.Array:
    common, (*rows, _), outer = product_type(x, matrices), x.shape, matrices.shape[-1]
    ids = jax.lax.collapse(jax.lax.broadcast_in_dim(groups.ids, rows, (0,)), 0)
    kernel = Matmul.on(
        groups.replace_keeping_order(ids=ids),
        output="y",
        shape=(math.prod(rows), outer),
        dtype=dtype,
        precision=precision,
        x=jax.lax.collapse(as_factor(x, common), 0, x.ndim - 1),
        matrices=as_factor(matrices, common),
    )
    return ctx.run(kernel)[0].reshape(*rows, outer)
