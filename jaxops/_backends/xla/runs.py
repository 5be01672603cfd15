"""Scans, shifts and reduces runs. With no floating-point scatter, a GPU repeats their bits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import Combiner, expand, identity, in_range, spoil, where
from jaxops._backends.indexing import PAIR, positions, scatter, take
from jaxops._backends.xla import tuning
from jaxops._backends.xla.scans import Keyed, scan_runs
from jaxops._dispatch import Context
from jaxops._kernels import Carry, Cumsum, Results, Shift, compose


def along_runs(k: Cumsum | Carry | Shift, ctx: Context) -> Results:
    """Scans the rows where they stand if their ids are sorted, and otherwise in order of id."""
    is_one_run, can_branch = k.segments == 1, ctx.on_cpu and ctx.devices == 1
    if k.x.size == 0:
        return [k.x]
    if is_one_run and isinstance(k, Cumsum) and not ctx.on_cpu:  # where `lax.cumsum` is slow
        # Without the barrier, XLA's GPU back end (as of JAX 0.12) repeats the scan for each reader.
        return [_real(k, lax.optimization_barrier(lax.cumsum(_real(k, k.x), k.axis, k.reverse)))]

    def sorted_first() -> jax.Array:
        ids, order = sort_by_index(k.ids, k.segments, ctx)
        rows = {name: take(array, order) for name, array in k.operands().items() if name != "ids"}
        ordered = k.replace(ids=ids, **rows)
        out = ordered.by_slices() if isinstance(ordered, Shift) else _scanned(ordered, ctx)[0]
        return take(out, scatter("max", jnp.zeros_like(order), order, positions(order)))

    if not (k.in_order or is_one_run) or (isinstance(k, Shift) and k.count > tuning.MOST_SCANS):
        return [sorted_first()]
    out, is_late = _scanned(k, ctx)
    if is_one_run or k.order == "proved":
        return [out]
    if can_branch:  # elsewhere that would wait for the host or other devices, or compile a sort
        return [lax.cond(is_late.any(), sorted_first, lambda: out)]
    return [spoil(out, is_late)]


def combine_in_order(
    op: Combiner, index: jax.Array, size: int, rows: jax.Array, ctx: Context
) -> jax.Array:
    """A table of `size` rows for each batch entry, read off the end of each run."""
    index, order = sort_by_index(index, size, ctx)
    _, scanned = scan_runs(PAIR[op], (index, take(rows, order)), ctx)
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


def _real(k: Cumsum | Carry | Shift, rows: jax.Array) -> jax.Array:
    return jnp.where(k.real(rows.ndim), rows, np.zeros((), rows.dtype))


def _scanned(k: Cumsum | Carry | Shift, ctx: Context) -> tuple[jax.Array, jax.Array]:
    """The kernel's result for sorted ids. It is wrong only for the rows marked as out of order."""

    def directed(array: jax.Array) -> jax.Array:
        return jnp.flip(array, k.axis) if k.reverse else array

    rising = jnp.int32(k.segments) - 1 - k.ids if k.reverse else k.ids
    keys, x = directed(jnp.where(k.real(), rising, -1)), directed(k.x)
    if isinstance(k, Cumsum):
        highest, out = scan_runs(lax.add, (keys, x), ctx)
    elif isinstance(k, Shift):
        highest, out = _shifted(keys, x, k.count, ctx)
    else:
        steps = x, directed(k.weights)
        highest, (before, _) = scan_runs(compose, (keys, steps), ctx, inclusive=False)
        out = jnp.where(expand(highest == keys, x.ndim), before, np.zeros((), x.dtype))
    return _real(k, directed(out)), directed((keys >= 0) & (keys < highest))


def _shifted(keys: jax.Array, x: jax.Array, count: int, ctx: Context) -> Keyed:
    """Each scan moves the rows one place on within their runs, and over any padding."""

    def once(_: jax.Array, keyed: Keyed) -> Keyed:
        highest, before = scan_runs(lambda _, later: later, (keys, keyed[1]), ctx, inclusive=False)
        return highest, where(expand(highest == keys, x.ndim), before, 0)

    # A scan interleaves rows by adding zeros, which would change -0.0.
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    bits = x.view(f"uint{jnp.finfo(x.dtype).bits}") if is_float else x
    highest, bits = lax.fori_loop(0, count, once, (keys, bits))
    return highest, bits.view(x.dtype)
