"""The kernels as XLA compositions: the reference, which runs on every platform."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._kernels.operands import (
    MAX_ROWS,
    Operands,
    Spec,
    accumulator,
    expand,
    identity,
    in_range,
    table_sizes,
)
from jaxops._kernels.scatter import (
    Target,
    accumulate,
    accumulate_sorted,
    is_sorted,
    positions,
    scan_runs,
    scatter,
    sort,
    take,
)

# How many gathered values are held at once: a cache's worth on a CPU, a full launch elsewhere.
_CPU_CHUNK = 2**18
_ACCELERATOR_CHUNK = 2**23
_SYMBOLIC_STEPS = 32


class _Edges:
    """The operands, with the edges laid out as `(*batch, shards, edges per shard)`.

    Everything that looks along the edges (blocks, chunks, sorts) stays within a shard, so XLA can
    keep each device's rows where they are. Tables get an axis of size 1 for the shards.
    """

    def __init__(self, spec: Spec, o: Operands, target: Target) -> None:
        self.target, self.axis = target, o.axis
        self.nodes, self.segments = table_sizes(spec, o)
        self.per_edge = {"ids", "sources", "weights", "gate_weights"}
        if o.sources is None:
            self.per_edge |= {"x", "gate_x"}
        edges = o.ids.shape[-1]
        self.shards = 1 if jax.export.is_symbolic_dim(edges) else math.gcd(edges, target.devices)
        self.operands = Operands(
            **{
                name: self.split(array) if name in self.per_edge else jnp.expand_dims(array, o.axis)
                for name, array in o.present().items()
            }
        )

    def split(self, array: jax.Array) -> jax.Array:
        batch, (edges, *features) = array.shape[: self.axis], array.shape[self.axis :]
        return array.reshape(*batch, self.shards, edges // self.shards, *features)

    def combine(
        self,
        op: str,
        table: jax.Array,
        rows: Callable[[Operands, jax.Array], jax.Array],
        onto: str = "ids",
    ) -> jax.Array:
        """Combines `rows(operands, edge numbers)` into `table`."""

        levels = 3 if onto == "ids" else 0  # sources come in no order

        def step(table: jax.Array, o: Operands, numbers: jax.Array, _: Any) -> jax.Array:
            return accumulate(op, table, getattr(o, onto), rows(o, numbers), self.target, levels)

        # These forms pay for the whole table at every step, so their steps must be long.
        whole = self.target.deterministic or self.target.devices > 1
        least = table.shape[self.axis] // 4 if whole else 0

        def in_any_order() -> jax.Array:
            return self._in_chunks(step, jnp.expand_dims(table, self.axis), least).squeeze(
                self.axis
            )

        if onto != "ids" or whole or not self._suits_sorted_scatter(table):
            return in_any_order()
        # One pass, unchunked: a GPU fuses the gather into the scatter, and holds no row per edge.
        o, numbers = self._marked(self.operands, 0, 0)
        index = jnp.where(o.ids < 0, self.segments, o.ids)[0]
        return lax.cond(
            is_sorted(index),
            lambda: accumulate_sorted(op, table, index, rows(o, numbers)[0]),
            in_any_order,
        )

    def map(
        self, shape: tuple[int, ...], dtype: Any, rows: Callable[[Operands, jax.Array], jax.Array]
    ) -> jax.Array:
        """Returns `rows(operands, edge numbers)` for every edge, and 0 for padding."""

        def step(out: jax.Array, o: Operands, numbers: jax.Array, start: Any) -> jax.Array:
            kept = out if start is None else self._slice(out, start, o.ids.shape[-1])
            new = jnp.where(expand(o.ids >= 0, out.ndim), rows(o, numbers).astype(dtype), kept)
            return (
                new if start is None else lax.dynamic_update_slice_in_dim(out, new, start, o.axis)
            )

        return self._in_chunks(step, self.split(jnp.zeros(shape, dtype)), 0).reshape(shape)

    def _in_chunks(self, step: Callable[..., jax.Array], state: jax.Array, least: int) -> jax.Array:
        """Folds `step` over the edges, a chunk at a time where rows are gathered."""
        o = self.operands
        if o.sources is None:
            return step(state, *self._marked(o, 0, 0), None)
        edges = o.ids.shape[-1]
        features = (o.y if o.x is None else o.x).shape[o.ids.ndim :]
        width = math.prod(o.ids.shape[: self.axis] + features)
        if any(map(jax.export.is_symbolic_dim, (edges, width, least))):
            steps = _SYMBOLIC_STEPS
            length = jax.core.min_dim(-(-edges // steps), edges)
        else:
            budget = _CPU_CHUNK if self.target.on_cpu else _ACCELERATOR_CHUNK
            length = max(budget // max(width, 1), least // self.shards, 1)
            steps = -(-edges // length)
            if steps <= 1:
                return step(state, *self._marked(o, 0, 0), None)

        def next_chunk(state: jax.Array, i: jax.Array) -> tuple[jax.Array, None]:
            # The last chunk is moved back to fit, and the edges it then repeats become padding.
            due = i * jnp.asarray(length, np.int32)
            start = jnp.minimum(due, jnp.asarray(edges - length, np.int32))
            cut = {n: self._slice(a, start, length) for n, a in o.present().items() if n in names}
            return step(state, *self._marked(o._replace(**cut), start, due), start), None

        names = self.per_edge
        return lax.scan(next_chunk, state, jnp.arange(steps, dtype=np.int32))[0]

    def _suits_sorted_scatter(self, table: jax.Array) -> bool:
        """XLA's sorted scatter wins on wide rows and short segments, once they pay for a branch."""
        edges, width = self.operands.ids.size, math.prod(table.shape[1:])
        if self.target.platform != "cuda" or self.axis > 0:
            return False
        if any(map(jax.export.is_symbolic_dim, (edges, width, self.segments))):
            return False
        return (
            width > 16
            and edges * width >= 2**22
            and 4 * self.segments <= edges <= 256 * self.segments
        )

    def _marked(self, o: Operands, start: Any, due: Any) -> tuple[Operands, jax.Array]:
        """Returns a chunk with -1 for padding and for edges before `due`, and its edge numbers."""
        place = start + positions(o.ids)
        real = (place >= due) & in_range(o.ids, self.segments)
        if o.sources is not None:
            real &= in_range(o.sources, self.nodes)
            o = o._replace(sources=jnp.where(real, o.sources, -1))
        shard = lax.broadcasted_iota(np.int32, place.shape, self.axis)
        numbers = shard * jnp.int32(self.operands.ids.shape[-1]) + place
        return o._replace(ids=jnp.where(real, o.ids, -1)), numbers

    def _slice(self, array: jax.Array, start: jax.Array, length: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, start, length, self.axis + 1)


