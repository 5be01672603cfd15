"""What the compiled back ends share: a kernel call as flat arrays of the dtypes that they read."""

import math

import jax
import jax.numpy as jnp

from jaxops._arrays import MAX_ROWS, batch_starts, flat_index
from jaxops._dispatch import Context
from jaxops._kernels import EdgeContraction, Kernel, Results

TABLES = ("x", "y", "winner_x", "winner_value")


def unsupported_reason(kernel: Kernel, ctx: Context) -> str | None:
    """Why no compiled back end can take this call, or `None`."""
    if ctx.exported:
        return "an exported program must run without jaxops's compiled kernels"
    if ctx.platforms != (ctx.platform,):
        return (
            f"the kernels are for {ctx.platform} and this program is for {', '.join(ctx.platforms)}"
        )
    if ctx.devices > 1:
        return (
            f"jaxops cannot split a call over {ctx.devices} devices with this JAX's partitioner, "
            "or for 64-bit types that only a `with` block enables"
        )
    shapes = [r.shape for r in kernel.results()] + [a.shape for a in kernel.operands().values()]
    rows = max(math.prod(shape[: kernel.axis + 1]) for shape in shapes)
    # A contraction's segments are already in `rows`, and its batch may share one table.
    if max(rows, 0 if isinstance(kernel, EdgeContraction) else all_segments(kernel)) > MAX_ROWS:
        return "the whole vmap batch has more than 2^31 - 1 rows or segments"
    return None


def all_segments(kernel: Kernel) -> int:
    return math.prod(kernel.ids.shape[:-1]) * kernel.segments


def unbatched(k: EdgeContraction) -> EdgeContraction:
    """Lays the batch end to end, as one call with no batch axes."""
    arrays = k.operands()
    rows = {index: k.table_rows(index) for index in ("ids", "sources") if index in arrays}
    for index, shape in rows.items():  # its tables all take the one flat index
        for name, table in k.tables(index).items():
            arrays[name] = jnp.broadcast_to(table, shape + table.shape[len(shape) :])
    if "winner_edge" in arrays and k.axis:
        start = batch_starts(k.ids.shape, arrays["winner_edge"].ndim)
        arrays["winner_edge"] = jnp.where(
            arrays["winner_edge"] < 0, -1, arrays["winner_edge"] + start
        )
    flat = {name: jax.lax.collapse(array, 0, k.axis + 1) for name, array in arrays.items()}
    flat |= {index: flat_index(arrays[index], shape) for index, shape in rows.items()}
    shape = (math.prod(k.shape[: k.axis + 1]), *k.shape[k.axis + 1 :])
    return k.replace(**flat, segments=math.prod(rows["ids"]), shape=shape)


def flatten(kernel: Kernel) -> dict[str, jax.Array]:
    """The operands with the batch laid end to end: indices as vectors, the rest as matrices."""
    if isinstance(kernel, EdgeContraction):
        kernel = unbatched(kernel)
    flat = {n: a.reshape(flat_type(a, kernel.axis).shape) for n, a in kernel.operands().items()}
    flat["ids"] = flat_index(kernel.ids, (*kernel.ids.shape[:-1], kernel.segments))
    return flat | ({"sources": flat["sources"].ravel()} if "sources" in flat else {})


def unflatten(kernel: Kernel, results: Results) -> Results:
    """Gives flat results the shapes and dtypes that the kernel promises."""
    pairs = zip(results, kernel.results(), strict=True)
    return [result.reshape(like.shape).astype(like.dtype) for result, like in pairs]


def is_shared_in_part(k: EdgeContraction, table: jax.Array) -> bool:
    """Whether `unbatched` copies the table, because another of the same index is not shared."""
    indices = (i for i in ("ids", "sources") if any(table is t for t in k.tables(i).values()))
    return any(table.shape[: k.axis + 1] != k.table_rows(index) for index in indices)


def flat_type(array: jax.Array | jax.ShapeDtypeStruct, axis: int) -> jax.ShapeDtypeStruct:
    shape = math.prod(array.shape[: axis + 1]), math.prod(array.shape[axis + 1 :])
    return jax.ShapeDtypeStruct(shape, array.dtype)
