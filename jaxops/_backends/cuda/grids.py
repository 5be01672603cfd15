"""How a call is laid over threads: the variant that it needs, its blocks and its scratch."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxops._backends.cuda import tuning
from jaxops._backends.cuda.variants import TYPED, File, Term, Variant

Arrays = dict[str, jax.Array]
_LOAD = 16  # the most bytes that one instruction loads
_FEWEST_ROWS = 4  # whose ids make one load


class Grid(NamedTuple):
    """A block for each tile of edges and each strip of columns."""

    variant: Variant
    edges: int
    width: int

    @property
    def log2_lanes(self) -> int:
        return log2_lanes(self.width // self.variant.vector)

    @property
    def strips(self) -> int:
        return -(-self.width // (self.variant.vector << self.log2_lanes))

    @property
    def tiles(self) -> int:
        return -(-self.edges // (self.variant.threads * self.variant.rows >> self.log2_lanes))

    def joined(self) -> "Grid":
        """The next level, whose edges are the two rows that each of these tiles carries over."""
        v = self.variant
        join = Variant("join", (), v.threads, v.vector, _FEWEST_ROWS, v.term, v.result, v.counts)
        return Grid(join, 2 * self.tiles, self.width)

    def carry_rows(self) -> int:
        """Those of this level and of all the levels above it."""
        above = self.joined()
        return above.edges + (above.carry_rows() if above.tiles > 1 else 0)

    def scratch(self) -> dict[str, jax.ShapeDtypeStruct]:
        rows, v = self.carry_rows(), self.variant
        return {
            "carry": jax.ShapeDtypeStruct((rows, v.parts, self.width), v.total),
            "labels": jax.ShapeDtypeStruct((self.strips, rows, 2), np.int32),
            "arrivals": jax.ShapeDtypeStruct((self.strips, self.tiles), np.uint32),
        }


def variant(
    file: File,
    arrays: Arrays,
    width: int,
    span: int,
    term: Term = "product",
    result: str = "absent",
    counts: bool = False,
) -> Variant:
    """`span` is the number of columns that share a weight, or that a dot product adds up."""
    tiles, per_column = tuning.TILES, file == "reduce" and span == 1 < width
    dtypes = tuple((name, arrays[name].dtype.name) for name in TYPED if name in arrays)
    indirect = "sources" in arrays or "numbers" in arrays
    found = Variant(file, dtypes, tiles.threads, 1, _FEWEST_ROWS, term, result, counts, indirect)

    # A lane takes a whole load of the narrowest table, where that does not cross a head.
    tables = (arrays[name].dtype.itemsize for name in ("x", "y", "winner_x") if name in arrays)
    vector = math.gcd(width if per_column else span, _LOAD // min(tables, default=_LOAD))
    if term == "deviation":  # with two doubles per column, 8 columns would fill the registers
        return found._replace(vector=min(vector, 4), rows=tiles.wide_rows)
    if file == "dot":
        return found._replace(vector=vector)

    rows = tiles.narrow_rows if vector < 4 else tiles.wide_rows
    wide = (n for n in (*TYPED, "shares") if n in arrays and (per_column or "weights" not in n))
    held = rows * vector * sum(arrays[name].dtype.itemsize for name in wide)
    is_plain = dtypes == (("x", "float32"),) and vector == 4 and not (indirect or counts)
    is_capped = is_plain and term in ("product", "key")
    return found._replace(
        vector=vector,
        rows=max(rows // 2, _FEWEST_ROWS) if held > tiles.bytes_per_lane else rows,
        weight_per_column=per_column and vector > 1,
        blocks=max(tiles.resident_threads // tiles.threads, 1) if is_capped else 1,
    )


def log2_lanes(vectors: int) -> int:
    """Of the group that shares a row of this many vectors."""
    return (min(vectors, tuning.TILES.lanes) - 1).bit_length()
