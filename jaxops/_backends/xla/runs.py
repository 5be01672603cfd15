"""Scans within segments. With no floating-point scatter, they are deterministic on a GPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import MAX_ROWS, Combiner, expand, identity, in_range, is_symbolic
from jaxops._backends.indexing import PAIR, positions, scatter, take
from jaxops._backends.xla.tuning import DENSE_BLOCK
from jaxops._dispatch import Context
from jaxops._kernels import Carry, Cumsum, Results, compose

# Joins an earlier and a later row, or pytree of rows. It must be associative.
Join = Callable[[Any, Any], Any]


def cumsum(k: Cumsum, ctx: Context) -> Results:
    if not is_symbolic(k.segments) and k.segments == 1 and jnp.issubdtype(k.x.dtype, jnp.integer):
        return [_real(k, lax.cumsum(_real(k, k.x, 0), k.axis, k.reverse), 0)]
    return [_in_runs(k, ctx, lambda index, x: _running(lax.add, index, x), _real(k, k.x, 0))]


def carry(k: Carry, ctx: Context) -> Results:
    def carried(index: jax.Array, rows: Any) -> jax.Array:
        (sums, _), before = _running(compose, index, rows), positions(index) - 1
        return jnp.where(_same_run(index, before, index, sums), take(sums, before), 0)

    return [_in_runs(k, ctx, carried, (_real(k, k.x, 0), _real(k, k.weights, 1)))]


def combine_in_order(
    op: Combiner, index: jax.Array, size: int, rows: jax.Array, ctx: Context
) -> jax.Array:
    """A table of `size` rows for each batch entry, read off the end of each run."""
    index, order = sort_by_index(index, size, ctx)
    scanned = _running(PAIR[op], index, take(rows, order))
    last = scatter(
        "max", jnp.full((*index.shape[:-1], size), -1, np.int32), index, positions(index)
    )
    return jnp.where(expand(last >= 0, rows.ndim), take(scanned, last), identity(op, rows.dtype))


def sort_by_index(index: jax.Array, size: int, ctx: Context) -> tuple[jax.Array, ...]:
    """The sorted index, with padding last as `size`, and where each entry stood."""
    pair = jnp.where(in_range(index, size), index, jnp.asarray(size, np.int32)), positions(index)

    def sort() -> tuple[jax.Array, ...]:
        return tuple(lax.sort(pair, num_keys=1))

    if ctx.on_cpu:  # where `lax.sort` is slow, and `lax.cond` needs no host sync
        return lax.cond(jnp.all(take(pair[0], pair[1] - 1) <= pair[0]), lambda: pair, sort)
    return sort()


def _real(k: Cumsum | Carry, rows: jax.Array, padding: int) -> jax.Array:
    return jnp.where(k.real(rows.ndim), rows, np.array(padding, rows.dtype))


def _in_runs(
    k: Cumsum | Carry, ctx: Context, scan: Callable[[jax.Array, Any], jax.Array], rows: Any
) -> jax.Array:
    """Calls `scan(index, rows)` with each segment as one run. Padding rows must change no sum."""

    def directed(array: jax.Array) -> jax.Array:
        return jnp.flip(array, k.axis) if k.reverse else array

    ids, rows = directed(k.ids), jax.tree.map(directed, rows)
    if k.order == "sorted":  # padding joins the run before it, which may go on after it
        last_real = lax.cummax(jnp.where(in_range(ids, k.segments), positions(ids), 0), k.axis)
        out = scan(take(ids, last_real), rows)
    else:
        ids, order = sort_by_index(ids, k.segments, ctx)
        out = scan(ids, _take(rows, order))
        out = take(out, scatter("max", jnp.zeros_like(order), order, positions(order)))
    return _real(k, directed(out), 0)


def _running(join: Join, index: jax.Array, rows: Any) -> Any:
    """Scans each run of `index`: rows within blocks, then the blocks' last rows."""
    within = _doubled(join, index, rows, DENSE_BLOCK)
    ends = positions(index[..., ::DENSE_BLOCK]) * DENSE_BLOCK + (DENSE_BLOCK - 1)
    owners, blocks = take(index, ends), ends.shape[-1]
    carried = _doubled(
        join, owners, _take(within, ends), MAX_ROWS if is_symbolic(blocks) else blocks
    )
    return _joined(join, index, within, positions(index) // DENSE_BLOCK - 1, owners, carried)


def _doubled(join: Join, index: jax.Array, rows: Any, block: int) -> Any:
    """Scans the runs within each block, in a fixed number of passes that each double the reach."""

    def double(level: jax.Array, rows: Any) -> Any:
        place, reach = positions(index), jnp.int32(1) << level
        at = jnp.where(place % block < reach, -1, place - reach)
        return _joined(join, index, rows, at, index, rows)

    return lax.fori_loop(np.int32(0), np.int32(max(block - 1, 0).bit_length()), double, rows)


def _joined(
    join: Join, index: jax.Array, rows: Any, at: jax.Array, owners: jax.Array, earlier: Any
) -> Any:
    """Joins row `at[e]` of `earlier` to row `e`, where it has the same owner."""

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(_same_run(index, at, owners, old), new, old)

    return jax.tree.map(choose, join(_take(earlier, at), rows), rows)


def _same_run(index: jax.Array, at: jax.Array, owners: jax.Array, like: jax.Array) -> jax.Array:
    return expand((at >= 0) & (take(owners, at) == index), like.ndim)


def _take(rows: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda array: take(array, index), rows)
