"""Checks a public call, and applies the op's body to one row per id, along axis 0, in a `jit`."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._arguments import as_int, check_fits, concrete, fits_jax, read_array
from jaxops._arrays import is_symbolic, keeping_64_bits
from jaxops._autodiff import vary_together
from jaxops._dispatch import Context, Sharding
from jaxops._kernels import Grouping, Sortedness
from jaxops._segment import meshes
from jaxops._segment.indices import as_slots
from jaxops._segment.segments import Segments, as_segments

Ids = ArrayLike | Segments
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
_Result = TypeVar("_Result")


class Call(NamedTuple):
    """A public call's checked arguments. Its ids still have the caller's shape."""

    ctx: Context
    data: Any
    groups: Grouping
    axis: int

    @property
    def dtype(self) -> np.dtype:
        """The data's dtype once JAX holds it."""
        return jax.typeof(self.data).dtype

    @property
    def width(self) -> int:
        """How many values the data has for each id."""
        shape = self.data.shape
        return math.prod(shape[: self.axis] + shape[self.axis + self.groups.ids.ndim :])

    def on_ids(self, out_sharding: Sharding) -> "Call":
        """The call whose data are the ids, for a result that depends on nothing else."""
        return Call(self.ctx.replace(out_sharding=out_sharding), self.groups.ids, self.groups, 0)

    def slots(self, name: str, value: object) -> int:
        """Checks the argument that gives each segment's number of entries in the result."""
        op, segments = self.ctx.op, self.groups.segments
        count = as_slots(op, name, value, segments)
        size = count * segments * self.width
        if not is_symbolic(size, self.data.size) and size >= max(10**9, 1000 * self.data.size):
            raise ValueError(
                f"{op}: {name}={count} for each of {segments} segments asks for {size} values from "
                f"only {self.data.size}. A result of 10^9 values or more may be at most 1,000 "
                f"times as large as the data. Pass a smaller {name}."
            )
        return count

    def apply(
        self,
        body: Callable[..., _Result],
        *arrays: Any,
        shapes: Shapes = "rows->segments",
        is_sum: bool = False,
        contracts: bool = False,
        **static: object,
    ) -> _Result:
        """Returns `body(ctx, data, groups, *arrays, **static)`, along the call's axis.

        `is_sum` says that the results of parts of the rows add up to the whole, and that `arrays`
        have an entry per id. `contracts` says that the data's last axis is summed over.
        """
        ctx, values = self.ctx, self.groups.segments * self.width
        if meshes.unreduced_axes(ctx.out_sharding) and not is_sum:
            raise ValueError(
                f"{ctx.op}: out_sharding={ctx.out_sharding} is unreduced, but the devices' parts "
                "of this result do not add up to it. That takes a sum with 0 in empty segments. "
                "Pass a sharding without unreduced axes."
            )
        if shapes.endswith(("segments", "stack")) and not is_symbolic(values) and values > 2**48:
            raise ValueError(
                f"{ctx.op}: num_segments={self.groups.segments} asks for {values} values, above "
                "the limit of 2^48. Pass fewer segments."
            )
        layout = self.axis, shapes, contracts
        return _apply(ctx, body, tuple(static.items()), layout, self.data, self.groups, *arrays)


def check_call(
    ctx: Context,
    data: object,
    segment_ids: object,
    num_segments: object,
    indices_are_sorted: object = False,
    *,
    axis: object = 0,
    name: str = "data",
    rows: Literal["labelled", "broadcast", "unrelated"] = "labelled",
) -> Call:
    """Checks the data and the ids.

    `rows` says whether the ids label axes of the data, which with `"broadcast"` may also be a
    scalar or one row for all of them, or whether its rows are something else, as a table's are.
    """
    op, array = ctx.op, read_array(ctx.op, name, data)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == np.bool_):
        raise TypeError(f"{op}: {name} has dtype {array.dtype}. Pass numbers or booleans.")
    segments = as_segments(op, segment_ids, num_segments)
    shape = segments.ids.shape
    if rows == "broadcast" and array.ndim == 0:
        array = array.reshape((1,) * len(shape))
    start = as_axis(op, name, array, axis)
    labelled = array.shape[start : start + len(shape)]
    if labelled != shape and not (
        rows == "unrelated" or (rows == "broadcast" and labelled == (1,) * len(shape))
    ):
        fix = "Pass one id per row, or the axis that the ids label."
        if start and shape == array.shape[: start + 1]:
            fix = "For ids that differ along the axes before it, map the op with jax.vmap."
        elif shape == (array.shape[start], 1):
            fix = "For a column of ids, pass segment_ids.ravel()."
        raise ValueError(
            f"{op}: segment_ids of shape {shape} do not match {name} of shape {array.shape} from "
            f"axis {start} on. {fix}"
        )
    if not fits_jax(array):  # only real rows must fit, so skip the padding
        mask = concrete(segments.mask) if labelled == shape and rows != "unrelated" else None
        check_fits(op, name, array if mask is None else array[(slice(None),) * start + (mask,)])
    # No result depends on the hint, so a traced one can be ignored.
    hinted = not isinstance(indices_are_sorted, jax.core.Tracer) and bool(indices_are_sorted)
    order: Sortedness = "sorted" if segments.in_order else "hinted" if hinted else "unknown"
    groups = Grouping(ids=segments.ids, segments=segments.num_segments, order=order)
    return Call(ctx, array, groups, start)


