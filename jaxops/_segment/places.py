"""Ops on the order in which rows stand: positions, neighbours, and first and last rows."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import ArrayLike, Implementation, as_int
from jaxops._arrays import MAX_ROWS, expand, in_range, where
from jaxops._calls.call import Ids, check_call, check_ids
from jaxops._calls.fills import as_fill
from jaxops._common import steps
from jaxops._dispatch import Context
from jaxops._grouping.segments import Segments
from jaxops._kernels import Grouping, Shift, extreme
from jaxops._options import Sharding


def segment_positions(
    segment_ids: Ids,
    num_segments: int | None = None,
    *,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Numbers the rows of each segment from 0, in row order, as int32. Padding gives -1.

    The result is shaped like the ids. The arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_positions(jnp.array([1, 1, 0, -1, 1]))
        Array([ 0,  1,  0, -1,  2], dtype=int32)
    """
    ctx = Context.checked("segment_positions", implementation, deterministic, out_sharding)
    return check_ids(ctx, segment_ids, num_segments).apply(_positions, shapes="rows->rows")


def segment_first(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    fill_value: ArrayLike = 0,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The first row of each segment, whatever it holds. An empty segment gives `fill_value`.

    The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_first(jnp.array([3, 5, 8]), jnp.array([2, 0, 2]))
        Array([5, 0, 3], dtype=int32)
    """
    ctx = Context.checked("segment_first", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    return call.apply(end_rows, as_fill(ctx.op, fill_value, call.dtype), kind="min")


def segment_last(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    fill_value: ArrayLike = 0,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The last row of each segment, as `segment_first` takes the first.

    Examples:
        >>> jaxops.segment_last(jnp.array([3, 5, 8]), jnp.array([2, 0, 2]), fill_value=-1)
        Array([ 5, -1,  8], dtype=int32)
    """
    ctx = Context.checked("segment_last", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    return call.apply(end_rows, as_fill(ctx.op, fill_value, call.dtype), kind="max")


def segment_shift(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    *,
    shift: int = 1,
    fill_value: ArrayLike = 0,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Gives each row the row `shift` places earlier in its segment, or later if that is negative.

    `shift` is static. Padding is skipped. It gives `fill_value`, as does a row whose segment has no
    such place. The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_shift(jnp.array([3, 5, 8, 9]), [0, 0, 1, 1], shift=-1, fill_value=-1)
        Array([ 5, -1,  9, -1], dtype=int32)
    """
    ctx = Context.checked("segment_shift", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, axis=axis)
    return call.apply(
        _shift,
        as_fill(ctx.op, fill_value, call.dtype),
        shapes="rows->rows",
        shift=as_int(ctx.op, "shift", shift),
        is_contiguous=isinstance(segment_ids, Segments) and segment_ids._is_contiguous,
    )


def _shift(
    ctx: Context, x: jax.Array, groups: Grouping, fill: jax.Array, shift: int, is_contiguous: bool
) -> jax.Array:
    def moved(rows: jax.Array) -> jax.Array:
        if shift == 0:
            return rows
        kernel = Shift.on(groups, x=rows, count=min(abs(shift), MAX_ROWS), reverse=shift < 0)
        return kernel.by_slices() if is_contiguous else ctx.run(kernel)[0]

    return where(expand(moved(groups.real()), x.ndim), moved(x), fill.astype(x.dtype))


def _positions(ctx: Context, _: jax.Array, groups: Grouping) -> jax.Array:
    return steps.positions(ctx, groups)


def end_rows(
    ctx: Context, x: jax.Array, groups: Grouping, fill: jax.Array, *, kind: Literal["min", "max"]
) -> jax.Array:
    """The row of each segment that has the lowest or the highest number."""
    (rows,) = ctx.run(extreme(kind, groups, jnp.arange(groups.ids.size, dtype=np.int32)))
    is_found = expand(in_range(rows, MAX_ROWS), x.ndim)
    return where(is_found, steps.take_rows(ctx, x, rows), fill.astype(x.dtype))
