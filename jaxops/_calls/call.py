"""Checks the data and the ids of a public call."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import ArrayLike, as_int, check_fits, concrete, fits_jax, read_array
from jaxops._arrays import is_symbolic
from jaxops._calls.layout import Layout, Shapes, apply
from jaxops._common.indices import as_hint, as_slots
from jaxops._dispatch import Context
from jaxops._grouping import batches
from jaxops._grouping.segments import Segments, as_segments, stored_grouping
from jaxops._kernels import Grouping
from jaxops._options import Sharding
from jaxops._sharding import meshes

Ids = ArrayLike | Segments
_Result = TypeVar("_Result")


class Call(NamedTuple):
    """A public call's checked arguments. Its ids still have the caller's shape."""

    ctx: Context
    data: Any
    groups: Grouping
    axis: int
    per_row: int = 0  # of a whole batch, whose ids are then as `Segments` stored them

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
        ctx = self.ctx.replace(out_sharding=out_sharding)
        return self._replace(ctx=ctx, data=self.groups.ids, axis=0)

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
        numbers_rows: bool = False,
        **static: object,
    ) -> _Result:
        """Returns `body(ctx, data, groups, *arrays, **static)`, along the call's axis.

        Wrap an array with an entry per id in `PerRow`, and one that indices read in `Table`.
        `is_sum` says that the results of parts of the rows add up to the whole. `contracts` says
        that the data's last axis is summed over, and `numbers_rows` that the last result holds the
        numbers of rows.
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
        # `plain_jax` goes row by row only to reduce a rectangle, which then needs no scatter.
        is_rectangle = self.per_row == 1 and self.groups.order == "proved"
        flattens = ctx.plain and not (is_rectangle and shapes.endswith("segments"))
        call = self.by_ids() if flattens or meshes.unreduced_axes(ctx.out_sharding) else self
        layout = Layout(self.axis, shapes, contracts, numbers_rows, call.per_row)
        return apply(ctx, body, tuple(static.items()), layout, self.data, call.groups, *arrays)

    def by_ids(self) -> "Call":
        """The same call with `Segments.ids` for its ids, where a batch cannot run row by row."""
        groups = self.groups
        if self.per_row and groups.order != "proved":
            groups = groups.replace_keeping_order(ids=batches.renumbered(groups.ids, self.per_row))
        return self._replace(groups=groups, per_row=0)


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
    is_hinted = as_hint(op, "indices_are_sorted", indices_are_sorted)
    groups, per_row = stored_grouping(segments, is_hinted)
    shape = groups.ids.shape
    if rows == "broadcast" and array.ndim == 0:
        array = array.reshape((1,) * len(shape))
    start = as_axis(op, name, array, axis)
    labelled = array.shape[start : start + len(shape)]
    if labelled != shape and not (
        rows == "unrelated" or (rows == "broadcast" and labelled == (1,) * len(shape))
    ):
        fix = "Pass one id per row, or the axis that the ids label."
        if start and shape == array.shape[: start + 1]:
            fix = (
                "For ids that differ along the axes before it, map the op with jax.vmap, or pass "
                "Segments.from_packed(segment_ids) and no axis."
            )
        elif shape == (array.shape[start], 1):
            fix = "For a column of ids, pass segment_ids.ravel()."
        raise ValueError(
            f"{op}: segment_ids of shape {shape} do not match {name} of shape {array.shape} from "
            f"axis {start} on. {fix}"
        )
    if not fits_jax(array):  # only real rows must fit, so skip the padding
        mask = concrete(segments.mask) if labelled == shape and rows != "unrelated" else None
        check_fits(op, name, array if mask is None else array[(slice(None),) * start + (mask,)])
    return Call(ctx, array, groups, start, per_row)


def check_ids(ctx: Context, segment_ids: object, num_segments: object) -> Call:
    """`check_call` for an op that has no data."""
    segments = as_segments(ctx.op, segment_ids, num_segments)
    return check_call(ctx, segments._stored, segments, None)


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