def check_ids(ctx: Context, segment_ids: object, num_segments: object) -> Call:
    """`check_call` for an op that has no data."""
    segments = as_segments(ctx.op, segment_ids, num_segments)
    return check_call(ctx, segments.ids, segments, None)


def check_table(ctx: Context, name: str, table: object, ids: object, axis: object = 0) -> Call:
    """`check_call` for data that has an entry for each segment along `axis`."""
    array = read_array(ctx.op, name, table)
    size = table_size(ctx.op, name, array, axis, ids)
    return check_call(ctx, array, ids, size, axis=axis, name=name, rows="unrelated")


def check_real(call: Call) -> None:
    if jnp.issubdtype(call.dtype, jnp.complexfloating):
        raise TypeError(
            f"{call.ctx.op}: the data has dtype {call.data.dtype}, and complex numbers "
            "have no order. Pass their real part or their magnitude."
        )


def as_axis(op: str, name: str, data: Any, axis: object) -> int:
    number = as_int(op, "axis", axis)
    if not -data.ndim <= number < data.ndim:
        raise ValueError(
            f"{op}: {name} of shape {data.shape} has no axis {number}. "
            "Pass an array with an axis of rows, and that axis."
        )
    return number % data.ndim


def table_size(op: str, name: str, table: Any, axis: object, segment_ids: object) -> int:
    """The number of segments, given an array that has an entry for each along `axis`."""
    size = table.shape[as_axis(op, name, table, axis)]
    if isinstance(segment_ids, Segments) and segment_ids.num_segments != size:
        raise ValueError(
            f"{op}: {name} of shape {table.shape} has {size} entries along axis {axis}, but the "
            f"Segments have num_segments={segment_ids.num_segments}. Pass one entry per segment."
        )
    return size


@jax.jit(static_argnums=(0, 1, 2, 3))
def _apply(
    ctx: Context,
    body: Callable[..., Any],
    static: tuple[tuple[str, object], ...],
    layout: tuple[int, Shapes, bool],
    data: jax.Array,
    groups: Grouping,
    *arrays: jax.Array | None,
) -> Any:
    (axis, shapes, contracts), ids = layout, groups.ids
    given, made = shapes.split("->")
    rows_in, rows_out = given == "rows", made == "rows"
    after = axis + (ids.ndim if rows_in else 1)

    def along_axis(*operands: jax.Array | None) -> jax.Array:
        data, ids, *rest = vary_together(*operands)
        if rows_in:
            data = jnp.broadcast_to(data, (*data.shape[:axis], *ids.shape, *data.shape[after:]))
        flat = groups.rearranged(ids=ids.reshape(ids.size))

        def along_first(rows: jax.Array) -> jax.Array:
            return body(ctx, rows, flat, *rest, **dict(static))

        mapped = functools.reduce(lambda f, _: jax.vmap(f), range(axis), along_first)
        out = mapped(jax.lax.collapse(data, axis, after))
        if rows_out:
            return out.reshape(*out.shape[:axis], *ids.shape, *out.shape[axis + 1 :])
        return jnp.moveaxis(out, axis, 0) if made == "stack" else out

    def default_spec() -> PartitionSpec:
        """Segments are replicated, rows lie as they came, and other axes keep their sharding."""
        spec = jax.typeof(data).sharding.spec.partitions[: data.ndim - contracts]
        if rows_out and rows_in:
            return PartitionSpec(*spec)
        before, behind = spec[:axis], spec[after + (given == "slots") :]
        middle = (None,) * (1 + (made == "slots"))
        middle = jax.typeof(ids).sharding.spec.partitions if rows_out else middle
        if set(jax.tree.leaves(middle)) & set(jax.tree.leaves(before + behind)):
            middle = (None,) * len(middle)
        return PartitionSpec(*[None] * (made == "stack"), *before, *middle, *behind)

    operands = (data, ids, *arrays)
    with keeping_64_bits(operands):
        if meshes.unreduced_axes(ctx.out_sharding):
            row_axes = [axis if rows_in and data.shape[axis:after] == ids.shape else None, 0]
            row_axes += [None if array is None else 0 for array in arrays]
            return meshes.partial_sums(ctx.op, along_axis, operands, row_axes, ctx.out_sharding)
        return meshes.on_mesh(ctx.op, along_axis, operands, ctx.out_sharding, default_spec)
