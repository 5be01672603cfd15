"""What a kernel is compiled for, and its source. Sizes wait for run time, so variants are few."""

import functools
import pathlib
import re
from typing import Literal, NamedTuple

# The enum of values.cuh.
Term = Literal["product", "key", "one", "number", "deviation", "exponential", "share"]
File = Literal["reduce", "join", "dot", "hubs"]

TYPED = ("x", "y", "weights", "winner_x", "winner_weights", "winner_value", "winner_edge")
_NEEDS = {"reduce": ("runs", "tile", "softmax"), "join": ("runs", "tile")}
_TOTALS = {"key": "uint32", "one": "uint32", "number": "uint32", "deviation": "float64"}


class Variant(NamedTuple):
    """One compiled kernel."""

    file: File
    dtypes: tuple[tuple[str, str], ...]  # of the operands in `TYPED` that are present
    threads: int
    vector: int  # the columns that a lane takes
    rows: int  # the edges that a group of lanes takes
    term: Term = "product"
    result: str = "absent"  # the dtype of a direct store
    counts: bool = False  # whether each run's edges are counted too
    indirect: bool = False  # whether there may be sources, or numbers from a sort
    weight_per_column: bool = False
    blocks: int = 1  # how many must fit on a multiprocessor, which limits the registers

    @property
    def total(self) -> str:
        """The dtype in which terms are combined."""
        return _TOTALS.get(self.term, "float32")

    @property
    def parts(self) -> int:
        """`kParts` in runs.cuh."""
        return 2 if self.term in ("deviation", "exponential") else 1

    def source(self) -> str:
        types = dict.fromkeys(TYPED, "absent") | dict(self.dtypes)
        types |= {"total": self.total, "result": self.result}
        lines = [
            *(f"using {name.title().replace('_', '')} = {t};" for name, t in types.items()),
            f"constexpr Term kTerm = Term::{self.term};",
            f"constexpr int kThreads = {self.threads}, kBlocks = {self.blocks};",
            f"constexpr int kVector = {self.vector}, kRows = {self.rows};",
            f"constexpr bool kCounts = {self.counts:d}, kIndirect = {self.indirect:d};",
            f"constexpr bool kWeightPerColumn = {self.weight_per_column:d};",
        ]
        files = ("terms", *_NEEDS.get(self.file, ()), self.file)
        return "\n".join([_text("values"), *lines, *map(_text, files)])


@functools.cache
def argument_names() -> list[str]:
    """The fields of `Arguments` in terms.cuh, in their order."""
    body = re.sub(r"//.*", "", _text("terms")).split("struct Arguments {")[1].split("};")[0]
    return re.findall(r"(\w+)[,;]", body)


@functools.cache
def _text(name: str) -> str:
    path = pathlib.Path(__file__).parents[2] / "csrc" / "cuda" / f"{name}.cuh"
    return f'#line 1 "{path.name}"\n{path.read_text()}'
