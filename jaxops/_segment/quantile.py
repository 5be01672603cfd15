"""Quantiles and medians."""

from fractions import Fraction
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import ArrayLike, Implementation, as_array, as_choice, concrete
from jaxops._arrays import accumulator, exact_divmod, expand, identity, where
from jaxops._calls.call import Call, Ids, check_call, check_real
from jaxops._calls.fills import as_fill
from jaxops._calls.layout import Shapes
from jaxops._common import steps
from jaxops._common.dtypes import float_type, widen
from jaxops._common.reports import report
from jaxops._dispatch import Context
from jaxops._kernels import Grouping, Select
from jaxops._options import Sharding
from jaxops._segment.order import sortable

Method = Literal["linear", "lower", "higher", "midpoint", "nearest"]


def segment_quantile(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    q: ArrayLike,
    method: Method = "linear",
    fill_value: ArrayLike = 0,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`jnp.quantile` of each segment, feature by feature.

    Integers give floats, unless `method` picks a row. A segment with a NaN gives NaN. The gradient
    reaches the one or two rows that make the result.

    Args:
        q: a number from 0 to 1, or a vector of them, which adds a leading axis to the result. A
            known one is the decimal that was typed. A traced one outside that range gives NaN, or
            where the result is an integer, the least value of its dtype.
        method: for a quantile between two rows: `"linear"`, `"lower"`, `"higher"`, `"midpoint"`, or
            `"nearest"`, which takes the lower of two that are as near.
        fill_value: the result of an empty segment.

    The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_quantile(jnp.array([0, 8, 5]), [0, 0, 1], q=[0.25, 1]).tolist()
        [[2.0, 5.0], [8.0, 5.0]]
    """
    ctx = Context.checked("segment_quantile", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    return _run_quantile(
        call, q, as_choice(call.ctx.op, "method", method, get_args(Method)), fill_value
    )


def segment_median(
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
    """The middle row of each segment, or the mean of the middle two: `segment_quantile` at 0.5.

    Examples:
        >>> jaxops.segment_median(jnp.array([1, 90, 2, 4, 7]), jnp.array([0, 0, 0, 2, 2]))
        Array([2. , 0. , 5.5], dtype=float32)
    """
    ctx = Context.checked("segment_median", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    return _run_quantile(call, 0.5, "linear", fill_value)


def _run_quantile(call: Call, q: object, method: Method, fill_value: object) -> jax.Array:
    check_real(call)
    levels, dtype = _as_levels(call.ctx.op, q), _result_type(call.dtype, method)
    call.slots("twice the size of q", 2 * levels.size)
    fill = as_fill(call.ctx.op, fill_value, dtype)
    shapes: Shapes = "rows->stack" if levels.ndim else "rows->segments"
    return call.apply(_quantile, levels, _as_fractions(levels), fill, shapes=shapes, method=method)


def _as_levels(op: str, q: object) -> Any:
    levels = as_array(op, "q", q)
    if levels.ndim > 1:
        raise ValueError(f"{op}: q has shape {levels.shape}. Pass a number, or a vector of them.")
    if not (
        jnp.issubdtype(levels.dtype, jnp.floating) or jnp.issubdtype(levels.dtype, jnp.integer)
    ):
        raise TypeError(f"{op}: q has dtype {levels.dtype}. Pass real numbers from 0 to 1.")
    values = concrete(levels)
    if values is None:
        report(f"{op}: q must be between 0 and 1.", jnp.all((levels >= 0) & (levels <= 1)))
    elif (outside := values[~((values >= 0) & (values <= 1))]).size:
        raise ValueError(
            f"{op}: q={outside[0]} is not between 0 and 1. Pass a fraction: 0.9 for the 90th "
            "percentile."
        )
    return levels


def _as_fractions(levels: Any) -> np.ndarray | None:
    """Known levels as the fractions that were typed: a row of numerators and one of denominators.

    A level that is traced, or too near 0 or 1 for a denominator of up to 10^9, gives `None`.
    """
    if (values := concrete(levels)) is None:
        return None
    fractions = []
    for value in values.ravel():
        typed = Fraction(str(value))  # the shortest decimal that rounds to it
        fraction = typed.limit_denominator(100)  # such as 1 / 3
        if value.dtype.type(float(fraction)) != value:
            fraction = typed.limit_denominator(10**9)
            if abs(fraction - typed) > min(typed, 1 - typed) / 10**12:
                return None
        fractions.append(fraction.as_integer_ratio())
    return np.array(fractions, np.int32).reshape(-1, 2).T


class _Place(NamedTuple):
    """Where quantiles lie among the sorted rows of each segment, as `(segments, levels)`."""

    low: jax.Array  # the row at or below
    share: jax.Array  # of the way to the next row
    is_past_half: jax.Array


def _quantile(
    ctx: Context,
    x: jax.Array,
    groups: Grouping,
    q: jax.Array,
    fractions: jax.Array | None,
    fill: jax.Array,
    *,
    method: Method,
) -> jax.Array:
    dtype, x, lengths = _result_type(x.dtype, method), widen(x), steps.count(ctx, groups)
    wide = accumulator(dtype)

    def per_feature(table: jax.Array) -> jax.Array:
        """From `(segments, levels)` to the layout of `Select`."""
        return jax.lax.expand_dims(table, range(1, x.ndim))

    def values_at(*places: jax.Array) -> list[jax.Array]:
        select = Select.on(groups, x=sortable(x), places=jnp.hstack(places))
        values = steps.take_entries(ctx, x, ctx.run(select)[0]).astype(wide)
        return jnp.split(values, len(places), -1)

    levels = widen(q).astype(accumulator(float_type(q.dtype))).reshape(1, q.size)
    last = where(lengths > 0, lengths - 1, 0)[:, None]
    if fractions is None:
        low, share, is_past_half = _rounded_place(levels, last)
    else:
        low, share, is_past_half = _exact_place(fractions, last, accumulator(float_type(dtype)))
    between = share > 0
    high = low + between.astype(np.int32)
    if method in ("linear", "midpoint"):
        share = share if method == "linear" else jnp.full_like(share, 0.5)
        lower, higher = values_at(low, high)
        out = _blend(lower, higher, per_feature(share.astype(wide)), per_feature(between))
    elif method == "nearest":
        (out,) = values_at(where(is_past_half, high, low))
    else:
        (out,) = values_at(low if method == "lower" else high)

    if fractions is None:
        is_valid = per_feature((levels >= 0) & (levels <= 1))
        if jnp.issubdtype(wide, jnp.floating):
            # A NaN constant here would trip `jax.debug_nans` on every call.
            out = where(is_valid, out, jnp.sqrt(is_valid.astype(wide) - 1))
        else:
            out = where(is_valid, out, identity("max", dtype))
    if jnp.issubdtype(x.dtype, jnp.floating):
        peak = steps.peak(ctx, x, groups)[..., None]
        out = where(peak != peak, peak, out)
    out = where(expand(lengths > 0, out.ndim), out, fill.astype(wide)).astype(dtype)
    return jnp.moveaxis(out, -1, 0) if q.ndim else out[..., 0]


def _result_type(dtype: np.dtype, method: Method) -> np.dtype:
    picks_a_row = method not in ("linear", "midpoint")
    return dtype if picks_a_row and jnp.issubdtype(dtype, jnp.integer) else float_type(dtype)


def _blend(lower: jax.Array, higher: jax.Array, share: jax.Array, between: jax.Array) -> jax.Array:
    """Goes `share` of the way, and never falls as that rises.

    `lower + share * gap` is monotonic under rounding, and exact for equal values. Where the gap
    is not finite, the two ends are weighted instead, so that an infinite row gives no NaN.
    """
    is_near = between & (higher - lower < np.array(np.inf, lower.dtype))
    is_far = between & ~is_near
    weighted = where(is_far, lower, 0) * (1 - share) + where(is_far, higher, 0) * share
    gap = where(is_near, higher, 0) - where(is_near, lower, 0)
    return where(is_far, weighted, lower + share * gap)


def _exact_place(fractions: jax.Array, last: jax.Array, dtype: np.dtype) -> _Place:
    """`divmod(numerator * last, denominator)` in int32, by long division in base 2^16."""
    numerator, denominator = fractions[:, None]
    low = left = jnp.zeros_like(last * numerator)
    for digit in (last // 2**16, last % 2**16):
        rough = [part.astype(np.float32) for part in (left, numerator, digit, denominator)]
        guess = ((rough[0] * 2**16 + rough[1] * rough[2]) / rough[3]).astype(np.int32)
        quotient, left = exact_divmod(left * 2**16 + numerator * digit, denominator, guess)
        low = low * 2**16 + quotient
    share = left.astype(dtype) / denominator.astype(dtype)
    below_one = np.array(1 - jnp.finfo(dtype).epsneg, dtype)
    return _Place(low, jnp.minimum(share, below_one), 2 * left > denominator)


def _rounded_place(levels: jax.Array, last: jax.Array) -> _Place:
    """The place `levels * last` in floating point, as `jnp.quantile` has it.

    Multiples of 2^24 rows are taken apart first, since float32 could not count the rest beside
    them.
    """
    levels = where(levels > 0, where(levels < 1, levels, 1), 0)
    rest = jax.lax.rem(last, np.int32(2**24))
    position = levels * rest.astype(levels.dtype)
    skipped = levels * (last - rest).astype(levels.dtype)
    position = where(last > rest, position + (skipped - jnp.floor(skipped)), position)
    # A place that misses a row only by the rounding of its level is that row: 0.6 of 25 is 15.
    nearest = jnp.round(position)
    is_on_row = jnp.abs(position - nearest) <= position * float(jnp.finfo(levels.dtype).eps)
    whole = where(is_on_row, nearest, jnp.floor(position))
    share = where(is_on_row, 0, position - whole)
    return _Place(skipped.astype(np.int32) + whole.astype(np.int32), share, share > 0.5)