def contract(spec: Spec, o: Operands, target: Target) -> list[jax.Array]:
    edges = _Edges(spec, o, target)
    if spec.kind == "weights":
        summed = tuple(range(len(spec.shape) + 1, o.x.ndim + 1))
        return [edges.map(spec.shape, spec.dtype, lambda *chunk: _terms(*chunk).sum(summed))]
    if spec.kind == "x" and o.sources is None:
        return [edges.map(spec.shape, spec.dtype, _terms)]
    zeros = jnp.zeros(spec.shape, accumulator(spec.dtype))
    onto = "ids" if spec.kind == "y" else "sources"
    return [edges.combine("sum", zeros, _terms, onto).astype(spec.dtype)]


def reduce(spec: Spec, o: Operands, target: Target) -> list[jax.Array]:
    edges = _Edges(spec, o, target)
    wide, rank = accumulator(spec.dtype), len(spec.shape)
    if spec.kind == "prod":
        return [edges.combine("prod", jnp.ones(spec.shape, wide), _terms).astype(spec.dtype)]

    zeros = jnp.zeros(spec.shape[: o.axis + 1], np.int32)
    counts = edges.combine("sum", zeros, lambda chunk, _: jnp.ones_like(chunk.ids))
    if spec.kind == "mean":
        out = edges.combine("sum", jnp.zeros(spec.shape, wide), _terms)
        out /= expand(jnp.maximum(counts, 1), rank).astype(wide)
    elif jnp.issubdtype(wide, jnp.floating) and (target.devices > 1 or target.deterministic):
        out = _extremum_by_keys(spec, edges)
    else:
        start = jnp.full(spec.shape, identity(spec.kind, wide))
        out = edges.combine(spec.kind, start, _terms)
    if spec.fill != identity(spec.kind, wide).item():
        out = jnp.where(expand(counts > 0, rank), out, np.array(spec.fill, wide))
    results = [out.astype(spec.dtype)]
    if spec.tally:
        results.append(counts if spec.kind == "mean" else _tally_ties(spec, o, results[0], target))
    return results


