"""Ops with one result per row that are linear in the data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import ArrayLike, Implementation, as_array, as_flag
from jaxops._arrays import expand, spoil, where, wide_type
from jaxops._calls.call import Ids, check_call, check_table
from jaxops._calls.layout import PerRow
from jaxops._common import steps
from jaxops._common.dtypes import product_type, sum_type, widen
from jaxops._dispatch import Context
from jaxops._kernels import Carry, Cumsum, Grouping, decayed
from jaxops._options import Sharding


def segment_broadcast(
    values: ArrayLike,
    segment_ids: Ids,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Gives each row its segment's value, and padding 0: the transpose of `segment_sum`.

    `values` has one entry per segment along `axis`. The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_broadcast(jnp.array([10, 20]), jnp.array([1, 0, 1, -1]))
        Array([20, 10, 20,  0], dtype=int32)
    """
    ctx = Context.checked("segment_broadcast", implementation, deterministic, out_sharding)
    return look_up(ctx, values, segment_ids, axis)


def look_up(ctx: Context, values: ArrayLike, segment_ids: Ids, axis: int = 0) -> jax.Array:
    """`segment_broadcast` under the caller's own name."""
    call = check_table(ctx, "values", values, segment_ids, axis)
    return call.apply(steps.broadcast, shapes="segments->rows")


def segment_cumsum(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    reverse: bool = False,
    decay: ArrayLike | None = None,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The running sum within each segment, in row order, each row included.

    Padding gives 0, and booleans are counted in int32.

    Args:
        reverse: whether it runs from the last row.
        decay: makes it `y[i] = data[i] + decay[i] * y[the segment's previous row]`, which with
            `reverse` is a discounted return. It is a scalar, or has the shape of the ids and
            perhaps of the first features. Gradients reach it. A decay of 0 starts the sum anew,
            even after an infinity or NaN.

    The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_cumsum(jnp.array([1, 2, 3, 4]), jnp.array([0, 1, 0, 1]))
        Array([1, 2, 4, 6], dtype=int32)
        >>> jaxops.segment_cumsum(jnp.array([0, 0, 4, 1]), [0, 0, 0, 1], decay=0.5, reverse=True)
        Array([1., 2., 4., 1.], dtype=float32)
    """
    ctx = Context.checked("segment_cumsum", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    reverse = as_flag("segment_cumsum", "reverse", reverse)
    if decay is None:
        return call.apply(_cumsum, shapes="rows->rows", reverse=reverse)
    factor, rows = as_array(ctx.op, "decay", decay), call.data.shape[call.axis :]
    # A Python number takes the data's dtype, as it does in a product.
    dtype = sum_type(product_type(call.data, decay if isinstance(decay, int | float) else factor))
    given = _as_decay(factor, rows, call.groups.ids.ndim)
    return call.apply(_decayed_sum, given, shapes="rows->rows", reverse=reverse, dtype=dtype)


def _as_decay(decay: Any, rows: tuple[int, ...], rank: int) -> Any:
    shape = decay.shape
    while len(shape) > rank and shape[-1] == 1:  # such as a column
        shape = shape[:-1]
    if shape and (len(shape) < rank or shape != rows[: len(shape)]):
        raise ValueError(
            f"segment_cumsum: decay of shape {decay.shape} is not a leading part of {rows}, the "
            f"rows and then their features. Pass a scalar, or a value for each row: {rows[:rank]}."
        )
    return PerRow(decay.reshape(shape)) if shape else decay


def _cumsum(ctx: Context, x: jax.Array, groups: Grouping, *, reverse: bool) -> jax.Array:
    kernel = Cumsum.on(groups, x=widen(x), reverse=reverse)
    sums = ctx.run(kernel)[0].astype(sum_type(x.dtype))
    return sums if sums.dtype == kernel.x.dtype else _spoiled_again(ctx, sums, groups)


def _decayed_sum(
    ctx: Context,
    x: jax.Array,
    groups: Grouping,
    decay: jax.Array,
    *,
    reverse: bool,
    dtype: np.dtype,
) -> jax.Array:
    x, decay = (widen(array).astype(wide_type(dtype)) for array in (x, decay))
    decay = jnp.broadcast_to(decay, decay.shape or groups.ids.shape)
    x += expand(where(decay != decay, decay, 0), x.ndim)  # `decayed` would take NaN times 0 as 0
    (carried,) = ctx.run(Carry.on(groups, x=x, weights=decay, reverse=reverse))
    sums = x + decayed(where(groups.real(decay.ndim), decay, 0), carried)
    return _spoiled_again(ctx, where(groups.real(x.ndim), sums, 0).astype(dtype), groups)


def _spoiled_again(ctx: Context, sums: jax.Array, groups: Grouping) -> jax.Array:
    """Unlike NaN, the integer that marks a spoiled row is lost in a product or a conversion."""
    if groups.order != "sorted" or jnp.issubdtype(sums.dtype, jnp.inexact):
        return sums
    return spoil(sums, steps.is_spoiled(steps.positions(ctx, groups)))
