"""`Split`: a kernel call that is divided among devices, as one of them sees it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import expand, from_max_keys, max_keys, wide_type

MeshAxes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Split:
    """Which part of a call this device has, and the collectives that combine the parts."""

    run: Callable[[Any], Sequence[jax.Array]]  # runs a kernel on this device's part alone
    mesh_axes: Mapping[str, MeshAxes]  # those that split each of `Kernel.axes`
    over: MeshAxes  # those along which devices hold other terms of the same results
    scattered: Mapping[int, MeshAxes]  # those of `over` by which `sum` cuts an axis of its result

    def start(self, axis: str, length: int) -> jax.Array:
        """Where this device's `length` entries of that axis begin."""
        names = self.mesh_axes.get(axis)
        return lax.axis_index(names) * np.int32(length) if names else jnp.int32(0)

    def sum(self, part: jax.Array) -> jax.Array:
        rest = self.over
        for axis, names in self.scattered.items():
            part = lax.psum_scatter(part, names, scatter_dimension=axis, tiled=True)
            rest = tuple(name for name in rest if name not in names)
        return lax.psum(part, rest) if rest else part

    def extreme(self, op: Literal["max", "min"], part: jax.Array) -> jax.Array:
        """The max or min of the devices' parts. NaN wins, which a collective of floats may drop."""
        wide = part.astype(wide_type(part.dtype))
        if jnp.issubdtype(wide.dtype, jnp.floating):
            wide = from_max_keys(op, lax.pmax(max_keys(op, wide), self.over), wide.dtype)
        elif jnp.issubdtype(wide.dtype, jnp.integer):
            wide = (lax.pmax if op == "max" else lax.pmin)(wide, self.over)
        else:
            for name in self.over:
                wide = getattr(self.stacked(wide, name), op)(0)
        return wide.astype(part.dtype)

    def stacked(self, part: jax.Array, mesh_axis: str) -> jax.Array:
        """The parts along one mesh axis, on a new first axis.

        Each mesh axis has a prime size. So combining along one after another holds a few parts at
        a time, however many devices there are.
        """
        is_own = jnp.arange(lax.axis_size(mesh_axis), dtype=np.int32) == lax.axis_index(mesh_axis)
        return lax.psum(jnp.where(expand(is_own, part.ndim + 1), part[None], 0), mesh_axis)
