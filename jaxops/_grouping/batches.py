"""Whole batches: `(batch, tokens)` ids in which each row has `per_row` segments to itself.

Row `i` owns the segments from `i * per_row` on. `jax.tree.map` may have moved the rows since their
ids were stored, so a stored id says only which of its row's segments a token is in. It may also
have *mixed* the rows, as a transpose does, and then the stored ids are all there is to go by.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import MAX_ROWS, eagerly_if_known, is_symbolic
from jaxops._options import in_plain_jax
from jaxops._sharding.devices import is_partitioned

# Stored for padding in a row whose mixed tokens `Segments.where` may have hidden.
_WAS_MIXED = np.int32(-MAX_ROWS)


def is_whole(shape: tuple[int, ...], segments: int, per_row: int) -> bool:
    """Inside `shard_map`, or after slicing, the ids are only a part of their batch."""
    return len(shape) == 2 and 0 not in (*shape, per_row) and shape[0] * per_row == segments


def may_be_transposed(shape: tuple[int, ...]) -> bool:
    """The transpose of any batch but a square one has a shape that `is_whole` refuses."""
    return not is_symbolic(*shape) and shape[0] == shape[1] > 1


def renumbered(stored: Any, per_row: int) -> Any:
    """The ids by where each row stands now, or the stored ones if the rows are mixed."""
    if isinstance(stored, np.ndarray):  # so that a data loader needs no device
        ids = _renumbered(np, stored, per_row, _mixed_rows(np, stored, per_row).any())
        ids.flags.writeable = False  # or an edit of this copy would be lost unnoticed
        return ids
    return eagerly_if_known(lambda ids: _renumbered_on_device(ids, per_row), stored)


def unusable_rows(stored: jax.Array, per_row: int) -> jax.Array:
    """All rows if any is mixed. On a mesh only the mixed ones, so that no device sends a flag."""
    is_mixed = _mixed_rows(jnp, stored, per_row)
    return jnp.where(is_partitioned(), is_mixed, is_mixed.any())


def padding_for(xp: Any, stored: Any, per_row: int) -> Any:
    """What to store for the masked tokens of each row, so that a mixed row still counts as one."""
    return xp.where(_mixed_rows(xp, stored, per_row)[:, None], _WAS_MIXED, np.int32(-1))


@jax.jit(static_argnums=1)
def _renumbered_on_device(stored: jax.Array, per_row: int) -> jax.Array:
    if in_plain_jax() or may_be_transposed(stored.shape):
        return _renumbered(jnp, stored, per_row, _mixed_rows(jnp, stored, per_row).any())
    return _renumbered(jnp, stored, per_row, unusable_rows(stored, per_row)[:, None])


def _renumbered(xp: Any, stored: Any, per_row: int, keeps: Any) -> Any:
    """`xp` is `np` or `jnp`."""
    count = xp.asarray(per_row, np.int32)
    starts = xp.arange(stored.shape[0], dtype=np.int32)[:, None] * count
    ids = xp.where(keeps, stored, starts + stored % count)
    return xp.where(_real(xp, stored, per_row), ids, np.int32(-1))


def _mixed_rows(xp: Any, stored: Any, per_row: int) -> Any:
    """Whether each row holds tokens of several of the rows that were stored."""
    real, count = _real(xp, stored, per_row), xp.asarray(per_row, np.int32)
    lowest = xp.where(real, stored, np.int32(MAX_ROWS)).min(1)
    highest = xp.where(real, stored, np.int32(-1)).max(1)
    return (lowest // count < highest // count) | (stored == xp.asarray(_WAS_MIXED)).any(1)


def _real(xp: Any, stored: Any, per_row: int) -> Any:
    return (stored >= 0) & (stored < xp.asarray(stored.shape[0] * per_row, np.int32))
