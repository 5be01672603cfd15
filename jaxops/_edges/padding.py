"""Keeps NaN out of the gradients of what a function closes over, where a graph has no real edge.

The function computes padding as a copy of a real edge, with a cotangent of 0. With no real edge it
sees rows of zeros, and 0 times its derivative there may be NaN. So that gradient is masked. Under
`vmap`, masking each graph's part would take a whole parameter's gradient for each graph. Instead
the graphs without edges compute a copy of one that has some, which takes a batching rule.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._arrays import expand


def guard(has_edges: jax.Array, array: jax.Array, *, constant: bool = False) -> jax.Array:
    """`array`, which has a gradient only if `has_edges`, and none at all if `constant`."""
    return _guard_p.bind(has_edges, array, constant=constant)


def guard_plainly(has_edges: jax.Array, array: jax.Array, constant: bool = False) -> jax.Array:
    """`guard` in stock operations, which under `vmap` hold a gradient for each graph."""
    fixed = jax.lax.stop_gradient(array)
    return fixed if constant else jnp.where(has_edges, array, fixed)


def _masked(linear: Any, has_edges: jax.Array, like: Any, constant: bool) -> Any:
    if constant or isinstance(linear, ad.Zero):
        return ad.Zero(like.to_tangent_aval())
    return jnp.where(has_edges, linear, jnp.zeros_like(linear))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, constant: bool) -> Any:
    out = guard(*primals, constant=constant)
    return out, _masked(tangents[1], primals[0], jax.typeof(out), constant)


def _transpose(cotangent: Any, has_edges: jax.Array, array: Any, *, constant: bool) -> list[Any]:
    return [None, _masked(cotangent, has_edges, array.aval, constant)]


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, constant: bool) -> Any:
    (has_edges, array), dim = operands, dims[1]
    if dims[0] is None:
        return guard(has_edges, array, constant=constant), dim
    if dim is not None:
        array, dim = jnp.moveaxis(array, dim, 0), 0
        numbers = jnp.arange(axis.size, dtype=np.int32)
        is_lent = expand(numbers == numbers.max(where=has_edges, initial=-1), array.ndim)
        lent = jnp.where(is_lent, array, jnp.zeros_like(array)).sum(0, array.dtype, keepdims=True)
        lent = guard(has_edges.any(), lent, constant=True)
        array = jnp.where(expand(has_edges, array.ndim), array, lent)
    return guard(has_edges.any(), array, constant=constant), dim


_guard_p = Primitive("jaxops_guard")
_guard_p.def_impl(lambda has_edges, array, constant: array)
_guard_p.def_abstract_eval(lambda has_edges, array, constant: array)
ad.primitive_jvps[_guard_p] = _jvp
ad.primitive_transposes[_guard_p] = _transpose
batching.fancy_primitive_batchers[_guard_p] = _batch
mlir.register_lowering(_guard_p, lambda _, has_edges, array, constant: [array])
