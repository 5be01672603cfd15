"""Cuts a kernel call into a part for each device, where XLA's own partitioner splits the program.

XLA partitions one operation at a time, so in a loop over chunks of edges it would exchange the
tables on every trip. But it sends nothing along a batch axis. So the parts become a batch, each
with its own copy of the tables, and `vmap` stands in for the mesh on which `Kernel.across` runs.

Unlike `shard_map`, this need not know how the arrays lie, which their types seldom show. Where the
edges turn out not to be sharded, a device runs several parts, and nothing is sent for that.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from jaxops._arrays import is_symbolic
from jaxops._dispatch.registry import BACKENDS
from jaxops._dispatch.splitting import named_axes, plan_for
from jaxops._kernels import Axes, Carry, Cumsum, Kernel, Matmul, Multilinear, Results, Run, Top

if TYPE_CHECKING:
    from jaxops._dispatch.context import Context

# A call is cut only if the copies of a table hold at most this many times as much as a row for each
# edge. Otherwise it runs whole and in one chunk, as plain JAX would.
_MOST_COPIED = 2


def compute(kernel: Kernel, ctx: "Context", mesh: AbstractMesh) -> Results:
    """Runs a call over `ctx.devices` on XLA. `mesh` is the one in the operands' types, or empty."""
    parts = _count_parts(kernel, ctx.devices) if _may_cut(kernel) else {}
    # Inside `shard_map`, JAX refuses collectives over an axis of `vmap`, so parts share no table.
    most = 0 if mesh.manual_axes else _MOST_COPIED * kernel.ids.size
    if not parts or (copied := _copied_rows(kernel, parts)) > most:
        return BACKENDS["xla"].compute(kernel, ctx)
    run: Run
    if isinstance(kernel, Matmul):
        # Its rule lays a batch end to end, so `vmap` must map the rule's own operations. That would
        # run both sides of every `cond`, which the forms for an unknown platform do not have.
        run = functools.partial(BACKENDS["xla"].compute, ctx=ctx.replace(devices=1, platform=None))
    elif copied:
        run = ctx.replace(in_parts=True).run
    else:  # the batch already has an entry for each device
        return BACKENDS["xla"].compute(kernel, ctx.replace(in_parts=True))

    edges, axes = kernel.ids.shape[-1], named_axes(kernel)
    kernel = _padded(kernel, -edges % parts.get("edges", 1))
    plan = plan_for(kernel, run, parts, {axis: (axis,) for axis in parts})
    operands, tree = jax.tree.flatten(kernel)

    def function(*own: jax.Array) -> Results:
        return plan.run(jax.tree.unflatten(tree, own))

    for axis, count in reversed(parts.items()):
        function = functools.partial(_mapped, function, axis, count, axes)
    results = function(*operands)
    if "edges" in axes[-1]:
        return [lax.slice_in_dim(result, 0, edges, axis=kernel.axis) for result in results]
    if kernel.SCATTERS or not mesh.auto_axes:
        return results
    return [_with_whole_axis(result, kernel.axis, mesh) for result in results]


def _may_cut(kernel: Kernel) -> bool:
    """Whether the call has fixed sizes, and may loop over chunks or scatter into spare rows."""
    sizes = list(map(math.prod, _shapes(kernel)))
    if is_symbolic(kernel.segments, *sizes) or 0 in sizes:
        return False
    if "sources" in kernel.operands() or isinstance(kernel, Matmul):
        return True
    if isinstance(kernel, Carry | Cumsum | Top) or "edges" not in kernel.splits():
        return False
    is_broadcast = isinstance(kernel, Multilinear) and kernel.rows_of(None) == "edges"
    return kernel.segments > 1 and not is_broadcast


def _count_parts(kernel: Kernel, devices: int) -> dict[str, int]:
    """Into how many parts to cut each axis: the batch as far as it divides, and then the edges."""
    parts: dict[str, int] = {}
    for i, size in enumerate(kernel.ids.shape[:-1]):
        parts[f"batch {i}"] = math.gcd(size, devices // math.prod(parts.values()))
    parts["edges"] = devices // math.prod(parts.values())
    return {axis: count for axis, count in parts.items() if count > 1}


def _copied_rows(kernel: Kernel, parts: dict[str, int]) -> float:
    """How many rows all copies of the largest table have, or 0 if no parts share a table."""
    rows = [0]
    if kernel.spans():  # a softmax has tables that are neither operands nor results
        rows.append(parts.get("edges", 0) * math.prod(kernel.ids.shape[:-1]) * kernel.segments)
    for shape, axes in zip(_shapes(kernel), named_axes(kernel), strict=True):
        copies = math.prod(count for axis, count in parts.items() if axis not in axes)
        rows.append(copies * math.prod(shape[: kernel.axis + 1]) if copies > 1 else 0)
    if isinstance(kernel, Matmul):  # a matrix counts as the rows, in and out, of as many values
        return max(rows) * math.prod(kernel.sides) / sum(kernel.sides)
    return max(rows)


def _shapes(kernel: Kernel) -> list[tuple[int, ...]]:
    return [a.shape for a in kernel.operands().values()] + [r.shape for r in kernel.results()]


def _padded(kernel: Kernel, extra: int) -> Kernel:
    """The call with that many more edges, which are padding."""

    def pad(array: jax.Array, value: int) -> jax.Array:
        widths = [(0, extra * (axis == kernel.axis), 0) for axis in range(array.ndim)]
        return lax.pad(array, jnp.array(value, array.dtype), widths)

    arrays = {n: a for n, a in kernel.operands().items() if "edges" in kernel.axes(n, a.ndim)}
    padded = kernel.rearranged(**{n: pad(a, -1 if n == "ids" else 0) for n, a in arrays.items()})
    if isinstance(padded, Multilinear) and "edges" in named_axes(kernel)[-1]:
        return padded.replace(shape=(*padded.ids.shape, *padded.shape[kernel.axis + 1 :]))
    return padded


def _mapped(
    function: Callable[..., Results],
    axis: str,
    count: int,
    axes: Sequence[Axes],
    *arrays: jax.Array,
) -> Results:
    """Maps `function` over `count` parts of that axis. `axes` names those of arrays and results."""
    places = [names.index(axis) if axis in names else None for names in axes]
    given, made = places[: len(arrays)], places[len(arrays) :]

    def cut(array: jax.Array, at: int | None) -> jax.Array:
        if at is None:  # XLA then gathers a sharded table here, and not where a loop reads it
            return lax.broadcast(array, (count,))
        shape = (*array.shape[:at], count, array.shape[at] // count, *array.shape[at + 1 :])
        return jnp.moveaxis(array.reshape(shape), at, 0)

    mapped = jax.vmap(lambda *own: list(function(*own)), out_axes=made, axis_name=axis)
    results = zip(mapped(*map(cut, arrays, given)), made, strict=True)
    return [part if at is None else lax.collapse(part, at, at + 2) for part, at in results]


def _with_whole_axis(table: jax.Array, axis: int, mesh: AbstractMesh) -> jax.Array:
    """Keeps XLA from sharding each step of `across` as the result is, and gathering it again."""
    spec = jax.P(*(None if i == axis else jax.P.UNCONSTRAINED for i in range(table.ndim)))
    with jax.sharding.use_abstract_mesh(mesh):
        return lax.with_sharding_constraint(table, spec)
