"""Checks `fill_value` against the dtype of a result."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._arguments import concrete, read_array
from jaxops._arrays import identity


def as_fill(op: str, fill_value: object, dtype: np.dtype, default: object = 0) -> Any:
    """Returns a traced scalar as it is, and a known one as NumPy, which ties it to no device."""
    array = read_array(op, "fill_value", default if fill_value is None else fill_value)
    if array.ndim:
        raise ValueError(f"{op}: fill_value has shape {array.shape}. Pass a scalar.")
    if (values := concrete(array)) is None:
        return array
    number = values.item()
    if isinstance(number, complex):
        fits = jnp.issubdtype(dtype, jnp.complexfloating)
    elif jnp.issubdtype(dtype, jnp.inexact):
        with np.errstate(over="ignore"):
            return np.array(float(number)).astype(dtype)
    else:
        lowest, highest = identity("max", dtype).item(), identity("min", dtype).item()
        fits = lowest <= number <= highest and number == int(number)
    if not fits:
        raise ValueError(
            f"{op}: fill_value={number} does not fit the result's dtype {dtype}. "
            "Pass a value that does, or convert the data."
        )
    return np.array(number, dtype)
