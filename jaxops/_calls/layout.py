"""Applies an op's body, which takes one row per id along axis 0, to a call of any layout."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxops._arrays import expand, keeping_64_bits, spoil, where
from jaxops._autodiff import vary_together
from jaxops._dispatch import Context
from jaxops._grouping import batches
from jaxops._kernels import Grouping
from jaxops._sharding import meshes
from jaxops._sharding.devices import is_partitioned
from jaxops._sharding.gradient_sharding import keep_sharding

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
        apply = _whole_batch if layout.per_row else _flattened

        def along_first(data: jax.Array) -> Any:
            return apply(
                on_one_entry, layout, kinds, groups.replace_keeping_order(ids=ids), data, *rest
            )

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
    out = f(groups.replace_keeping_order(ids=groups.ids.reshape(groups.ids.size)), *flat)
    return out.reshape(*shape, *out.shape[1:]) if layout.made == "rows" else out


def _whole_batch(
    f: Callable[..., Any], layout: Layout, kinds: list[type], groups: Grouping, *arrays: Any
) -> Any:
    """Runs a batch row by row, and spoils the results of rows that `jax.tree.map` has mixed."""
    if groups.order == "proved":
        return _row_by_row(f, layout, kinds, groups, *arrays)

    def by_rows() -> Any:
        is_wrong = batches.unusable_rows(groups.ids, layout.per_row)
        return _row_by_row(f, layout, kinds, groups, *arrays, is_wrong=is_wrong)

    def by_ids() -> Any:
        ids = batches.renumbered(groups.ids, layout.per_row)
        return _flattened(f, layout, kinds, groups.replace_keeping_order(ids=ids), *arrays)

    # One CPU device loses nothing by going by the ids, which is right for a transposed batch too.
    # Lowering makes both choices. Only a square batch pays for tracing the two forms.
    is_alone = jax.default_backend() == "cpu" and meshes.device_count([groups.ids, arrays[0]]) == 1
    if not (is_alone and batches.may_be_transposed(groups.ids.shape)):
        return by_rows()
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(is_partitioned(), by_rows, by_ids), default=by_rows
    )


def _row_by_row(
    f: Callable[..., Any],
    layout: Layout,
    kinds: list[type],
    groups: Grouping,
    *arrays: Any,
    is_wrong: jax.Array | None = None,
) -> Any:
    """Maps `f` over the rows of a batch, each with `per_row` segments of its own.

    The kernels then see a batch axis, along which devices need exchange nothing. Rows with one
    segment each are a rectangle, which XLA reduces with no scatter.
    """
    (batch, tokens), count, (data, *rest) = groups.ids.shape, layout.per_row, arrays
    if groups.order == "proved":  # so no row has moved, and padding is -1
        ids = groups.ids - jnp.arange(batch, dtype=np.int32)[:, None] * jnp.int32(count)
    else:
        ids = where(groups.real(), jax.lax.rem(groups.ids, jnp.int32(count)), -1)
    if layout.given in ("segments", "slots"):
        data = data.reshape(batch, count, *data.shape[1:])
    axes = [None if layout.given == "nodes" else 0, *(0 if k is PerRow else None for k in kinds)]
    out = jax.vmap(f, (0, *axes))(
        groups.replace_keeping_order(ids=ids, segments=count), data, *rest
    )
    if layout.numbers_rows:
        (*others, rows), tree = jax.tree.flatten(out)
        starts = expand(jnp.arange(batch, dtype=np.int32) * jnp.int32(tokens), rows.ndim)
        out = jax.tree.unflatten(tree, [*others, where(rows < 0, -1, rows + starts)])
    if is_wrong is not None:
        out = jax.tree.map(lambda array: spoil(array, is_wrong), out)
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
