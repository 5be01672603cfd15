"""One reduction for every dtype and fill value, behind the pooling, `jax.ops` and gather forms."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import as_choice, read_array
from jaxops._arrays import exact_divmod, expand, identity, is_symbolic, where, wide_type
from jaxops._kernels import Contract, Count, Extremum, Fill, Mean, Ties, total
from jaxops._segment import vjp
from jaxops._segment.call import Call
from jaxops._segment.dtypes import as_factor, float_type, widen
from jaxops._segment.indices import known
from jaxops._segment.plan import Plan

Kind = Literal["sum", "mean", "weighted_mean", "max", "min"]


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
    if fill_value is None:
        fill_value = identity(kind, dtype) if kind in ("max", "min") else 0
    value = read_array(call.op, "fill_value", fill_value)
    fill = _as_fill(call.op, value, dtype)
    # A JAX scalar is an operand even where it is known, or each new value would compile anew.
    is_operand = isinstance(value, jax.Array)
    if fill is not None:
        value = fill.to(dtype)  # which is on no device
    return call.run(
        _reduce,
        sources,
        weights,
        value if is_operand else None,
        shapes="rows->segments" if sources is None else "nodes->segments",
        is_sum=kind == "sum" and not is_operand and value == 0,
        kind=kind,
        fill=Fill.of(0, dtype) if is_operand else fill,
        ties=as_choice(call.op, "ties", ties, get_args(Ties)),
    )


def fill_operand(op: str, fill_value: object, dtype: np.dtype) -> Any:
    """Checks `fill_value`, for an op that takes it as a scalar operand."""
    value = read_array(op, "fill_value", fill_value)
    fill = _as_fill(op, value, dtype)
    return value if fill is None else fill.to(dtype)


def _as_fill(op: str, array: Any, dtype: np.dtype) -> Fill | None:
    """Checks that `dtype` can hold a known scalar. Returns `None` for a traced one."""
    if array.ndim:
        raise ValueError(f"{op}: fill_value has shape {array.shape}. Pass a scalar.")
    if (values := known(array)) is None:
        return None
    number = values.item()
    if isinstance(number, complex):
        fits = jnp.issubdtype(dtype, jnp.complexfloating)
    elif jnp.issubdtype(dtype, jnp.inexact):
        with np.errstate(over="ignore"):
            return Fill.of(np.array(float(number)).astype(dtype), dtype)
    else:
        lowest, highest = identity("max", dtype).item(), identity("min", dtype).item()
        fits = lowest <= number <= highest and number == int(number)
    if not fits:
        raise ValueError(
            f"{op}: fill_value={number} does not fit the result's dtype {dtype}. "
            "Pass a value that does, or convert the data."
        )
    return Fill.of(number, dtype)


def _reduce(
    plan: Plan,
    x: jax.Array,
    ids: jax.Array,
    sources: jax.Array | None,
    weights: jax.Array | None,
    traced_fill: jax.Array | None,
    *,
    kind: Kind,
    fill: Fill,
    ties: Ties,
) -> jax.Array:
    dtype = fill.dtype
    if sources is not None:
        if weights is not None:
            weights = jax.lax.collapse(weights, 0, sources.ndim)
        sources = sources.reshape(ids.shape)
    x, weights = jax.tree.map(lambda array: as_factor(array, dtype), (x, weights))
    terms = total(ids, plan.size, x, sources, weights, dtype)
    shared: dict[str, Any] = {"segments": plan.size, "fill": fill, **terms.operands()}

    present, fills_itself = None, False
    if kind == "sum":
        out = vjp.reduce(plan.run, terms)
    elif kind == "weighted_mean":
        out, present = _weighted_mean(plan, terms)
    elif kind == "mean" and not jnp.issubdtype(dtype, jnp.inexact):
        out = _truncated_mean(plan, widen(x), ids)
    elif kind == "mean":
        out, fills_itself = vjp.reduce(plan.run, Mean(dtype=dtype, **shared)), True
    else:
        # Rounding a weighted term would blur who won.
        exact = dtype if weights is None else wide_type(dtype)
        kernel = Extremum(op=kind, ties=ties, dtype=exact, **shared)
        out, fills_itself = vjp.reduce(plan.run, kernel), True

    if present is None and (traced_fill is not None or not (fills_itself or fill.equals(0))):
        present = plan.run(Count.of(terms))[0] > 0
    if present is not None:
        value = fill.to(out.dtype) if traced_fill is None else traced_fill.astype(out.dtype)
        out = where(expand(present, out.ndim), out, value)
    return out.astype(dtype)


def _weighted_mean(plan: Plan, terms: Contract) -> tuple[jax.Array, jax.Array]:
    """Returns the quotients, and where their weights do not total 0."""
    assert terms.weights is not None
    # The weights' two gradients nearly cancel, so they must meet before they are rounded.
    weights = terms.weights.astype(terms.wide)
    real_ids = where(terms.real(), terms.ids, -1)
    # More padding leaves sorted ids in order.
    totals = vjp.reduce(plan.run.on(terms.ids), total(real_ids, plan.size, weights))
    # The derivative of a quotient squares the divisor, which may leave the dtype's range. So both
    # sides are first divided by a constant copy of the total, which brings the divisor to 1.
    constant = jax.lax.stop_gradient(totals)
    present, per_edge = constant != 0, plan.beside(constant, real_ids)
    shares = where(per_edge != 0, weights / where(per_edge != 0, per_edge, 1), 0)
    sums = vjp.reduce(plan.run, terms.replace(weights=shares, dtype=terms.wide))
    ones = where(present, totals / where(present, constant, 1), 1)
    return where(expand(present, sums.ndim), sums, 0) / expand(ones, sums.ndim), present


def _truncated_mean(plan: Plan, x: jax.Array, ids: jax.Array) -> jax.Array:
    """The integer mean toward zero, exactly, even where the sum overflows."""
    signed = np.dtype(f"int{8 * x.dtype.itemsize}")
    rows = expand(jnp.maximum(plan.lengths(ids), 1), x.ndim).astype(signed)

    def divided(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        guess = plan.mean(x.astype(float_type(x.dtype)), ids).astype(x.dtype)
        return exact_divmod(plan.sum(x, ids).astype(signed), rows, guess)

    # The float32 mean of many large rows is too coarse a guess, so their halves are taken apart.
    if x.dtype.itemsize == 4 and (is_symbolic(ids.size) or ids.size > 2**12):
        half = np.array(2**16, x.dtype)
        (high, high_left), (low, low_left) = divided(x // half), divided(x % half)
        guess = high_left.astype(np.float32) * 2**16 / rows.astype(np.float32)
        more, left = exact_divmod(high_left * 2**16 + low_left, rows, guess.astype(x.dtype))
        floor = high * half + low + more
    else:
        floor, left = divided(x)
    return floor + ((floor < 0) & (left != 0)).astype(x.dtype)