def softmax(spec: Spec, o: Operands, target: Target) -> list[jax.Array]:
    shape = (*o.ids.shape[:-1], spec.segments, *o.x.shape[o.axis + 1 :])
    real = expand(in_range(o.ids, spec.segments), o.x.ndim)

    def over_segment(kernel: Any, kind: str, rows: jax.Array) -> jax.Array:
        table = Spec(kind, shape, spec.dtype, spec.backend, fill=identity(kind, spec.dtype).item())
        return take(kernel(table, Operands(o.ids, x=rows), target)[0], o.ids)

    if o.weights is not None:
        weighted = jnp.where(o.weights == 0, 0, o.weights * o.x)
        return [weighted - o.weights * over_segment(contract, "y", weighted)]
    limits = jnp.finfo(spec.dtype)
    peak = over_segment(reduce, "max", o.x).clip(limits.min, limits.max)
    powers = jnp.where(real, jnp.exp(jnp.minimum(o.x, limits.max) - peak), 0)
    return [powers / jnp.maximum(over_segment(contract, "y", powers), 1)]


def cumsum(spec: Spec, o: Operands, target: Target) -> list[jax.Array]:
    def in_order(array: jax.Array) -> jax.Array:
        return jnp.flip(array, o.axis) if spec.kind == "reverse" else array

    index, order = sort(in_order(o.ids), spec.segments)
    running = scan_runs("sum", index, spec.segments, take(in_order(o.x), order))
    real = jnp.where(in_range(index, spec.segments), positions(index), -1)
    return [in_order(take(running, scatter("max", jnp.full_like(order, -1), order, real)))]


def _extremum_by_keys(spec: Spec, edges: _Edges) -> jax.Array:
    """A max or min over integers that are ordered as the floats are, with NaN on top.

    It gives the same bits in any order, and keeps the NaN that a collective of floats would drop.
    """
    wide = accumulator(spec.dtype)
    integer = np.dtype(f"int{8 * wide.itemsize}")
    highest = identity("min", integer)

    def signed(values: jax.Array) -> jax.Array:
        return values if spec.kind == "max" else -values

    def reorder(bits: jax.Array) -> jax.Array:
        return jnp.where(bits < 0, bits ^ highest, bits)

    def keys(o: Operands, numbers: jax.Array) -> jax.Array:
        values = signed(_terms(o, numbers))
        return jnp.where(jnp.isnan(values), highest, reorder(values.view(integer)))

    start = reorder(jnp.full(spec.shape, -np.inf, wide).view(integer))
    return signed(reorder(edges.combine("max", start, keys)).view(wide))


def _tally_ties(spec: Spec, o: Operands, best: jax.Array, target: Target) -> jax.Array:
    gated = Operands(o.ids, o.sources, o.x, gate_x=o.x, gate_weights=o.weights, gate_best=best)
    edges = _Edges(spec, gated, target)
    if spec.ties == "split":
        zeros = jnp.zeros(spec.shape, np.int32)
        return edges.combine("sum", zeros, lambda *chunk: _gate(*chunk).astype(np.int32))

    def winners(o: Operands, numbers: jax.Array) -> jax.Array:
        return jnp.where(_gate(o, numbers), expand(numbers, o.x.ndim), MAX_ROWS)

    first = edges.combine("min", jnp.full(spec.shape, MAX_ROWS, np.int32), winners)
    return jnp.where(first == MAX_ROWS, -1, first)


def _product(o: Operands, x: Any, y: Any, weights: Any) -> jax.Array:
    """Per edge, the product of whichever of the three factors are present."""
    factors = []
    if x is not None:
        factors.append(x if o.sources is None else take(x, o.sources))
    if y is not None:
        factors.append(take(y, o.ids))
    if weights is not None:
        factors.append(expand(weights, factors[0].ndim))
    return functools.reduce(jnp.multiply, (f.astype(accumulator(f.dtype)) for f in factors))


def _gate(o: Operands, numbers: jax.Array) -> jax.Array:
    best = take(o.gate_best, o.ids)
    if o.gate_x is None:
        return best == expand(numbers, best.ndim)
    value = _product(o, o.gate_x, None, o.gate_weights)
    return (value == best.astype(value.dtype)) | (value != value)


def _terms(o: Operands, numbers: jax.Array) -> jax.Array:
    terms = _product(o, o.x, o.y, o.weights)
    return terms if o.gate_best is None else jnp.where(_gate(o, numbers), terms, 0)
