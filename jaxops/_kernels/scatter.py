"""Moves rows by index in XLA: gathers, and accurate or deterministic forms of scatter.

An index is `(*batch, edges)`, and a table `(*batch, size, *features)` with size 1 on the batch axes
that share it. An index outside the table reads zeros and writes nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._kernels.operands import expand, identity, in_range

# The most rows of a sorted segment that are combined one after another.
_SERIAL_ROWS = 1024
# The block of a dense reduction. Of sizes from 8 to 1024, it was the fastest on an H100.
_DENSE_BLOCK = 32


class _Op(NamedTuple):
    pair: Callable[..., jax.Array]
    reduce: Callable[..., jax.Array]
    scatter: Callable[..., jax.Array]


_OPS = {
    "sum": _Op(lax.add, lax.reduce_sum, lax.scatter_add),
    "prod": _Op(lax.mul, lax.reduce_prod, lax.scatter_mul),
    "max": _Op(lax.max, lax.reduce_max, lax.scatter_max),
    "min": _Op(lax.min, lax.reduce_min, lax.scatter_min),
}


class Target(NamedTuple):
    """The program that a composition becomes part of."""

    platform: str | None  # "cpu", "cuda", or None for any other
    devices: int
    deterministic: bool

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"


def take(table: jax.Array, index: jax.Array) -> jax.Array:
    """Row `index[e]` of `table` for each edge."""
    features = table.shape[index.ndim :]
    if table.size == 0 or index.size == 0:
        return jnp.zeros(index.shape + features, table.dtype)
    own, shared = _batch_axes(table, index)
    row = (len(own),)
    numbers = lax.GatherDimensionNumbers(
        _feature_axes(table, index), row, row, tuple(range(len(own))), own
    )
    sizes = (1,) * (len(own) + 1) + features
    table = lax.squeeze(table, shared)
    return lax.gather(table, index[..., None], numbers, sizes, mode="fill", fill_value=0)


def scatter(
    op: str, table: jax.Array, index: jax.Array, rows: jax.Array, in_order: bool = False
) -> jax.Array:
    """Combines each row into row `index[e]` of `table`. A false `in_order` is undefined."""
    if table.size == 0 or index.size == 0:
        return table
    own, shared = _batch_axes(table, index)
    if (last := index.ndim - 2) in shared:
        # XLA's CPU back end would copy every row to get rid of this axis.
        index, rows = (lax.collapse(array, last, last + 2) for array in (index, rows))
        return jnp.expand_dims(scatter(op, table.squeeze(last), index, rows, in_order), last)
    row = (len(own),)
    numbers = lax.ScatterDimensionNumbers(
        _feature_axes(table, index), row, row, tuple(range(len(own))), own
    )
    table = lax.squeeze(table, shared)
    out = _OPS[op].scatter(
        table, index[..., None], rows, numbers, indices_are_sorted=in_order, mode="drop"
    )
    return lax.expand_dims(out, shared)


def accumulate(
    op: str, table: jax.Array, index: jax.Array, rows: jax.Array, target: Target, levels: int
) -> jax.Array:
    """`scatter`, made accurate and fast for long runs of one id. Padding must be -1.

    The rows of each block's largest id are combined apart, and go on to the next level as one row.
    So a sorted segment never adds many rows in turn, which drifts, nor at once, which makes a GPU's
    atomic operations queue.
    """
    edges = index.shape[-1]
    if table.size == 0 or index.size == 0:
        return table
    rounds = _rounds(op, table)
    in_order = rounds and target.deterministic
    directly = _combine_in_order if in_order else _scatter_to_copies
    if target.on_cpu and not rounds:
        return scatter(op, table, index, rows)
    if levels == 0 or (not jax.export.is_symbolic_dim(edges) and edges <= _SERIAL_ROWS):
        return directly(op, table, index, rows)

    # On a CPU, a masked reduction is many times slower than a scatter.
    dense = in_order or not target.on_cpu
    length = _DENSE_BLOCK if dense else _SERIAL_ROWS
    blocks = _in_blocks(index, index.ndim - 1, length, -1)
    leaders = blocks.max(-1)
    block = positions(index) // length
    leads = index == take(leaders, block)
    neutral = identity(op, rows.dtype)
    if dense:
        led = expand(blocks == leaders[..., None], rows.ndim + 1)
        masked = jnp.where(led, _in_blocks(rows, index.ndim - 1, length, 0), neutral)
        partial = _OPS[op].reduce(masked, (index.ndim,))
    else:
        partial = jnp.full(leaders.shape + rows.shape[index.ndim :], neutral)
        partial = scatter(op, partial, jnp.where(leads, block, -1), rows)
    table = directly(op, table, jnp.where(leads, -1, index), rows)
    return accumulate(op, table, leaders, partial, target, levels - 1)


def accumulate_sorted(op: str, table: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    """`accumulate` for one sorted index with padding last, reading the rows only once.

    Given a sorted index, XLA's GPU scatter combines neighbouring rows in registers. Adding a row's
    block number to its id keeps it sorted, and cuts a long segment into slots of bounded length.
    """
    if not _rounds(op, table):
        return scatter(op, table, index, rows, in_order=True)
    slot = index + positions(index) // _SERIAL_ROWS
    starts = slot[::_SERIAL_ROWS]
    slots = jnp.arange(len(table) + len(starts), dtype=np.int32)
    partial = jnp.full((len(slots), *table.shape[1:]), identity(op, table.dtype))
    partial = scatter(op, partial, slot, rows, in_order=True)
    block = jnp.searchsorted(starts[1:], slots, side="right", method="scan_unrolled")
    return scatter(op, table, slots - block, partial)


def is_sorted(index: jax.Array) -> jax.Array:
    return jnp.all(take(index, positions(index) - 1) <= index)


def positions(index: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, index.shape, index.ndim - 1)


def sort(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the index in order, with padding last as `size`, and where each entry stood."""
    index = jnp.where(in_range(index, size), index, jnp.asarray(size, np.int32))
    place = positions(index)
    return lax.cond(
        is_sorted(index),
        lambda: (index, place),
        lambda: tuple(lax.sort((index, place), num_keys=1)),
    )


