"""The dtypes in which the segment ops compute and answer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import keeping_64_bits, materialize, wide_type


def float_type(dtype: np.dtype) -> np.dtype:
    """The dtype of a mean, as `jnp.mean` chooses it."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(dtype)
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def sum_type(dtype: np.dtype) -> np.dtype:
    """The dtype of a sum or product: booleans are counted."""
    return np.dtype(np.int32 if dtype == np.bool_ else dtype)


def product_type(*arrays: Any) -> np.dtype:
    """The dtype of these arrays' product, under strict promotion as well."""
    with jax.numpy_dtype_promotion("standard"), keeping_64_bits(list(map(jax.typeof, arrays))):
        return jnp.result_type(*arrays)


def as_factor(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Converts a factor to `dtype`, unless the kernel can widen just the rows that it reads."""
    narrows = array.dtype.itemsize > wide_type(dtype).itemsize
    return array.astype(dtype) if narrows or jnp.issubdtype(dtype, jnp.complexfloating) else array


def widen(x: jax.Array) -> jax.Array:
    """Converts to `wide_type`, without letting XLA skip an earlier rounding to half precision."""
    return x if wide_type(x.dtype) == x.dtype else materialize(x).astype(wide_type(x.dtype))
