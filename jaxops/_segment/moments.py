"""Counts, means, variances, and rows that are normalised by them."""

import functools
import operator

import jax
import jax.numpy as jnp

from jaxops._arguments import ArrayLike, Implementation, as_array, as_int, concrete
from jaxops._arrays import MAX_ROWS, materialize
from jaxops._calls.call import Ids, check_call, check_ids
from jaxops._common import steps
from jaxops._common.dtypes import float_type, widen
from jaxops._dispatch import Context
from jaxops._kernels import Grouping, Variance, normalized
from jaxops._options import Sharding
from jaxops._segment.reduction import run_reduction


def segment_count(
    segment_ids: Ids,
    num_segments: int | None = None,
    *,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Counts the rows of each segment, as int32. The arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_count(jnp.array([2, 0, 2, -1]), 4)
        Array([1, 0, 2, 0], dtype=int32)
    """
    ctx = Context.checked("segment_count", implementation, deterministic, out_sharding)
    return check_ids(ctx, segment_ids, num_segments).apply(_count)


def segment_mean(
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
    """Averages the rows of each segment. Integers give floats, and an empty segment `fill_value`.

    The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_mean(jnp.array([2, 5, 9]), jnp.array([0, 0, 2]))
        Array([3.5, 0. , 9. ], dtype=float32)
    """
    ctx = Context.checked("segment_mean", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    return run_reduction(call, "mean", float_type(call.dtype), fill_value)


def segment_var(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    ddof: int = 0,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The variance of each segment: its squared deviations over `count - ddof`.

    It is 0 where `count <= ddof`. The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_var(jnp.array([1.0, 5.0, 9.0]), jnp.array([0, 0, 1]), ddof=1)
        Array([8., 0.], dtype=float32)
    """
    ctx = Context.checked("segment_var", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    return call.apply(_variance, ddof=as_int("segment_var", "ddof", ddof, minimum=0), root=False)


def segment_std(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    ddof: int = 0,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The square root of `segment_var`. Its gradient at zero variance is 0.

    Examples:
        >>> jaxops.segment_std(jnp.array([1.0, 5.0, 9.0]), jnp.array([0, 0, 1]))
        Array([2., 0.], dtype=float32)
    """
    ctx = Context.checked("segment_std", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    return call.apply(_variance, ddof=as_int("segment_std", "ddof", ddof, minimum=0), root=True)


def segment_normalize(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    eps: ArrayLike = 1e-5,
    ddof: int = 0,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`(x - mean) / sqrt(var + eps)` for each row, with the mean and variance of its segment.

    Padding gives 0, and so do equal rows when `eps` is 0. Integers give floats. `ddof` is that of
    `segment_var`, and a segment of at most that many rows gives 0. The other arguments are those
    of `segment_sum`.

    Examples:
        >>> jaxops.segment_normalize(jnp.array([1, 5, 9, 7]), jnp.array([0, 0, 1, -1]), eps=0)
        Array([-1.,  1.,  0.,  0.], dtype=float32)
    """
    op = "segment_normalize"
    ctx = Context.checked(op, implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    offset = as_array(op, "eps", eps)
    value = concrete(offset)
    if offset.ndim or offset.dtype.kind == "c" or not (value is None or value >= 0):
        raise ValueError(f"{op}: eps={eps!r:.80} is not usable. Pass a real scalar, 0 or more.")
    ddof = as_int(op, "ddof", ddof, minimum=0)
    return call.apply(_normalize, offset, shapes="rows->rows", ddof=min(ddof, MAX_ROWS))


def _count(ctx: Context, _: jax.Array, groups: Grouping) -> jax.Array:
    return steps.count(ctx, groups)


def _real_parts(ctx: Context, x: jax.Array, groups: Grouping) -> list[Variance]:
    """A kernel call for each real part of `x`, whose variances add up to that of `x`."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        # The distance below the segment's max is exact, where a large integer would be rounded.
        dtype, x = float_type(x.dtype), widen(x)
        below = steps.fused_broadcast(ctx, steps.peak(ctx, x, groups), groups) - x
        x = 0 - below.astype(f"uint{8 * x.dtype.itemsize}").astype(dtype)
    parts = (x.real, x.imag) if jnp.issubdtype(x.dtype, jnp.complexfloating) else (x,)
    return [Variance.on(groups, x=materialize(part)) for part in parts]


def _variance(ctx: Context, x: jax.Array, groups: Grouping, *, ddof: int, root: bool) -> jax.Array:
    kernels = (k.replace(ddof=min(ddof, MAX_ROWS), root=root) for k in _real_parts(ctx, x, groups))
    out = functools.reduce(jnp.hypot if root else operator.add, (ctx.run(k)[0] for k in kernels))
    return out.astype(jnp.finfo(float_type(x.dtype)).dtype)


def _normalize(
    ctx: Context, x: jax.Array, groups: Grouping, eps: jax.Array, *, ddof: int
) -> jax.Array:
    parts = _real_parts(ctx, x, groups)
    rows = normalized(ctx.run, parts, eps.astype(parts[0].results()[0].dtype), ddof)
    return (rows[0] if len(rows) == 1 else jax.lax.complex(*rows)).astype(float_type(x.dtype))
