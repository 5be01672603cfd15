"""Moves rows by index.

An index is `(*batch, edges)`, and a table `(*batch, size, *features)` with size 1 on the batch axes
that share it. An index outside the table reads the nearest row and writes nothing.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import Combiner, accumulator

PAIR = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}
REDUCE: dict[Combiner, Callable[..., jax.Array]] = {
    "sum": lax.reduce_sum,
    "prod": lax.reduce_prod,
    "max": jnp.max,
    "min": jnp.min,
}
_SCATTER = {
    "sum": lax.scatter_add,
    "prod": lax.scatter_mul,
    "max": lax.scatter_max,
    "min": lax.scatter_min,
}


def take(table: jax.Array, index: jax.Array) -> jax.Array:
    """Row `index[e]` of `table` for each edge."""
    features = table.shape[index.ndim :]
    if table.size == 0 or index.size == 0:
        return jnp.zeros(index.shape + features, table.dtype)
    if table.shape[index.ndim - 1] == 1:
        return jnp.broadcast_to(table, index.shape + features)
    shared, numbers = _dimensions(table, index)
    sizes = (1,) * (index.ndim - len(shared)) + features
    operands = lax.squeeze(table, shared), index[..., None], lax.GatherDimensionNumbers(*numbers)
    return lax.gather(*operands, sizes, mode="clip")


def scatter(
    op: Combiner, table: jax.Array, index: jax.Array, rows: jax.Array, **promises: bool
) -> jax.Array:
    """Combines each row into row `index[e]` of `table`. `promises` are those of `lax.scatter`."""
    if table.size == 0 or index.size == 0:
        return table
    shared, numbers = _dimensions(table, index)
    if (last := index.ndim - 2) in shared:
        # Merge this batch axis into the edges. Otherwise XLA's CPU scatter (as of JAX 0.10) merges
        # the two itself, by copying `rows`.
        index, rows = (lax.collapse(array, last, last + 2) for array in (index, rows))
        return jnp.expand_dims(scatter(op, table.squeeze(last), index, rows, **promises), last)
    operands = lax.squeeze(table, shared), index[..., None], rows
    dimensions = lax.ScatterDimensionNumbers(*numbers)
    out = _SCATTER[op](*operands, dimensions, mode="drop", **promises)
    return lax.expand_dims(out, shared)


def loop_carry_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which a loop holds a result of `dtype` that it fills piece by piece.

    XLA's CPU back end (as of JAX 0.12) would convert a whole array of narrow floats on every trip,
    so those are held as their bits.
    """
    is_narrow = accumulator(dtype) != dtype
    return jnp.dtype(f"uint{jnp.finfo(dtype).bits}") if is_narrow else dtype


def positions(index: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, index.shape, index.ndim - 1)


def in_blocks(array: jax.Array, axis: int, length: int, padding: int) -> jax.Array:
    """Splits `axis` into blocks of `length`, padding the last."""
    blocks = -(-array.shape[axis] // length)
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (0, blocks * length - array.shape[axis], 0)
    padded = lax.pad(array, np.array(padding, array.dtype), widths)
    return padded.reshape(*array.shape[:axis], blocks, length, *array.shape[axis + 1 :])


def _dimensions(
    table: jax.Array, index: jax.Array
) -> tuple[list[int], tuple[tuple[int, ...], ...]]:
    """The batch axes that share the table, and the dimension numbers once those are gone."""
    shared = [axis for axis in range(index.ndim - 1) if table.shape[axis] == 1]
    own = tuple(axis for axis in range(index.ndim - 1) if axis not in shared)
    row, features = (len(own),), tuple(range(index.ndim, table.ndim))
    return shared, (features, row, row, tuple(range(len(own))), own)
