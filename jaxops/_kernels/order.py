"""`Rank`, `Top` and `Select`: where rows stand once each segment is sorted."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._kernels.kernel import RowKernel, parameter, signature


@signature
class SortKernel(RowKernel):
    """A kernel that sorts each feature of each segment, and answers in int32.

    NaN comes first in either direction. Equal values keep row order, and 0.0 equals -0.0.
    """

    descending: bool = parameter(default=False)

    def invalid_reason(self) -> str | None:
        if self.x.dtype == np.bool_ or jnp.issubdtype(self.x.dtype, jnp.complexfloating):
            return f"x must hold real numbers, not {self.x.dtype}"
        return super().invalid_reason()


@signature
class Rank(SortKernel):
    """Each row's place in its segment, from 0. Padding gives -1."""

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.x.shape, np.int32)]


@signature
class Top(SortKernel):
    """The rows at each segment's first `count` places, along a last axis, and -1 where it ends."""

    count: int = parameter()

    def results(self) -> list[jax.ShapeDtypeStruct]:
        shape = (*self.table_shape(self.segments, self.x), self.count)
        return [jax.ShapeDtypeStruct(shape, np.int32)]


@signature
class Select(SortKernel):
    """`Top` for any places. One that its segment does not have gives -1."""

    places: jax.Array  # (segments, count) int32

    @property
    def count(self) -> int:
        return self.places.shape[-1]

    def results(self) -> list[jax.ShapeDtypeStruct]:
        shape = (*self.table_shape(self.segments, self.x), self.count)
        return [jax.ShapeDtypeStruct(shape, np.int32)]
