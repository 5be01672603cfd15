"""What derivative rules share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import Zero


def varying(*arrays: Any) -> frozenset[Any]:
    """The axes of a `shard_map` over which any of these arrays or types vary. `None` has none."""
    given = (a for a in arrays if a is not None)
    types = (a if isinstance(a, jax.core.ShapedArray) else jax.typeof(a) for a in given)
    return frozenset[Any]().union(*(like.manual_axis_type.varying for like in types))


def vary_over(axes: frozenset[Any], array: Any) -> Any:
    """Marks an array as varying over these axes. The transpose is the `psum` of its gradient."""
    missing = axes - varying(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def vary_together(*arrays: Any) -> list[Any]:
    """Marks each array as varying over every axis that any of them does."""
    axes = varying(*arrays)
    return [None if array is None else vary_over(axes, array) for array in arrays]


def perturbed(tangents: dict[str, Any]) -> dict[str, jax.Array]:
    """Drops symbolic zeros and integers' tangents. A zero times an infinite primal would be NaN."""
    return {
        name: tangent
        for name, tangent in tangents.items()
        if not isinstance(tangent, SymbolicZero | Zero)
        and jnp.issubdtype(tangent.dtype, jnp.inexact)
    }
