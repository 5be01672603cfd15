"""Counts, means, spreads, and rows that are normalised by them."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._arguments import as_array, as_int
from jaxops._arrays import MAX_ROWS, expand, pin, where
from jaxops._kernels import Run, Spread, unit_for
from jaxops._segment.call import Ids, check_call
from jaxops._segment.dtypes import float_type, widen
from jaxops._segment.indices import known
from jaxops._segment.meshes import Sharding
from jaxops._segment.plan import Plan
from jaxops._segment.reduction import run_reduction
from jaxops._segment.segments import as_segments


def segment_count(
    segment_ids: Ids,
    num_segments: int | None = None,
    *,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Counts the rows of each segment, as int32. The arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_count(jnp.array([2, 0, 2, -1]), 4)
        Array([1, 0, 2, 0], dtype=int32)
    """
    op = "segment_count"
    segments = as_segments(op, segment_ids, num_segments)
    call = check_call(
        op, segments.ids, segments, None, False, 0, implementation, deterministic, out_sharding
    )
    return call.run(count_rows)


def segment_mean(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    fill_value: ArrayLike = 0,
    axis: int = 0,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Averages the rows of each segment. Integers give floats, and an empty segment `fill_value`.

    The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_mean(jnp.array([2, 5, 9]), jnp.array([0, 0, 2]))
        Array([3.5, 0. , 9. ], dtype=float32)
    """
    call = check_call(
        "segment_mean",
        data,
        segment_ids,
        num_segments,
        indices_are_sorted,
        axis,
        implementation,
        deterministic,
        out_sharding,
    )
    return run_reduction(call, "mean", float_type(call.dtype), fill_value)


def segment_var(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    ddof: int = 0,
    axis: int = 0,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The variance of each segment: its squared deviations over `count - ddof`.

    It is 0 where `count <= ddof`. The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_var(jnp.array([1.0, 5.0, 9.0]), jnp.array([0, 0, 1]), ddof=1)
        Array([8., 0.], dtype=float32)
    """
    call = check_call(
        "segment_var",
        data,
        segment_ids,
        num_segments,
        indices_are_sorted,
        axis,
        implementation,
        deterministic,
        out_sharding,
    )
    return call.run(_spread, ddof=as_int("segment_var", "ddof", ddof, minimum=0), root=False)


def segment_std(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    ddof: int = 0,
    axis: int = 0,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The square root of `segment_var`. Its gradient at zero variance is 0.

    Examples:
        >>> jaxops.segment_std(jnp.array([1.0, 5.0, 9.0]), jnp.array([0, 0, 1]))
        Array([2., 0.], dtype=float32)
    """
    call = check_call(
        "segment_std",
        data,
        segment_ids,
        num_segments,
        indices_are_sorted,
        axis,
        implementation,
        deterministic,
        out_sharding,
    )
    return call.run(_spread, ddof=as_int("segment_std", "ddof", ddof, minimum=0), root=True)


def segment_normalize(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    eps: ArrayLike = 1e-5,
    axis: int = 0,
    implementation: str | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """`(x - mean) / sqrt(var + eps)` for each row, with the mean and variance of its segment.

    Padding gives 0, and so do equal rows when `eps` is 0. Integers give floats. The other arguments
    are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_normalize(jnp.array([1, 5, 9, 7]), jnp.array([0, 0, 1, -1]), eps=0)
        Array([-1.,  1.,  0.,  0.], dtype=float32)
    """
    op = "segment_normalize"
    call = check_call(
        op,
        data,
        segment_ids,
        num_segments,
        indices_are_sorted,
        axis,
        implementation,
        deterministic,
        out_sharding,
    )
    offset = as_array(op, "eps", eps)
    value = known(offset)
    if offset.ndim or offset.dtype.kind == "c" or not (value is None or value >= 0):
        raise ValueError(f"{op}: eps={eps!r:.80} is not usable. Pass a real scalar, 0 or more.")
    return call.run(_normalize, offset, shapes="rows->rows")


def count_rows(plan: Plan, _: jax.Array, ids: jax.Array) -> jax.Array:
    return plan.lengths(ids)


def _spreads(plan: Plan, x: jax.Array, ids: jax.Array, ddof: int = 0) -> list[Spread]:
    """A kernel call for each real part of `x`, whose variances add up to that of `x`."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        # The distance below the segment's max is exact, where a large integer would be rounded.
        dtype, x = float_type(x.dtype), widen(x)
        below = plan.beside(plan.peak(x, ids), ids) - x
        x = 0 - below.view(f"uint{8 * x.dtype.itemsize}").astype(dtype)
    parts = (x.real, x.imag) if jnp.issubdtype(x.dtype, jnp.complexfloating) else (x,)
    return [Spread(ids=ids, segments=plan.size, x=pin(part), ddof=ddof) for part in parts]


def _spread(plan: Plan, x: jax.Array, ids: jax.Array, *, ddof: int, root: bool) -> jax.Array:
    kernels = _spreads(plan, x, ids, min(ddof, MAX_ROWS))
    parts = (plan.run(kernel.replace(root=root))[0] for kernel in kernels)
    spread = functools.reduce(jnp.hypot if root else operator.add, parts)
    return spread.astype(jnp.finfo(float_type(x.dtype)).dtype)


def _normalize(plan: Plan, x: jax.Array, ids: jax.Array, eps: jax.Array) -> jax.Array:
    run, kernels = plan.run.on(ids), _spreads(plan, x, ids)
    parts, stds, (counts, *_) = zip(*(k.standardised(run) for k in kernels), strict=True)
    eps = eps.astype(stds[0].dtype)
    unit = unit_for(functools.reduce(jnp.maximum, stds, jnp.sqrt(jax.lax.stop_gradient(eps))))
    variances = (
        _variance_in(run, *operands, unit, counts)
        for operands in zip(kernels, parts, stds, strict=True)
    )
    # XLA would turn two divisions into one by `unit**2`, which leaves the dtype's range.
    squared = functools.reduce(operator.add, variances, eps / unit * (1 / unit))
    # A lone row has no gradient, but a large scale would turn rounding errors into one.
    is_flat = (squared == 0) | expand(counts == 1, squared.ndim)
    scale = where(is_flat, 0, 1 / jnp.sqrt(where(is_flat, 1, squared))) / unit
    scaled = [part * plan.beside(scale, ids) for part in parts]
    return (scaled[0] if len(scaled) == 1 else jax.lax.complex(*scaled)).astype(float_type(x.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _variance_in(
    run: Run, k: Spread, deviations: jax.Array, std: jax.Array, unit: jax.Array, counts: jax.Array
) -> jax.Array:
    """The variance over `unit**2`. Unlike the square of `std`, it is smooth where that is 0."""
    return jnp.square(std / unit)


@_variance_in.defjvp
def _variance_in_jvp(run: Run, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    k, deviations, _, unit, counts = primals
    half = expand(counts.clip(1).astype(unit.dtype), unit.ndim) / 2
    tangent = k.covariance(run, deviations, tangents[0].x, unit) / unit / half
    return _variance_in(run, *primals), tangent
