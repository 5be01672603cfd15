"""Replacements for the four functions of `jax.ops`."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.lax import GatherScatterMode

from jaxops._arguments import ArrayLike, Implementation, Ties, as_choice, as_int
from jaxops._calls.call import Call, Ids, check_call
from jaxops._common.dtypes import sum_type, widen
from jaxops._common.indices import as_hint
from jaxops._dispatch import Context
from jaxops._kernels import Grouping, Product
from jaxops._options import Sharding
from jaxops._segment.reduction import run_reduction

Mode = GatherScatterMode | Literal["clip", "drop", "fill", "promise_in_bounds"] | None
_check = functools.partial(check_call, rows="broadcast")


def segment_sum(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode = None,
    out_sharding: Sharding = None,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
) -> jax.Array:
    """Sums the rows of each segment. An empty segment gives 0.

    Args:
        data: the rows, of any numeric dtype. Half precision accumulates in float32, and booleans
            are counted in int32. A scalar, or one row, stands for every row.
        segment_ids: an integer id for each row, in any order, or `Segments`. Ids of several
            dimensions label that many axes. A row whose id is outside `[0, num_segments)` is
            padding: it adds nothing and its gradient is 0.
        num_segments: static. By default the largest id plus 1, which traced ids cannot give.
        indices_are_sorted: a hint that speeds up a GPU. A false one does no harm.
        unique_indices: accepted and not needed.
        bucket_size: accepted and not needed: long sums are accurate without it.
        mode: `"clip"` moves padding into the first or last segment.
        out_sharding: the result's sharding on a mesh. By default segments are replicated. A sum
            may be `unreduced`, and then each device holds the sum of its own rows.
        axis: the axis of `data` that the ids label.
        implementation: `"xla"`, `"native"`, or `None` for the fastest that applies.
        deterministic: whether every run must give the same bits on a GPU too.

    Returns:
        `data` with the labelled axes replaced by one of length `num_segments`.

    Examples:
        >>> jaxops.segment_sum(jnp.array([1.0, 2.0, 4.0]), jnp.array([2, 0, 2]))
        Array([2., 0., 5.], dtype=float32)
    """
    ctx = Context.checked("segment_sum", implementation, deterministic, out_sharding)
    call = _check(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    call = _apply_mode(call, unique_indices, bucket_size, mode)
    return run_reduction(call, "sum", sum_type(call.dtype), 0)


def segment_prod(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode = None,
    out_sharding: Sharding = None,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
) -> jax.Array:
    """Multiplies the rows of each segment. An empty segment gives 1.

    The gradient is right at zeros. The arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_prod(jnp.array([3.0, 2.0, 4.0]), jnp.array([2, 0, 2]))
        Array([ 2.,  1., 12.], dtype=float32)
    """
    ctx = Context.checked("segment_prod", implementation, deterministic, out_sharding)
    call = _check(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    call = _apply_mode(call, unique_indices, bucket_size, mode)
    return call.apply(_product)


def segment_max(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode = None,
    out_sharding: Sharding = None,
    *,
    fill_value: ArrayLike | None = None,
    ties: Ties = "split",
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
) -> jax.Array:
    """Takes the largest row of each segment, feature by feature. NaN wins.

    Args:
        fill_value: the result of an empty segment. By default -inf, or the dtype's least value.
        ties: how tied rows take the gradient: equal shares (`"split"`), the whole of it each
            (`"all"`), or the first row alone (`"first"`).

    The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_max(jnp.array([3.0, 2.0, 4.0]), jnp.array([2, 0, 2]))
        Array([  2., -inf,   4.], dtype=float32)
    """
    ctx = Context.checked("segment_max", implementation, deterministic, out_sharding)
    call = _check(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    call = _apply_mode(call, unique_indices, bucket_size, mode)
    return run_reduction(call, "max", call.dtype, fill_value, ties)


def segment_min(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode = None,
    out_sharding: Sharding = None,
    *,
    fill_value: ArrayLike | None = None,
    ties: Ties = "split",
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
) -> jax.Array:
    """Takes the smallest row of each segment, as `segment_max` takes the largest.

    Examples:
        >>> jaxops.segment_min(jnp.array([3, 2, 4]), jnp.array([2, 0, 2]), fill_value=-1)
        Array([ 2, -1,  3], dtype=int32)
    """
    ctx = Context.checked("segment_min", implementation, deterministic, out_sharding)
    call = _check(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    call = _apply_mode(call, unique_indices, bucket_size, mode)
    return run_reduction(call, "min", call.dtype, fill_value, ties)


def _apply_mode(call: Call, unique_indices: bool, bucket_size: int | None, mode: object) -> Call:
    """Checks the arguments that come from `jax.ops`, and clips the ids if `mode` says so."""
    op, size = call.ctx.op, call.groups.segments
    as_hint(op, "unique_indices", unique_indices)
    if bucket_size is not None:
        as_int(op, "bucket_size", bucket_size, minimum=1)
    if isinstance(mode, GatherScatterMode):
        mode = "drop" if mode == GatherScatterMode.FILL_OR_DROP else mode.name
    modes = ("clip", "drop", "fill", "promise_in_bounds")
    if mode is None or as_choice(op, "mode", mode, modes) != "clip":
        return call
    call = call.by_ids()
    ids = jnp.clip(call.groups.ids, 0, jnp.int32(size) - 1)
    return call._replace(groups=call.groups.replace(ids=ids))


def _product(ctx: Context, x: jax.Array, groups: Grouping) -> jax.Array:
    return ctx.run(Product.on(groups, x=widen(x)))[0].astype(sum_type(x.dtype))
