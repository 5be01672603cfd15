"""One reduction for every dtype and fill value, behind the pooling, `jax.ops` and gather forms."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _kernels as kernels
from jaxops._arguments import as_array, as_choice
from jaxops._kernels import Operands
from jaxops._segment import vjp
from jaxops._segment.call import Call, Plan
from jaxops._segment.indices import known


def run_reduction(
    call: Call,
    kind: str,
    dtype: Any,
    fill_value: Any,
    ties: Any = "all",
    sources: Any = None,
    weights: Any = None,
) -> jax.Array:
    """Checks `fill_value` and `ties`, and reduces the call's data to a result of `dtype`."""
    op = call.plan.backend.op
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    ties = as_choice(op, "ties", ties, ("all", "split", "first"))
    if fill_value is None:
        fill_value = kernels.identity(kind, dtype)
    fill = _as_fill(op, fill_value, dtype)
    traced = isinstance(fill, jax.Array)
    return call.run(
        _reduce,
        sources,
        weights,
        fill if traced else None,
        shapes="rows->segments" if sources is None else "nodes->segments",
        kind=kind,
        dtype=dtype,
        fill=0 if traced else fill,
        ties=ties,
    )


def float_type(dtype: Any) -> np.dtype:
    """The dtype of a mean, as `jnp.mean` chooses it."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(dtype)
    return jax.dtypes.canonicalize_dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def sum_type(dtype: Any) -> np.dtype:
    """The dtype of a sum or product: booleans are counted."""
    return np.dtype(np.int32 if dtype == np.bool_ else dtype)


def widen(x: jax.Array) -> jax.Array:
    """Takes half precision to float32, and booleans and narrow integers to int32."""
    narrow_integer = not jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize < 4
    return x.astype(np.int32 if narrow_integer else kernels.accumulator(x.dtype))


def _as_fill(op: str, value: Any, dtype: np.dtype) -> Any:
    """Returns a Python number that `dtype` can hold, or a traced scalar."""
    array = as_array(op, "fill_value", value)
    if array.ndim:
        raise ValueError(f"{op}: fill_value has shape {array.shape}. Pass a scalar.")
    if (values := known(array)) is None:
        return array
    number = values.item()
    if isinstance(number, complex):
        fits = jnp.issubdtype(dtype, jnp.complexfloating)
    elif jnp.issubdtype(dtype, jnp.inexact):
        # NaN is unequal to itself, so only the one object finds its compiled function again.
        with np.errstate(over="ignore"):
            return math.nan if math.isnan(number) else np.array(float(number)).astype(dtype).item()
    else:
        lowest, highest = (kernels.identity(kind, dtype).item() for kind in ("max", "min"))
        fits = lowest <= number <= highest and number == int(number)
    if not fits:
        raise ValueError(
            f"{op}: fill_value={number} does not fit the result's dtype {dtype}. "
            "Pass a value that does, or convert the data."
        )
    return number


def _reduce(
    plan: Plan,
    x: jax.Array,
    ids: jax.Array,
    sources: jax.Array | None,
    weights: jax.Array | None,
    traced_fill: jax.Array | None,
    *,
    kind: str,
    dtype: np.dtype,
    fill: Any,
    ties: str,
) -> jax.Array:
    x, inexact = x.astype(dtype), jnp.issubdtype(dtype, jnp.inexact)
    # The kernels read half precision as it is, unless rounding would blur who won a weighted max.
    if not inexact or (weights is not None and kind in ("max", "min")):
        x = widen(x)
    if sources is not None:
        if weights is not None:
            weights = jax.lax.collapse(
                weights.astype(kernels.accumulator(x.dtype)), 0, sources.ndim
            )
        sources = sources.reshape(ids.shape)

    truncates = kind == "mean" and not inexact
    if truncates:
        out = _truncated_mean(plan, x, ids)
    else:
        out = vjp.reduce(plan, kind, x, ids, sources, weights, fill=fill, ties=ties)
    if traced_fill is not None or (fill != 0 and (kind == "sum" or truncates)):
        edges = kernels.count(plan.backend, Operands(ids, sources, x), plan.size)
        value = np.array(fill, out.dtype) if traced_fill is None else traced_fill.astype(out.dtype)
        out = jnp.where(kernels.expand(edges > 0, out.ndim), out, value)
    return out.astype(dtype)


def _truncated_mean(plan: Plan, x: jax.Array, ids: jax.Array) -> jax.Array:
    """The integer mean toward zero, even where the sum overflows.

    A floating-point mean gives a close guess. What the guess leaves of the sum is small, so it
    comes out right in arithmetic that wraps around.
    """
    signed = np.dtype(f"int{8 * x.dtype.itemsize}")
    rows = kernels.count(plan.backend, Operands(ids), plan.size)
    rows = kernels.expand(jnp.maximum(rows, 1), x.ndim).astype(signed)
    guess = vjp.reduce(plan, "mean", x.astype(float_type(x.dtype)), ids).astype(x.dtype)
    left = vjp.reduce(plan, "sum", x, ids).astype(signed) - guess.astype(signed) * rows
    floor = guess + (left // rows).astype(x.dtype)
    return floor + ((floor < 0) & (left % rows != 0)).astype(x.dtype)
