"""One reduction for every dtype and fill value, behind the pooling, `jax.ops` and gather forms."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import Ties, as_choice
from jaxops._arrays import exact_divmod, expand, identity, is_symbolic, where, wide_type
from jaxops._calls.call import Call
from jaxops._calls.fills import as_fill
from jaxops._calls.layout import PerRow
from jaxops._common import steps, vjp
from jaxops._common.dtypes import as_factor, float_type, widen
from jaxops._dispatch import Context
from jaxops._kernels import (
    Count,
    EdgeContraction,
    Extremum,
    Fill,
    Grouping,
    Mean,
    total,
    unit_for,
)
from jaxops._segment.gathered_variance import gathered_variance

Kind = Literal["sum", "mean", "weighted_mean", "max", "min", "var", "std"]


def run_reduction(
    call: Call,
    kind: Kind,
    dtype: np.dtype,
    fill_value: object,
    ties: object = "all",
    sources: Any = None,
    weights: Any = None,
) -> jax.Array:
    """Checks `fill_value` and `ties`, and reduces the call's data to a result of `dtype`."""
    default = identity(kind, dtype) if kind in ("max", "min") else 0
    value = as_fill(call.ctx.op, fill_value, dtype, default)
    # A Python number becomes part of the program. A JAX scalar is passed as an operand even where
    # its value is known, since it is likely to change and each value would compile anew.
    is_operand = hasattr(fill_value, "__jax_array__") or isinstance(fill_value, jax.Array)
    return call.apply(
        _reduce,
        PerRow(sources),
        PerRow(weights),
        value if is_operand else None,
        shapes="rows->segments" if sources is None else "nodes->segments",
        is_sum=kind == "sum" and not is_operand and value == 0,
        kind=kind,
        fill=Fill.of(0 if is_operand else value, dtype),
        ties=as_choice(call.ctx.op, "ties", ties, get_args(Ties)),
    )


def _reduce(
    ctx: Context,
    x: jax.Array,
    groups: Grouping,
    sources: jax.Array | None,
    weights: jax.Array | None,
    traced_fill: jax.Array | None,
    *,
    kind: Kind,
    fill: Fill,
    ties: Ties,
) -> jax.Array:
    dtype = fill.dtype
    if kind not in ("var", "std"):  # whose real results do not show the dtype of the terms
        x, weights = jax.tree.map(lambda array: as_factor(array, dtype), (x, weights))
    terms = total(groups, x, sources, weights, dtype)
    shared: dict[str, Any] = {"x": x, "sources": sources, "weights": weights, "fill": fill}

    present, fills_itself = None, False
    if kind == "sum":
        out = vjp.reduce(ctx, terms)
    elif kind == "weighted_mean":
        out, present = _weighted_mean(ctx, terms)
    elif kind in ("var", "std"):
        assert sources is not None
        out = gathered_variance(ctx, x, groups, sources, weights, root=kind == "std")
    elif kind == "mean" and not jnp.issubdtype(dtype, jnp.inexact):
        out = _truncated_mean(ctx, widen(x), groups)
    elif kind == "mean":
        out, fills_itself = vjp.reduce(ctx, Mean.on(groups, dtype=dtype, **shared)), True
    else:
        # Rounding weighted terms to half precision would make false ties.
        exact = dtype if weights is None else wide_type(dtype)
        kernel = Extremum.on(groups, op=kind, ties=ties, dtype=exact, **shared)
        out, fills_itself = vjp.reduce(ctx, kernel), True

    if present is None and (traced_fill is not None or not (fills_itself or fill.equals(0))):
        present = ctx.run(Count.of(terms))[0] > 0
    if present is not None:
        value = fill.to(out.dtype) if traced_fill is None else traced_fill.astype(out.dtype)
        out = where(expand(present, out.ndim), out, value)
    return out.astype(dtype)


def _weighted_mean(ctx: Context, terms: EdgeContraction) -> tuple[jax.Array, jax.Array]:
    """Returns the quotients, and where their weights do not total 0."""
    assert terms.weights is not None
    # The weights' gradients through the sum and through the total nearly cancel, so they are added
    # in float32.
    weights = terms.weights.astype(terms.wide)
    ids = where(terms.real(), terms.ids, -1)
    groups = Grouping(ids=ids, segments=terms.segments, order=terms.order)
    totals = steps.total(ctx, weights, groups)
    # The derivative of a quotient squares the divisor, which may leave the dtype's range. So both
    # sides are first divided by a constant `unit`, which is 0 where the weights total 0.
    size = jnp.abs(jax.lax.stop_gradient(totals))
    present, unit = size != 0, where(size != 0, unit_for(size), 0).astype(totals.dtype)
    per_edge = steps.fused_broadcast(ctx, unit, groups)
    scaled = where(per_edge != 0, weights / where(per_edge != 0, per_edge, 1), 0)
    sums = vjp.reduce(ctx, terms.replace(weights=scaled, dtype=terms.wide))
    divisor = where(present, totals / where(present, unit, 1), 1)
    return where(expand(present, sums.ndim), sums, 0) / expand(divisor, sums.ndim), present


def _truncated_mean(ctx: Context, x: jax.Array, groups: Grouping) -> jax.Array:
    """The integer mean toward zero, exactly, even where the sum overflows."""
    signed = np.dtype(f"int{8 * x.dtype.itemsize}")
    rows = expand(jnp.maximum(steps.count(ctx, groups), 1), x.ndim).astype(signed)

    def divided(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        guess = steps.mean(ctx, x.astype(float_type(x.dtype)), groups).astype(x.dtype)
        return exact_divmod(steps.total(ctx, x, groups).astype(signed), rows, guess)

    # For many rows a float32 guess is too coarse, so divide the high and low 16 bits separately.
    if x.dtype.itemsize == 4 and (is_symbolic(x.shape[0]) or x.shape[0] > 2**12):
        half = np.array(2**16, x.dtype)
        (high, high_left), (low, low_left) = divided(x // half), divided(x % half)
        guess = high_left.astype(np.float32) * 2**16 / rows.astype(np.float32)
        more, left = exact_divmod(high_left * 2**16 + low_left, rows, guess.astype(x.dtype))
        floor = high * half + low + more
    else:
        floor, left = divided(x)
    return floor + ((floor < 0) & (left != 0)).astype(x.dtype)
