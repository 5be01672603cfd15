"""Takes a public call to the canonical form: one row per id, along axis 0, inside a `jit`."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._arguments import as_choice, as_int, check_fits, fits_jax, read_array
from jaxops._arrays import is_symbolic, keeping_64_bits
from jaxops._autodiff import vary_together
from jaxops._backends import Implementation, Runner, in_plain_jax
from jaxops._segment import meshes
from jaxops._segment.indices import as_slots, known
from jaxops._segment.meshes import Sharding
from jaxops._segment.plan import Plan
from jaxops._segment.segments import Segments, as_segments

Ids = ArrayLike | Segments
# "slots" are two axes, segments and places in them. A "stack" of segments has a new first axis.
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
    """A public call's checked arguments. `run` applies the op's canonical form to them."""

    plan: Plan
    data: Any
    segments: Segments
    axis: int
    out_sharding: Sharding

    @property
    def op(self) -> str:
        return self.plan.run.op

    @property
    def dtype(self) -> np.dtype:
        """The data's dtype once JAX holds it."""
        return jax.typeof(self.data).dtype

    def slots(self, name: str, value: object) -> int:
        """Checks the argument that gives each segment's number of entries in the result."""
        count = as_slots(self.op, name, value, self.plan.size)
        size = count * self.plan.size * self.width
        if not is_symbolic(size, self.data.size) and size >= max(10**9, 1000 * self.data.size):
            raise ValueError(
                f"{self.op}: {name}={count} for each of {self.plan.size} segments asks for {size} "
                f"values from only {self.data.size}. A result of 10^9 values or more may be at "
                f"most 1,000 times as large as the data. Pass a smaller {name}."
            )
        return count

    @property
    def width(self) -> int:
        """How many values the data has for each id."""
        shape = self.data.shape
        return math.prod(shape[: self.axis] + shape[self.axis + self.segments.ids.ndim :])

    def run(
        self,
        body: Callable[..., _Result],
        *arrays: Any,
        shapes: Shapes = "rows->segments",
        is_sum: bool = False,
        contracts: bool = False,
        **static: object,
    ) -> _Result:
        """Returns `body(plan, data, ids, *arrays, **static)`, along the call's axis.

        `shapes` says what the data, then the result, has an entry for. `is_sum` says that the
        results of parts of the rows add up to the whole, and that `arrays` have an entry per id.
        `contracts` says that the data's last axis is summed over.
        """
        if meshes.unreduced_axes(self.out_sharding) and not is_sum:
            raise ValueError(
                f"{self.op}: out_sharding={self.out_sharding} is unreduced, but the devices' parts "
                "of this result do not add up to it. That takes a sum with 0 in empty segments. "
                "Pass a sharding without unreduced axes."
            )
        values = self.plan.size * self.width
        if shapes.endswith(("segments", "stack")) and not is_symbolic(values) and values > 2**48:
            raise ValueError(
                f"{self.op}: num_segments={self.plan.size} asks for {values} values, above the "
                "limit of 2^48. Pass fewer segments."
            )
        plan = self.plan._replace(run=self.plan.run.on(self.segments.ids))
        form = _Form(
            body, tuple(static.items()), plan, self.axis, shapes, contracts, self.out_sharding
        )
        return _run(form, self.data, self.segments.ids, *arrays)


def check_call(
    op: str,
    data: object,
    segment_ids: object,
    num_segments: object,
    indices_are_sorted: object,
    axis: object,
    implementation: object,
    deterministic: object,
    out_sharding: object,
    *,
    name: str = "data",
    rows: Literal["labelled", "broadcast", "unrelated"] = "labelled",
) -> Call:
    """Checks the arguments that the ops share.

    `rows` says whether the ids label axes of the data, which may then also be a scalar or one row
    for all of them, or whether its rows are something else.
    """
    array = read_array(op, name, data)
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
        raise ValueError(
            f"{op}: segment_ids of shape {shape} do not match {name} of shape {array.shape} from "
            f"axis {start} on. {_mismatch_fix(shape, array.shape, start)}"
        )
    if not fits_jax(array):  # which does not matter in padding
        mask = known(segments.mask) if labelled == shape and rows != "unrelated" else None
        check_fits(op, name, array if mask is None else array[(slice(None),) * start + (mask,)])
    if not isinstance(out_sharding, Sharding):
        raise TypeError(
            f"{op}: out_sharding={out_sharding!r} is not a sharding. "
            "Pass a PartitionSpec or a NamedSharding."
        )
    # The hint is never trusted, so one that is traced is merely of no use.
    hinted = not isinstance(indices_are_sorted, jax.core.Tracer) and bool(indices_are_sorted)
    run = Runner(
        op,
        _as_implementation(op, implementation),
        as_flag(op, "deterministic", deterministic),
        in_order=segments.in_order or hinted,
        plain=in_plain_jax(),
        surely_in_order=segments.in_order,
    ).only_for(segments.ids)
    return Call(Plan(run, segments.num_segments), array, segments, start, out_sharding)


