"""The sizes that the kernels work in. None has been timed; tests/cuda/card.py sweeps them."""

from typing import NamedTuple


class Tiles(NamedTuple):
    """Threads, lanes and rows are powers of two."""

    # In a block, from 32 to 512.
    threads: int = 256
    # The most lanes that share a row, up to 32. A wider row is split over several blocks.
    lanes: int = 32
    # Edges per group of lanes, at least 4. "Narrow" is for 1 or 2 columns per lane.
    narrow_rows: int = 16
    wide_rows: int = 8
    # Those are halved where a lane would hold more than this, which would leave room for few warps.
    bytes_per_lane: int = 256
    # A sum or max of plain float32 rows leaves registers for this many threads on a multiprocessor.
    # At 1,024 it spills.
    resident_threads: int = 768
    # Unsorted ids in few segments would queue on one address, and their sums would drift. So groups
    # are dealt over copies of the table, enough to leave each entry this many edges on average.
    edges_per_entry: int = 256
    fewest_copies: int = 4
    most_copies: int = 4096
    # Up to this many values a call costs only its launches, and XLA can fuse and capture its own.
    small_call: int = 2**20


TILES = Tiles()
