"""Orders rows within their segments, by one sort of all rows or by rounds of minima."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import MAX_ROWS, identity, in_range, is_symbolic, sort_keys
from jaxops._backends.indexing import positions, scatter, take
from jaxops._backends.xla import tuning
from jaxops._dispatch import Context
from jaxops._kernels import Rank, Results, Select, Top


def within_segments(k: Rank | Top | Select, ctx: Context) -> Results:
    return [_ordered(k, ctx)]


def _ordered(k: Rank | Top | Select, ctx: Context) -> jax.Array:
    like = k.results()[0]
    if k.x.size == 0 or like.size == 0:
        return jnp.full(like.shape, -1, np.int32)
    ids = jnp.where(in_range(k.ids, k.segments), k.ids, jnp.asarray(k.segments, np.int32))
    if isinstance(k, Top) and _suits_rounds(k, ctx):
        return _in_rounds(k, ids)

    features = range(k.axis + 1, k.x.ndim)
    owners = jnp.broadcast_to(lax.expand_dims(ids, features), k.x.shape)
    numbers = lax.broadcasted_iota(np.int32, k.x.shape, k.axis)
    keys = sort_keys(k.x, k.descending)
    owners, _, rows = lax.sort((owners, keys, numbers), k.axis, is_stable=True, num_keys=2)
    if isinstance(k, Rank):
        owners = owners[(..., *[0] * len(features))]
        place = positions(owners)
        starts = lax.cummax(jnp.where(owners == take(owners, place - 1), 0, place), k.axis)
        ranks = jnp.where(in_range(owners, k.segments), place - starts, -1)
        return _put_back(lax.expand_dims(ranks, features), rows, k.axis)

    empty = jnp.zeros((*ids.shape[:-1], k.segments), np.int32)
    counts = scatter("sum", empty, ids, jnp.ones_like(ids))[..., None]
    wanted = (*empty.shape, k.count)
    places = k.places if isinstance(k, Select) else lax.broadcasted_iota(np.int32, wanted, ids.ndim)
    at = lax.cumsum(counts, k.axis) - counts + places
    found = take(rows, lax.collapse(at, k.axis)).reshape(*wanted, *k.x.shape[k.axis + 1 :])
    exists = lax.expand_dims((places >= 0) & (places < counts), range(at.ndim, found.ndim))
    return jnp.moveaxis(jnp.where(exists, found, -1), k.axis + 1, -1)


def _put_back(values: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    """Moves each value to its row, where `rows` is a permutation along `axis`."""
    others = tuple(a for a in range(rows.ndim) if a != axis)
    numbers = lax.ScatterDimensionNumbers((), (axis,), (axis,), others, others)
    values = jnp.broadcast_to(values, rows.shape)
    return lax.scatter(jnp.zeros_like(rows), rows[..., None], values, numbers, unique_indices=True)


def _suits_rounds(k: Top, ctx: Context) -> bool:
    few = not is_symbolic(k.count) and k.count <= tuning.MOST_ROUNDS
    return few and (ctx.on_cpu or ctx.devices > 1)


def _in_rounds(k: Top, ids: jax.Array) -> jax.Array:
    """Finds each segment's best remaining row, `count` times. Unlike a sort, it gathers no rows."""
    keys, shape = sort_keys(k.x, k.descending), k.table_shape(k.segments, k.x)
    numbers = lax.broadcasted_iota(np.int32, keys.shape, k.axis)

    def least(values: jax.Array, among: jax.Array) -> jax.Array:
        highest = identity("min", values.dtype)
        return scatter("min", jnp.full(shape, highest), ids, jnp.where(among, values, highest))

    def next_rows(left: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        rows = least(numbers, left & (keys == take(least(keys, left), ids)))
        return left & (numbers != take(rows, ids)), jnp.where(rows == MAX_ROWS, -1, rows)

    return jnp.moveaxis(lax.scan(next_rows, jnp.ones(keys.shape, bool), length=k.count)[1], 0, -1)
