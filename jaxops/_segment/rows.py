"""Linear ops with one result per row."""

import jax
from jax.typing import ArrayLike

from jaxops._arguments import as_flag
from jaxops._dispatch import Context, Sharding
from jaxops._kernels import Cumsum, Grouping
from jaxops._segment import steps
from jaxops._segment.call import Ids, check_call, check_table
from jaxops._segment.dtypes import sum_type, widen


def segment_broadcast(
    values: ArrayLike,
    segment_ids: Ids,
    *,
    axis: int = 0,
    implementation: str | None = None,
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
    axis: int = 0,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The running sum within each segment, in row order, each row included.

    With `reverse` it runs from the last row. Padding gives 0, and booleans are counted in int32.
    The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_cumsum(jnp.array([1, 2, 3, 4]), jnp.array([0, 1, 0, 1]))
        Array([1, 2, 4, 6], dtype=int32)
    """
    ctx = Context.checked("segment_cumsum", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    reverse = as_flag("segment_cumsum", "reverse", reverse)
    return call.apply(_cumsum, shapes="rows->rows", reverse=reverse)


def _cumsum(ctx: Context, x: jax.Array, groups: Grouping, *, reverse: bool) -> jax.Array:
    kernel = Cumsum.on(groups, x=widen(x), reverse=reverse)
    return ctx.run(kernel)[0].astype(sum_type(x.dtype))
