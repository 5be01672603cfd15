"""Takes a public call to the canonical form: one row per id, along axis 0, inside a `jit`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxops._arguments import as_array, as_choice, as_int
from jaxops._autodiff import vary_together
from jaxops._kernels import Backend
from jaxops._segment.segments import Segments, as_segments

Ids = ArrayLike | Segments
Sharding = NamedSharding | PartitionSpec | None


class Plan(NamedTuple):
    """What the canonical form of every op needs to know."""

    backend: Backend
    size: int  # the number of segments


class Call(NamedTuple):
    """A public call's checked arguments. `run` applies the op's canonical form to them."""

    plan: Plan
    data: Any
    segments: Segments
    axis: int
    out_sharding: Sharding

    def run(
        self,
        body: Callable[..., jax.Array],
        *arrays: Any,
        shapes: str = "rows->segments",
        **static: Any,
    ) -> jax.Array:
        """Returns `body(plan, data, ids, *arrays, **static)`, along the call's axis.

        `shapes` says whether the data, then the result, has an entry for each of the "rows" or of
        something else.
        """
        settings = (body, self.plan, self.axis, shapes, self.out_sharding, tuple(static.items()))
        return _run(settings, self.data, self.segments.ids, *arrays)


def check_call(
    op: str,
    data: Any,
    segment_ids: Any,
    num_segments: Any,
    axis: Any,
    implementation: Any,
    deterministic: Any,
    out_sharding: Any,
    *,
    name: str = "data",
    labelled: bool = True,
) -> Call:
    """Checks the arguments that the ops share. If `labelled`, the ids label axes of the data."""
    data = as_array(op, name, data)
    if not (jnp.issubdtype(data.dtype, jnp.number) or data.dtype == np.bool_):
        raise TypeError(f"{op}: {name} has dtype {data.dtype}. Pass numbers or booleans.")
    axis = as_axis(op, name, data, axis)
    segments = as_segments(op, segment_ids, num_segments)
    shape = segments.ids.shape
    if labelled and data.shape[axis : axis + len(shape)] != shape:
        raise ValueError(
            f"{op}: segment_ids of shape {shape} do not match {name} of shape {data.shape} from "
            f"axis {axis} on. Pass one id per row, or the axis that the ids label."
        )
    if implementation is not None:
        implementation = as_choice(op, "implementation", implementation, ("xla", "native"))
    if not isinstance(out_sharding, Sharding):
        raise TypeError(
            f"{op}: out_sharding={out_sharding!r} is not a sharding. "
            "Pass a PartitionSpec or a NamedSharding."
        )
    backend = Backend(op, implementation, as_flag(op, "deterministic", deterministic))
    return Call(Plan(backend, segments.num_segments), data, segments, axis, out_sharding)


def as_axis(op: str, name: str, data: Any, axis: Any) -> int:
    axis = as_int(op, "axis", axis)
    if not -data.ndim <= axis < data.ndim:
        raise ValueError(
            f"{op}: {name} of shape {data.shape} has no axis {axis}. "
            "Pass an array with an axis of rows, and that axis."
        )
    return axis % data.ndim


def as_flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{op}: {name}={value!r} is not a static boolean. Pass True or False.")
    return bool(value)


def check_real(call: Call) -> None:
    if jnp.issubdtype(call.data.dtype, jnp.complexfloating):
        raise TypeError(
            f"{call.plan.backend.op}: the data has dtype {call.data.dtype}, and complex numbers "
            "have no order. Pass their real part or their magnitude."
        )


@jax.jit(static_argnums=0)
def _run(settings: tuple[Any, ...], data: jax.Array, ids: jax.Array, *arrays: Any) -> jax.Array:
    body, plan, axis, shapes, out_sharding, static = settings
    rows_in, rows_out = (side == "rows" for side in shapes.split("->"))
    after = axis + (ids.ndim if rows_in else 1)

    def along_axis(*operands: Any) -> jax.Array:
        data, ids, *rest = vary_together(*operands)

        def canonical(rows: jax.Array) -> jax.Array:
            return body(plan, rows, ids.reshape(ids.size), *rest, **dict(static))

        # Axes before the ids' become batch axes of the kernels, which need no transpose.
        mapped = functools.reduce(lambda f, _: jax.vmap(f), range(axis), canonical)
        out = mapped(jax.lax.collapse(data, axis, after))
        if rows_out:
            return out.reshape(*out.shape[:axis], *ids.shape, *out.shape[axis + 1 :])
        return out

    def default_spec() -> PartitionSpec:
        """Segments are replicated, rows lie as they came, and other axes keep their sharding."""
        spec = jax.typeof(data).sharding.spec.partitions
        if rows_out and rows_in:
            return PartitionSpec(*spec)
        middle = jax.typeof(ids).sharding.spec.partitions if rows_out else (None,)
        if set(jax.tree.leaves(middle)) & set(jax.tree.leaves(spec[:axis] + spec[after:])):
            middle = (None,) * len(middle)
        return PartitionSpec(*spec[:axis], *middle, *spec[after:])

    return _on_mesh(plan.backend.op, along_axis, (data, ids, *arrays), out_sharding, default_spec)


def _on_mesh(
    op: str,
    f: Callable[..., jax.Array],
    operands: tuple[Any, ...],
    out_sharding: Sharding,
    default_spec: Callable[[], PartitionSpec],
) -> jax.Array:
    """Calls `f`, leaving explicit mesh axes to XLA's partitioner so that `f` can ignore them."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in operands if array is not None]
    if isinstance(out_sharding, NamedSharding):
        meshes.append(out_sharding.mesh.abstract_mesh)
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is not None and mesh.explicit_axes:
        sharding = default_spec() if out_sharding is None else out_sharding
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=sharding)(
                *operands
            )
    if out_sharding is None:
        return f(*operands)
    if mesh is None:
        raise ValueError(
            f"{op}: out_sharding={out_sharding} needs a mesh, and there is none. "
            "Call jax.set_mesh first, or pass a NamedSharding."
        )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.lax.with_sharding_constraint(f(*operands), out_sharding)
