"""Checks of the kinds of argument that every op takes. `op` is the name that starts a message."""

import operator
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np


def as_array(op: str, name: str, value: Any) -> Any:
    """Returns a JAX array as it is, and anything else as a numeric NumPy array."""
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "__jax_array__"):  # such as an nnx.Param
        return as_array(op, name, value.__jax_array__())
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise TypeError(
            f"{op}: {name} must be a JAX or NumPy array of numbers, got {value!r:.80}. "
            "Convert it with jnp.asarray."
        )
    return array


def as_int(op: str, name: str, value: Any, minimum: int | None = None) -> int:
    """Returns a static integer. A symbolic dimension passes unchecked."""
    if jax.export.is_symbolic_dim(value):
        return cast(int, value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: {name} must be known at trace time, got a traced value. "
            "Pass a Python int, or list it in jit's static_argnames."
        )
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be an integer, got {name}={value!r}. Pass an int.")
    if minimum is not None and number < minimum:
        raise ValueError(f"{op}: {name}={number} is too small. Pass {minimum} or more.")
    return number


def as_choice(op: str, name: str, value: Any, choices: Sequence[str]) -> str:
    """Returns the member of `choices` that `value` spells in any letter case."""
    if isinstance(value, str):
        for choice in choices:
            if value.lower() == choice.lower():
                return choice
    error = ValueError if isinstance(value, str) else TypeError
    raise error(
        f"{op}: {name}={value!r} is not known. Pass one of {', '.join(map(repr, choices))}."
    )
