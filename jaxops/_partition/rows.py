"""Rearranges the rows of a pytree's arrays: in NumPy if they are on the host, else with JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxops._arguments import check_fits, concrete, read_array, spells_array
from jaxops._arrays import expand, where
from jaxops._dispatch import Context
from jaxops._grouping.segments import Segments, as_segments
from jaxops._segment.rows import look_up
from jaxops._sharding import meshes


def map_rows(op: str, f: Callable[[Any], Any], tree: Any, rows: tuple[int, ...], fix: str) -> Any:
    """Maps `f`, which moves rows and pads with zeros, over arrays of shape `(*rows, ...)`."""

    def of_leaf(path: Any, leaf: Any) -> Any:
        name = f"tree{jax.tree_util.keystr(path)}"
        if isinstance(leaf, Segments):  # whose padding is -1, since 0 is a segment
            ids = as_segments(op, leaf.ids, leaf.num_segments, name).ids
            return Segments(of_leaf(path, ids + 1) - 1, leaf.num_segments)
        array = read_array(op, name, leaf)
        if array.shape[: len(rows)] != rows:
            raise ValueError(
                f"{op}: {name} has shape {array.shape}, which does not start with {rows}. {fix}"
            )
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            impl = jax.random.key_impl(array)
            return jax.random.wrap_key_data(f(jax.random.key_data(array)), impl=impl)
        return f(array)

    return jax.tree.map_with_path(
        of_leaf, tree, is_leaf=lambda node: isinstance(node, Segments) or spells_array(node)
    )


def place(ctx: Context, index: Any, rank: int, only_pads: bool, array: Any) -> Any:
    """`array[index]` once its first `rank` axes are flattened, with zeros for an index of -1.

    `only_pads` says that the index counts up through all the rows, and then is -1.
    """
    is_on_host = isinstance(array, np.ndarray) and not isinstance(index, jax.core.Tracer)
    sharding: Any = ctx.out_sharding
    if is_on_host and sharding is None:
        sharding = getattr(index, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            return _take_on_host(_flattened(array, rank), np.asarray(index))
    check_fits(ctx.op, "tree", array)
    if is_on_host and _names_devices(sharding):
        known = index if ctx.out_sharding is None else concrete(index)
        if known is not None:
            return _take_for_each_device(_flattened(array, rank), known, sharding)
    return _place_with_jax(ctx, rank, only_pads, _on_mesh_of(sharding, array, index), index)


def collect(ctx: Context, index: Any, count: int, array: Any) -> Any:
    """`array[index[:count]]`. An index of `None` counts up from 0."""
    if isinstance(array, np.ndarray) and ctx.out_sharding is None:
        if index is None:
            return array[:count].copy()
        if (known := concrete(index)) is not None:
            return array[known[:count]]
    check_fits(ctx.op, "tree", array)
    return _collect_with_jax(ctx, count, _on_mesh_of(ctx.out_sharding, array, index), index)


def _names_devices(sharding: object) -> bool:
    return isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)


def _on_mesh_of(sharding: Any, array: Any, index: Any) -> Any:
    """Gives `jit` an operand on the mesh of `out_sharding`, if it would not know that mesh."""
    if _names_devices(sharding) and meshes.device_count([array, index]) == 1:
        return jax.device_put(array, sharding.update(spec=PartitionSpec()))
    return array


def _flattened(array: Any, rank: int) -> Any:
    return array.reshape(math.prod(array.shape[:rank]), *array.shape[rank:])


def _take_on_host(array: np.ndarray, index: np.ndarray) -> np.ndarray:
    if not len(array):
        return np.zeros((len(index), *array.shape[1:]), array.dtype)
    taken = array[index]
    taken[index < 0] = 0
    return taken


def _take_for_each_device(array: np.ndarray, index: Any, sharding: Any) -> jax.Array:
    """Reads only the rows that go to this process's devices. A JAX `index` lies as they will."""

    def shard(slices: Any) -> np.ndarray:
        rows, *features = slices
        if isinstance(index, np.ndarray):
            own = index[rows]
        else:
            own = np.asarray(next(s.data for s in index.addressable_shards if s.index == (rows,)))
        return _take_on_host(array[:, *features], own)

    return jax.make_array_from_callback((len(index), *array.shape[1:]), sharding, shard)


@jax.jit(static_argnums=(0, 1, 2))
def _place_with_jax(ctx: Context, rank: int, only_pads: bool, array: Any, index: Any) -> jax.Array:
    def take(array: jax.Array, index: jax.Array) -> jax.Array:
        if not only_pads:
            return look_up(ctx.replace(out_sharding=None), _flattened(array, rank), index)
        # Unlike a gather, this sends nothing where the parts divide the nodes. It reads the index
        # since `jit` drops unused arguments, and with them the graph's devices and sharding.
        padded = jnp.pad(array, [(0, len(index) - len(array)), *[(0, 0)] * (array.ndim - 1)])
        return where(expand(index >= 0, array.ndim), padded, 0)

    def default_spec() -> PartitionSpec:
        """The rows lie as the graph does or, while that is on the host, as the array's did."""
        spec, mesh = meshes.partitions(array), jax.typeof(array).sharding.mesh
        devices = meshes.devices_along(mesh.shape, spec[0])
        rows = meshes.partitions(index)[0] or (None if len(index) % devices else spec[0])
        return PartitionSpec(rows, *meshes.unless_in((rows,), spec[rank:]))

    return meshes.on_mesh(ctx.op, take, [array, index], ctx.out_sharding, default_spec)


@jax.jit(static_argnums=(0, 1))
def _collect_with_jax(ctx: Context, count: int, array: Any, index: Any) -> jax.Array:
    def take(array: jax.Array, index: jax.Array | None) -> jax.Array:
        if index is None:
            return array[:count]
        return look_up(ctx.replace(out_sharding=None), array, index[:count])

    def default_spec() -> PartitionSpec:
        return PartitionSpec(None, *meshes.partitions(array)[1:])

    return meshes.on_mesh(ctx.op, take, [array, index], ctx.out_sharding, default_spec)
