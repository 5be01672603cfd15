"""Cuts a kernel call into a part for each device, where XLA's own partitioner splits the program.

XLA partitions one operation at a time, so in a loop over chunks of edges it would exchange the
tables on every trip. But it sends nothing along a batch axis. So the parts become a batch, each
with its own copy of the tables, and `vmap` stands in for the mesh in their collectives.

Unlike `shard_map`, this need not know how the arrays lie, which their types seldom show. Where the
edges turn out not to be sharded, a device runs several parts, and nothing is sent for that.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from jaxops._arrays import is_symbolic
from jaxops._kernels import (
    Axes,
    Carry,
    Cumsum,
    Kernel,
    Matmul,
    Multilinear,
    Results,
    Run,
    Top,
    Variance,
)
from jaxops._options import Options
from jaxops._sharding.splitting import named_axes, plan_for

Rule = Callable[..., Results]


def compute(kernel: Kernel, ctx: Options, mesh: AbstractMesh, xla: Rule, bind: Rule) -> Results:
    """Runs a call over `ctx.devices` by the rule `xla`, or by `bind` under `vmap`.

    `mesh` is the one in the operands' types, or empty.
    """
    if not _may_cut(kernel):
        return xla(kernel, ctx)
    parts = _count_parts(kernel, ctx.devices)
    copied = _copied_rows(kernel, parts)
    # Inside `shard_map`, JAX refuses collectives over an axis of `vmap`, so parts share no table.
    if copied > (0 if mesh.manual_axes else _most_copied_rows(kernel, ctx.devices)):
        return _uncut(kernel, ctx, mesh, xla)
    run: Run
    if isinstance(kernel, Matmul):
        # Its rule lays a batch end to end, so `vmap` must map the rule's own operations. That would
        # run both sides of every `cond`, which the forms for an unknown platform do not have.
        run = functools.partial(xla, ctx=ctx.replace(devices=1, platform=None))
    elif copied:
        run = functools.partial(bind, ctx.replace(in_parts=True))
    else:  # the batch already has an entry for each device
        return xla(kernel, ctx.replace(in_parts=True))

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
    return results if kernel.CAN_REDUCE_SCATTER else _with_whole_axis(results, kernel.axis, mesh)


def _uncut(kernel: Kernel, ctx: Options, mesh: AbstractMesh, xla: Rule) -> Results:
    """XLA gathers any table that has fewer rows than there are edges. This makes it do so once."""
    small = {
        name: table
        for name, table in kernel.operands().items()
        if kernel.axes(name, table.ndim)[kernel.axis] != "edges"
        and name != "matrices"
        and table.shape[kernel.axis] <= kernel.ids.shape[-1]
    }
    gathered = dict(zip(small, _with_whole_axis([*small.values()], kernel.axis, mesh), strict=True))
    results = xla(kernel.replace(**gathered), ctx)
    has_steps = isinstance(kernel, Variance) and kernel.segments <= kernel.ids.shape[-1]
    return _with_whole_axis(results, kernel.axis, mesh) if has_steps else results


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


def _copied_rows(kernel: Kernel, parts: dict[str, int]) -> int:
    """How many rows all copies of the largest table have, or 0 if no parts share a table."""
    rows = [0]
    if "edges" in parts and kernel.spans():  # a softmax's tables are neither operands nor results
        rows.append(parts["edges"] * math.prod(kernel.ids.shape[:-1]) * kernel.segments)
    for shape, axes in zip(_shapes(kernel), named_axes(kernel), strict=True):
        copies = math.prod(count for axis, count in parts.items() if axis not in axes)
        rows.append(copies * math.prod(shape[: kernel.axis + 1]) if copies > 1 else 0)
    return max(rows)


def _most_copied_rows(kernel: Kernel, devices: int) -> float:
    """Beyond this a call holds less if it runs whole and in one chunk, as plain JAX would."""
    if isinstance(kernel, Matmul):  # whose sort by segment would bring every row to every device
        return devices * kernel.ids.size * sum(kernel.sides) / math.prod(kernel.sides)
    return 2 * kernel.ids.size  # a whole call holds about two gathered rows for each edge


def _shapes(kernel: Kernel) -> list[tuple[int, ...]]:
    return [a.shape for a in kernel.operands().values()] + [r.shape for r in kernel.results()]


def _padded(kernel: Kernel, extra: int) -> Kernel:
    """The call with that many more edges, which are padding."""

    def pad(array: jax.Array, value: int) -> jax.Array:
        widths = [(0, extra * (axis == kernel.axis), 0) for axis in range(array.ndim)]
        return lax.pad(array, jnp.array(value, array.dtype), widths)

    arrays = {n: a for n, a in kernel.operands().items() if "edges" in kernel.axes(n, a.ndim)}
    padded = kernel.replace_keeping_order(
        **{n: pad(a, -1 if n == "ids" else 0) for n, a in arrays.items()}
    )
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


def _with_whole_axis(tables: Results, axis: int, mesh: AbstractMesh) -> Results:
    """Asks XLA not to shard that axis. For results, that holds for the steps before them too."""
    if not mesh.auto_axes:
        return tables
    specs = [
        jax.P(*(None if i == axis else jax.P.UNCONSTRAINED for i in range(table.ndim)))
        for table in tables
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        return lax.with_sharding_constraint(list(tables), specs)
