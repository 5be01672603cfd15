"""How a `shift_ratio` divides the channels into folds."""

import fractions
import numbers
from typing import Literal

import jax
import numpy as np

from jaxops._arguments import as_choice

ShiftConvention = Literal["paddle", "mit"]


def read_folds(
    op: str, channels: int, shift_ratio: float, convention: str, causal: bool
) -> tuple[int, int, int]:
    """Returns the channels at which the two folds end, and the first one's delay in frames."""
    convention = as_choice(op, "convention", convention, ("paddle", "mit"))
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"{op}: causal={causal!r} is not a static bool. Pass True or False.")
    ratio = _as_ratio(op, shift_ratio, 1 if causal else 0.5)
    if jax.export.is_symbolic_dim(channels):
        raise ValueError(
            f"{op}: the number of channels is the symbolic size {channels}, but the folds "
            "depend on it. Give the channel axis a fixed size."
        )
    if convention == "paddle":
        width = np.float32(channels) * np.float32(ratio)
        first, second, delay = int(width), int(2 * width), 1
    else:
        # In floating point 49 * (1 / 49) is below 1, so recover the fraction that was meant.
        first = int(channels * fractions.Fraction(ratio).limit_denominator(2**20))
        second, delay = 2 * first, -1
    return (first, first, 1) if causal else (first, second, delay)


def _as_ratio(op: str, value: object, most: float) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: shift_ratio must be known at trace time, got a traced value. "
            "Pass a Python float, or list it in jit's static_argnames."
        )
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{op}: shift_ratio={value!r} is not a number. Pass one from 0 to {most}.")
    if not 0 <= float(value) <= most:
        hint = " With causal=True it goes up to 1." if most < float(value) <= 1 else ""
        raise ValueError(
            f"{op}: shift_ratio={value} is out of range. Pass the share of the channels in one "
            f"fold, from 0 to {most}: a fold_div of 8 is shift_ratio=1/8.{hint}"
        )
    return float(value)
