"""The kernels as functions of flat arrays. Names are the fields of `Arguments` in terms.cuh."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Type

from jaxops._backends.cuda import grids, library, toolchain, tuning
from jaxops._backends.cuda.errors import Unusable
from jaxops._backends.cuda.grids import Arrays, Grid
from jaxops._backends.cuda.variants import Term, Variant

_HUB_STRIDE = 512  # kStride in hubs.cuh
_SERIAL_EDGES = 4096  # float32 adds this many terms in turn with a relative error under 1.3e-4


class Edges(NamedTuple):
    """The operands of a call and the sizes of its tables, with a batch laid end to end."""

    arrays: Arrays
    nodes: int
    segments: int
    width: int
    onto_sources: bool = False
    negated: bool = False  # whether keys are those of minus the product, for a min
    is_sorted: bool = False  # whether the edges of each target are adjacent, padding aside

    @property
    def size(self) -> int:
        return self.arrays["ids"].size

    @property
    def table_rows(self) -> int:
        return self.nodes if self.onto_sources else self.segments

    @property
    def is_empty(self) -> bool:
        return 0 in (self.size, self.nodes, self.segments, self.width)

    @property
    def heads(self) -> int:
        weights = self.arrays.get("weights", self.arrays.get("winner_weights"))
        return 1 if weights is None else max(weights.shape[1], 1)

    def grid(self, term: Term, result: str = "absent", counts: bool = False) -> Grid:
        span = self.width // self.heads
        variant = grids.variant("reduce", self.arrays, self.width, span, term, result, counts)
        return Grid(variant, self.size, self.width)

    def words(self) -> dict[str, int]:
        names = ("nodes", "segments", "width", "onto_sources", "negated", "table_rows", "heads")
        sizes = {name: getattr(self, name) for name in names}
        return sizes | {"edges": self.size, "span": self.width // self.heads}


def accumulate(edges: Edges, term: Term, counts: bool = False) -> list[jax.Array]:
    """Combines the terms of edges in any order into a table of zeros, by atomic operations.

    Returns a table for each part of the total, and then with `counts` each row's number of edges.
    """
    size, width, tiles = edges.table_rows, edges.width, tuning.TILES
    grid = edges._replace(width=width or 1).grid(term, counts=counts)
    variant, dtype = grid.variant, np.dtype(grid.variant.total)
    copies = min(edges.size // (tiles.edges_per_entry * max(size, 1)), tiles.most_copies)
    copies = 1 if copies < tiles.fewest_copies or edges.is_sorted else copies
    tables = {"out": jnp.zeros((copies, size, variant.parts, width), dtype)}
    tables |= {"counts": jnp.zeros((copies, size), np.uint32)} if counts else {}
    words = edges.words() | {"copies": copies}

    # Integers combine to the same bits in any order, so their tiles carry nothing over.
    joins = dtype != np.uint32 and grid.tiles > 1
    if edges.is_empty:
        pass
    elif term == "product" and not edges.is_sorted and edges.size > _SERIAL_EDGES:
        words["samples"] = samples = edges.size // _HUB_STRIDE
        tables["hubs"] = jnp.zeros(2 * samples * width + copies * size, np.uint32)
        tables = _hubs(edges, variant, tables, words, finishes=False)
        tables = _reduce(edges, grid, tables, {}, words, joins)
        tables = _hubs(edges, variant, tables, words, finishes=True)
    else:
        tables = _reduce(edges, grid, tables, {}, words, joins)

    out = tables["out"].max(0) if term in ("key", "number") else tables["out"].sum(0, dtype)
    parts = [out[:, part] for part in range(variant.parts)]
    if dtype == np.uint32:  # undoes `combine_transposed` in runs.cuh
        shape = size, variant.vector, width // variant.vector
        parts = [part.reshape(shape).swapaxes(1, 2).reshape(size, width) for part in parts]
    return [*parts, tables["counts"].sum(0, np.uint32)] if counts else parts


def store(edges: Edges, term: Term, dtype: np.dtype, fill: np.ndarray, mean: bool) -> Arrays:
    """For sorted edges: stores each finished row of `result` once, and `fill` in the empty ones.

    `counts` is right only with `mean`.
    """
    grid = edges.grid(term, dtype.name, mean)
    counts = {"counts": jnp.zeros(edges.table_rows, np.uint32)}
    result = {"result": Type((edges.table_rows, edges.width), dtype)}
    words = edges.words() | {"fill": int(fill.view(np.uint32))}
    return _reduce(edges, grid, counts, result, words, joins=True, fills=True)


def softmax(edges: Edges, term: Term) -> jax.Array:
    """For sorted edges: the softmax of `x` or, given `shares`, its Jacobian times `x`."""
    grid, words = edges.grid(term, "float32"), edges.words()
    types = {
        "out": Type((edges.segments, grid.variant.parts, edges.width), np.float32),
        "result": Type((edges.size, edges.width), np.float32),
    }
    written = _reduce(edges, grid, {}, types, words, joins=grid.tiles > 1)
    if grid.tiles == 1:
        return written["result"]
    words |= _layout(grid) | {"finishes": True}
    updated = _types({"result": written["result"]})
    blocks = grid.tiles * grid.strips
    return _launch(grid.variant, blocks, edges.arrays | written, updated, words)["result"]


def dot(edges: Edges, heads: int) -> jax.Array:
    """The sum of each edge's terms within each head, and 0 for padding."""
    if edges.is_empty:
        return jnp.zeros((edges.size, heads), np.float32)
    span = edges.width // heads
    variant = grids.variant("dot", edges.arrays, edges.width, span)
    bits, groups = grids.log2_lanes(span // variant.vector), -(-edges.size // variant.rows) * heads
    if groups >= 2**31:
        raise Unusable(f"{edges.size} edges with {heads} heads are too many for one launch")
    words = edges.words() | {"heads": heads, "span": span, "log2_lanes": bits}
    out = {"out": Type((edges.size, heads), np.float32)}
    return _launch(variant, -(-(groups << bits) // variant.threads), edges.arrays, out, words)[
        "out"
    ]


def _reduce(
    edges: Edges,
    grid: Grid,
    tables: Arrays,
    fresh: dict[str, Type],
    words: dict[str, int],
    joins: bool,
    fills: bool = False,
) -> Arrays:
    """Launches reduce.cuh and, with `joins`, join.cuh. They update `tables` and write `fresh`."""
    types, words = _types(tables) | fresh | (grid.scratch() if joins else {}), words | _layout(grid)
    written = _launch(grid.variant, grid.tiles * grid.strips, edges.arrays | tables, types, words)
    if not joins:
        return written
    join = grid.joined()
    tiles = join.tiles + (join._replace(edges=edges.table_rows).tiles if fills else 0)
    return _launch(join.variant, tiles * grid.strips, written, types, words)


def _hubs(
    edges: Edges, reduction: Variant, tables: Arrays, words: dict[str, int], finishes: bool
) -> Arrays:
    """One of the two launches of hubs.cuh. The first zeroes the tables, in place of XLA."""
    tables = {name: tables[name] for name in ("out", "counts", "hubs") if name in tables}
    indices = {name: edges.arrays[name] for name in ("ids", "sources") if name in edges.arrays}
    variant = Variant("hubs", (), reduction.threads, 1, reduction.rows)
    if finishes:
        items, operands = words["samples"] * edges.width, tables
    else:
        rows, operands = words["copies"] * edges.table_rows, {"hubs": tables["hubs"]}
        items = max(tables["out"].size // 4, rows, words["samples"])
    blocks = items // variant.threads + 1
    words = words | {"finishes": finishes}
    return _launch(variant, blocks, indices | operands, _types(tables), words)


def _layout(grid: Grid) -> dict[str, int]:
    sizes = {name: getattr(grid, name) for name in ("log2_lanes", "strips", "tiles")}
    return sizes | {"carry_rows": grid.carry_rows()}


def _launch(
    variant: Variant, blocks: int, operands: Arrays, results: dict[str, Type], words: dict[str, int]
) -> Arrays:
    image = toolchain.image(variant)
    return library.launch(image, blocks, variant.threads, operands, results, words)


def _types(arrays: Arrays) -> dict[str, Type]:
    return {name: Type(array.shape, array.dtype) for name, array in arrays.items()}
