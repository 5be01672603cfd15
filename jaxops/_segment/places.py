"""Ops on the order in which rows stand: positions, and first and last rows."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._arrays import MAX_ROWS, expand, in_range, where
from jaxops._kernels import Cumsum, extreme
from jaxops._segment.call import Call, Ids, check_call
from jaxops._segment.meshes import Sharding
from jaxops._segment.plan import Plan
from jaxops._segment.reduction import fill_operand
from jaxops._segment.segments import as_segments


def segment_positions(
    segment_ids: Ids,
    num_segments: int | None = None,
    *,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Numbers the rows of each segment from 0, in row order, as int32. Padding gives -1.

    The result is shaped like the ids. The arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_positions(jnp.array([1, 1, 0, -1, 1]))
        Array([ 0,  1,  0, -1,  2], dtype=int32)
    """
    op = "segment_positions"
    segments = as_segments(op, segment_ids, num_segments)
    call = check_call(
        op, segments.ids, segments, None, False, 0, implementation, deterministic, out_sharding
    )
    return call.run(_numbered, shapes="rows->rows")


def segment_first(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    fill_value: ArrayLike = 0,
    axis: int = 0,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The first row of each segment, whatever it holds. An empty segment gives `fill_value`.

    The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_first(jnp.array([3, 5, 8]), jnp.array([2, 0, 2]))
        Array([5, 0, 3], dtype=int32)
    """
    call = check_call(
        "segment_first",
        data,
        segment_ids,
        num_segments,
        indices_are_sorted,
        axis,
        implementation,
        deterministic,
        out_sharding,
    )
    return call.run(end_rows, as_fill(call, fill_value), kind="min")


def segment_last(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    fill_value: ArrayLike = 0,
    axis: int = 0,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The last row of each segment, as `segment_first` takes the first.

    Examples:
        >>> jaxops.segment_last(jnp.array([3, 5, 8]), jnp.array([2, 0, 2]), fill_value=-1)
        Array([ 5, -1,  8], dtype=int32)
    """
    call = check_call(
        "segment_last",
        data,
        segment_ids,
        num_segments,
        indices_are_sorted,
        axis,
        implementation,
        deterministic,
        out_sharding,
    )
    return call.run(end_rows, as_fill(call, fill_value), kind="max")


def as_fill(call: Call, fill_value: object) -> ArrayLike:
    return fill_operand(call.op, 0 if fill_value is None else fill_value, call.dtype)


def row_positions(plan: Plan, ids: jax.Array) -> jax.Array:
    return plan.run(Cumsum(ids=ids, segments=plan.size, x=jnp.ones_like(ids)))[0] - 1


def _numbered(plan: Plan, _: jax.Array, ids: jax.Array) -> jax.Array:
    return row_positions(plan, ids)


def end_rows(
    plan: Plan, x: jax.Array, ids: jax.Array, fill: jax.Array, *, kind: Literal["min", "max"]
) -> jax.Array:
    (rows,) = plan.run(extreme(kind, ids, plan.size, jnp.arange(ids.size, dtype=np.int32)))
    return where(expand(in_range(rows, MAX_ROWS), x.ndim), plan.rows(x, rows), fill.astype(x.dtype))
