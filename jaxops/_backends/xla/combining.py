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
from jaxops._backends.xla.spares import Spares, block_length, sample_places
from jaxops._dispatch import Context
from jaxops._kernels import EdgeContraction


def accumulate(op: Combiner, like: jax.ShapeDtypeStruct, edges: Edges, rows: Rows) -> jax.Array:
    """Combines `rows` into a table, which holds the identity where none goes."""
    k, ctx, size = edges.whole, edges.ctx, like.shape[edges.axis]
    table = jnp.full(like.shape, identity(op, like.dtype))
    if table.size == 0 or k.ids.size == 0:
        return table
    rounds = op in ("sum", "prod") and jnp.issubdtype(like.dtype, jnp.inexact)

    def unscattered(table: jax.Array, chunk: EdgeContraction, place: jax.Array) -> jax.Array:
        index, values = getattr(chunk, onto(k)), rows(chunk, place)
        if size == 1:  # a rectangle
            values = jnp.where(expand(index == 0, values.ndim), values, identity(op, like.dtype))
            tables = lax.expand_dims(REDUCE[op](values, (k.axis,)), (k.axis,))
        else:
            tables = combine_in_order(op, index, size, values, ctx)
        shared = [axis for axis in range(k.axis) if table.shape[axis] == 1]
        return PAIR[op](table, lax.expand_dims(REDUCE[op](tables, shared), shared))

    if size == 1:
        return edges.fold(unscattered, table)
    if rounds and ctx.deterministic:  # each chunk allocates a table, so use few chunks
        return edges.fold(unscattered, table, least=size // 4 + 1)
    return _scattered(op, table, edges, rows, rounds)


def _scattered(op: Combiner, table: jax.Array, edges: Edges, rows: Rows, rounds: bool) -> jax.Array:
    """One scatter, as in `jax.ops`, unless a sum could drift or atomic operations would queue."""
    k, ctx = edges.whole, edges.ctx
    has_order = onto(k) == "ids" and k.order != "unknown"
    deals = rounds if ctx.on_cpu else ctx.platform == "cuda" and not has_order

    def slots_with(spares: bool) -> _Slots:
        index = getattr(masked(k), onto(k))  # made in each branch, or XLA would store it
        return _Slots(op, table, index, ctx, spares, deals)

    def scattered(spares: bool, hint: bool = has_order and _may_hint(edges)) -> jax.Array:
        slots = slots_with(spares)

        def step(
            tables: list[jax.Array], chunk: EdgeContraction, place: jax.Array
        ) -> list[jax.Array]:
            return slots.add(tables, getattr(chunk, onto(k)), place, rows(chunk, place), hint)

        return slots.join(edges.fold(step, slots.empty()))

    plain = slots_with(False)
    is_fixed = not is_symbolic(plain.count, plain.size)
    most = tuning.LONGEST_BLOCK if ctx.on_cpu else tuning.ACCELERATOR_TERMS
    is_long = is_symbolic(plain.count) or plain.count > most
    may_drift = rounds and op == "sum" and jnp.finfo(table.dtype).bits == 32 and is_long

    if has_order and _suits_dense(edges):  # which leaves few terms for each row, if the order holds
        slots = slots_with(may_drift and k.order != "proved")
        return _densely(slots, masked(k).ids, rows(k, positions(k.ids)))
    if not (may_drift and is_fixed and ctx.platform in ("cpu", "tpu")):
        return scattered(may_drift)

    # These platforms branch without the host, so only a call with a hub pays for spare rows.
    def without_hub() -> jax.Array:
        if ctx.on_cpu or ctx.exported or not k.in_order or k.sources is not None or k.axis:
            return scattered(False)
        unsigned = k.ids.view(np.uint32)  # in which padding of -1 comes last
        is_sorted = jnp.all(unsigned[:-1] <= unsigned[1:])
        return lax.cond(is_sorted, lambda: sorted_scatter(unsigned), lambda: scattered(False))

    def sorted_scatter(index: jax.Array) -> jax.Array:
        return scatter(op, table, index, rows(k, positions(index)), indices_are_sorted=True)

    return lax.cond(plain.has_hub(), lambda: scattered(True), without_hub)


def _may_hint(edges: Edges) -> bool:
    """Whether to tell XLA that ids are sorted, which may be false. Any JAX may run an export."""
    is_narrow = not is_symbolic(edges.width) and edges.width <= tuning.WIDE
    return tuning.MAY_HINT and edges.ctx.platform == "cuda" and not edges.ctx.exported and is_narrow


def _suits_dense(edges: Edges) -> bool:
    """Whether, for sorted ids, a scatter's atomic operations would queue on an NVIDIA GPU."""
    k, ctx = edges.whole, edges.ctx
    if ctx.platform != "cuda" or k.sources is not None:
        return False
    if is_symbolic(edges.count, k.segments, edges.width):
        return False
    if edges.count <= tuning.SERIAL_ROWS or edges.width > tuning.WIDE:
        return False
    has_many_scalars = edges.width == 1 and edges.count > tuning.ACCELERATOR_TERMS
    return ctx.prefers_dense or has_many_scalars or edges.count > tuning.LONG_SEGMENT * k.segments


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
        spares: bool,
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
        self.spares = Spares(self.index) if spares else None
        self.own = self.copies * self.size
        # Cutting spare rows off a table copies it. Where that costs more than a second scatter that
        # skips most rows, they are a table of their own.
        width = math.prod(table.shape[self.axis + 1 :])
        self.apart = not is_symbolic(width, self.size, self.count) and (
            self.size > self.count or (ctx.on_cpu and width > tuning.NARROW)
        )

    def has_hub(self) -> jax.Array:
        """Whether, judging by a sample, some row of the copies takes thousands of edges."""
        stride = tuning.CPU_HUB_STRIDE if self.ctx.on_cpu else tuning.TPU_HUB_STRIDE
        places = sample_places(self.index, stride)
        slots = self._slot_in_copy(take(self.index, places), places)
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
        slots = [self._slot_in_copy(index, place)]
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

    def join(self, tables: list[jax.Array]) -> jax.Array:
        """Combines the copies and the spare rows into one table."""
        axis, table = self.axis, tables[0]
        if self.spares:
            owners = self.spares.owners
            # Stored apart, the spare rows can be added into the array that holds them, in place.
            rows = tables[1] if self.apart else lax.slice_in_dim(table, self.own, None, axis=axis)
            rows = lax.optimization_barrier(rows)
            if is_symbolic(self.count) or self.count > tuning.LONGEST_BLOCK**2:
                # One segment may own so many spare rows that they need spare rows themselves.
                outer = Spares(owners)
                slot = outer.find(owners, positions(owners))
                sums = jnp.zeros((*outer.owners.shape, *rows.shape[axis + 1 :]), rows.dtype)
                table = scatter("sum", table, outer.owners, scatter("sum", sums, slot, rows))
                owners = jnp.where(slot < 0, owners, -1)
            # Sliced last, the table fuses with its reader. Without a barrier XLA would slice first.
            table = lax.optimization_barrier(scatter("sum", table, owners, rows))
        table = lax.slice_in_dim(table, 0, self.own, axis=axis)
        if self.copies == 1:
            return table
        shape = (*table.shape[:axis], self.copies, self.size, *table.shape[axis + 1 :])
        return REDUCE[self.op](table.reshape(shape), (axis,))

    def _slot_in_copy(self, index: jax.Array, place: jax.Array) -> jax.Array:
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
        others = lax.collapse(jnp.where(blocks == largest[..., None], -1, blocks), axis)
        others = lax.slice_in_dim(others, 0, index.shape[-1], axis=axis)
        tables = slots.add(tables, others, place, rows)
        index, rows = largest, REDUCE[slots.op](kept, (index.ndim,))
    return slots.join(slots.add(tables, index, positions(index), rows))


def _copies(count: int, size: int) -> int:
    if is_symbolic(count, size) or count <= tuning.SERIAL_ROWS:
        return 1
    copies = min(count // (tuning.ROWS_PER_SLOT * size), tuning.SERIAL_ROWS)
    return copies if copies >= tuning.FEWEST_COPIES else 1
