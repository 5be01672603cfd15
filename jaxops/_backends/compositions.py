"""Kernels written in terms of simpler ones, for a back end that has no form of its own for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._arrays import expand, in_range, share, where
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
    Spread,
    broadcast,
    extreme,
    total,
    unit_for,
)


def mean(k: Mean, run: Run) -> Results:
    (sums,), (counts,) = run(k.terms()), run(Count.of(k.terms()))
    out = share(sums, counts)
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
    """Holds a matrix for each row."""
    real = expand(in_range(k.ids, k.segments), 3)
    sides = [where(real, side[:, None], 0) for side in (k.x, k.y) if side is not None]
    if k.matrices is None:
        return run(total(k.ids, k.segments, k.product(*sides), dtype=k.dtype))
    (own,) = run(broadcast(k.ids, k.matrices.astype(k.wide)).replace(inline=True))
    return [k.product(sides[0], own)[:, 0].astype(k.dtype)]


def softmax(k: Softmax, run: Run) -> Results:
    limits = jnp.finfo(k.x.dtype)
    peak = _for_each_row(extreme("max", k.ids, k.segments, k.x), run).clip(limits.min, limits.max)
    real = expand(in_range(k.ids, k.segments), k.x.ndim)
    powers = where(real, jnp.exp(jnp.minimum(k.x, limits.max) - peak), 0)
    sums = _for_each_row(total(k.ids, k.segments, powers), run)
    return [powers / where(sums < 1, 1, sums)]


def softmax_jacobian(k: SoftmaxJacobian, run: Run) -> Results:
    weighted = k.shares * where(k.shares == 0, 0, k.x)
    return [weighted - k.shares * _for_each_row(total(k.ids, k.segments, weighted), run)]


def spread(k: Spread, run: Run) -> Results:
    """Finds the mean from a row of the segment, and takes deviations from the number nearest it."""
    (peak,) = run(extreme("max", k.ids, k.segments, k.x))
    (counts,) = run(Count(ids=k.ids, segments=k.segments))
    peak = where(expand(counts > 0, peak.ndim), peak.astype(k.results()[0].dtype), 0)
    offset = k.mean(run, k.less(run, peak))
    centre = peak + offset
    deviations = k.less(run, centre)
    rest = share(run(total(k.ids, k.segments, deviations))[0], counts)
    # No row deviates by more than `offset` times the number of rows.
    unit = unit_for(-offset)
    deviations *= run(broadcast(k.ids, 1 / unit).replace(inline=True))[0]
    (squares,) = run(total(k.ids, k.segments, deviations * deviations))
    squares -= (rest / unit) ** 2 * expand(counts.astype(rest.dtype), rest.ndim)
    scaled = k.per_freedom(where(squares < 0, 0, squares), counts)
    result = jnp.sqrt(scaled) * unit if k.root else scaled * unit * unit
    return [result, centre, rest, counts][: len(k.results())]


def _for_each_row(reduction: Kernel, run: Run) -> jax.Array:
    return run(broadcast(reduction.ids, run(reduction)[0]))[0]


COMPOSED: dict[type[Kernel], Callable[[Any, Run], Results]] = {
    Matmul: matmul,
    Mean: mean,
    Softmax: softmax,
    SoftmaxJacobian: softmax_jacobian,
    Spread: spread,
}
