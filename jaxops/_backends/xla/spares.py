"""Spare rows, which keep a long floating-point scatter-add accurate.

Adding n float32 terms in turn can be off by n * 3e-8. So the rows of a long segment are first added
into spare rows, a few thousand to each, and the spare rows then into the table.

An index here is `(*batch, edges)`, with -1 for padding. Each batch entry has its own spare rows.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import is_symbolic
from jaxops._backends.indexing import positions, scatter, take
from jaxops._backends.xla import tuning


class Spares:
    """One edge in 128 is sampled, and gives its segment a spare row. `owners` has that, or -1.

    A hash table for each block of edges finds a sample by its id. An edge looks first in that of
    its own block, then in that of a block 64 times as long, and so on. Whatever share of the edges
    a segment has, on average at most 64 * 128 / e of them, about 3,000, miss in the short blocks
    of one long block. So no row, spare or not, takes many more terms than that.
    """

    def __init__(self, index: jax.Array) -> None:
        count = index.shape[-1]
        shortest = block_length(count)
        longer = [shortest * 64**level for level in range(1, 2 if is_symbolic(count) else 4)]
        self.blocks = [shortest, *(b for b in longer if is_symbolic(count) or b < count)]
        self.sizes = [-(-count // block) * self._buckets(block) for block in self.blocks]
        places = sample_places(index, tuning.SPARE_STRIDE)
        self.index, sampled = index, take(index, places)
        # One list for all the tables, made without a concatenation, fuses into a single launch.
        numbers = positions(jnp.tile(places, len(self.blocks)))
        level, sample = divmod(numbers, jnp.int32(places.shape[-1]))
        entries = _jittered(sample, tuning.SPARE_STRIDE, count)
        owners = take(index, entries)
        buckets = lax.select_n(level, *self._lookups(owners, entries))
        empty = jnp.full((*index.shape[:-1], sum(self.sizes)), -1, np.int32)
        self.directory = scatter("max", empty, jnp.where(owners < 0, -1, buckets), entries)
        # Disown the spare rows that no lookup reaches: on a GPU, adding their zeros contends.
        found = [take(self.directory, b) == places for b in self._lookups(sampled, places)]
        self.owners = jnp.where(functools.reduce(operator.or_, found), sampled, -1)

    def find(self, index: jax.Array, place: jax.Array) -> jax.Array:
        """The spare row for an edge with this index at this place among the edges, or -1."""
        spare = jnp.full_like(index, -1)
        for bucket in reversed(self._lookups(index, place)):
            sample = take(self.directory, bucket)
            is_own = (sample >= 0) & (take(self.index, sample) == index) & (index >= 0)
            spare = jnp.where(is_own, lax.div(sample, np.int32(tuning.SPARE_STRIDE)), spare)
        return spare

    def _lookups(self, index: jax.Array, place: jax.Array) -> list[jax.Array]:
        """The entries of the directory that may name a sample with this id, nearest block first."""
        lookups = []
        for level, block in enumerate(self.blocks):
            number, buckets = lax.div(place, np.int32(block)), self._buckets(block)
            # With the block's number in the hash, two hubs collide in few blocks.
            bucket = _hash(_hash(number) ^ index) & (buckets - 1)
            lookups.append(jnp.int32(sum(self.sizes[:level])) + number * buckets + bucket)
        return lookups

    @staticmethod
    def _buckets(block: int) -> int:
        return 4 * block // tuning.SPARE_STRIDE


def block_length(count: int) -> int:
    """A power of two near the square root of `count`, which gives the least error."""
    root = tuning.LONGEST_BLOCK if is_symbolic(count) else 1 << math.isqrt(count - 1).bit_length()
    return min(max(root, tuning.SERIAL_ROWS), tuning.LONGEST_BLOCK)


def sample_places(index: jax.Array, stride: int) -> jax.Array:
    """One place in each `stride` edges, pseudo-random so that periodic ids cannot hide a hub."""
    *batch, count = index.shape
    numbers = lax.broadcasted_iota(np.int32, (*batch, -(-count // stride)), len(batch))
    return _jittered(numbers, stride, count)


def _jittered(numbers: jax.Array, stride: int, count: int) -> jax.Array:
    return jnp.minimum(numbers * stride + (_hash(numbers) & (stride - 1)), jnp.int32(count - 1))


def _hash(value: jax.Array) -> jax.Array:
    for factor in (0x2C1B3C6D, 0x297A2D39):
        value = value * np.int32(factor)
        value ^= lax.shift_right_logical(value, np.int32(15))
    return value
