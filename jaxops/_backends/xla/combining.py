"""Combines a row per edge into a table: accurately, and without queues of atomic operations."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import Combiner, expand, identity, in_range, is_symbolic
from jaxops._backends.indexing import PAIR, REDUCE, in_blocks, positions, scatter, take
from jaxops._backends.xla import tuning
from jaxops._backends.xla.edges import Edges, Rows, masked, onto
from jaxops._backends.xla.runs import combine_in_order
from jaxops._backends.xla.spares import (
    SampledSpares,
    SortedSpares,
    Spares,
    block_length,
    sample_places,
)
from jaxops._dispatch import Context
from jaxops._kernels import EdgeContraction


def accumulate(op: Combiner, like: jax.ShapeDtypeStruct, edges: Edges, rows: Rows) -> jax.Array:
    """Combines `rows` into a table, which holds the identity where none goes."""
    k, ctx, size = edges.whole, edges.ctx, like.shape[edges.axis]
    table = jnp.full(like.shape, identity(op, like.dtype))
    if table.size == 0 or k.ids.size == 0:
        return table
    rounds = op in ("sum", "prod") and jnp.issubdtype(like.dtype, jnp.inexact)

    def in_order(table: jax.Array, chunk: EdgeContraction, place: jax.Array) -> jax.Array:
        values = rows(chunk, place)
        tables = combine_in_order(op, getattr(chunk, onto(k)), size, values, ctx)
        shared = [axis for axis in range(k.axis) if table.shape[axis] == 1]
        return PAIR[op](table, lax.expand_dims(REDUCE[op](tables, shared), shared))

    def slots_with(spares: type[Spares] | None) -> _Slots:
        index = getattr(masked(k), onto(k))  # made in each branch, or XLA would store it
        return _Slots(op, table, index, ctx, spares, copies=rounds or not ctx.on_cpu)

    def scattered(spares: type[Spares] | None) -> jax.Array:
        slots, hint = slots_with(spares), _may_hint(k, ctx)

        def step(
            tables: list[jax.Array], chunk: EdgeContraction, place: jax.Array
        ) -> list[jax.Array]:
            values = rows(chunk, place)
            return slots.add(tables, getattr(chunk, onto(k)), place, values, hint)

        return slots.join(edges.fold(step, slots.empty()))

    plain, is_dense = slots_with(None), _suits_dense(edges)
    is_fixed = not is_symbolic(plain.count, size)
    is_long = not is_fixed or plain.count > tuning.LONGEST_BLOCK
    drifts = rounds and op == "sum" and jnp.finfo(like.dtype).bits == 32 and is_long
    is_sorted = k.order == "sorted" and onto(k) == "ids" and not plain.shared
    # Sampling is cheap on a CPU, and stays accurate if a caller has shuffled "sorted" ids.
    spares: type[Spares] = SortedSpares if is_sorted and not ctx.on_cpu else SampledSpares
    is_gradient = onto(k) == "sources" and is_fixed and plain.count >= tuning.DOUBLE_EDGES * size

    if rounds and ctx.deterministic:  # each step makes a whole table, so the steps are long
        table = edges.fold(in_order, table, least=size // 4 + 1)
    elif drifts and not is_sorted and ctx.platform == "cuda" and (is_dense or is_gradient):
        return _in_double(like, edges, rows)
    elif is_dense:
        table = _densely(plain, masked(k).ids, rows(k, positions(k.ids)))
    elif drifts and ctx.on_cpu and is_fixed:
        # `lax.cond` needs no host sync on a CPU, and spare rows double the time for narrow rows.
        table = lax.cond(plain.may_drift(), lambda: scattered(spares), lambda: scattered(None))
    else:
        table = scattered(spares if drifts else None)
    return table


def _in_double(like: jax.ShapeDtypeStruct, edges: Edges, rows: Rows) -> jax.Array:
    """Adds in double precision, which on a GPU takes one launch more where spare rows take four."""
    wide = np.dtype(np.complex128 if like.dtype == np.complex64 else np.float64)
    with jax.enable_x64(True):
        sums = accumulate("sum", like.update(dtype=wide), edges, lambda *c: rows(*c).astype(wide))
        return sums.astype(like.dtype)


def _may_hint(k: EdgeContraction, ctx: Context) -> bool:
    return onto(k) == "ids" and ctx.platform == "cuda" and k.order != "unknown" and tuning.MAY_HINT


def _suits_dense(edges: Edges) -> bool:
    """Whether the atomic operations of a scatter would queue on few addresses of an NVIDIA GPU."""
    k, ctx = edges.whole, edges.ctx
    if ctx.platform != "cuda" or k.sources is not None:
        return False
    if is_symbolic(edges.count, k.segments, edges.width) or edges.count <= tuning.SERIAL_ROWS:
        return False
    queues = ctx.prefers_dense or (k.order != "unknown" and edges.width <= tuning.NARROW)
    return queues or edges.count > tuning.LONG_SEGMENT * k.segments


class _Slots:
    """The rows that edges are scattered into: copies of the table, and behind them spare rows.

    Where segments are few, edges are dealt over the copies in turn. `index` is
    `(*batch, edges)`, and `table` has size 1 on the batch axes that share it.
    """

    def __init__(
        self,
        op: Combiner,
        table: jax.Array,
        index: jax.Array,
        ctx: Context,
        spares: type[Spares] | None,
        copies: bool,
    ) -> None:
        self.op, self.table, self.ctx, self.axis = op, table, ctx, index.ndim - 1
        self.size, self.length = table.shape[self.axis], index.shape[-1]
        # Entries of a batch that add into one table count as one long list of edges.
        self.shared = [a for a in range(self.axis) if table.shape[a] != index.shape[a]]
        self.count = self.length * math.prod(index.shape[axis] for axis in self.shared)
        moved = jnp.moveaxis(index, self.shared, range(self.axis - len(self.shared), self.axis))
        self.index = moved.reshape(*table.shape[: self.axis], self.count)
        self.copies = _copies(self.count, self.size) if copies else 1
        self.spares = None if spares is None else spares(self.index)
        self.own = self.copies * self.size
        # Cutting spare rows off a table copies it. Where that costs more than a second scatter that
        # skips most rows, they are a table of their own.
        width = math.prod(table.shape[self.axis + 1 :])
        self.apart = not is_symbolic(width, self.size, self.count) and (
            self.size > self.count or (ctx.on_cpu and width > tuning.NARROW)
        )

    def may_drift(self) -> jax.Array:
        """Whether, judging by a sample, some row of the copies takes thousands of edges."""
        places = sample_places(self.index, tuning.HUB_STRIDE)
        slots = self._dealt(take(self.index, places), places)
        buckets = min(self.own, 16 * places.shape[-1])
        hits = jnp.zeros((*places.shape[:-1], buckets), np.int32)
        slots = jnp.where(slots < 0, -1, lax.rem(slots, np.int32(buckets)))
        hits = scatter("sum", hits, slots, jnp.ones_like(slots))
        return hits.max() >= tuning.HUB_HITS

    def empty(self) -> list[jax.Array]:
        sizes = [self.own]
        if self.spares:
            spare = self.spares.owners.shape[-1]
            sizes = [self.own, spare] if self.apart else [self.own + spare]
        before, after = self.table.shape[: self.axis], self.table.shape[self.axis + 1 :]
        return [jnp.full((*before, n, *after), identity(self.op, self.table.dtype)) for n in sizes]

    def add(
        self,
        tables: list[jax.Array],
        index: jax.Array,
        place: jax.Array,
        rows: jax.Array,
        hint: bool = False,
    ) -> list[jax.Array]:
        """Scatters the rows of the edges at `place`."""
        if not self.spares and self.copies == 1:
            return [scatter(self.op, tables[0], index, rows, indices_are_sorted=hint)]
        entry = jnp.zeros_like(place)
        for axis in self.shared:
            entry = entry * jnp.int32(place.shape[axis]) + lax.broadcasted_iota(
                np.int32, place.shape, axis
            )
        place += entry * jnp.int32(self.length)
        slots = [self._dealt(index, place)]
        if self.spares:
            spare = self.spares.find(index, place)
            slots = [
                jnp.where(spare < 0, slots[0], -1 if self.apart else jnp.int32(self.own) + spare)
            ]
            slots += [spare] * self.apart
        return [
            scatter(self.op, *pair, rows, indices_are_sorted=hint)
            for pair in zip(tables, slots, strict=True)
        ]

    def join(self, tables: list[jax.Array], again: bool = True) -> jax.Array:
        """Combines the copies and the spare rows into one table."""
        axis, features = self.axis, self.table.shape[self.axis + 1 :]
        if self.spares and not self.apart:
            tables = jnp.split(tables[0], [self.own], axis)
        table = tables[0]
        if self.copies > 1:
            copies = table.reshape(*table.shape[:axis], self.copies, self.size, *features)
            table = REDUCE[self.op](copies, (axis,))
        if not self.spares:
            return table
        owners, rows = self.spares.owners, tables[1]
        if not (again and (is_symbolic(self.count) or self.count > tuning.LONGEST_BLOCK**2)):
            return scatter(self.op, table, owners, rows)
        # One segment may own so many spare rows that they need spare rows themselves.
        slots = _Slots(self.op, table, owners, self.ctx, type(self.spares), copies=False)
        sums = slots.join(slots.add(slots.empty(), owners, positions(owners), rows), again=False)
        return PAIR[self.op](table, sums)

    def _dealt(self, index: jax.Array, place: jax.Array) -> jax.Array:
        slot, turn = index, place
        if self.copies > 1:
            if self.ctx.on_cpu:  # which keeps one copy in its cache at a time
                turn = lax.div(place, np.int32(block_length(self.count)))
            slot += lax.rem(turn, np.int32(self.copies)) * self.size
        return jnp.where(in_range(index, self.size), slot, -1)


def _densely(slots: _Slots, index: jax.Array, rows: jax.Array) -> jax.Array:
    """Reduces the rows of each block's largest id without atomics, by reading them twice."""
    tables, axis, block = slots.empty(), slots.axis, tuning.DENSE_BLOCK
    for _ in range(tuning.DENSE_LEVELS):
        if index.shape[-1] <= tuning.SERIAL_ROWS:
            break
        blocks, place = in_blocks(index, axis, block, -1), positions(index)
        largest = blocks.max(-1)
        is_largest = expand(blocks == largest[..., None], rows.ndim + 1)
        kept = jnp.where(
            is_largest, in_blocks(rows, axis, block, 0), identity(slots.op, rows.dtype)
        )
        others = jnp.where(index == take(largest, place // block), -1, index)
        tables = slots.add(tables, others, place, rows)
        index, rows = largest, REDUCE[slots.op](kept, (index.ndim,))
    return slots.join(slots.add(tables, index, positions(index), rows))


def _copies(count: int, size: int) -> int:
    if is_symbolic(count, size) or count <= tuning.SERIAL_ROWS:
        return 1
    copies = min(count // (tuning.ROWS_PER_SLOT * size), tuning.SERIAL_ROWS)
    return copies if copies >= tuning.FEWEST_COPIES else 1
