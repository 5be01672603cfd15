"""How a kernel call takes on the axis of a `vmap`: as a batch axis, or as more features."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.interpreters.batching import bdim_at_front

from jaxops._arrays import is_symbolic
from jaxops._kernels import EdgeContraction, Kernel, Matmul, Multilinear, Results, Run

# From this many features on, repeating the ids costs less than moving the rows.
_WIDE = 16
_INDICES = ("ids", "sources", "places")
_WEIGHTS = ("weights", "winner_weights")


def batch(
    run: Run, kernel: Kernel, dims: Sequence[int | None], size: int
) -> tuple[Results, list[int | None]]:
    """Runs a kernel whose operands are mapped along `dims`. Returns the results and their axes."""
    arrays = kernel.operands()
    mapped = {name: dim for name, dim in zip(arrays, dims, strict=True) if dim is not None}
    if not mapped:
        results = run(kernel)
        return results, [None] * len(results)

    if (position := _place_among_features(kernel, mapped)) is not None:
        moved = {name: jnp.moveaxis(arrays[name], dim, position) for name, dim in mapped.items()}
        results = run(kernel.replace_keeping_order(**moved).batched(position, size))
        return results, [position if r.ndim > position else None for r in results]

    # A table that an index reads is shared by the batch, and not copied for each entry.
    tables = kernel.tables("ids") if isinstance(kernel, Multilinear) else {}
    tables |= {name: a for name, a in arrays.items() if kernel.rows_of(name) == "nodes"}
    sizes = {name: 1 if name in tables and name not in mapped else size for name in arrays}
    moved = {name: bdim_at_front(a, mapped.get(name), sizes[name]) for name, a in arrays.items()}
    results = run(kernel.replace_keeping_order(**moved).batched(0, size))
    return results, [0] * len(results)


def _place_among_features(kernel: Kernel, mapped: dict[str, int]) -> int | None:
    """Where the mapped axis can join the features, if the indices are shared and that is faster."""
    arrays = kernel.operands()
    tables = [name for name in arrays if name not in _INDICES + _WEIGHTS]
    weights: dict[str, jax.Array] = {name: arrays[name] for name in _WEIGHTS if name in arrays}
    if isinstance(kernel, Matmul):
        return None
    if not mapped.keys().isdisjoint(_INDICES) or any(name not in mapped for name in tables):
        return None

    dim, table = mapped[tables[0]], arrays[tables[0]]
    shape = table.shape[:dim] + table.shape[dim + 1 :]
    first = kernel.axis + 1
    width = math.prod(shape[first:])
    writes_nodes = isinstance(kernel, EdgeContraction) and kernel.x is None
    nodes = kernel.results()[0].shape[kernel.axis] if writes_nodes else shape[kernel.axis]
    edges = kernel.ids.shape[-1]
    # Moving the axis copies the tables, of which a few edges may read only a part.
    if dim < first and (is_symbolic(width, nodes, edges) or width >= _WIDE or nodes > edges):
        return None
    # Weights cover the first feature axes. If they are mapped, the new axis must be one of those,
    # and if they are shared it must come after them.
    is_dot = isinstance(kernel, EdgeContraction) and kernel.output == "weights"
    if is_dot or any(name in mapped for name in weights):
        return first if all(name in mapped for name in weights) else None
    return max(dim, first, *(array.ndim for array in weights.values()))
