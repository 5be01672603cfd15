"""Runs a call that touches few rows of a large table on just those rows.

A back end may have to convert a table to another dtype, or copy it for each entry of a batch. That
would cost far more than the few edges do.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import accumulator, expand, in_range, is_symbolic
from jaxops._backends import ffi
from jaxops._backends.indexing import positions, scatter, take
from jaxops._dispatch import Context, Rule
from jaxops._kernels import EdgeContraction, Kernel, Matmul, Reduction, Results, Run

# Whether the back end would copy this table of the call.
Copies = Callable[[Any, jax.Array, Context], bool]


def on_used_rows(copies: Copies) -> Callable[[Rule], Rule]:
    """Decorates a back end's rule, so that it is given a smaller call where that saves a copy."""

    def decorate(rule: Rule) -> Rule:
        def wrapped(kernel: Kernel, ctx: Context) -> Results:
            return _shrunk(kernel, ctx, wrapped, copies) or rule(kernel, ctx)

        return wrapped

    return decorate


def _shrunk(kernel: Kernel, ctx: Context, rule: Rule, copies: Copies) -> Results | None:
    def run(small: Kernel) -> Results:
        return rule(small, ctx)

    k = kernel.terms() if isinstance(kernel, Reduction) else kernel
    if not isinstance(k, EdgeContraction | Matmul):
        return None
    for name in ("sources", "ids"):
        tables, writes = k.tables(name), k is kernel and k.writes_by(name)
        if not (tables or writes):
            continue
        shape = k.table_rows(name)
        rows, edges = math.prod(shape), k.ids.size
        if writes and k.shape[: k.axis + 1] != shape:
            return [_summed_over_batch(k, run, shape)]
        if is_symbolic(rows, edges) or not 0 < 2 * edges <= rows:
            continue
        rounds = writes and accumulator(k.dtype) != k.dtype
        if not (rounds or any(copies(k, table, ctx) for table in tables.values())):
            continue
        if writes and shape[:-1] != k.ids.shape[:-1]:
            assert isinstance(k, EdgeContraction)
            return [run(ffi.unbatched(k))[0].reshape(k.shape)]
        return _gathered(kernel, run, name, tables, shape, writes)
    return None


def _gathered(
    k: Any, run: Run, name: str, tables: dict[str, jax.Array], shape: tuple[int, ...], writes: bool
) -> Results:
    """Gives each edge a row of its own. Edges that add into one row all use that of the last."""
    index = getattr(k, name)
    edges, numbers = index.shape[-1], positions(index)
    small: dict[str, Any] = {table: take(array, index) for table, array in tables.items()}
    small |= {"segments": edges} if name == "ids" else {}
    if writes:
        last = scatter("max", jnp.full(shape, -1, np.int32), index, numbers)
        numbers, small["shape"] = take(last, index), (*index.shape, *k.shape[index.ndim :])
    results = run(
        k.replace_keeping_order(
            **small, **{name: jnp.where(in_range(index, shape[-1]), numbers, -1)}
        )
    )
    if not writes:
        return results
    return [jnp.where(expand(last >= 0, len(k.shape)), take(results[0], last), 0)]


def _summed_over_batch(k: Any, run: Run, shape: tuple[int, ...]) -> jax.Array:
    """A result that the batch shares, while another table of its index is not shared."""
    (sums,) = run(k.replace(shape=shape + k.shape[len(shape) :], dtype=k.wide))
    shared = tuple(axis for axis in range(k.axis) if k.shape[axis] != shape[axis])
    return sums.sum(shared, sums.dtype, keepdims=True).astype(k.dtype)


def xla_converts(_: Kernel, table: jax.Array, ctx: Context) -> bool:
    """XLA's CPU back end converts a whole table of narrow floats before a loop gathers from it."""
    return ctx.on_cpu and accumulator(table.dtype) != table.dtype
