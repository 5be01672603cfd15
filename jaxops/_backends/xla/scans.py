"""Scans the runs of rising keys with slices alone: no gather, and no scatter."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import MAX_ROWS, expand, is_symbolic, promoted
from jaxops._backends.indexing import in_blocks
from jaxops._backends.xla import tuning
from jaxops._dispatch import Context

# Joins an earlier and a later row, or pytree of rows. It must be associative.
Join = Callable[[Any, Any], Any]
# Keys of shape `(*batch, rows)`, with -1 for padding, and arrays that begin with the same axes.
Keyed = tuple[jax.Array, Any]
_NO_ROW = -2  # the key of a place that holds nothing


def scan_runs(join: Join, keyed: Keyed, ctx: Context, inclusive: bool = True) -> Keyed:
    """Gives each place the highest key up to it, and the join of the rows that have that key.

    For rising keys that scans each run, and skips any padding within it. In any order, the result
    is right for every row that has no higher key before it. Without `inclusive`, a place's own row
    is left out.
    """
    by_key, keys = functools.partial(_by_key, join), keyed[0]
    if ctx.on_cpu and ctx.devices == 1:
        return _on_a_cpu(by_key, keyed, inclusive)
    if is_symbolic(keys.shape[-1]):
        scanned = _by_doubling(by_key, keyed)
    elif ctx.platform == "cuda" and all(a.size == keys.size for a in jax.tree.leaves(keyed)):
        return _on_a_gpu(by_key, keyed, inclusive)
    elif ctx.platform == "cuda":
        scanned = _in_pairs(by_key, keyed, tuning.GPU_PAIRED_LEVELS)
    else:
        scanned = lax.associative_scan(by_key, keyed, axis=keys.ndim - 1)
    return scanned if inclusive else _shifted(scanned, 1)


def _by_key(join: Join, earlier: Keyed, later: Keyed) -> Keyed:
    """Joins rows of one key, and otherwise keeps the row whose key is higher."""

    def choose(first: jax.Array, second: jax.Array, both: jax.Array) -> jax.Array:
        a, b = expand(earlier[0], both.ndim), expand(later[0], both.ndim)
        return jnp.where(a == b, both, jnp.where(a < b, second, first))

    rows = jax.tree.map(choose, earlier[1], later[1], join(earlier[1], later[1]))
    return lax.max(earlier[0], later[0]), rows


def _shifted(keyed: Keyed, places: int) -> Keyed:
    """Moves the rows `places` later."""
    keys, rows = keyed

    def shift(fill: int, array: jax.Array) -> jax.Array:
        widths = [(0, 0, 0)] * array.ndim
        widths[keys.ndim - 1] = (places, -places, 0)
        return lax.pad(array, np.array(fill, array.dtype), widths)

    return shift(_NO_ROW, keys), jax.tree.map(functools.partial(shift, 0), rows)


def _blocked(
    by_key: Join, keyed: Keyed, inclusive: bool, block: int, before: Callable[[Keyed], Keyed]
) -> Keyed:
    """Scans each block, from what `before` gives it: the join of all the blocks before it."""
    axis, length = keyed[0].ndim - 1, keyed[0].shape[-1]
    blocks = jax.tree.map(lambda array: in_blocks(array, axis, block, 0), keyed)
    column = functools.partial(lax.index_in_dim, axis=axis + 1, keepdims=False)
    columns = [jax.tree.map(functools.partial(column, index=i), blocks) for i in range(block)]

    def spread(keyed: Keyed) -> Keyed:
        def over_block(array: jax.Array, like: jax.Array) -> jax.Array:
            return jnp.broadcast_to(jnp.expand_dims(array, axis + 1), like.shape)

        return jax.tree.map(over_block, keyed, blocks)

    scanned = spread(before(functools.reduce(by_key, columns)))
    places = lax.broadcasted_iota(np.int32, blocks[0].shape, axis + 1)
    for first, (keys, rows) in enumerate(map(spread, columns), not inclusive):
        scanned = by_key(scanned, (jnp.where(places < first, _NO_ROW, keys), rows))
    whole = jax.tree.map(lambda array: lax.collapse(array, axis, axis + 2), scanned)
    return jax.tree.map(lambda array: lax.slice_in_dim(array, 0, length, axis=axis), whole)


def _on_a_gpu(by_key: Join, keyed: Keyed, inclusive: bool) -> Keyed:
    """For scalar rows, whose cost is in the launches: blocks of blocks take fewer than pairs do."""
    length, arrays = keyed[0].shape[-1], jax.tree.leaves(keyed[1])  # the rows, and any decays
    block = tuning.GPU_SUM_BLOCK if len(arrays) == 1 else tuning.GPU_DECAY_BLOCK

    def before(blocks: Keyed) -> Keyed:
        """Without the barriers, XLA would compute a level again for each row that reads it."""
        return lax.optimization_barrier(_on_a_gpu(by_key, lax.optimization_barrier(blocks), False))

    if length > 2 * block:
        return _blocked(by_key, keyed, inclusive, block, before)
    earlier = (_shifted(keyed, places) for places in range(not inclusive, max(length, 2)))
    return functools.reduce(lambda later, rows: by_key(rows, later), earlier)


def _in_pairs(by_key: Join, keyed: Keyed, levels: int) -> Keyed:
    """For wide rows on a GPU: the first levels of `associative_scan`, which move most of the data.

    The rest goes in blocks, since XLA takes up to a minute to fuse the 20 levels of a million rows.
    """
    axis, length = keyed[0].ndim - 1, keyed[0].shape[-1]
    if levels == 0 or length < 4:
        return lax.optimization_barrier(_on_a_gpu(by_key, lax.optimization_barrier(keyed), True))

    def rows(keyed: Keyed, start: int, stop: int, step: int = 1) -> Keyed:
        return jax.tree.map(lambda array: lax.slice_in_dim(array, start, stop, step, axis), keyed)

    def spaced(array: jax.Array, start: int) -> jax.Array:
        widths = [(0, 0, 0)] * array.ndim
        widths[axis] = (start, length + 1 - start - 2 * array.shape[axis], 1)
        return lax.pad(array, np.zeros((), array.dtype), widths)

    def interleaved(first: jax.Array, even: jax.Array, odd: jax.Array) -> jax.Array:
        return spaced(jnp.concatenate([first, even], axis), 0) + spaced(odd, 1)

    pairs = by_key(rows(keyed, 0, length - 1, 2), rows(keyed, 1, length, 2))
    odd = _in_pairs(by_key, pairs, levels - 1)
    even = by_key(rows(odd, 0, (length - 1) // 2), rows(keyed, 2, length, 2))
    return jax.tree.map(interleaved, rows(keyed, 0, 1), even, odd)


def _by_doubling(by_key: Join, keyed: Keyed) -> Keyed:
    """For a symbolic length: each pass joins every row to one that is twice as far back."""
    axis, length = keyed[0].ndim - 1, keyed[0].shape[-1]

    def double(level: jax.Array, keyed: Keyed) -> Keyed:
        start = jnp.maximum(jnp.int32(length) - (jnp.int32(1) << level), 0)

        def earlier(lead: jax.Array, array: jax.Array) -> jax.Array:
            both = jnp.concatenate([lead, array], axis)
            return lax.dynamic_slice_in_dim(both, start, length, axis)

        nothing = jnp.full_like(keyed[0], _NO_ROW), keyed[1]
        return by_key(jax.tree.map(earlier, nothing, keyed), keyed)

    return lax.fori_loop(np.int32(0), np.int32(MAX_ROWS.bit_length()), double, keyed)


def _on_a_cpu(by_key: Join, keyed: Keyed, inclusive: bool) -> Keyed:
    """Twice as fast as `associative_scan`, and several times as fast to compile."""
    keys = keyed[0]
    if not is_symbolic(keys.size) and keys.shape[-1] <= tuning.LOOPED_ROWS:
        before = _in_a_loop(by_key, keyed)
        return by_key(before, keyed) if inclusive else before

    def blocks_before(blocks: Keyed) -> Keyed:
        is_long = (
            not is_symbolic(keys.size) and keys.size > tuning.LOOPED_BLOCKS * tuning.CPU_SCAN_BLOCK
        )
        return _on_a_cpu(by_key, blocks, False) if is_long else _in_a_loop(by_key, blocks)

    def blocked(keyed: Keyed) -> Keyed:
        return _blocked(by_key, keyed, inclusive, tuning.CPU_SCAN_BLOCK, blocks_before)

    # The branch is always taken. It makes XLA store the operands, which a barrier does not on JAX
    # 0.10. Otherwise whatever computes them is repeated for each row of a block.
    return lax.cond(jnp.all(keys[..., :1] > _NO_ROW), blocked, lambda unchanged: unchanged, keyed)


def _in_a_loop(by_key: Join, keyed: Keyed) -> Keyed:
    """The join of the rows before each, in double precision, since float32 would drift."""
    if keyed[0].ndim > 1:  # XLA compiles a loop as one piece of code only if its rows are small
        return lax.map(functools.partial(_in_a_loop, by_key), keyed)

    def widened(array: jax.Array) -> jax.Array:
        is_inexact = jnp.issubdtype(array.dtype, jnp.inexact)
        return array.astype(promoted(array.dtype, np.dtype(np.float64))) if is_inexact else array

    def step(total: Keyed, row: Keyed) -> tuple[Keyed, Keyed]:
        before = jax.tree.map(lambda wide, like: wide.astype(like.dtype), total, row)
        return by_key(total, jax.tree.map(widened, row)), before

    with jax.enable_x64(True):
        keys, rows = jax.tree.map(lambda a: widened(jnp.zeros(a.shape[1:], a.dtype)), keyed)
        return lax.scan(step, (keys + _NO_ROW, rows), keyed)[1]
