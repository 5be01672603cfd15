"""Applies an op's body, which takes one row per id along axis 0, to a call of any layout."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxops._arrays import expand, keeping_64_bits, where
from jaxops._autodiff import vary_together
from jaxops._dispatch import Context, keep_sharding
from jaxops._kernels import Grouping
from jaxops._segment import meshes

# What the data, then the result, has an entry for. "slots" are two axes, segments and places in
# them. A "stack" of segments has a new first axis.
Shapes = Literal[
    "rows->segments",
    "rows->rows",
    "rows->slots",
    "rows->stack",
    "segments->rows",
    "slots->rows",
    "nodes->segments",
]


class PerRow(NamedTuple):
    """An array that begins with the axes of the ids. The body gets those as one."""

    array: Any


class Table(NamedTuple):
    """An array whose rows an index reads. Its gradient is sharded as it is."""

    array: Any


class Layout(NamedTuple):
    """The arguments of `Call.apply` that say how a call's arrays are laid out."""

    axis: int
    shapes: Shapes
    contracts: bool
    numbers_rows: bool
    per_row: int

    @property
    def given(self) -> str:
        return self.shapes.split("->")[0]

    @property
    def made(self) -> str:
        return self.shapes.split("->")[1]


@jax.jit(static_argnums=(0, 1, 2, 3))
def apply(
    ctx: Context,
    body: Callable[..., Any],
    static: tuple[tuple[str, object], ...],
    layout: Layout,
    data: jax.Array,
    groups: Grouping,
    *arrays: Any,
) -> Any:
    axis, kinds = layout.axis, list(map(type, arrays))
    operands = (data, groups.ids, *(a.array if type(a) in (PerRow, Table) else a for a in arrays))

    def on_one_entry(groups: Grouping, rows: jax.Array, *rest: Any) -> Any:
        return body(ctx, rows, groups, *rest, **dict(static))

    def along_axis(*operands: jax.Array | None) -> Any:
        data, ids, *rest = vary_together(*operands)
        rest = [keep_sharding(a) if k is Table else a for a, k in zip(rest, kinds, strict=True)]
        if layout.given == "rows":
            after = data.shape[axis + ids.ndim :]
            data = jnp.broadcast_to(data, (*data.shape[:axis], *ids.shape, *after))
        else:
            data = keep_sharding(data)
        apply = _row_by_row if layout.per_row else _flattened

        def along_first(data: jax.Array) -> Any:
            return apply(on_one_entry, layout, kinds, groups.rearranged(ids=ids), data, *rest)

        out = functools.reduce(lambda f, _: jax.vmap(f), range(axis), along_first)(data)
        return jnp.moveaxis(out, axis, 0) if layout.made == "stack" else out

    with keeping_64_bits(operands):
        if meshes.unreduced_axes(ctx.out_sharding):
            labelled = data.shape[axis : axis + groups.ids.ndim]
            has_rows = layout.given == "rows" and labelled == groups.ids.shape
            row_axes = [axis if has_rows else None, 0]
            row_axes += [0 if type(a) is PerRow and a.array is not None else None for a in arrays]
            return meshes.partial_sums(ctx.op, along_axis, operands, row_axes, ctx.out_sharding)
        default_spec = functools.partial(_default_spec, layout, *operands)
        return meshes.on_mesh(ctx.op, along_axis, operands, ctx.out_sharding, default_spec)


def _flattened(
    f: Callable[..., Any], layout: Layout, kinds: list[type], groups: Grouping, *arrays: Any
) -> Any:
    """Calls `f` with the axes of the ids joined into one."""
    shape = groups.ids.shape
    are_rows = [layout.given == "rows", *(kind is PerRow for kind in kinds)]
    flat = [
        jax.lax.collapse(array, 0, len(shape)) if is_rows and array is not None else array
        for array, is_rows in zip(arrays, are_rows, strict=True)
    ]
    out = f(groups.rearranged(ids=groups.ids.reshape(groups.ids.size)), *flat)
    return out.reshape(*shape, *out.shape[1:]) if layout.made == "rows" else out


def _row_by_row(
    f: Callable[..., Any], layout: Layout, kinds: list[type], groups: Grouping, *arrays: Any
) -> Any:
    """Maps `f` over the rows of a batch, each with `per_row` segments of its own.

    The kernels then see a batch axis, along which devices need exchange nothing.
    """
    (batch, tokens), count, (data, *rest) = groups.ids.shape, layout.per_row, arrays
    ids = where(groups.real(), jax.lax.rem(groups.ids, np.int32(count)), -1)
    if layout.given in ("segments", "slots"):
        data = data.reshape(batch, count, *data.shape[1:])
    axes = [None if layout.given == "nodes" else 0, *(0 if k is PerRow else None for k in kinds)]
    out = jax.vmap(f, (0, *axes))(groups.rearranged(ids=ids, segments=count), data, *rest)
    if layout.numbers_rows:
        (*others, rows), tree = jax.tree.flatten(out)
        starts = expand(jnp.arange(batch, dtype=np.int32) * tokens, rows.ndim)
        out = jax.tree.unflatten(tree, [*others, where(rows < 0, -1, rows + starts)])
    if layout.made == "stack":
        return jax.lax.collapse(jnp.moveaxis(out, 0, 1), 1, 3)
    return out if layout.made == "rows" else jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), out)


def _default_spec(layout: Layout, data: jax.Array, ids: jax.Array, *rest: Any) -> PartitionSpec:
    """Segments are replicated, rows lie as they came, and other axes keep their sharding."""
    spec = meshes.partitions(data)[: data.ndim - layout.contracts]
    if layout.shapes == "rows->rows":  # and a product's columns lie as its matrices' do
        columns = meshes.partitions(rest[0])[-1:] if layout.contracts else ()
        return PartitionSpec(*spec, *meshes.unless_in(spec, columns))
    labelled = {"rows": ids.ndim, "slots": 2}.get(layout.given, 1)
    before, behind = spec[: layout.axis], spec[layout.axis + labelled :]
    middle = (
        meshes.partitions(ids)
        if layout.made == "rows"
        else (None,) * (1 + (layout.made == "slots"))
    )
    stack = [None] * (layout.made == "stack")
    return PartitionSpec(*stack, *before, *meshes.unless_in(before + behind, middle), *behind)
