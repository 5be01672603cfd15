"""`Matmul` as `lax.ragged_dot`, which a TPU runs natively on rows that are sorted by segment."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import is_symbolic, where
from jaxops._backends.indexing import positions, take
from jaxops._backends.xla import tuning
from jaxops._kernels import Matmul

_SUM_OVER_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def suits(k: Matmul) -> bool:
    """Whether the call is of the kind that `ragged_dot` is made for: a layer of experts."""
    # `ragged_dot` would take a dot algorithm's dtypes, and ignore its number of passes.
    has_algorithm = isinstance(k.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return (
        not (has_algorithm or is_symbolic(k.ids.size, k.segments, *k.sides))
        and k.factor_dtype in (np.float32, jnp.bfloat16)
        and k.segments <= tuning.MOST_RAGGED_GROUPS
        and k.ids.size <= tuning.MOST_RAGGED_ROWS
    )


def matmul(k: Matmul, otherwise: Callable[[], jax.Array]) -> jax.Array:
    """Calls `otherwise` if ids that should be sorted are not, or if the result has a NaN.

    `ragged_dot` may keep groups apart by multiplying with zeros, as it does on a CPU. An infinity
    or NaN in one matrix then makes the rows of other segments NaN.
    """
    sides = [side for side in (k.x, k.y) if side is not None]
    ids = lax.select(k.real(), k.ids, jnp.full_like(k.ids, k.segments))
    if k.order == "unknown":
        ids, order = lax.sort((ids, positions(ids)), num_keys=1)
        out = _in_order(k, ids, [take(side, order) for side in sides])
        if k.matrices is not None:
            out = take(out, lax.sort((order, positions(order)), num_keys=1)[1])
        is_disordered = jnp.zeros((), bool)
    else:
        out = _in_order(k, ids, sides)
        is_disordered = jnp.any(ids < lax.cummax(where(k.real(), ids, 0)))
    return lax.cond(is_disordered | jnp.isnan(out).any(), otherwise, lambda: out.astype(k.dtype))


def _in_order(k: Matmul, ids: jax.Array, sides: list[jax.Array]) -> jax.Array:
    """Padding has the id `k.segments`. It joins the group after it, or none, as rows of zeros."""
    is_within = ids[None] <= jnp.arange(k.segments, dtype=np.int32)[:, None]
    ends = where(is_within, positions(ids)[None] + 1, 0).max(1)
    sizes, real = ends - jnp.pad(ends[:-1], (1, 0)), (ids < k.segments)[:, None]
    sides = [side.astype(k.factor_dtype) for side in sides]
    options = k.precision, k.rounded_dtype
    if k.matrices is None:
        x, y = (where(real, side, 0) for side in sides)
        return lax.ragged_dot_general(x, y, sizes, _SUM_OVER_ROWS, *options)
    matrices = (k.matrices if k.output == "y" else k.matrices.mT).astype(k.factor_dtype)
    return where(real, lax.ragged_dot(sides[0], matrices, sizes, *options), 0)
