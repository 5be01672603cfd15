"""What derivative rules share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import Zero


def vary_together(*arrays: Any) -> list[Any]:
    """Under `shard_map`, marks each array as varying over every mesh axis that any of them does.

    The cast's transpose is the `psum` that a replicated operand's gradient needs.
    """
    own: list[frozenset[Any]] = [
        frozenset() if a is None else jax.typeof(a).manual_axis_type.varying for a in arrays
    ]
    union = frozenset().union(*own)
    return [
        a if a is None or axes == union else jax.lax.pcast(a, tuple(union - axes), to="varying")
        for a, axes in zip(arrays, own, strict=True)
    ]


def perturbed(tangents: dict[str, Any]) -> dict[str, jax.Array]:
    """Drops symbolic zeros and integers' tangents. A zero times an infinite primal would be NaN."""
    return {
        name: tangent
        for name, tangent in tangents.items()
        if not isinstance(tangent, SymbolicZero | Zero)
        and jnp.issubdtype(tangent.dtype, jnp.inexact)
    }
