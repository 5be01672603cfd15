"""Standardises rows by the `Variance` of their segment."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._arrays import divide_by_count, expand, where
from jaxops._kernels.contraction import broadcast_each, total_each
from jaxops._kernels.count import Count
from jaxops._kernels.kernel import Results, Run
from jaxops._kernels.variance import Variance, unit_for


class _Moments(NamedTuple):
    """Tables with a row for each segment. Each real part has the mean `centre + rest`."""

    unit: jax.Array  # a constant near the standard deviation if that is extreme, and otherwise 1
    centres: Results  # constants
    rests: Results
    variance: jax.Array  # over `unit**2`


def normalized(run: Run, parts: list[Variance], eps: jax.Array, ddof: int) -> Results:
    """`(x - mean) / sqrt(var + eps)` for each real part of the data, and 0 for padding."""
    groups, moments = parts[0], _moments(run, parts, jax.lax.stop_gradient(eps))
    (counts,), unit, variance = run(Count.on(groups)), moments.unit, moments.variance
    if ddof:
        rows = expand(counts.astype(unit.dtype), unit.ndim)
        variance *= rows / (rows - float(ddof)).clip(1)
    # XLA would turn two divisions into one by `unit**2`, which leaves the dtype's range.
    squared = variance + eps / unit * (1 / unit)
    # Up to `ddof` rows have no variance. A lone row has a gradient of 0, but a scale of
    # 1 / sqrt(eps) would magnify its rounding error.
    is_flat = (squared == 0) | expand(counts <= max(ddof, 1), squared.ndim)
    # 1 / std is subnormal for the largest values, and XLA would flush it to 0. 4 / std never is.
    scale = where(is_flat, 0, 4 / jnp.sqrt(where(is_flat, 1, squared))) / unit
    # With `rest` in a term of its own, the backward pass reads the rows and `centre` alone, and XLA
    # then stores no array of deviations.
    scales, *shifts = broadcast_each(run, groups, scale, *(rest * scale for rest in moments.rests))
    pairs = zip(_deviations(run, parts, moments)[1], shifts, strict=True)
    return [(deviations * scales - shift) / 4 for deviations, shift in pairs]


def _deviations(run: Run, parts: list[Variance], moments: _Moments) -> tuple[jax.Array, Results]:
    """Each row's `1 / unit`, and each part less its centre. Both are 0 for padding."""
    constants = jax.lax.stop_gradient((1 / moments.unit, *moments.centres))
    factors, *centres = broadcast_each(run, parts[0], *constants)
    pairs = zip(parts, centres, strict=True)
    return factors, [where(k.real(k.x.ndim), k.x.astype(c.dtype) - c, 0) for k, c in pairs]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _moments(run: Run, parts: list[Variance], eps: jax.Array) -> _Moments:
    """Its own rule keeps the variance smooth at 0, where the standard deviation is not.

    In a nested derivative of a `scan`, JAX 0.10 drops that rule and differentiates this body.
    """
    found = (run(k.replace(root=True, with_mean=True)) for k in parts)
    stds, centres, rests, _ = zip(*found, strict=True)
    unit = unit_for(jax.lax.stop_gradient(functools.reduce(jnp.maximum, stds, jnp.sqrt(eps))))
    variance = functools.reduce(operator.add, (jnp.square(std / unit) for std in stds))
    return _Moments(unit, list(centres), list(rests), variance)


@_moments.defjvp
def _moments_jvp(run: Run, primals: Any, tangents: Any) -> tuple[_Moments, _Moments]:
    """drest = mean(dx), and dvar = 2 mean((x - centre - rest) dx), of which `rest` is a table."""
    parts, moments = primals[0], _moments(run, *primals)
    factors, deviations = _deviations(run, parts, moments)
    dxs = [k.x.astype(factors.dtype) for k in tangents[0]]
    # Each factor is scaled on its own. A table over `unit**2` would leave the dtype's range.
    products = functools.reduce(
        operator.add, (d * factors * (dx * factors) for d, dx in zip(deviations, dxs, strict=True))
    )
    sums, (counts,) = total_each(run, parts[0], products, *dxs), run(Count.on(parts[0]))
    inner, *means = (divide_by_count(own, counts) for own in sums)
    for rest, mean in zip(moments.rests, means, strict=True):
        inner -= rest / moments.unit * (mean / moments.unit)
    zero = jnp.zeros_like(moments.unit)
    return moments, _Moments(zero, [zero] * len(parts), means, 2 * inner)
