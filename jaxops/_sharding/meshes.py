"""Runs a segment op on a mesh, so that the op itself can ignore sharding."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops._options import Sharding

Operands = Sequence[Any]  # of arrays, pytrees of them, or `None`
_Result = TypeVar("_Result")


def on_mesh(
    op: str,
    f: Callable[..., _Result],
    operands: Operands,
    out_sharding: Sharding,
    default_spec: Callable[[], PartitionSpec | Sequence[PartitionSpec]],
) -> _Result:
    """Calls `f`, leaving explicit mesh axes to XLA's partitioner."""
    mesh = find_mesh(op, operands, out_sharding)
    if mesh.explicit_axes:
        sharding = default_spec() if out_sharding is None else out_sharding
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=sharding)
            if mesh.manual_axes:
                # `shard_map` cannot return a residual that lies on automatic axes, so the backward
                # pass recomputes from the operands.
                automatic = jax.checkpoint(automatic)
            return automatic(*jax.tree.map(_typed_on_mesh, operands))
    if out_sharding is None:
        return f(*operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.lax.with_sharding_constraint(f(*operands), out_sharding)


def devices_along(sizes: Mapping[Any, int], names: Any) -> int:
    """How many devices these mesh axes span. `names` is as one entry of a `PartitionSpec`."""
    return math.prod(sizes[name] for name in jax.tree.leaves(names))


def device_count(operands: Operands) -> int:
    """Over how many devices these arrays may be split, as far as their types show."""
    mesh = find_mesh("", operands, None)
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def partitions(array: Any) -> tuple[Any, ...]:
    return jax.typeof(array).sharding.spec.partitions


def unless_in(taken: tuple[Any, ...], wanted: tuple[Any, ...]) -> tuple[Any, ...]:
    """A mesh axis can split only one axis of an array."""
    clashes = set(jax.tree.leaves(taken)) & set(jax.tree.leaves(wanted))
    return (None,) * len(wanted) if clashes else wanted


def fitted_to(leader: Any, array: Any) -> Any:
    """Reshards `array` so that an elementwise op on an explicit mesh takes it beside `leader`."""
    taken, own = partitions(leader), partitions(array)
    if not (any(taken) and any(own)):
        return array
    wanted = (a or b for a, b in zip(taken, unless_in(taken, own), strict=True))
    spec = jax.P(*(None if n == 1 else names for n, names in zip(array.shape, wanted, strict=True)))
    return jax.reshard(array, jax.typeof(array).sharding.update(spec=spec))


def unreduced_axes(sharding: Sharding) -> frozenset[str]:
    return frozenset() if sharding is None else _spec(sharding).unreduced


def of_axes(sharding: Sharding, start: int, count: int) -> Sharding:
    """The sharding of an array that has only `count` of the axes, from `start` on."""
    if sharding is None:
        return None
    spec = _spec(sharding).update(partitions=_spec(sharding).partitions[start : start + count])
    return sharding.update(spec=spec) if isinstance(sharding, NamedSharding) else spec


def partial_sums(
    op: str,
    f: Callable[..., jax.Array],
    operands: Operands,
    row_axes: Sequence[int | None],
    out_sharding: Sharding,
) -> jax.Array:
    """Calls the sum `f` on each device's rows, and leaves adding the results to the caller."""
    assert out_sharding is not None
    mesh, spec = find_mesh(op, operands, out_sharding), _spec(out_sharding)
    pairs = list(zip(operands, row_axes, strict=True))
    placed = (partitions(a)[axis] for a, axis in pairs if axis is not None)
    found = (tuple(n for n in jax.tree.leaves(part) if n in spec.unreduced) for part in placed)
    if not (names := next((names for names in found if set(names) == spec.unreduced), None)):
        raise ValueError(
            f"{op}: out_sharding={out_sharding} is unreduced over {sorted(spec.unreduced)}, but "
            "the rows are not sharded over those axes of an explicit mesh. Shard them so, or pass "
            "a sharding without unreduced axes."
        )
    devices = devices_along(mesh.shape, names)

    def split(array: jax.Array, axis: int) -> jax.Array:
        before, rows, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
        return array.reshape(*before, devices, rows // devices, *after)

    def on_each(*arrays: jax.Array) -> jax.Array:
        parts = (a if i is None else split(a, i) for a, i in zip(arrays, row_axes, strict=True))
        return jax.vmap(f, tuple(row_axes))(*parts)

    stacked = PartitionSpec(names, *spec.partitions)
    with jax.sharding.use_abstract_mesh(mesh):
        sums = on_mesh(op, on_each, operands, None, lambda: stacked)
        return jax.lax.reduce_sum(sums, (0,), out_sharding=spec)


def _spec(sharding: NamedSharding | PartitionSpec) -> PartitionSpec:
    return sharding.spec if isinstance(sharding, NamedSharding) else sharding


def find_mesh(op: str, operands: Operands, out_sharding: Sharding) -> AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(operands)]
    if isinstance(out_sharding, NamedSharding):
        meshes.append(out_sharding.mesh.abstract_mesh)
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    if mesh.empty and out_sharding is not None:
        raise ValueError(
            f"{op}: out_sharding={out_sharding} needs a mesh, and there is none. "
            "Call jax.set_mesh first, or pass a NamedSharding."
        )
    return mesh


def _typed_on_mesh(array: jax.Array) -> jax.Array:
    """Gives an operand with no mesh, such as a NumPy one, a type on the current mesh.

    Without that, `auto_axes` under `vmap` fails to give it a gradient.
    """
    needs_mesh = jax.typeof(array).sharding.mesh.empty and jnp.issubdtype(array.dtype, jnp.inexact)
    return array[None].reshape(array.shape) if needs_mesh else array
