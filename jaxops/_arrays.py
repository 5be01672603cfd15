"""Small facts about arrays and dtypes that the segment ops, kernels and back ends share."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

MAX_ROWS = 2**31 - 1
_NO_MESH = jax.sharding.AbstractMesh((), ())

Combiner = Literal["sum", "prod", "max", "min"]


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values of `dtype` are combined."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if narrow else dtype)


def wide_type(dtype: np.dtype) -> np.dtype:
    """float32 for narrower floats, int32 for narrower integers and booleans, else `dtype`."""
    is_narrow_integer = dtype.itemsize < 4 and not jnp.issubdtype(dtype, jnp.inexact)
    return np.dtype(np.int32) if is_narrow_integer else accumulator(dtype)


def promoted(*dtypes: np.dtype) -> np.dtype:
    """The dtype in which these meet, under strict promotion as well."""
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(jnp.promote_types, dtypes)


def identity(op: Combiner, dtype: DTypeLike) -> np.ndarray:
    """The scalar that changes nothing when it is combined with another."""
    value: float
    if op not in ("max", "min"):
        value = op == "prod"
    elif jnp.issubdtype(dtype, jnp.inexact):
        value = -np.inf if op == "max" else np.inf
    elif dtype == np.bool_:
        value = op == "min"
    else:
        value = jnp.iinfo(dtype).min if op == "max" else jnp.iinfo(dtype).max
    return np.array(value, dtype)


def expand(array: jax.Array, rank: int) -> jax.Array:
    """Appends axes of size 1 up to `rank`."""
    return jax.lax.expand_dims(array, range(array.ndim, rank))


def over_features(f: Callable[..., jax.Array], count: int) -> Callable[..., jax.Array]:
    """Maps a function of one feature over `count` axes, from axis 1 of its arguments and result."""
    for _ in range(count):
        f = jax.vmap(f, 1, 1)
    return f


def in_range(index: jax.Array, size: int) -> jax.Array:
    return (index >= 0) & (index < jnp.asarray(size, np.int32))


def where(condition: jax.Array, x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`jnp.where` that gives a Python number the other side's dtype, which jax2onnx would not."""
    dtype = next(side.dtype for side in (x, y) if isinstance(side, jax.Array | np.ndarray))
    x, y = (np.array(side, dtype) if isinstance(side, int | float) else side for side in (x, y))
    if jax.typeof(x).dtype == jax.typeof(y).dtype == np.bool_:  # which onnxruntime cannot select
        return (condition & x) | (~condition & y)
    return jnp.where(condition, x, y)


def spoil(array: jax.Array, is_wrong: jax.Array) -> jax.Array:
    """Makes the entries that `is_wrong` marks, along the first axes, NaN in value and in gradient.

    As in JAX's `mode="fill"`, other dtypes get the least signed or the largest unsigned value.
    """
    is_wrong = expand(is_wrong, array.ndim)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        is_signed = jnp.issubdtype(array.dtype, jnp.signedinteger)
        return where(is_wrong, identity("max" if is_signed else "min", array.dtype), array)
    # A NaN constant would trip `jax.debug_nans` on every call.
    factor = jnp.sqrt(jnp.where(is_wrong, np.float32(-1), np.float32(1))).astype(array.dtype)
    return jnp.where(is_wrong, array * factor, array)


def divide_by_count(y: jax.Array, divisor: jax.Array | None) -> jax.Array:
    """`y / max(divisor, 1)` for a count, in float32 if `y` is narrower. `None` stands for 1."""
    if divisor is None:
        return y
    wide = accumulator(y.dtype)
    return y.astype(wide) / expand(jnp.maximum(divisor, 1).astype(wide), y.ndim)


