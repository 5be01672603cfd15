"""Numbers the distinct keys of rows, for `Segments.from_keys`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxops._arguments import concrete, fits_jax
from jaxops._arrays import expand, from_host, in_range, is_symbolic, keeping_64_bits, where
from jaxops._autodiff import vary_together
from jaxops._common import steps
from jaxops._common.indices import as_indices, as_mask, as_size, may_overflow
from jaxops._dispatch import Context
from jaxops._kernels import Check, Grouping, Top, extreme
from jaxops._options import in_plain_jax
from jaxops._sharding import meshes

_OP = "Segments.from_keys"


def number_keys(
    keys: object, num_segments: object, mask: object, overflow: object
) -> tuple[jax.Array, int, Any]:
    """Returns the rows' ids, the number of segments, and each segment's key."""
    array = as_indices(_OP, "keys", keys)
    if array.ndim > 2 or array.shape[1:] == (0,):
        raise ValueError(
            f"{_OP}: keys has shape {array.shape}. Pass (rows,), or (rows, parts) for keys of one "
            "or more parts."
        )
    if array.dtype in (np.uint8, np.uint16):  # which cannot hold the -1 of an unused segment
        array = array.astype(np.int32)
    real = None if mask is None else _as_mask(mask, array.shape)
    size = None if num_segments is None else as_size(_OP, "num_segments", num_segments)
    rows = array.shape[0]
    checks = may_overflow(_OP, overflow, rows, rows if size is None else size)

    values = concrete(array)
    if values is not None and not is_symbolic(size or 0):
        flags = np.ones(len(values), bool) if real is None else concrete(real)
        if flags is not None:
            return _number_concrete(values, flags, size, checks)
    if size is None:
        raise ValueError(
            f"{_OP}: num_segments=None needs the values of keys and mask, which are traced here. "
            "Pass num_segments as a static int: the most distinct keys that there can be."
        )
    if values is not None and not fits_jax(values):
        raise ValueError(
            f"{_OP}: keys of dtype {values.dtype} do not fit 32 bits, and the mask is traced. "
            "Enable jax_enable_x64, or split each key into two parts."
        )
    ids, unique = _number_traced(Context(_OP, plain=in_plain_jax()), size, checks, array, real)
    return ids, size, unique


def _check(distinct: Any, size: int) -> Check:
    return Check(
        ids=distinct, segments=size, name="num_segments", holder="keys", units="distinct keys"
    )


def _as_mask(mask: object, keys: tuple[int, ...]) -> Any:
    array = as_mask(_OP, mask)
    if array.shape != keys[:1]:
        fix = f"Pass one entry a row: {keys[:1]}."
        if array.shape == keys:
            fix = (
                f"Keys of that shape are {keys[0]} keys of {keys[1]} parts. To make each entry a "
                "key of its own, pass keys.ravel() and mask.ravel()."
            )
        raise ValueError(f"{_OP}: mask has shape {array.shape}. {fix}")
    return array


def _number_concrete(
    keys: np.ndarray, real: np.ndarray, size: int | None, checks: bool
) -> tuple[jax.Array, int, Any]:
    """Uses NumPy, so that a data loader's changing shapes compile nothing."""
    parts = keys if keys.ndim == 2 else keys[:, None]
    order = np.flatnonzero(real)[np.lexsort(parts[real].T[::-1])]
    ordered, fresh = parts[order], np.ones(len(order), bool)
    fresh[1:] = (ordered[1:] != ordered[:-1]).any(1)
    ids, found = np.full(len(keys), -1, np.int32), keys[order[fresh]]
    ids[order] = fresh.cumsum() - 1
    if size is not None and len(found) > size:
        if checks:
            raise ValueError(_check(len(found), size).message(_OP, len(found)))
        ids[ids >= size], found = -1, found[:size]
    size = len(found) if size is None else size
    unused = np.full((size - len(found), *keys.shape[1:]), -1).astype(keys.dtype)
    unique = np.concatenate([found, unused])
    return from_host(ids), size, from_host(unique) if fits_jax(found) else unique


@jax.jit(static_argnums=(0, 1, 2))
def _number_traced(
    ctx: Context, size: int, checks: bool, keys: jax.Array, real: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    def default_specs() -> tuple[PartitionSpec, PartitionSpec]:
        return PartitionSpec(jax.typeof(keys).sharding.spec.partitions[0]), PartitionSpec()

    with keeping_64_bits(keys):
        number = functools.partial(_number, ctx, size, checks)
        return meshes.on_mesh(_OP, number, (keys, real), None, default_specs)


def _number(
    ctx: Context, size: int, checks: bool, keys: jax.Array, real: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Sorts the rows by key, and starts a new segment wherever the key changes."""
    rows, take = keys.shape[0], functools.partial(steps.take_rows, ctx)
    numbers, parts = jnp.arange(rows, dtype=np.int32), expand(keys, 2)
    order = numbers if real is None else where(real, numbers, -1)
    parts, order = vary_together(parts, order)
    # A stable sort by each part, from the last, orders whole keys. Padding goes to the end as -1.
    for part in reversed(range(parts.shape[1])):
        ids, x = where(order < 0, order, 0), take(parts[:, part], order)
        moves = ctx.run(Top(ids=ids, segments=1, x=x, count=rows))[0][0]
        order = take(order + 1, moves) - 1

    changes = (take(parts, order) != take(parts, take(order, numbers - 1))).any(1)
    is_new = (((numbers == 0) | changes) & (order >= 0)).astype(np.int32)
    ranks = jnp.cumsum(is_new, dtype=np.int32) - 1
    if checks:
        ranks += steps.enforce(ctx, _check(is_new.sum(dtype=np.int32), size))
    ranks = where((order >= 0) & in_range(ranks, size), ranks, -1)
    (ids,) = ctx.run(extreme("max", Grouping(ids=order, segments=rows), ranks))
    (holders,) = ctx.run(extreme("max", Grouping(ids=ranks, segments=size), order))
    unused = np.array(-1).astype(keys.dtype)
    unique = where(expand(holders >= 0, keys.ndim), take(keys, holders), unused)
    return where(ids < 0, -1, ids), unique
