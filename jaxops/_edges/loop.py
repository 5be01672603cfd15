"""`Loop`: one run of an `EdgeFunction` over all edges, and the steps that compute it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import accumulator, flat_index, is_symbolic
from jaxops._backends import cpu
from jaxops._backends.indexing import loop_carry_dtype, scatter, take
from jaxops._dispatch import Context, registry
from jaxops._edges.function import EdgeFunction, Port
from jaxops._kernels import Grouping, Results, Sortedness, broadcast, total

Shape = tuple[int, ...]

# How many values a chunk's widest array has: a cache's worth on a CPU, a full launch elsewhere.
_CPU_VALUES = 2**18
_ACCELERATOR_VALUES = 2**22
# Each chunk adds to the gradient of every parameter. With fewer edges that cost would dominate.
_SHORTEST = 1024


class Loop(NamedTuple):
    """The static part of a loop. Its operands are the sources, the targets, and then the inputs.

    All operands and results begin with the same number of batch axes, which only `vmap` adds. An
    array has size 1 on those that share it.
    """

    ctx: Context
    function: EdgeFunction
    shapes: tuple[Shape, ...]  # of the results
    order: Sortedness  # of the targets
    blocks: int | None  # the most in a chunk, or `None` to suit the platform
    idle_axes: frozenset[Any]  # the mesh axes that are known not to split the edges

    def batch(self, operands: Sequence[Any]) -> Shape:
        axis = operands[0].ndim - 1
        shapes = (*self.shapes, *(array.shape for array in operands))
        return jnp.broadcast_shapes(*(shape[:axis] for shape in shapes))

    def chunk_length(self, edges: int, entries: int) -> int:
        """Chunks are whole blocks, and about equal, so that none is mostly padding."""
        function, most = self.function, self.blocks if self.function.can_vmap else 1
        if most is None:
            values = _CPU_VALUES if self.ctx.on_cpu else _ACCELERATOR_VALUES
            rows = function.block * (1 if is_symbolic(entries) else entries)
            most = max(round(max(values / function.width, _SHORTEST) / rows), 1)
        if is_symbolic(edges):
            return most * function.block
        blocks = math.ceil(edges / function.block)
        return math.ceil(blocks / math.ceil(blocks / most)) * function.block


def compute(
    loop: Loop,
    types: Sequence[Any],
    call: Callable[..., Results],
    on_each_device: Callable[[Any], Any],
    operands: Results,
) -> Results:
    """Runs the loop, with `call` for its function. Sums are left in float32 if they are narrower.

    `loop` and the operands' `types` are those of one device. `on_each_device` decorates the parts
    of the loop that come before and after `call`.
    """
    ports, axis, edges = loop.function.inputs, types[0].ndim - 1, types[0].shape[-1]
    is_empty = edges == 0 or 0 in (batch := loop.batch(types))
    length = 0 if is_empty else loop.chunk_length(edges, math.prod(batch))
    pairs = zip(loop.function.outputs, loop.shapes, strict=True)
    outputs = [_Output(loop, port, shape, length, axis) for port, shape in pairs]
    kinds = ["edge", "edge", *(port.kind for port in ports)]

    def hold(kind: str, array: jax.Array) -> jax.Array:
        if kind == "edge":
            widths = [(0, 0, 0)] * array.ndim
            widths[axis] = (0, jax.core.max_dim(edges, length) - edges, 0)
            array = lax.pad(array, np.zeros((), array.dtype), widths)
        return array if kind == "shared" else array.view(loop_carry_dtype(array.dtype))

    def read(held: Results, end: jax.Array) -> tuple[Any, Results]:
        # The first chunk is the one that is not full. Its surplus edges count as padding here, and
        # the next chunk computes them.
        start = jnp.maximum(end - length, 0)
        sources, targets, real, *arrays = (
            lax.dynamic_slice_in_dim(array, start, length, axis) if kind == "edge" else array
            for kind, array in zip(kinds, held, strict=True)
        )
        real &= start + lax.broadcasted_iota(np.int32, real.shape, axis) < end
        indices = {"source": jnp.where(real, sources, -1), "target": jnp.where(real, targets, -1)}
        if loop.ctx.on_cpu:  # which would compute these anew for every value of a row
            real, indices = lax.optimization_barrier((real, indices))
        rows = [
            (_rows(loop.ctx, array, indices[kind]) if kind in indices else array).view(like.dtype)
            for (kind, like), array in zip(ports[1:], arrays, strict=True)
        ]
        return indices | {"edge": start}, [real, *rows]

    def add(end: jax.Array, states: list[Any], results: Results, places: Any) -> Any:
        triples = zip(outputs, states, results, strict=True)
        return end + length, [output.add(state, rows, places) for output, state, rows in triples]

    def step(carry: Any, _: object) -> tuple[Any, None]:
        places, rows = on_each_device(read)(held, carry[0])
        return on_each_device(add)(*carry, call(*rows), places), None

    def begin(_: jax.Array) -> tuple[jax.Array, list[Any]]:
        return jnp.int32(edges - (steps - 1) * length), [output.start() for output in outputs]

    steps = 0 if is_empty else -(-edges // length)
    carry = on_each_device(begin)(operands[0])
    if steps != 0:
        held = on_each_device(lambda arrays: list(map(hold, kinds, arrays)))(operands)
        trips = jnp.zeros(steps, bool)  # scan's `length` cannot be symbolic
        carry, _ = step(carry, None) if steps == 1 else lax.scan(step, carry, trips)
    return on_each_device(lambda states: list(map(_Output.finish, outputs, states)))(carry[1])


class _Output(NamedTuple):
    """How one result is put together from chunks of `length` edges."""

    loop: Loop
    port: Port
    shape: Shape
    length: int
    axis: int  # the number of batch axes

    def start(self) -> Any:
        dtype, axis = self.port.like.dtype, self.axis
        if self.port.kind == "shared":
            return jnp.zeros(self.shape, accumulator(dtype))
        before, rows, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        if self.port.kind == "edge":
            rows = jax.core.max_dim(rows, self.length)
            return jnp.zeros((*before, rows, *after), loop_carry_dtype(dtype))
        table = jnp.zeros((math.prod(before) * rows, *after), accumulator(dtype))
        return [table, jnp.full(table.shape[0], -1, np.int32)]

    def add(self, state: Any, rows: jax.Array, places: dict[str, jax.Array]) -> Any:
        kind, axis = self.port.kind, self.axis
        if kind == "shared":
            return state + rows.astype(state.dtype)
        if kind == "edge":
            bits = rows.view(state.dtype)
            return lax.dynamic_update_slice_in_dim(state, bits, places[kind], axis)
        index = jnp.broadcast_to(places[kind], rows.shape[: axis + 1])
        order = self.loop.order if kind == "target" and axis == 0 else "unknown"
        index, rows = flat_index(index, self.shape[: axis + 1]), lax.collapse(rows, 0, axis + 1)
        return list(_add_rows(self.loop.ctx, order, *state, index, rows))

    def finish(self, state: Any) -> jax.Array:
        if self.port.kind == "edge":
            rows = lax.slice_in_dim(state, 0, self.shape[self.axis], axis=self.axis)
            return rows.view(self.port.like.dtype)
        return state if self.port.kind == "shared" else state[0].reshape(self.shape)


def _add_rows(ctx: Context, order: Sortedness, *arrays: jax.Array) -> Results:
    """Adds rows into a table in place, at a cost that does not depend on the table's size.

    Rows with the same index are summed first. So a hub takes one addition for each chunk, which
    keeps it accurate, and no two additions race. An index of -1 adds nothing. The directory has an
    entry for each row of the table, which is -1 between calls.
    """
    table, directory, index, rows = arrays
    groups = Grouping(ids=index, segments=index.size, order=order)
    if not jnp.issubdtype(table.dtype, jnp.inexact):  # these sums are exact in any order
        return scatter("sum", table, index, rows), directory
    if ctx.devices == 1 and registry.choose(total(groups, rows), ctx) is cpu.CPU:
        return cpu.add_rows(table, directory, index, rows.astype(table.dtype))
    numbers = jnp.arange(index.size, dtype=np.int32)
    directory = scatter("max", directory, index, numbers)
    last = jnp.where(index < 0, -1, take(directory, index))
    (sums,) = ctx.run(total(groups.replace_keeping_order(ids=last), rows, dtype=table.dtype))
    index = jnp.where(last == numbers, index, -1 - numbers)
    table = scatter("sum", table, index, sums, unique_indices=True)
    return table, scatter("min", directory, index, jnp.full_like(index, -1), unique_indices=True)


def _rows(ctx: Context, table: jax.Array, index: jax.Array) -> jax.Array:
    """Each edge's row, for an index that the batch may share. That of padding is arbitrary."""
    batch = jnp.broadcast_shapes(table.shape[: index.ndim - 1], index.shape[:-1])
    index = jnp.broadcast_to(index, (*batch, index.shape[-1]))
    if not ctx.on_cpu:
        return take(table, index)
    # A gather that XLA's CPU back end fuses with its reader takes several times as long.
    if (
        ctx.devices == 1
        and ctx.implementation != "xla"
        and jnp.issubdtype(table.dtype, jnp.floating)
    ):
        groups = Grouping(ids=index, segments=table.shape[len(batch)])
        return ctx.run(broadcast(groups, table, "unwanted"))[0]
    return lax.optimization_barrier(take(table, index))
