"""What a kernel is compiled for, and its source. Sizes wait for run time, so variants are few."""

import functools
import pathlib
import re
from typing import Literal, NamedTuple

# The enums of values.cuh.
Term = Literal["product", "key", "one", "number", "carried"]
Combine = Literal["sum", "max"]

TYPED = ("x", "y", "weights", "winner_x", "winner_weights", "winner_value", "winner_edge")


class Variant(NamedTuple):
    """One compiled kernel."""

    file: Literal["reduce", "dot", "hubs"]
    dtypes: tuple[tuple[str, str], ...]  # of the operands in `TYPED` that are present
    threads: int
    vector: int  # the columns that a lane takes
    term: Term = "product"
    combine: Combine = "sum"
    rows: int = 1  # the edges that a group of lanes takes
    indirect: bool = False  # whether there may be sources, or numbers from a sort
    weight_per_column: bool = False

    @property
    def total(self) -> str:
        """The dtype of its results."""
        return "float32" if self.term == "product" else "uint32"

    def source(self) -> str:
        types = {**dict.fromkeys(TYPED, "absent"), **dict(self.dtypes), "total": self.total}
        lines = [
            *(f"using {name.title().replace('_', '')} = {t};" for name, t in types.items()),
            f"constexpr Term kTerm = Term::{self.term};",
            f"constexpr Combine kCombine = Combine::{self.combine};",
            f"constexpr int kThreads = {self.threads}, kVector = {self.vector};",
            f"constexpr int kRows = {self.rows};",
            f"constexpr bool kIndirect = {self.indirect:d};",
            f"constexpr bool kWeightPerColumn = {self.weight_per_column:d};",
        ]
        return "\n".join([_text("values"), *lines, _text("terms"), _text(self.file)])


@functools.cache
def argument_names() -> list[str]:
    """The fields of `Arguments` in terms.cuh, in their order."""
    body = re.sub(r"//.*", "", _text("terms")).split("struct Arguments {")[1].split("};")[0]
    return re.findall(r"(\w+)[,;]", body)


@functools.cache
def _text(name: str) -> str:
    path = pathlib.Path(__file__).parents[2] / "csrc" / "cuda" / f"{name}.cuh"
    return f'#line 1 "{path.name}"\n{path.read_text()}'
