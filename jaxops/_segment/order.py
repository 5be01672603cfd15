"""Ops that sort each segment: its best rows, and each row's rank."""

import jax
import jax.numpy as jnp

from jaxops._arguments import ArrayLike, Implementation, as_flag
from jaxops._arrays import identity, is_symbolic, where
from jaxops._calls.call import Ids, check_call, check_real
from jaxops._calls.fills import as_fill
from jaxops._common import steps
from jaxops._common.dtypes import widen
from jaxops._dispatch import Context
from jaxops._kernels import Grouping, Rank, Top
from jaxops._options import Sharding
from jaxops._segment.argmax import first_winner


def segment_top_k(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    k: int,
    largest: bool = True,
    fill_value: ArrayLike | None = None,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> tuple[jax.Array, jax.Array]:
    """The `k` largest values of each segment, feature by feature, and the rows that hold them.

    NaN comes first, and equal values keep row order. The gradient reaches the chosen rows.

    Args:
        k: static, 0 or more.
        largest: whether to take the largest values, or the smallest.
        fill_value: what a segment of under `k` rows ends in. By default that of `segment_max`, or
            of `segment_min` for the smallest.

    The other arguments are those of `segment_sum`.

    Returns:
        The values and their int32 rows, both `(num_segments, k, *features)` and best first. A short
        segment ends in row -1. Under ids of several dimensions, rows are numbered as by `ravel`.

    Examples:
        >>> values, rows = jaxops.segment_top_k(jnp.array([3.0, 9, 5, 7]), [0, 0, 0, 1], k=2)
        >>> values.tolist(), rows.tolist()
        ([[9.0, 5.0], [7.0, -inf]], [[1, 2], [3, -1]])
    """
    ctx = Context.checked("segment_top_k", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    check_real(call)
    count = call.slots("k", k)
    largest = as_flag(call.ctx.op, "largest", largest)
    fill = as_fill(
        ctx.op, fill_value, call.dtype, identity("max" if largest else "min", call.dtype)
    )
    return call.apply(
        _top_k, fill, shapes="rows->slots", numbers_rows=True, count=count, largest=largest
    )


def segment_rank(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    descending: bool = False,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Each row's place once its segment is sorted, feature by feature, as int32 from 0.

    NaN comes first in either direction, equal values keep row order, and padding gives -1. The
    other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_rank(jnp.array([3, 9, 3, 7, 1]), jnp.array([0, 0, 0, 1, -1]))
        Array([ 0,  2,  1,  0, -1], dtype=int32)
    """
    ctx = Context.checked("segment_rank", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    check_real(call)
    descending = as_flag(call.ctx.op, "descending", descending)
    return call.apply(_rank, shapes="rows->rows", descending=descending)


def sortable(x: jax.Array) -> jax.Array:
    return widen(jax.lax.stop_gradient(x))


def _top_k(
    ctx: Context, x: jax.Array, groups: Grouping, fill: jax.Array, *, count: int, largest: bool
) -> tuple[jax.Array, jax.Array]:
    if not is_symbolic(count) and count == 1:
        rows = first_winner(ctx, x, groups, kind="max" if largest else "min")[..., None]
    else:
        top = Top.on(groups, x=sortable(x), count=count, descending=largest)
        (rows,) = ctx.run(top)
    values = where(rows >= 0, steps.take_entries(ctx, x, rows), fill.astype(x.dtype))
    return jnp.moveaxis(values, -1, 1), jnp.moveaxis(rows, -1, 1)


def _rank(ctx: Context, x: jax.Array, groups: Grouping, *, descending: bool) -> jax.Array:
    return ctx.run(Rank.on(groups, x=sortable(x), descending=descending))[0]
