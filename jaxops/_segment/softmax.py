"""Softmax and its logarithms."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops._arguments import ArrayLike, Implementation
from jaxops._arrays import where
from jaxops._calls.call import Ids, check_call, check_real
from jaxops._common import steps
from jaxops._common.dtypes import float_type, widen
from jaxops._dispatch import Context
from jaxops._kernels import Grouping, Softmax, broadcast
from jaxops._options import Sharding


def segment_softmax(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Softmax over the rows of each segment, with one result per row.

    Padding gives 0, and so does a segment that is all -inf. The arguments are those of
    `segment_sum`.

    Examples:
        >>> jaxops.segment_softmax(jnp.array([900.0, 900.0, -900.0]), jnp.array([0, 0, 1]))
        Array([0.5, 0.5, 1. ], dtype=float32)
    """
    ctx = Context.checked("segment_softmax", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    check_real(call)
    return call.apply(_in_floats, shapes="rows->rows", op=_softmax)


def segment_log_softmax(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The logarithm of `segment_softmax`, computed without underflow. Padding gives -inf.

    Examples:
        >>> jaxops.segment_log_softmax(jnp.array([0.0, -200.0, 5.0]), jnp.array([0, 0, -1]), 1)
        Array([   0., -200.,  -inf], dtype=float32)
    """
    ctx = Context.checked("segment_log_softmax", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    check_real(call)
    return call.apply(_in_floats, shapes="rows->rows", op=_log_softmax)


def segment_logsumexp(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`log(sum(exp(data)))` of each segment, without overflow. An empty segment gives -inf.

    The arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_logsumexp(jnp.array([900.0, 0.0]), jnp.array([0, 0]), 2)
        Array([900., -inf], dtype=float32)
    """
    ctx = Context.checked("segment_logsumexp", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    check_real(call)
    return call.apply(_in_floats, op=_logsumexp)


def _in_floats(
    ctx: Context, x: jax.Array, groups: Grouping, *, op: Callable[..., jax.Array]
) -> jax.Array:
    dtype = float_type(x.dtype)
    return op(ctx, widen(x.astype(dtype)), groups).astype(dtype)


def _softmax(ctx: Context, x: jax.Array, groups: Grouping) -> jax.Array:
    return ctx.run(Softmax.on(groups, x=x))[0]


def _below_infinity(x: jax.Array) -> jax.Array:
    return where(x == jnp.inf, jnp.finfo(x.dtype).max, x)


@jax.custom_jvp
def _minus_peak(x: jax.Array, peak: jax.Array, real: jax.Array) -> jax.Array:
    """`x - peak`, where +inf counts as the largest finite number. The tangent is dx for real rows.

    Padding is masked only in the tangent. A `where` by row in the value stops XLA's CPU back end
    from vectorising the exp that follows, which then takes three times as long.
    """
    shifted = _below_infinity(x) - peak
    return where(shifted > 0, 0, shifted)  # padding must not overflow


# In a nested derivative of a `scan`, JAX 0.10 drops a `custom_jvp` rule, except in a checkpoint.
_minus_peak_in_any_loop = jax.checkpoint(_minus_peak, prevent_cse=False)
_minus_peak.defjvp(
    lambda given, moved: (_minus_peak_in_any_loop(*given), where(given[2], moved[0], 0))
)


def _exponentials(ctx: Context, x: jax.Array, groups: Grouping) -> tuple[jax.Array, ...]:
    """Returns each segment's peak, the rows minus their peak, and each segment's sum of their exps.

    Padding rows mean nothing. A segment with nothing above -inf has the peak -inf and, so that it
    has a logarithm, the sum 1.
    """
    peak = steps.peak(ctx, x, groups)
    # With a gather fused into it, XLA's CPU loop for the exp is not vectorised for some row counts.
    table = where(peak == -jnp.inf, 0, _below_infinity(peak))
    (shift,) = ctx.run(broadcast(groups, table, fusion="unwanted"))
    shifted = (_minus_peak if ctx.plain else _minus_peak_in_any_loop)(x, shift, groups.real(x.ndim))
    total = steps.total(ctx, jnp.exp(shifted), groups)
    return peak, shifted, where(total == 0, 1, total)


def _log_softmax(ctx: Context, x: jax.Array, groups: Grouping) -> jax.Array:
    peak, shifted, total = _exponentials(ctx, x, groups)
    alive = steps.fused_broadcast(ctx, peak, groups) != -jnp.inf
    alive &= groups.real(x.ndim)
    return where(alive, shifted - steps.fused_broadcast(ctx, jnp.log(total), groups), -jnp.inf)


def _logsumexp(ctx: Context, x: jax.Array, groups: Grouping) -> jax.Array:
    peak, _, total = _exponentials(ctx, x, groups)
    return peak + jnp.log(total)
