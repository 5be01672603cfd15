"""Kernels written in terms of simpler ones, for a back end that has no form of its own for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import divide_by_count, expand, where
from jaxops._dispatch.registry import Backend, Rule
from jaxops._kernels import (
    Count,
    Extremum,
    Kernel,
    Matmul,
    Mean,
    Results,
    Run,
    Softmax,
    SoftmaxJacobian,
    Variance,
    broadcast,
    extreme,
    total,
    unit_for,
)


def mean(k: Mean, run: Run) -> Results:
    (sums,), (counts,) = run(k.terms()), run(Count.of(k.terms()))
    out = divide_by_count(sums, counts)
    if not k.fill.equals(0):
        out = where(expand(counts > 0, out.ndim), out, k.fill.to(out.dtype))
    return [out.astype(k.dtype), counts][: len(k.results())]


def filled(k: Extremum, best: jax.Array, run: Run) -> jax.Array:
    """Puts the fill into the segments of `best` that have no edge."""
    if not k.fills:
        return best
    (counts,) = run(Count.of(k.terms()))
    return where(expand(counts > 0, best.ndim), best, k.fill.to(best.dtype))


def matmul(k: Matmul, run: Run) -> Results:
    """The direct form, which gathers a matrix for each row."""
    real = k.real(3)
    sides = [where(real, side[:, None], 0) for side in (k.x, k.y) if side is not None]
    if k.matrices is None:
        return run(total(k, k.product(*sides), dtype=k.dtype))
    (own,) = run(broadcast(k, k.matrices.astype(k.wide), fusion="wanted"))
    return [k.product(sides[0], own)[:, 0].astype(k.dtype)]


def softmax(k: Softmax, run: Run) -> Results:
    limits = jnp.finfo(k.x.dtype)
    peak = _for_each_row(extreme("max", k, k.x), run).clip(limits.min, limits.max)
    real = k.real(k.x.ndim)
    powers = where(real, jnp.exp(jnp.minimum(k.x, limits.max) - peak), 0)
    sums = _for_each_row(total(k, powers), run)
    # The peak's own power is 1, so only padding and segments of -inf have a smaller sum.
    return [powers / where(sums < 1, 1, sums)]


def softmax_jacobian(k: SoftmaxJacobian, run: Run) -> Results:
    weighted = k.shares * where(k.shares == 0, 0, k.x)
    return [weighted - k.shares * _for_each_row(total(k, weighted), run)]


def variance(k: Variance, run: Run) -> Results:
    """The corrected two-pass algorithm: sum(d^2) - sum(d)^2 / rows, for d = x - centre.

    The mean is found relative to the segment's max, so equal rows deviate by exactly 0.
    """
    (peak,) = run(extreme("max", k, k.x))
    (counts,) = run(Count.on(k))
    peak = where(expand(counts > 0, peak.ndim), peak.astype(k.results()[0].dtype), 0)
    offset = k.mean(run, k.minus(run, peak))
    centre = peak + offset
    deviations = k.minus(run, centre)
    rest = divide_by_count(run(total(k, deviations))[0], counts)
    # No row deviates by more than `offset` times the number of rows.
    unit = unit_for(-offset)
    deviations *= run(broadcast(k, 1 / unit, fusion="wanted"))[0]
    (squares,) = run(total(k, deviations * deviations))
    squares -= (rest / unit) ** 2 * expand(counts.astype(rest.dtype), rest.ndim)
    freedom = counts - np.int32(k.ddof)
    is_zero = (squares < 0) | expand(freedom <= 0, squares.ndim)
    scaled = where(is_zero, 0, divide_by_count(squares, freedom))
    result = jnp.sqrt(scaled) * unit if k.root else scaled * unit * unit
    return [result, centre, rest, counts][: len(k.results())]


def _for_each_row(reduction: Kernel, run: Run) -> jax.Array:
    return run(broadcast(reduction, run(reduction)[0]))[0]


def rule(composition: Callable[[Any, Run], Results], backend: Backend) -> Rule:
    """The rule that runs a composition's steps on `backend`."""
    return lambda kernel, ctx: composition(kernel, lambda step: backend.compute(step, ctx))
