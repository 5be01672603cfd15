"""Moves rows by index in XLA: gathers, and accurate or deterministic forms of scatter.

An index is `(*batch, edges)`, and a table `(*batch, size, *features)` with size 1 on the batch axes
that share it. An index outside the table reads zeros and writes nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._kernels.operands import expand, in_range

# Rows that are added one after another before a second level of summation takes over.
BLOCK = 1024

_SCATTER = {
    "sum": lax.scatter_add,
    "prod": lax.scatter_mul,
    "max": lax.scatter_max,
    "min": lax.scatter_min,
}
_COMBINE = {"sum": lax.add, "prod": lax.mul}
_IDENTITY = {"sum": 0, "prod": 1}


class Target(NamedTuple):
    """The program that a composition becomes part of."""

    on_cpu: bool
    devices: int
    deterministic: bool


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


def scatter(op: str, table: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    """Combines each row into row `index[e]` of `table`, in any order."""
    if table.size == 0 or index.size == 0:
        return table
    own, shared = _batch_axes(table, index)
    row = (len(own),)
    numbers = lax.ScatterDimensionNumbers(
        _feature_axes(table, index), row, row, tuple(range(len(own))), own
    )
    out = _SCATTER[op](lax.squeeze(table, shared), index[..., None], rows, numbers, mode="drop")
    return lax.expand_dims(out, shared)


def accumulate(
    op: str, table: jax.Array, index: jax.Array, rows: jax.Array, target: Target
) -> jax.Array:
    """`scatter`, in the form that the dtype and the target call for. Padding must be -1."""
    rounds = op in _COMBINE and jnp.issubdtype(table.dtype, jnp.inexact)
    if table.size == 0 or index.size == 0:
        return table
    if rounds and target.deterministic:
        return _accumulate_in_order(op, table, index, rows)
    edges = index.shape[-1]
    if not rounds or not (jax.export.is_symbolic_dim(edges) or edges > BLOCK):
        return scatter(op, table, index, rows)

    # Two levels. The rows of each block's largest id are combined apart and join the table as one
    # row, so with sorted ids no segment takes more than a block of single rows.
    blocks = -(-edges // BLOCK)
    tail = [(0, 0, 0)] * (index.ndim - 1) + [(0, blocks * BLOCK - edges, 0)]
    leaders = lax.pad(index, np.int32(-1), tail).reshape(*index.shape[:-1], blocks, BLOCK).max(-1)
    block = positions(index) // BLOCK
    leads = index == take(leaders, block)
    partial = jnp.full(leaders.shape + rows.shape[index.ndim :], _IDENTITY[op], rows.dtype)
    partial = scatter(op, partial, jnp.where(leads, block, -1), rows)
    table = scatter(op, table, jnp.where(leads, -1, index), rows)
    if jax.export.is_symbolic_dim(edges):
        return scatter(op, table, leaders, partial)
    return accumulate(op, table, leaders, partial, target)


def positions(index: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, index.shape, index.ndim - 1)


def sort(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the index in order, with padding last as `size`, and where each entry stood."""
    index = jnp.where(in_range(index, size), index, jnp.asarray(size, np.int32))
    place = positions(index)
    return lax.cond(
        jnp.all(take(index, place - 1) <= index),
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
        longer = _COMBINE[op](take(rows, place - distance), rows)
        return 2 * distance, jnp.where(expand(joined(distance), rows.ndim), longer, rows)

    def unfinished(state: tuple[jax.Array, jax.Array]) -> Any:
        return (state[0] > 0) & jnp.any(joined(state[0]))

    return lax.while_loop(unfinished, double, (np.int32(1), rows))[1]


def _accumulate_in_order(op: str, table: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    """Sorts, scans and picks each run's end: no floating-point scatter, so no race to order it."""
    size = table.shape[index.ndim - 1]
    index, order = sort(index, size)
    running = scan_runs(op, index, size, take(rows, order))
    none = jnp.full((*index.shape[:-1], size), -1, np.int32)
    last = scatter("max", none, index, positions(index))
    found = jnp.where(expand(last >= 0, rows.ndim), take(running, last), _IDENTITY[op])
    over_shared = jnp.sum if op == "sum" else jnp.prod
    return _COMBINE[op](table, over_shared(found, _batch_axes(table, index)[1], keepdims=True))


def _batch_axes(table: jax.Array, index: jax.Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The batch axes along which the table has its own entries, and those that share it."""
    axes = range(index.ndim - 1)
    own = tuple(axis for axis in axes if table.shape[axis] != 1)
    return own, tuple(axis for axis in axes if axis not in own)


def _feature_axes(table: jax.Array, index: jax.Array) -> tuple[int, ...]:
    return tuple(range(index.ndim, table.ndim))