def scan_runs(op: str, index: jax.Array, size: int, rows: jax.Array) -> jax.Array:
    """The running `op` over each run of a sorted index, in log2(longest run) passes."""
    place = positions(index)

    def joined(distance: jax.Array) -> jax.Array:
        return (
            (place >= distance) & (take(index, place - distance) == index) & in_range(index, size)
        )

    def double(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        distance, rows = state
        longer = _OPS[op].pair(take(rows, place - distance), rows)
        return 2 * distance, jnp.where(expand(joined(distance), rows.ndim), longer, rows)

    def unfinished(state: tuple[jax.Array, jax.Array]) -> Any:
        return (state[0] > 0) & jnp.any(joined(state[0]))

    return lax.while_loop(unfinished, double, (jnp.int32(1), rows))[1]


def _scatter_to_copies(op: str, table: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    """Deals rows out over copies of a small table, which does for unsorted ids what blocks do."""
    *batch, edges = index.shape
    size, *features = table.shape[len(batch) :]
    symbolic = any(map(jax.export.is_symbolic_dim, (edges, size)))
    copies = 0 if symbolic or edges <= _SERIAL_ROWS else min(edges // (64 * size), _SERIAL_ROWS)
    if copies < 4:
        return scatter(op, table, index, rows)
    dealt = jnp.where(index < 0, -1, index + positions(index) % copies * size)
    tables = jnp.full((*batch, copies * size, *features), identity(op, rows.dtype))
    tables = scatter(op, tables, dealt, rows).reshape(*batch, copies, size, *features)
    return _join(op, table, index, _OPS[op].reduce(tables, (len(batch),)))


def _combine_in_order(op: str, table: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    """Sorts, scans and picks each run's end: no floating-point scatter, so no race to order it."""
    size = table.shape[index.ndim - 1]
    index, order = sort(index, size)
    running = scan_runs(op, index, size, take(rows, order))
    none = jnp.full((*index.shape[:-1], size), -1, np.int32)
    last = scatter("max", none, index, positions(index))
    found = jnp.where(expand(last >= 0, rows.ndim), take(running, last), identity(op, rows.dtype))
    return _join(op, table, index, found)


def _rounds(op: str, table: jax.Array) -> bool:
    """Whether the order of combining changes the result."""
    return op in ("sum", "prod") and jnp.issubdtype(table.dtype, jnp.inexact)


def _join(op: str, table: jax.Array, index: jax.Array, tables: jax.Array) -> jax.Array:
    """Combines a table for each batch entry into one that some entries share."""
    shared = _batch_axes(table, index)[1]
    return _OPS[op].pair(table, lax.expand_dims(_OPS[op].reduce(tables, shared), shared))


def _in_blocks(array: jax.Array, axis: int, length: int, padding: int) -> jax.Array:
    """Splits `axis` into blocks of `length`, padding the last."""
    blocks = -(-array.shape[axis] // length)
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (0, blocks * length - array.shape[axis], 0)
    padded = lax.pad(array, np.array(padding, array.dtype), widths)
    return padded.reshape(*array.shape[:axis], blocks, length, *array.shape[axis + 1 :])


def _batch_axes(table: jax.Array, index: jax.Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The batch axes along which the table has its own entries, and those that share it."""
    axes = range(index.ndim - 1)
    own = tuple(axis for axis in axes if table.shape[axis] != 1)
    return own, tuple(axis for axis in axes if axis not in own)


def _feature_axes(table: jax.Array, index: jax.Array) -> tuple[int, ...]:
    return tuple(range(index.ndim, table.ndim))
