"""What the compiled back ends share: a kernel call as flat arrays of the dtypes that they read."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import MAX_ROWS, expand, in_range
from jaxops._kernels import Contract, Kernel

TABLES = ("x", "y", "gate_x", "gate_best")


def too_large(kernel: Kernel) -> str | None:
    """Why the batch cannot be laid end to end, if so."""
    shapes = [r.shape for r in kernel.results()] + [a.shape for a in kernel.operands().values()]
    rows = max(math.prod(shape[: kernel.axis + 1]) for shape in shapes)
    # The operands of a contraction hold its segments, which the batch may share.
    if max(rows, 0 if isinstance(kernel, Contract) else all_segments(kernel)) > MAX_ROWS:
        return "the whole vmap batch has more than 2^31 - 1 rows or segments"
    return None


def all_segments(kernel: Kernel) -> int:
    return math.prod(kernel.ids.shape[:-1]) * kernel.segments


def unbatched(k: Contract) -> Contract:
    """Lays the batch end to end, as one call with no batch axes."""
    arrays = k.operands()
    rows = {index: k.table_rows(index) for index in ("ids", "sources") if index in arrays}
    for index, shape in rows.items():  # its tables all take the one flat index
        for name, table in k.tables(index).items():
            arrays[name] = jnp.broadcast_to(table, shape + table.shape[len(shape) :])
    if "gate_edge" in arrays and k.axis:
        start = batch_starts(k.ids.shape, arrays["gate_edge"].ndim)
        arrays["gate_edge"] = jnp.where(arrays["gate_edge"] < 0, -1, arrays["gate_edge"] + start)
    flat = {name: jax.lax.collapse(array, 0, k.axis + 1) for name, array in arrays.items()}
    flat |= {index: flat_index(arrays[index], shape) for index, shape in rows.items()}
    shape = (math.prod(k.shape[: k.axis + 1]), *k.shape[k.axis + 1 :])
    return k.replace(**flat, segments=math.prod(rows["ids"]), shape=shape)


def flatten(kernel: Kernel) -> dict[str, jax.Array]:
    """The operands with the batch laid end to end: indices as vectors, the rest as matrices."""
    if isinstance(kernel, Contract):
        kernel = unbatched(kernel)
    flat = {n: a.reshape(flat_type(a, kernel.axis).shape) for n, a in kernel.operands().items()}
    flat["ids"] = flat_index(kernel.ids, (*kernel.ids.shape[:-1], kernel.segments))
    return flat | ({"sources": flat["sources"].ravel()} if "sources" in flat else {})


def is_shared_in_part(k: Contract, table: jax.Array) -> bool:
    """Whether `unbatched` copies the table, because another of the same index is not shared."""
    indices = (i for i in ("ids", "sources") if any(table is t for t in k.tables(i).values()))
    return any(table.shape[: k.axis + 1] != k.table_rows(index) for index in indices)


def flat_type(array: jax.Array | jax.ShapeDtypeStruct, axis: int) -> jax.ShapeDtypeStruct:
    shape = math.prod(array.shape[: axis + 1]), math.prod(array.shape[axis + 1 :])
    return jax.ShapeDtypeStruct(shape, array.dtype)


def batch_starts(table: tuple[int, ...], rank: int) -> jax.Array:
    """Where each entry of a table of shape `(*batch, rows)` starts, once laid end to end."""
    *batch, rows = table
    return expand(jnp.arange(math.prod(batch), dtype=np.int32).reshape(batch) * rows, rank)


def flat_index(index: jax.Array, table: tuple[int, ...]) -> jax.Array:
    if math.prod(table[:-1]) != 1:
        index = jnp.where(in_range(index, table[-1]), index + batch_starts(table, index.ndim), -1)
    return index.reshape(index.size)