def exact_divmod(
    wrapped: jax.Array, divisor: jax.Array, guess: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`divmod` of a dividend that has wrapped around in its signed dtype, given a close quotient.

    What the guess leaves of the dividend is small, so it comes out right in wrapping arithmetic.
    """
    left = wrapped - guess.astype(wrapped.dtype) * divisor
    return guess + (left // divisor).astype(guess.dtype), left % divisor


def materialize(array: jax.Array) -> jax.Array:
    """Makes XLA store a floating-point array, so that all its readers see the same numbers.

    XLA may otherwise recompute it inside each reader, and skip its rounding to half precision in
    some. A value then differs from the maximum that it gave, and gets no gradient.
    """
    return _barrier(array) if jnp.issubdtype(array.dtype, jnp.inexact) else array


# JAX's own rule puts a barrier on the tangent too, so a gradient could not fuse with its reader.
_barrier = jax.custom_jvp(jax.lax.optimization_barrier)
_barrier.defjvp(lambda primals, tangents: (_barrier(*primals), *tangents))


def is_symbolic(*sizes: int) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def would_narrow(*trees: object) -> bool:
    """Whether these hold a 64-bit type that JAX is now set to cut to 32 bits."""
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(trees) if hasattr(leaf, "dtype")]
    return any(jax.dtypes.canonicalize_dtype(d, allow_extended_dtype=True) != d for d in dtypes)


def keeping_64_bits(*trees: object) -> contextlib.AbstractContextManager[object]:
    """Enables 64-bit types if these hold one.

    Derivatives and lowerings are traced later than the call, when its `enable_x64` may have ended.
    """
    return jax.enable_x64(True) if would_narrow(trees) else contextlib.nullcontext()


def eagerly_if_known(function: Callable[[jax.Array], jax.Array], array: Any) -> jax.Array:
    """Calls `function` so that known values stay known inside `jit`, whatever mesh is set."""
    if isinstance(array, jax.core.Tracer):
        return function(array)
    with jax.core.eval_context():
        try:
            own_mesh = jax.set_mesh(getattr(getattr(array, "sharding", None), "mesh", None))
        except ValueError:  # under a named axis, where the mesh cannot be set
            is_manual = jax.sharding.get_abstract_mesh().manual_axes
            with jax.sharding.use_abstract_mesh(_NO_MESH):
                # `shard_map` cannot close over a result that lies on its mesh.
                return from_host(np.asarray(function(array))) if is_manual else function(array)
        with own_mesh:
            return function(array)


def from_host(array: np.ndarray) -> jax.Array:
    """Unlike `jnp.asarray`, this compiles nothing for a new shape, and stays known inside `jit`."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(_NO_MESH):
        return jax.device_put(array)


def batch_starts(table: tuple[int, ...], rank: int) -> jax.Array:
    """Where each entry of a table of shape `(*batch, rows)` starts, once laid end to end."""
    *batch, rows = table
    return expand(jnp.arange(math.prod(batch), dtype=np.int32).reshape(batch) * rows, rank)


def flat_index(index: jax.Array, table: tuple[int, ...]) -> jax.Array:
    """Indices into a table of shape `(*batch, rows)`, once both are laid end to end."""
    if math.prod(table[:-1]) != 1:
        index = jnp.where(in_range(index, table[-1]), index + batch_starts(table, index.ndim), -1)
    return index.reshape(index.size)


def max_keys(op: Literal["max", "min"], values: jax.Array) -> jax.Array:
    """Integers whose max is the floats' `op`, with NaN on top. No float has the lowest two."""
    integer = np.dtype(f"int{8 * values.dtype.itemsize}")
    bits, highest = (values if op == "max" else -values).view(integer), identity("min", integer)
    return jnp.where(jnp.isnan(values), highest, jnp.where(bits < 0, bits ^ highest, bits))


def from_max_keys(op: Literal["max", "min"], keys: jax.Array, dtype: np.dtype) -> jax.Array:
    values = jnp.where(keys < 0, keys ^ identity("min", keys.dtype), keys).view(dtype)
    return values if op == "max" else -values


def sort_keys(x: jax.Array, descending: bool) -> jax.Array:
    """Integers that rise in the order asked for. NaN has the lowest, and both zeros the same."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        return ~x if descending else x
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = x.view(integer)
    size = bits & identity("min", integer)
    keys = jnp.where((bits < 0) == descending, size, -size)
    return jnp.where(jnp.isnan(x), identity("max", integer), keys)
