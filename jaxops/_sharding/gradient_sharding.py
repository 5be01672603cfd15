"""Makes the gradient of a table lie as the table does, on the automatic axes of a mesh.

XLA infers a sharding from neighbouring arrays. A table's gradient is made from edges and cotangents
alone, so XLA would replicate it unless something that reads it says otherwise.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._options import in_plain_jax
from jaxops._sharding import partitioner

# Of `(value, table)`: `value`, sharded as `table` is.
_like_p = Primitive("jaxops_sharded_like")


def keep_sharding(table: jax.Array) -> jax.Array:
    """Returns `table`, whose tangents and cotangents are then sharded as it is."""
    meshes = jax.typeof(table).sharding.mesh, jax.sharding.get_abstract_mesh()
    is_inferred = any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)
    return _identity(table) if is_inferred and table.size and not in_plain_jax() else table


_identity = jax.custom_jvp(lambda table: table)
_identity.defjvp(lambda primals, tangents: (*primals, _like_p.bind(*tangents, *primals)))


def _batch(axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
    if dims[0] is None:
        return arrays[0], None
    value, table = (batching.bdim_at_front(a, d, 1) for a, d in zip(arrays, dims, strict=True))
    return _like_p.bind(value, table), 0


def _transpose(cotangent: Any, _: Any, table: jax.Array) -> list[Any]:
    return [cotangent if isinstance(cotangent, ad.Zero) else _like_p.bind(cotangent, table), None]


def _lower(lowering: Any, value: Any, table: Any) -> Sequence[Any]:
    """A call that returns its first operand, and tells XLA that both have the same axes."""
    if not partitioner.can_split(lowering):
        return [value]
    shape, like = (aval.shape for aval in lowering.avals_in)
    axes = tuple(f"axis {i}" for i in range(len(shape)))
    shared = tuple(axis if a == b else None for axis, a, b in zip(axes, shape, like, strict=True))

    def planner(mesh: dict[str, int], specs: list[Any]) -> Any:
        return lambda value, _: [value], [specs[0], specs[1], specs[0]]

    return partitioner.lower(lowering, [value, table], [axes, shared, axes], planner, "like")


_like_p.def_impl(lambda value, table: value)
_like_p.def_abstract_eval(lambda value, table: value)
ad.defjvp(_like_p, lambda tangent, value, table: _like_p.bind(tangent, table), None)
ad.primitive_transposes[_like_p] = _transpose
batching.fancy_primitive_batchers[_like_p] = _batch
mlir.register_lowering(_like_p, _lower)
