"""`Loop`: one run of an `EdgeFunction` over all edges, and how one device computes it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import MAX_ROWS, accumulator, expand, flat_index, is_symbolic
from jaxops._backends.indexing import loop_carry_dtype, scatter, take
from jaxops._chunks.function import EdgeFunction, Port
from jaxops._dispatch import Context
from jaxops._kernels import Grouping, Results, Sortedness, total

Shape = tuple[int, ...]


class Loop(NamedTuple):
    """The static part of a loop. Its operands are the sources, the targets, and then the inputs.

    Padding has the target -1. All operands and results begin with the same number of batch axes,
    which only `vmap` adds. An array has size 1 on those that share it.
    """

    ctx: Context
    function: EdgeFunction
    shapes: tuple[Shape, ...]  # of the results
    order: Sortedness  # of the targets

    def batch(self, operands: Sequence[Any]) -> Shape:
        axis = operands[0].ndim - 1
        shapes = (*self.shapes, *(array.shape for array in operands))
        return jnp.broadcast_shapes(*(shape[:axis] for shape in shapes))


def compute(loop: Loop, call: Callable[..., Results], *operands: jax.Array) -> Results:
    """Runs the loop, with `call` for its function. Sums are left in float32 if they are narrower.

    A padding edge is computed as a copy of the first real edge, so it causes no NaN of its own. Its
    cotangents are 0, and its rows are dropped.
    """
    sources, targets, *inputs = operands
    function, axis, edges = loop.function, sources.ndim - 1, sources.shape[-1]
    length, batch = function.length, loop.batch(operands)
    outputs = [_Output(loop, *pair) for pair in zip(function.outputs, loop.shapes, strict=True)]
    if edges == 0 or 0 in batch:
        return [output.finish(output.start(batch)) for output in outputs]

    targets = lax.optimization_barrier(targets)  # or XLA takes seconds to fold known ones
    numbers = lax.broadcasted_iota(np.int32, targets.shape, axis)
    stand_in = jnp.where(targets < 0, MAX_ROWS, numbers).min(-1, keepdims=True)
    pairs = list(zip(function.inputs, inputs, strict=True))
    held = [a if port.kind == "shared" else a.view(loop_carry_dtype(a.dtype)) for port, a in pairs]

    def step(states: list[Any], end: jax.Array) -> tuple[list[Any], None]:
        # The first chunk is the one that is not full. Its surplus edges count as padding here, and
        # the next chunk computes them.
        start = jnp.maximum(end - length, 0)
        places = start + lax.broadcasted_iota(np.int32, (*targets.shape[:-1], length), axis)
        due = (take(targets, places) >= 0) & (places < end)
        places = jnp.where(due, places, stand_in)
        index = {"edge": places, "source": _rows(sources, places), "target": _rows(targets, places)}

        def chunk_of(port: Port, array: jax.Array) -> jax.Array:
            if port.kind == "shared":
                return array
            rows = _rows(array, index[port.kind]).view(port.like.dtype)
            return _masked(due, rows) if port.is_cotangent else rows

        results = call(*map(chunk_of, function.inputs, held))
        chunk = _Chunk(start, due, index, stand_in[..., 0] < MAX_ROWS)
        return list(
            map(functools.partial(_Output.add, chunk=chunk), outputs, states, results)
        ), None

    states, steps = [output.start(batch) for output in outputs], -(-edges // length)
    if not is_symbolic(steps) and steps == 1:
        states, _ = step(states, jnp.int32(edges))
    else:
        ends = jnp.int32(edges) - length * lax.rev(jnp.arange(steps, dtype=np.int32), (0,))
        states, _ = lax.scan(step, states, ends)
    return list(map(_Output.finish, outputs, states))


class _Chunk(NamedTuple):
    start: jax.Array  # the number of its first edge
    due: jax.Array  # (*batch, length): false for padding, and for the edges of another chunk
    indices: dict[str, jax.Array]  # the row that each edge has in each kind of array
    has_edges: jax.Array  # (*batch,): whether any edge of any chunk is real


class _Output(NamedTuple):
    """How one result is put together from the chunks."""

    loop: Loop
    port: Port
    shape: Shape

    @property
    def axis(self) -> int:
        return len(self.shape) - self.port.like.ndim

    def start(self, batch: Shape) -> Any:
        dtype, axis = self.port.like.dtype, self.axis
        if self.port.kind == "shared":
            return jnp.zeros(self.shape, accumulator(dtype))
        before, rows, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        if self.port.kind == "edge":
            rows = jax.core.max_dim(rows, self.loop.function.length)
            return jnp.zeros((*before, rows, *after), loop_carry_dtype(dtype))
        rows *= math.prod(before)
        return jnp.zeros((rows, *after), accumulator(dtype)), jnp.full(rows, -1, np.int32)

    def add(self, state: Any, rows: jax.Array, chunk: _Chunk) -> Any:
        kind, axis = self.port.kind, self.axis
        if kind == "shared":  # with no real edge to stand in, the function saw arbitrary rows
            return state + self._unbatched(_masked(chunk.has_edges, rows))
        if kind == "edge":
            rows = self._unbatched(_masked(chunk.due, rows)).astype(rows.dtype)
            return lax.dynamic_update_slice_in_dim(state, rows.view(state.dtype), chunk.start, axis)
        index = jnp.broadcast_to(
            jnp.where(chunk.due, chunk.indices[kind], -1), rows.shape[: axis + 1]
        )
        order = self.loop.order if kind == "target" and axis == 0 else "unknown"
        index, rows = flat_index(index, self.shape[: axis + 1]), lax.collapse(rows, 0, axis + 1)
        return _add_rows(self.loop.ctx, state[0], state[1], index, rows, order)

    def finish(self, state: Any) -> jax.Array:
        if self.port.kind == "edge":
            rows = lax.slice_in_dim(state, 0, self.shape[self.axis], axis=self.axis)
            return rows.view(self.port.like.dtype)
        return state if self.port.kind == "shared" else state[0].reshape(self.shape)

    def _unbatched(self, array: jax.Array) -> jax.Array:
        """Sums over the batch axes that share this result."""
        axes = tuple(i for i in range(self.axis) if self.shape[i] != array.shape[i])
        wide = array.astype(accumulator(array.dtype))
        return wide.sum(axes, wide.dtype, keepdims=True) if axes else wide


def _add_rows(
    ctx: Context,
    table: jax.Array,
    directory: jax.Array,
    index: jax.Array,
    rows: jax.Array,
    order: Sortedness,
) -> tuple[jax.Array, jax.Array]:
    """Adds `rows` into `table`, at a cost that does not depend on its size.

    Rows with the same index are first summed into the last of them, which `directory` finds: it is
    -1 between calls. So a hub takes one addition for each chunk, and no two additions race.
    """
    numbers = jnp.arange(index.size, dtype=np.int32)
    directory = scatter("max", directory, index, numbers)
    last = jnp.where(index < 0, -1, take(directory, index))
    groups = Grouping(ids=last, segments=index.size, order=order)
    (sums,) = ctx.run(total(groups, rows, dtype=table.dtype))
    index = jnp.where(last == numbers, index, -1 - numbers)
    table = scatter("sum", table, index, sums, unique_indices=True)
    return table, scatter("min", directory, index, jnp.full_like(index, -1), unique_indices=True)


def _rows(table: jax.Array, index: jax.Array) -> jax.Array:
    """`take` for an index that the batch may share."""
    batch = jnp.broadcast_shapes(table.shape[: index.ndim - 1], index.shape[:-1])
    return take(table, jnp.broadcast_to(index, (*batch, index.shape[-1])))


def _masked(keep: jax.Array, array: jax.Array) -> jax.Array:
    return jnp.where(expand(keep, array.ndim), array, jnp.zeros((), array.dtype))
