"""Kernels written in terms of simpler ones, for a back end that has no form of its own for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import divide_by_count, expand, where
from jaxops._dispatch import Backend, Context, Rule
from jaxops._kernels import (
    Count,
    EdgeContraction,
    Matmul,
    Mean,
    Results,
    Run,
    Softmax,
    SoftmaxJacobian,
    Variance,
    broadcast,
    broadcast_each,
    extreme,
    total,
    total_each,
    unit_for,
)


def matmul(k: Matmul, run: Run) -> Results:
    """The direct form, which gathers a matrix for each row."""
    real = k.real(3)
    sides = [where(real, side[:, None], 0) for side in (k.x, k.y) if side is not None]
    if k.matrices is None:
        return run(total(k, k.product(*sides), dtype=k.dtype))
    (own,) = run(broadcast(k, k.matrices.astype(k.wide), fusion="wanted"))
    return [k.product(sides[0], own)[:, 0].astype(k.dtype)]


def variance(k: Variance, run: Run) -> Results:
    """The corrected two-pass algorithm: sum(d^2) - sum(d)^2 / rows, for d = x - centre.

    The mean is found relative to the segment's max, so equal rows deviate by exactly 0.
    """
    (peak,) = run(extreme("max", k, k.x))
    (counts,) = run(Count.on(k))
    peak = where(expand(counts > 0, peak.ndim), peak.astype(k.results()[0].dtype), 0)
    offset = k.mean(run, k.minus(run, peak))
    centre = jax.lax.stop_gradient(peak + offset)
    # No row deviates by more than `offset` times the number of rows.
    unit = unit_for(-offset)
    centres, factors = broadcast_each(run, k, centre, 1 / unit)
    deviations = centres - k.x.astype(centre.dtype)
    rest, squares = total_each(run, k, deviations, jnp.square(deviations * factors))
    rest = divide_by_count(0 - rest, counts)
    squares -= (rest / unit) ** 2 * expand(counts.astype(rest.dtype), rest.ndim)
    freedom = counts - np.int32(k.ddof)
    is_zero = (squares < 0) | expand(freedom <= 0, squares.ndim)
    scaled = where(is_zero, 0, divide_by_count(squares, freedom))
    result = jnp.sqrt(scaled) * unit if k.root else scaled * unit * unit
    return [result, centre, rest, counts][: len(k.results())]


def unstacking(rule: Rule) -> Rule:
    """Gives `rule` each array of a `"stacked"` sum or broadcast on its own, except on a TPU.

    Only a TPU pays by the index. Elsewhere XLA would store the stack, or loop slowly over it.
    """

    def wrapped(k: EdgeContraction, ctx: Context) -> Results:
        name, axis = "x" if k.output == "y" else "y", k.axis + 1
        # `vmap` may have put a long axis in the place of the stack's.
        is_few = k.fusion == "stacked" and k.shape[axis] in (2, 3)
        if not is_few or ctx.platform == "tpu":
            return rule(k, ctx)
        one = k.replace(shape=k.shape[:axis] + k.shape[axis + 1 :], fusion="wanted")
        arrays = jnp.unstack(getattr(k, name), axis=axis)
        return [jnp.stack([rule(one.replace(**{name: a}), ctx)[0] for a in arrays], axis)]

    return wrapped


def in_steps(k: Mean | Softmax | SoftmaxJacobian, run: Run) -> Results:
    return k.in_steps(run)


def rule(composition: Callable[[Any, Run], Results], backend: Backend) -> Rule:
    """The rule that runs a composition's steps on `backend`."""
    return lambda kernel, ctx: composition(kernel, lambda step: backend.compute(step, ctx))
