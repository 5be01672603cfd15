"""Walks over the edges of a call, a chunk at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import expand, in_range, is_symbolic
from jaxops._backends.indexing import loop_carry_dtype, positions, take
from jaxops._backends.xla import tuning
from jaxops._dispatch import Context
from jaxops._kernels import EdgeContraction

# Gives a row for each edge of a chunk, from the chunk and its edges' numbers.
Rows = Callable[[EdgeContraction, jax.Array], jax.Array]
State = TypeVar("State")


class Edges:
    """The edges of a call."""

    def __init__(self, k: EdgeContraction, ctx: Context) -> None:
        self.whole, self.ctx, self.axis = k, ctx, k.axis
        self.count, self.width = k.ids.shape[-1], math.prod(k.features)

    def fold(
        self,
        step: Callable[[State, EdgeContraction, jax.Array], State],
        state: State,
        least: int = 0,
    ) -> State:
        """Folds `step(state, chunk, its edges' numbers)`.

        A chunk has at least `least` edges. In it, the index that `onto` names is out of range for
        padding.
        """
        k, edges = self.whole, self.count
        width = math.prod(k.ids.shape[: self.axis]) * self.width
        # Only gathered rows need chunks. XLA's GPU back end fuses a gather into its reader, but it
        # would store a winner mask that several kernels read.
        is_fused = self.ctx.platform == "cuda" and not (least or k.has_winner_mask)
        would_send = self.ctx.devices > 1 and not self.ctx.in_parts  # the tables, on every trip
        if k.sources is None or is_fused or would_send:
            length, steps = edges, 1
        elif is_symbolic(edges, width, least):
            steps = tuning.SYMBOLIC_CHUNKS
            length = jax.core.min_dim(-(-edges // steps), edges)
        else:
            budget = tuning.CPU_CHUNK if self.ctx.on_cpu else tuning.ACCELERATOR_CHUNK
            length = max(budget * self.ctx.devices // max(width, 1), least, 1)
            steps = -(-edges // length)
        if steps <= 1:
            return step(state, k if k.sources is None else masked(k), positions(k.ids))

        def next_chunk(state: State, i: jax.Array) -> tuple[State, None]:
            # The last chunk is moved back to fit, and the edges it then repeats become padding.
            first_live = i * jnp.asarray(length, np.int32)
            start = jnp.minimum(first_live, jnp.asarray(edges - length, np.int32))
            arrays = {name: a for name, a in k.operands().items() if k.rows_of(name) == "edges"}
            cut = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length, k.axis), arrays)
            chunk, place = k.replace_keeping_order(**cut), start + positions(cut["ids"])
            return step(state, masked(chunk, place >= first_live), place), None

        return lax.scan(next_chunk, state, jnp.arange(steps, dtype=np.int32))[0]

    def map(self, like: jax.ShapeDtypeStruct, rows: Rows) -> jax.Array:
        """Returns `rows` for every edge, and 0 for padding."""

        def step(state: Any, chunk: EdgeContraction, place: jax.Array) -> Any:
            (out, start), length = state, jnp.int32(place.shape[-1])
            new = rows(chunk, place).astype(like.dtype).view(out.dtype)
            real = expand(in_range(chunk.ids, chunk.segments), out.ndim)
            if place.shape[-1] == self.count:
                return jnp.where(real, new, out), start
            # Reading `start` from `place` would take a collective where the batch is sharded.
            start = jnp.minimum(start, jnp.int32(self.count) - length)
            kept = lax.dynamic_slice_in_dim(out, start, place.shape[-1], chunk.axis)
            new = jnp.where(real, new, kept)
            return lax.dynamic_update_slice_in_dim(out, new, start, chunk.axis), start + length

        if like.size == 0:
            return jnp.zeros(like.shape, like.dtype)
        out = jnp.zeros(
            like.shape, like.dtype if self.whole.sources is None else loop_carry_dtype(like.dtype)
        )
        return self.fold(step, (out, jnp.int32(0)))[0].view(like.dtype)


def masked(k: EdgeContraction, is_live: jax.Array | bool = True) -> EdgeContraction:
    """Sets the index that `onto` names to -1 for padding, and for edges that are not live."""
    return k.replace_keeping_order(
        **{onto(k): jnp.where(k.real() & is_live, getattr(k, onto(k)), -1)}
    )


def onto(k: EdgeContraction) -> Literal["ids", "sources"]:
    """The index that says to which row of the result an edge goes."""
    return "sources" if k.onto_table and k.output == "x" else "ids"


def terms(k: EdgeContraction, numbers: jax.Array) -> jax.Array:
    """For each edge, the product of the factors that are present, times the winner mask."""
    product = _product(k, k.x, k.y, k.weights)
    return jnp.where(winner_mask(k, numbers), product, 0) if k.has_winner_mask else product


def winner_mask(k: EdgeContraction, numbers: jax.Array) -> jax.Array:
    if k.winner_edge is not None:
        return take(k.winner_edge, k.ids) == expand(numbers, k.winner_edge.ndim)
    key = _product(k, k.winner_x, None, k.winner_weights)
    return (key == _product(k, None, k.winner_value, None)) | (key != key)


def _product(
    k: EdgeContraction, x: jax.Array | None, y: jax.Array | None, weights: jax.Array | None
) -> jax.Array:
    pairs = ((x, k.sources), (y, k.ids), (weights, None))
    rows = [a if index is None else take(a, index) for a, index in pairs if a is not None]
    return functools.reduce(jnp.multiply, (expand(a, rows[0].ndim).astype(k.wide) for a in rows))
