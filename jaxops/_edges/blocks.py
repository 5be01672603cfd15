"""Maps a jaxpr that was traced on one block of edges over many blocks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxops._kernels import Results


def map_blocks(jaxpr: Any, blocks: int, shared: Results, rows: Results) -> Results:
    """Evaluates the jaxpr on `shared` and on each block of `rows`, and joins its results' rows."""
    if blocks == 1:
        return jax.core.eval_jaxpr(jaxpr, [], *shared, *rows)
    eqns = [
        eqn.replace(primitive=_product_p) if eqn.primitive is lax.dot_general_p else eqn
        for eqn in jaxpr.eqns
    ]
    on_block = functools.partial(jax.core.eval_jaxpr, jaxpr.replace(eqns=eqns), [], *shared)
    stacks = (array.reshape(blocks, array.shape[0] // blocks, *array.shape[1:]) for array in rows)
    out = jax.vmap(on_block, axis_size=None if rows else blocks)(*stacks)
    return [lax.collapse(array, 0, 2) for array in out]


def _batch(axis: Any, operands: Results, dims: Sequence[int | None], **params: Any) -> Any:
    """Multiplies the rows of all blocks as one matrix. Otherwise a weight's gradient would sum over
    two axes, for which XLA's CPU back end transposes an operand."""
    product, (left, right) = functools.partial(lax.dot_general_p.bind, **params), operands
    (summed, _), (batch, _) = params["dimension_numbers"]
    if tuple(dims) == (None, None):
        return product(left, right), None
    if tuple(dims) != (0, None) or batch or 0 in summed or left.ndim < 2 or params["out_sharding"]:
        return jax.vmap(product, tuple(dims))(left, right), 0
    out = product(lax.collapse(left, 0, 2), right)
    return out.reshape(*left.shape[:2], *out.shape[1:]), 0


# A `dot_general` that exists only under the `vmap` of `map_blocks`.
_product_p = Primitive("jaxops_product_of_blocks")
batching.fancy_primitive_batchers[_product_p] = _batch
