"""Where rows stand once they are sorted: by id, or within each segment by value."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import sort_keys
from jaxops._kernels.kernel import Axes, Kernel, Results, RowKernel, kernel_dataclass, parameter
from jaxops._kernels.split import Split


@kernel_dataclass
class Argsort(Kernel):
    """The stable permutation that sorts the ids, and the sorted ids, with padding as `segments`."""

    RESULT_ROWS = "edges"

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.ids.shape, np.int32)] * 2


@kernel_dataclass
class SortKernel(RowKernel):
    """A kernel that sorts each feature of each segment, and answers in int32.

    NaN comes first in either direction. Equal values keep row order, and 0.0 equals -0.0.
    """

    SPLITS = ("features",)

    descending: bool = parameter(default=False)

    def invalid_reason(self) -> str | None:
        if self.x.dtype == np.bool_ or jnp.issubdtype(self.x.dtype, jnp.complexfloating):
            return f"x must hold real numbers, not {self.x.dtype}"
        return super().invalid_reason()


@kernel_dataclass
class Rank(SortKernel):
    """Each row's place in its segment, from 0. Padding gives -1."""

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.x.shape, np.int32)]


@kernel_dataclass
class _Choice(SortKernel):
    """A kernel that answers with `count` rows of each segment and feature, along a last axis."""

    RESULT_ROWS = "segments"

    def axes(self, name: str | None, rank: int) -> Axes:
        axes = super().axes(name, rank)
        return (*axes[:-1], None) if name in (None, "places") else axes

    def chosen(self, count: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((*self.table_shape(self.segments, self.x), count), np.int32)]


@kernel_dataclass
class Top(_Choice):
    """The rows at each segment's first `count` places, and -1 where it ends."""

    count: int = parameter()

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return self.chosen(self.count)

    def splits(self) -> tuple[str, ...]:
        """Merging the devices' best rows pays only where they are a small share of all rows."""
        is_few = self.count <= 32 or 64 * self.count * self.segments <= self.ids.shape[-1]
        return ("edges", "features") if is_few else self.SPLITS

    def combine_across_devices(self, split: Split) -> Results:
        """The best rows of all are among each device's best."""
        (rows,) = split.run(self)
        x = self.x[..., None]
        keys = sort_keys(jnp.take_along_axis(x, rows, self.axis, mode="clip"), self.descending)
        is_missing = (rows < 0).astype(np.int32)
        best = [is_missing, keys, rows + split.start("edges", self.ids.shape[-1])]
        for name in split.over:
            joined = [jnp.concatenate(split.stacked(part, name), -1) for part in best]
            best = [part[..., : self.count] for part in jax.lax.sort(joined, num_keys=3)]
        return [jnp.where(best[0] > 0, -1, best[2])]


@kernel_dataclass
class Select(_Choice):
    """`Top` for any places. One that its segment does not have gives -1."""

    places: jax.Array  # (segments, count) int32

    @property
    def count(self) -> int:
        return self.places.shape[-1]

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return self.chosen(self.count)
