"""Softmax and its logarithms."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops import _kernels as kernels
from jaxops._segment import vjp
from jaxops._segment.call import Ids, Plan, Sharding, check_call, check_real
from jaxops._segment.reduction import float_type, widen


def segment_softmax(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    axis: int = 0,
    implementation: str | None = None,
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
    call = check_call(
        "segment_softmax",
        data,
        segment_ids,
        num_segments,
        axis,
        implementation,
        deterministic,
        out_sharding,
    )
    check_real(call)
    return call.run(_in_floats, shapes="rows->rows", op=vjp.softmax)


def segment_log_softmax(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    axis: int = 0,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The logarithm of `segment_softmax`, computed without underflow. Padding gives -inf.

    Examples:
        >>> jaxops.segment_log_softmax(jnp.array([0.0, -200.0, 5.0]), jnp.array([0, 0, -1]), 1)
        Array([   0., -200.,  -inf], dtype=float32)
    """
    call = check_call(
        "segment_log_softmax",
        data,
        segment_ids,
        num_segments,
        axis,
        implementation,
        deterministic,
        out_sharding,
    )
    check_real(call)
    return call.run(_in_floats, shapes="rows->rows", op=_log_softmax)


def segment_logsumexp(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    axis: int = 0,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`log(sum(exp(data)))` of each segment, without overflow. An empty segment gives -inf.

    The arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_logsumexp(jnp.array([900.0, 0.0]), jnp.array([0, 0]), 2)
        Array([900., -inf], dtype=float32)
    """
    call = check_call(
        "segment_logsumexp",
        data,
        segment_ids,
        num_segments,
        axis,
        implementation,
        deterministic,
        out_sharding,
    )
    check_real(call)
    return call.run(_in_floats, op=_logsumexp)


def _in_floats(
    plan: Plan, x: jax.Array, ids: jax.Array, *, op: Callable[..., jax.Array]
) -> jax.Array:
    dtype = float_type(x.dtype)
    return op(plan, widen(x.astype(dtype)), ids).astype(dtype)


def _exponentials(plan: Plan, x: jax.Array, ids: jax.Array) -> tuple[jax.Array, ...]:
    """Returns each segment's peak, the rows less their peak, and each segment's sum of their exps.

    Padding becomes -inf. A segment with nothing above -inf has the peak -inf and, so that it has
    a logarithm, the sum 1. Rows at +inf count as the largest finite number.
    """
    real = kernels.expand(kernels.in_range(ids, plan.size), x.ndim)
    peak = vjp.reduce(plan, "max", jax.lax.stop_gradient(x), ids, fill=-jnp.inf)
    largest = jnp.finfo(x.dtype).max
    shift = vjp.broadcast(plan, jnp.where(peak == -jnp.inf, 0, jnp.minimum(peak, largest)), ids)
    shifted = jnp.where(real, jnp.where(x == jnp.inf, largest, x), -jnp.inf) - shift
    total = vjp.reduce(plan, "sum", jnp.exp(shifted), ids)
    return peak, shifted, jnp.where(total == 0, 1, total)


def _log_softmax(plan: Plan, x: jax.Array, ids: jax.Array) -> jax.Array:
    peak, shifted, total = _exponentials(plan, x, ids)
    alive = vjp.broadcast(plan, (peak != -jnp.inf).astype(x.dtype), ids) != 0
    return jnp.where(alive, shifted - vjp.broadcast(plan, jnp.log(total), ids), -jnp.inf)


def _logsumexp(plan: Plan, x: jax.Array, ids: jax.Array) -> jax.Array:
    peak, _, total = _exponentials(plan, x, ids)
    return peak + jnp.log(total)
