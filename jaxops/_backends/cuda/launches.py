"""The kernels as functions of flat arrays: their variants, their grids and their scratch."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.cuda import library, toolchain, tuning
from jaxops._backends.cuda.variants import TYPED, Combine, Term, Variant

Arrays = dict[str, jax.Array]
_LOAD = 16  # the most bytes that one instruction loads
_HUB_STRIDE = 512  # kStride in hubs.cuh
_SERIAL_EDGES = 4096  # float32 adds this many terms in turn to within 1.3e-4


class Sizes(NamedTuple):
    """Of the tables, with a batch laid end to end."""

    nodes: int
    segments: int
    width: int


def reduce(
    arrays: Arrays,
    sizes: Sizes,
    term: Term,
    combine: Combine,
    *,
    onto_sources: bool = False,
    negated: bool = False,
    may_have_hubs: bool = False,
) -> jax.Array:
    """Combines the edges' terms into a table, which holds 0 where none goes."""
    tiles, edges, width = tuning.TILES, arrays["ids"].size, sizes.width
    size = sizes.nodes if onto_sources else sizes.segments
    dtype = np.dtype(np.float32 if term == "product" else np.uint32)
    if 0 in (edges, *sizes):
        return jnp.zeros((size, width), dtype)
    copies = min(edges // (tiles.edges_per_entry * size), tiles.most_copies)
    copies = 1 if copies < tiles.fewest_copies else copies
    tables = {"out": jnp.zeros((copies, size, width), dtype)}
    words = {**sizes._asdict(), "onto_sources": onto_sources, "negated": negated}
    samples = edges // _HUB_STRIDE if may_have_hubs and edges > _SERIAL_EDGES else 0
    hub_launch = functools.partial(_hubs, arrays, words | {"samples": samples})
    if samples:
        tables["hubs"] = jnp.zeros(2 * samples * width + copies * size, np.uint32)
        tables = hub_launch(tables, settles=False)

    while True:
        results = _level(arrays | tables, term, combine, words | {"samples": samples})
        tables = {name: results[name] for name in tables}
        if "carry" not in results:
            break
        arrays = {"ids": results["carry_ids"], "x": results["carry"]}
        term = "product" if term == "product" else "carried"
        words = Sizes(arrays["ids"].size, size, width)._asdict()
    out = (hub_launch(tables, settles=True) if samples else tables)["out"]
    if copies == 1:
        return out.reshape(size, width)
    return out.sum(0, dtype) if combine == "sum" else out.max(0)


def dot(arrays: Arrays, sizes: Sizes, heads: int) -> jax.Array:
    """The sum of each edge's terms within each head, and 0 for padding."""
    edges, width = arrays["ids"].size, sizes.width
    if 0 in (edges, *sizes):
        return jnp.zeros((edges, heads), np.float32)
    threads, vector = tuning.TILES.threads, _vector(arrays, width // heads)
    bits = _log2_lanes(width // heads // vector)
    image = toolchain.image(Variant("dot", _dtypes(arrays), threads, vector))
    results = {"out": jax.ShapeDtypeStruct((edges, heads), np.float32)}
    words = {**sizes._asdict(), "edges": edges, "heads": heads, "log2_lanes": bits}
    blocks = -(-(edges * heads << bits) // threads)
    return library.launch(image, blocks, threads, arrays, results, words)["out"]


def _level(arrays: Arrays, term: Term, combine: Combine, words: dict[str, int]) -> Arrays:
    """One launch of the reduction. With several tiles it leaves a carry of two rows for each."""
    tiles, edges, out = tuning.TILES, arrays["ids"].size, arrays["out"]
    copies, _, width = out.shape
    variant = _variant(arrays, width, term, combine)
    bits = _log2_lanes(width // variant.vector)
    strips = -(-width // (variant.vector << bits))
    count = -(-edges // (tiles.threads * variant.rows >> bits))
    results = _types({name: arrays[name] for name in ("out", "hubs") if name in arrays})
    if count > 1:
        results["carry_ids"] = jax.ShapeDtypeStruct((2 * count,), np.int32)
        results["carry"] = jax.ShapeDtypeStruct((2 * count, width), out.dtype)
    words = {**words, "edges": edges, "heads": _heads(arrays)}
    words |= {"log2_lanes": bits, "strips": strips, "copies": copies}
    image = toolchain.image(variant)
    return library.launch(image, count * strips, tiles.threads, arrays, results, words)


def _hubs(arrays: Arrays, words: dict[str, int], tables: Arrays, settles: bool) -> Arrays:
    """One of the two launches of hubs.cuh. The first also zeroes `out`, which saves XLA's."""
    (copies, _, width), threads = tables["out"].shape, tuning.TILES.threads
    indices = {name: arrays[name] for name in ("ids", "sources") if name in arrays}
    words = words | {"edges": arrays["ids"].size, "copies": copies, "settles": settles}
    rows = _variant(arrays, width, "product", "sum").rows
    image = toolchain.image(Variant("hubs", (), threads, 1, rows=rows))
    items = words["samples"] * width if settles else max(tables["out"].size // 4, words["samples"])
    operands = indices | (tables if settles else {"hubs": tables["hubs"]})
    return library.launch(image, items // threads + 1, threads, operands, _types(tables), words)


def _variant(arrays: Arrays, width: int, term: Term, combine: Combine) -> Variant:
    per_column = 1 < _heads(arrays) == width
    vector = _vector(arrays, width if per_column else width // _heads(arrays))
    return Variant(
        "reduce",
        _dtypes(arrays),
        tuning.TILES.threads,
        vector,
        term,
        combine,
        rows=_rows(arrays, vector, per_column),
        indirect="sources" in arrays or "numbers" in arrays,
        weight_per_column=per_column and vector > 1,
    )


def _heads(arrays: Arrays) -> int:
    weights = arrays.get("weights", arrays.get("winner_weights"))
    return 1 if weights is None else weights.shape[1]


def _types(arrays: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays.items()}


def _dtypes(arrays: Arrays) -> tuple[tuple[str, str], ...]:
    return tuple((name, arrays[name].dtype.name) for name in TYPED if name in arrays)


def _vector(arrays: Arrays, span: int) -> int:
    """The columns that a lane takes: a whole load of the narrowest table, if they divide `span`."""
    tables = [arrays[name] for name in ("x", "y", "winner_x") if name in arrays]
    return math.gcd(span, _LOAD // min((table.dtype.itemsize for table in tables), default=_LOAD))


def _rows(arrays: Arrays, vector: int, weight_per_column: bool) -> int:
    """The edges that a group of lanes takes."""
    tiles = tuning.TILES
    rows = tiles.narrow_rows if vector < 4 else tiles.wide_rows
    wide = (
        name for name in TYPED if name in arrays and (weight_per_column or "weights" not in name)
    )
    loaded = rows * vector * sum(arrays[name].dtype.itemsize for name in wide)
    return max(rows // 2, 4) if loaded > tiles.bytes_per_lane else rows


def _log2_lanes(vectors: int) -> int:
    return (min(vectors, tuning.TILES.lanes) - 1).bit_length()