def _mismatch_fix(ids: tuple[int, ...], data: tuple[int, ...], axis: int) -> str:
    if axis and ids == data[: axis + 1]:
        return "For ids that differ along the axes before it, map the op over those with jax.vmap."
    if ids == (data[axis], 1):
        return "For a column of ids, pass segment_ids.ravel()."
    return "Pass one id per row, or the axis that the ids label."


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


def as_flag(op: str, name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{op}: {name}={value!r} is not a static boolean. Pass True or False.")
    return bool(value)


def check_real(call: Call) -> None:
    if jnp.issubdtype(call.dtype, jnp.complexfloating):
        raise TypeError(
            f"{call.op}: the data has dtype {call.data.dtype}, and complex numbers "
            "have no order. Pass their real part or their magnitude."
        )


def _as_implementation(op: str, value: object) -> Implementation | None:
    if value is None:
        return None
    names: tuple[Implementation, ...] = ("xla", "native")
    implementation = as_choice(op, "implementation", value, names)
    if implementation == "native" and in_plain_jax():
        raise ValueError(
            f'{op}: implementation="native" cannot run inside plain_jax(), which traces only stock '
            "JAX operations. Leave implementation unset."
        )
    return implementation


class _Form(NamedTuple):
    body: Callable[..., Any]
    static: tuple[tuple[str, object], ...]
    plan: Plan
    axis: int
    shapes: Shapes
    contracts: bool
    out_sharding: Sharding


@jax.jit(static_argnums=0)
def _run(form: _Form, data: jax.Array, ids: jax.Array, *arrays: jax.Array | None) -> jax.Array:
    axis, op = form.axis, form.plan.run.op
    given, made = form.shapes.split("->")
    rows_in, rows_out = given == "rows", made == "rows"
    after = axis + (ids.ndim if rows_in else 1)

    def along_axis(*operands: jax.Array | None) -> jax.Array:
        data, ids, *rest = vary_together(*operands)
        if rows_in:
            data = jnp.broadcast_to(data, (*data.shape[:axis], *ids.shape, *data.shape[after:]))

        def canonical(rows: jax.Array) -> jax.Array:
            flat = ids.reshape(ids.size)
            plan = form.plan._replace(run=form.plan.run.only_for(flat))
            return form.body(plan, rows, flat, *rest, **dict(form.static))

        mapped = functools.reduce(lambda f, _: jax.vmap(f), range(axis), canonical)
        out = mapped(jax.lax.collapse(data, axis, after))
        if rows_out:
            return out.reshape(*out.shape[:axis], *ids.shape, *out.shape[axis + 1 :])
        return jnp.moveaxis(out, axis, 0) if made == "stack" else out

    def default_spec() -> PartitionSpec:
        """Segments are replicated, rows lie as they came, and other axes keep their sharding."""
        spec = jax.typeof(data).sharding.spec.partitions[: data.ndim - form.contracts]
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
        if meshes.unreduced_axes(form.out_sharding):
            row_axes = [axis if rows_in and data.shape[axis:after] == ids.shape else None, 0]
            row_axes += [None if array is None else 0 for array in arrays]
            return meshes.partial_sums(op, along_axis, operands, row_axes, form.out_sharding)
        return meshes.on_mesh(op, along_axis, operands, form.out_sharding, default_spec)
