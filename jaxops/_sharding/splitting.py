"""Decides how a kernel call is split over a mesh, given how its arrays lie there.

Each mesh axis splits one of `Kernel.axes`, or none. It takes the one that sends the fewest bytes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxops._kernels import Axes, Kernel, MeshAxes, Results, Run, Split
from jaxops._sharding.meshes import devices_along

Spec = tuple[MeshAxes, ...]  # the mesh axes that split each axis of an array


class Plan(NamedTuple):
    """How the operands must lie, how the results then do, and what each device needs to know."""

    operands: list[Spec]
    results: list[Spec]
    split: Split
    shape: tuple[int, ...]  # of one device's first result, before any scatter

    def run(self, part: Kernel) -> Results:
        own = part.on_device(self.split, self.shape)
        return own.combine_across_devices(self.split) if self.split.over else self.split.run(own)


class _Array(NamedTuple):
    name: str | None  # `None` for a result
    shape: tuple[int, ...]
    axes: Axes
    spec: Spec
    nbytes: int

    def axis_on(self, mesh_axis: str) -> int | None:
        return next((i for i, names in enumerate(self.spec) if mesh_axis in names), None)


def named_axes(kernel: Kernel) -> list[Axes]:
    """The axes of the operands, then of the results. A batch axis that shares a table is `None`."""
    sizes: dict[str | None, int] = {}
    return [
        tuple(
            axis if sizes.setdefault(axis, size) == size else None
            for axis, size in zip(kernel.axes(name, array.ndim), array.shape, strict=True)
        )
        for name, array in _arrays(kernel)
    ]


def plan(kernel: Kernel, run: Run, mesh: dict[str, int], specs: Sequence[Spec]) -> Plan:
    """`specs` says how the operands lie, and then how the results are wanted."""
    arrays = [
        _Array(name, a.shape, axes, spec, a.size * a.dtype.itemsize)
        for (name, a), axes, spec in zip(_arrays(kernel), named_axes(kernel), specs, strict=True)
    ]
    left = {
        axis: size
        for array in arrays
        for axis, size in zip(array.axes, array.shape, strict=True)
        if axis and axis.split()[0] in ("batch", *kernel.splits())
    }
    chosen: dict[str, MeshAxes] = dict.fromkeys(left, ())
    # Taking the mesh axes in the order of the largest array leaves that where it is.
    by_size = sorted(arrays, key=lambda array: -array.nbytes)
    for name in dict.fromkeys(name for a in by_size for names in a.spec for name in names):
        used = (a.axes[i] for a in arrays if (i := a.axis_on(name)) is not None)
        options = [axis for axis in used if axis in left and left[axis] % mesh[name] == 0]
        if axis := min([*options, None], key=lambda axis: _cost(kernel, arrays, name, axis)):
            chosen[axis], left[axis] = (*chosen[axis], name), left[axis] // mesh[name]
    return plan_for(kernel, run, mesh, chosen, specs[len(kernel.operands())])


def plan_for(
    kernel: Kernel, run: Run, mesh: dict[str, int], chosen: dict[str, MeshAxes], wanted: Spec = ()
) -> Plan:
    """`chosen` has the mesh axes that split each axis, and `wanted` those of the first result."""
    chosen = {"edges": (), "nodes": (), "segments": ()} | chosen
    axes, count = named_axes(kernel), len(kernel.operands())
    specs = [tuple(chosen.get(axis or "", ()) for axis in names) for names in axes]

    whole = kernel.results()[0].shape
    pairs = zip(whole, specs[count], strict=True)
    shape = tuple(n // devices_along(mesh, names) for n, names in pairs)
    combined = (axis for axis in chosen if axis not in axes[count] or axis in kernel.spans())
    over = tuple(name for axis in combined for name in chosen[axis])
    scattered = {}
    for i, own in enumerate(wanted[: kernel.axis + 1] if kernel.CAN_REDUCE_SCATTER else ()):
        names = tuple(name for name in own if name in over)
        if names and shape[i] % devices_along(mesh, names) == 0:
            scattered[i] = names
    made = [tuple(own + scattered.get(i, ()) for i, own in enumerate(s)) for s in specs[count:]]
    return Plan(specs[:count], made, Split(run, chosen, over, scattered), shape)


def _cost(kernel: Kernel, arrays: list[_Array], mesh_axis: str, axis: str | None) -> float:
    """About how many bytes are sent if `mesh_axis` splits `axis`, plus a price for repeated work.

    That price makes devices keep their edges, unless a table has a row for every second edge.
    """
    cost = 0.0
    for array in arrays:
        at = array.axis_on(mesh_axis)
        stays = at is not None and axis is not None and array.axes[at] == axis
        if array.name and at is not None and not stays:
            cost += math.inf if _holds_matrices(array) else array.nbytes
        elif not array.name and axis is not None and not stays:
            # An all-reduce sends twice what a reduce-scatter or an all-gather does.
            cost += array.nbytes * (2 if at is None and axis not in array.axes else 1)
    of_rows = (array for array in arrays if not _holds_matrices(array))
    row = max(array.nbytes / math.prod(array.shape[: kernel.axis + 1]) for array in of_rows)
    # With a slice of a table, a device still looks at every edge.
    repeats = {None: 1, "nodes": 0.5, "segments": 0.5}.get(axis, 0)
    return cost + repeats * kernel.ids.size * row


def _holds_matrices(array: _Array) -> bool:
    """Experts are sharded because one device cannot hold them, so the rows go to them."""
    return array.axes[-2:] == ("features in", "features out")


def _arrays(kernel: Kernel) -> list[tuple[str | None, jax.Array | jax.ShapeDtypeStruct]]:
    return [*kernel.operands().items(), *((None, result) for result in kernel.results())]
