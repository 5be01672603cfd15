"""Segmented scans after a sort. With no floating-point scatter, they are deterministic on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import MAX_ROWS, Combiner, expand, identity, in_range, is_symbolic
from jaxops._backends.indexing import PAIR, positions, scatter, take
from jaxops._backends.xla.tuning import DENSE_BLOCK
from jaxops._dispatch import Context


def running(
    op: Combiner, index: jax.Array, size: int, rows: jax.Array, ctx: Context
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The sorted index with padding last, where each entry stood, and the running `op` of rows."""
    pair = jnp.where(in_range(index, size), index, jnp.asarray(size, np.int32)), positions(index)

    def sort() -> tuple[jax.Array, ...]:
        return tuple(lax.sort(pair, num_keys=1))

    if ctx.on_cpu:  # where `lax.sort` is slow, and `lax.cond` needs no host sync
        index, order = lax.cond(jnp.all(take(pair[0], pair[1] - 1) <= pair[0]), lambda: pair, sort)
    else:
        index, order = sort()

    # Rows are scanned within blocks, and the blocks' last rows among themselves.
    within = _doubled(op, index, take(rows, order), DENSE_BLOCK)
    ends = positions(index[..., ::DENSE_BLOCK]) * DENSE_BLOCK + (DENSE_BLOCK - 1)
    owners, blocks = take(index, ends), ends.shape[-1]
    carried = _doubled(op, owners, take(within, ends), MAX_ROWS if is_symbolic(blocks) else blocks)
    before = positions(index) // DENSE_BLOCK - 1
    return index, order, _joined(op, index, within, before, owners, carried)


def combine_in_order(
    op: Combiner, index: jax.Array, size: int, rows: jax.Array, ctx: Context
) -> jax.Array:
    """A table of `size` rows for each batch entry, read off the end of each run."""
    index, _, scanned = running(op, index, size, rows, ctx)
    last = scatter(
        "max", jnp.full((*index.shape[:-1], size), -1, np.int32), index, positions(index)
    )
    return jnp.where(expand(last >= 0, rows.ndim), take(scanned, last), identity(op, rows.dtype))


def _doubled(op: Combiner, index: jax.Array, rows: jax.Array, block: int) -> jax.Array:
    """Scans the runs within each block, in a fixed number of passes that each double the reach."""

    def double(level: jax.Array, rows: jax.Array) -> jax.Array:
        place, reach = positions(index), jnp.int32(1) << level
        return _joined(
            op, index, rows, jnp.where(place % block < reach, -1, place - reach), index, rows
        )

    return lax.fori_loop(np.int32(0), np.int32(max(block - 1, 0).bit_length()), double, rows)


def _joined(
    op: Combiner,
    index: jax.Array,
    rows: jax.Array,
    at: jax.Array,
    owners: jax.Array,
    earlier: jax.Array,
) -> jax.Array:
    """Combines row `at[e]` of `earlier` into row `e`, where it has the same owner."""
    same = expand((at >= 0) & (take(owners, at) == index), rows.ndim)
    return jnp.where(same, PAIR[op](take(earlier, at), rows), rows)
