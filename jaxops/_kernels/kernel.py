"""What all kernels have in common."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxops._arrays import accumulator, expand, in_range
from jaxops._kernels.split import Split

Results = Sequence[jax.Array]
Run = Callable[["Kernel"], Results]
Tangents = dict[str, jax.Array]
Linearised = tuple[Results, jax.Array | None]  # the results, and the tangent of the first
Axes = tuple[str | None, ...]  # a name for each axis of an array, or `None` for one of its own
Sortedness = Literal["unknown", "hinted", "sorted", "proved"]
_K = TypeVar("_K")


def parameter(*, default: object = dataclasses.MISSING) -> Any:
    """Marks a field of a kernel as static. The other fields are its operands."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(parameter,))
def kernel_dataclass(cls: type[_K]) -> type[_K]:
    """Makes a class a frozen dataclass, and a pytree whose leaves are the operands."""
    frozen = dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)
    return jax.tree_util.register_dataclass(frozen)


class Fill(NamedTuple):
    """The result of an empty segment, held as bits so that -0.0 and NaN are sound cache keys."""

    dtype: np.dtype
    bits: bytes

    @classmethod
    def of(cls, value: object, dtype: DTypeLike) -> "Fill":
        return cls(np.dtype(dtype), np.array(value, dtype).tobytes())

    def to(self, dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(self.bits, self.dtype).reshape(()).astype(dtype)

    def equals(self, value: object) -> bool:
        return self == Fill.of(value, self.dtype)


@kernel_dataclass
class Grouping:
    """Ids, and what is known about them. A row whose id is outside `[0, segments)` is padding.

    `order` says whether the ids rise, padding aside:

    - `"hinted"`: the caller said so, which may be false and must then do no harm.
    - `"sorted"`: they were made so, but `jax.tree.map` may have rearranged them since. A rule that
      relies on this must check it, and give the right result or `spoil` what is wrong.
    - `"proved"`: they come straight from a constructor of `Segments` that sorts them.
    """

    ids: jax.Array  # (edges,) int32
    segments: int = parameter()
    order: Sortedness = parameter(default="unknown")

    @property
    def in_order(self) -> bool:
        """Whether the ids are sorted by construction."""
        return self.order in ("sorted", "proved")

    def real(self, rank: int = 0) -> jax.Array:
        """True for the rows that are not padding, with axes of size 1 appended up to `rank`."""
        return expand(in_range(self.ids, self.segments), rank)

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields. New `ids` are of unknown order, unless `order` is given too."""
        forgotten: dict[str, Any] = {"order": "unknown"} if "ids" in fields else {}
        return dataclasses.replace(self, **forgotten | fields)

    def replace_keeping_order(self, **fields: Any) -> Self:
        """`replace` for ids that keep their order: batched, reshaped, cut or with more padding."""
        return dataclasses.replace(self, **fields)


@kernel_dataclass
class Kernel(Grouping, abc.ABC):
    """One call of a kernel: its operands, `None` where absent, and its static parameters.

    All operands begin with the same batch axes, which only `vmap` adds, and the shapes in comments
    leave those out.
    """

    # Whether one lowering may be reused for several calls.
    CACHEABLE: ClassVar[bool] = True
    # Which of "edges", "nodes", "segments" and "features" devices may divide. A batch always is.
    SPLITS: ClassVar[tuple[str, ...]] = ()
    # Whether `combine_across_devices` only sums, so that a device may be left with a slice.
    CAN_REDUCE_SCATTER: ClassVar[bool] = False
    # What the results have a row for.
    RESULT_ROWS: ClassVar[str | None] = "segments"

    @classmethod
    def on(cls, groups: Grouping, **fields: Any) -> Self:
        """A call on the ids of `groups`, which may be another kernel call."""
        return cls(ids=groups.ids, segments=groups.segments, order=groups.order, **fields)

    @property
    def axis(self) -> int:
        """The axis of edges, nodes or segments, which is also the number of batch axes."""
        return self.ids.ndim - 1

    def operands(self) -> dict[str, jax.Array]:
        """The operands that are present, in the order of the pytree's leaves."""
        names = (f.name for f in dataclasses.fields(self) if not f.metadata.get("static"))
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def table_shape(self, rows: int, like: jax.Array) -> tuple[int, ...]:
        """The shape of `rows` rows with the features of `like`."""
        return (*self.ids.shape[:-1], rows, *like.shape[self.axis + 1 :])

    def batched(self, position: int, size: int) -> Self:
        """Returns the parameters for results with a new axis at `position`."""
        return self

    def invalid_reason(self) -> str | None:
        """Why these operands and parameters do not fit together, or `None` if they do."""
        return None

    @abc.abstractmethod
    def results(self) -> list[jax.ShapeDtypeStruct]:
        """The types of the results."""

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        """Returns the results and the first one's tangent, given those of some operands."""
        return run(self), None

    def differentiate(self, run: Run, tangents: Tangents) -> tuple[Results, dict[int, jax.Array]]:
        """Returns the results, and a dict from a result's index to its tangent, if it has one."""
        results, tangent = self.jvp(run, tangents) if tangents else (run(self), None)
        return results, {} if tangent is None else {0: tangent}

    def transpose(
        self, run: Run, name: str, like: jax.ShapeDtypeStruct, cotangent: jax.Array
    ) -> jax.Array | None:
        """The cotangent of operand `name`, of type `like`, or `None` if it is not linear there."""
        return None

    def axes(self, name: str | None, rank: int) -> Axes:
        """Names the axes of an operand, or for `None` of a result. Equal names are split alike."""
        batch = (f"batch {i}" for i in range(self.axis))
        features = (f"features {i}" for i in range(rank - self.axis - 1))
        return (*batch, self.rows_of(name), *features)

    def rows_of(self, name: str | None) -> str | None:
        """What an operand, or for `None` a result, has a row for."""
        if name in ("x", "winner_x") and "sources" in self.operands():
            return "nodes"
        if name in ("y", "matrices", "winner_value", "winner_edge", "places"):
            return "segments"
        return self.RESULT_ROWS if name is None else "edges"

    def splits(self) -> tuple[str, ...]:
        """`SPLITS`, for a kernel where that depends on the call."""
        return self.SPLITS

    def spans(self) -> set[str | None]:
        """The axes along which devices must combine their parts, though the results have them."""
        return set()

    def on_device(self, split: Split, shape: tuple[int, ...]) -> Self:
        """Makes one device's operands a call of their own, whose first result has `shape`.

        An index out of range is padding. So a device that holds a slice of a table subtracts the
        slice's start, and ignores the edges that name other rows.
        """
        segments = self.segments // math.prod(map(jax.lax.axis_size, split.mesh_axes["segments"]))
        indices = {"ids": self.ids - split.start("segments", segments)}
        if split.mesh_axes["nodes"]:
            given = self.operands()
            nodes = (given["x"].shape if "x" in given else shape)[self.axis]
            indices["sources"] = given["sources"] - split.start("nodes", nodes)
        return self.replace_keeping_order(segments=segments, **indices)

    def combine_across_devices(self, split: Split) -> Results:
        """The whole call's results, where this device has only some of their terms."""
        return [split.sum(result) for result in split.run(self)]


@kernel_dataclass
class RowKernel(Kernel):
    """A kernel that reads a row for each id, in a dtype that needs no widening."""

    RESULT_ROWS: ClassVar[str | None] = "edges"

    x: jax.Array  # (rows, *features)

    def invalid_reason(self) -> str | None:
        wide = accumulator(self.x.dtype)
        return None if self.x.dtype == wide else f"x must be {wide}, not {self.x.dtype}"

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.x.shape, self.x.dtype)]


@kernel_dataclass
class DirectedKernel(RowKernel):
    """A kernel that is linear in `x`, and whose transpose is itself in the other direction."""

    reverse: bool = parameter(default=False)

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        return run(self), run(self.replace(x=tangents["x"]))[0]

    def transpose(
        self, run: Run, name: str, like: jax.ShapeDtypeStruct, cotangent: jax.Array
    ) -> jax.Array:
        return run(self.replace(x=cotangent, reverse=not self.reverse))[0]
