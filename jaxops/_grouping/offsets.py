"""Numbers consecutive rows from their segments' lengths, offsets or starts.

Each function returns the ids and the number of segments. Known values are checked and labelled in
NumPy, so that a data loader's changing shapes compile nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import concrete
from jaxops._arrays import MAX_ROWS, from_host, in_range, is_symbolic, where
from jaxops._common.indices import as_indices, as_size, to_int32
from jaxops._common.reports import report
from jaxops._options import in_plain_jax

# A program holds ids as a constant up to this many rows. More make it large, and slow to compile.
_LARGEST_CONSTANT = 2**16


def by_lengths(op: str, lengths: object, num_rows: object) -> tuple[jax.Array, int]:
    array, values = _as_vector(op, "lengths", lengths)
    if values is not None:
        as_size(op, "the largest of lengths", values.max(initial=0))
        return _labelled(op, "lengths", np.pad(values.cumsum(dtype=np.int64), (1, 0)), num_rows)
    rows = _required(op, "lengths", num_rows)
    # A length beyond the rows is cut to one more than them, which `checkify` still sees.
    most = rows if is_symbolic(rows) else min(rows + 1, MAX_ROWS)
    array = to_int32(array, most)
    report(f"{op}: lengths must not be negative.", jnp.all(array >= 0))
    ends = jnp.cumsum(array.clip(0, jnp.int32(most)))
    return _labelled(op, "lengths", jnp.pad(ends, (1, 0)), rows)


def by_offsets(op: str, offsets: object, num_rows: object) -> tuple[jax.Array, int]:
    array, values = _as_vector(op, "offsets", offsets)
    if array.size == 0:
        raise ValueError(f"{op}: offsets is empty. Pass num_segments + 1 entries, at least [0].")
    return _labelled(op, "offsets", array if values is None else values, num_rows)


def by_starts(op: str, starts: object, num_rows: object) -> tuple[jax.Array, int]:
    (array, values), rows = _as_vector(op, "starts", starts), as_size(op, "num_rows", num_rows)
    if values is None or is_symbolic(rows):
        offsets = jnp.pad(to_int32(array, MAX_ROWS), (0, 1), constant_values=jnp.int32(rows))
        return _labelled(op, "starts", offsets, rows)
    _check_order(op, "starts", values, rows)
    return _labelled(op, "starts", np.append(values.astype(np.int64), rows), rows)


def _labelled(op: str, name: str, offsets: Any, num_rows: object) -> tuple[jax.Array, int]:
    is_known, segments = isinstance(offsets, np.ndarray), offsets.shape[0] - 1
    rows = _required(op, name, int(offsets[-1]) if is_known and num_rows is None else num_rows)
    if is_known and not is_symbolic(rows):
        _check_order(op, name, offsets, rows)
        if rows > _LARGEST_CONSTANT and isinstance(jax.device_put(0), jax.core.Tracer):  # in `jit`
            return _label_traced(offsets.astype(np.int32), rows), segments
        ids = np.append(np.arange(-1, segments, dtype=np.int32), np.int32(-1))
        lengths = np.diff(offsets.astype(np.int64), prepend=0, append=rows)
        return from_host(ids.repeat(lengths)), segments
    offsets = to_int32(offsets, MAX_ROWS)
    rising = jnp.all(offsets[:-1] <= offsets[1:])
    within = (offsets[0] >= 0) & (offsets[-1] <= jnp.int32(rows))
    message = f"{op}: {name} must describe rows in order, from 0 up to num_rows={rows}."
    report(message, rising & within)
    return _label_traced(offsets, rows), segments


@jax.jit(static_argnums=1)
def _label_traced(offsets: jax.Array, rows: int) -> jax.Array:
    """Clips offsets into order. A row's segment is the number of offsets up to it, less one."""
    offsets = offsets.clip(0, jnp.int32(rows))
    if in_plain_jax() and not is_symbolic(offsets.size):  # ONNX has no running max of integers
        for reach in (2**level for level in range((offsets.size - 1).bit_length())):
            earlier = jax.lax.pad(offsets[:-reach], np.int32(0), [(reach, 0, 0)])
            offsets = jax.lax.max(offsets, earlier)
    else:
        offsets = jax.lax.cummax(offsets)
    ids = jnp.cumsum(jnp.zeros(rows + 1, np.int32).at[offsets].add(1)[:-1]) - 1
    return where(in_range(ids, offsets.size - 1), ids, -1)


def _as_vector(op: str, name: str, value: object) -> tuple[Any, np.ndarray | None]:
    """The array, and its values if they are known."""
    array = as_indices(op, name, value)
    if array.ndim != 1:
        raise ValueError(f"{op}: {name} has shape {array.shape}. Pass a one-dimensional array.")
    if (values := concrete(array)) is not None and (negative := np.flatnonzero(values < 0)).size:
        at = negative[0]
        raise ValueError(f"{op}: {name}[{at}] = {values[at]} is negative. Pass 0 or more.")
    # On an explicit mesh, a running sum needs the whole vector on each device.
    if any((sharding := jax.typeof(array).sharding).spec.partitions):
        array = jax.reshard(array, sharding.update(spec=jax.P()))
    return array, values


def _required(op: str, name: str, num_rows: object) -> int:
    if num_rows is None:
        raise ValueError(
            f"{op}: num_rows=None needs the values of {name}, which are traced here. "
            "Pass num_rows as a static int."
        )
    return as_size(op, "num_rows", num_rows)


def _check_order(op: str, name: str, values: np.ndarray, rows: int) -> None:
    if (falls := np.flatnonzero(values[:-1] > values[1:])).size:
        at = falls[0]
        raise ValueError(
            f"{op}: {name} must not fall, but {name}[{at}] = {values[at]} is followed by "
            f"{values[at + 1]}. For rows in any order, use Segments.from_ids."
        )
    if values.size and values[-1] > rows:
        raise ValueError(
            f"{op}: {name} reach row {values[-1]}, which overruns num_rows={rows}. "
            f"Pass the data's number of rows, and {name} that stay within it."
        )
