"""Checks of ids and other index arrays, which use the values wherever they are known."""

from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import Overflow, as_choice, as_flag, as_int, concrete, read_array
from jaxops._arrays import MAX_ROWS, is_symbolic, keeping_64_bits


def as_indices(op: str, name: str, value: Any) -> Any:
    """Returns an integer array of at least one dimension."""
    array = read_array(op, name, value)
    if array.size == 0 and not jnp.issubdtype(array.dtype, jnp.integer):  # as np.array([]) is
        array = array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        fix = _conversion(name, array)
        raise TypeError(f"{op}: {name} must have an integer dtype, got {array.dtype}. {fix}")
    if array.ndim == 0:
        raise ValueError(f"{op}: {name} has shape (), a scalar. Pass an array, one entry each.")
    as_size(op, f"the size of {name}", array.size)
    return array


def _conversion(name: str, array: Any) -> str:
    """How to make ids of an array. A mask that is only converted would group the wrong rows."""
    convert, is_bool = "it with .astype(jnp.int32).", array.dtype == np.bool_
    if name == "segment_ids" and array.ndim == 2:
        mask = "For a (batch, tokens) mask, pass jaxops.Segments.from_mask"
        return (
            f"{mask}(mask)." if is_bool else f"{mask}(mask > 0). If it holds ids, convert {convert}"
        )
    if is_bool:
        return (
            "If it is a mask, give -1 to what it leaves out, as in jnp.where(mask, ids, -1). "
            f"If False and True stand for 0 and 1, convert {convert}"
        )
    return f"Convert {convert}"


def as_mask(op: str, value: Any) -> Any:
    """Returns booleans. Floats are refused, since a mask of 0 and -inf keeps its zeros."""
    array = read_array(op, "mask", value)
    if array.size and jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(f"{op}: mask has dtype {array.dtype}. Pass booleans, as in mask > 0.")
    return array.astype(bool)


def as_hint(op: str, name: str, value: Any) -> bool:
    """Reads a flag such as `indices_are_sorted`. No result depends on it, so it may be traced."""
    if isinstance(value, jax.Array | np.ndarray) and value.size == 1:
        return not isinstance(value, jax.core.Tracer) and bool(value)
    return value is not None and as_flag(op, name, value)


def as_size(op: str, name: str, value: Any) -> int:
    """Returns a static number of rows or segments."""
    size = as_int(op, name, value, minimum=0)
    if not is_symbolic(size) and size > MAX_ROWS:
        raise ValueError(f"{op}: {name}={size} is above the limit of 2^31 - 1. Split the input.")
    return size


def as_slots(op: str, name: str, value: Any, segments: int) -> int:
    """Returns a static number of entries for each segment."""
    count = as_int(op, name, value, minimum=0)
    if not is_symbolic(count, segments) and count * max(segments, 1) > MAX_ROWS:
        raise ValueError(
            f"{op}: {name}={count} for each of {segments} segments is above the limit of 2^31 - 1 "
            "in all. Pass a smaller one, or split the input."
        )
    return count


def may_overflow(op: str, overflow: object, rows: int, limit: int) -> bool:
    """Whether `overflow` asks for a check, and there are rows enough to exceed `limit`."""
    checks = as_choice(op, "overflow", overflow, get_args(Overflow)) == "error"
    return checks and jax.core.min_dim(rows, limit) != rows


def to_int32(index: Any, size: int) -> Any:
    """Returns int32 indices. One outside `[0, size)` stays outside, on the same side."""
    if index.dtype == np.int32:
        return index
    if index.dtype.itemsize < 4:
        return index.astype(np.int32)
    limit = MAX_ROWS if is_symbolic(size) else size
    lowest = -1 if jnp.issubdtype(index.dtype, jnp.signedinteger) else 0
    with keeping_64_bits(index):
        return index.clip(*np.array([lowest, limit], index.dtype)).astype(np.int32)


def infer_num_segments(op: str, ids: Any) -> int:
    values = concrete(ids)
    if values is None:
        raise ValueError(
            f"{op}: num_segments=None needs the values of segment_ids, which are traced here. "
            "Pass num_segments as a static int, or pass jaxops.Segments in place of the ids."
        )
    size = max(int(values.max()) + 1, 0) if values.size else 0
    if size > max(2**24, 16 * values.size):
        raise ValueError(
            f"{op}: segment_ids holds {size - 1} among only {values.size} rows, which looks like a "
            "stray id. Pass num_segments: ids from there on are padding."
        )
    return as_size(op, "num_segments", size)


def check_sorted(op: str, ids: Any, size: int | None) -> None:
    """Raises if known ids fall, padding aside. Without a `size`, nothing is padding."""
    values = concrete(ids)
    if values is None or values.size == 0:
        return
    values = values.ravel()
    if size is None and values.min() < 0:
        at = np.argmax(values < 0)
        raise ValueError(
            f"{op}: segment_ids[{at}] = {values[at]} is negative. "
            "Pass num_segments to treat such rows as padding."
        )
    if np.all(values[:-1] <= values[1:]) or is_symbolic(size or 0):
        return
    real = np.flatnonzero((values >= 0) & (size is None or values < size))
    falls = np.flatnonzero(values[real[:-1]] > values[real[1:]])
    if falls.size:
        i, j = real[falls[0]], real[falls[0] + 1]
        raise ValueError(
            f"{op}: segment_ids must be sorted, but segment_ids[{i}] = {values[i]} comes before "
            f"segment_ids[{j}] = {values[j]}. Sort the rows, or use segment_sum, segment_mean, "
            "segment_max or segment_min, which take ids in any order."
        )
