"""`Matmul`: each row times its segment's matrix."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import accumulator, is_symbolic, promoted, wide_type
from jaxops._kernels.kernel import Axes, kernel_dataclass, parameter
from jaxops._kernels.multilinear import Multilinear


@kernel_dataclass
class Matmul(Multilinear):
    """A derivative of S, the sum over rows r of `x[r] @ matrices[ids[r]] @ y[r]`.

    Outputs `y` and `x` are products with each row's matrix or its transpose, and `matrices` is each
    segment's sum of outer products. `matrices` may have size 1 on a batch axis that shares them.
    """

    FACTORS = ("x", "y", "matrices")

    output: Literal["x", "y", "matrices"] = parameter()
    precision: jax.lax.PrecisionLike = parameter(default=None)
    x: jax.Array | None = None  # (rows, in)
    y: jax.Array | None = None  # (rows, out)
    matrices: jax.Array | None = None  # (segments, in, out)

    @property
    def sides(self) -> tuple[int, ...]:
        """The shape of one matrix."""
        return (self.shape if self.matrices is None else self.matrices.shape)[-2:]

    def tables(self, index: str) -> dict[str, jax.Array]:
        return {"matrices": self.matrices} if index == "ids" and self.matrices is not None else {}

    def writes_by(self, index: str) -> bool:
        return index == "ids" and self.matrices is None

    def table_rows(self, index: str) -> tuple[int, ...]:
        return (self.shape if self.matrices is None else self.matrices.shape)[:-2]

    def axes(self, name: str | None, rank: int) -> Axes:
        inner, outer = "features in", "features out"
        sides = {"x": ("edges", inner), "y": ("edges", outer), "ids": ("edges",)}
        batch = super().axes(name, rank)[: self.axis]
        return (*batch, *sides.get(name or self.output, ("segments", inner, outer)))

    def invalid_reason(self) -> str | None:
        given = self.operands().keys() - {"ids"}
        if given != set(self.FACTORS) - {self.output}:
            return f"output {self.output} needs exactly the other factors, got {', '.join(given)}"
        sizes = self.ids.size, math.prod(self.table_rows("ids"))
        if any(not is_symbolic(size) and size > 10**9 for size in sizes):
            return "it takes up to 10^9 rows and segments, in a whole vmap batch too"
        return None

    @property
    def wide(self) -> np.dtype:
        return wide_type(self._promoted(self.dtype))

    @property
    def factor_dtype(self) -> np.dtype:
        """The dtype in which the factors enter a product."""
        common = self._promoted()
        return common if jnp.issubdtype(common, jnp.inexact) else self.wide

    @property
    def rounded_dtype(self) -> np.dtype:
        """The dtype to ask of a product that is final. One of half precision rounds only once."""
        is_half = self.dtype == self.factor_dtype and self.dtype.itemsize == 2
        return self.dtype if is_half and self.wide == np.float32 else self.wide

    def product(self, left: jax.Array, right: jax.Array, *, is_final: bool = False) -> jax.Array:
        """The result for blocks of rows that each lie in one segment, given the other two factors.

        They come in the order of `FACTORS`, as `(blocks, rows, width)` or `(blocks, in, out)`.
        """
        summed = {"y": (2, 1), "x": (2, 2), "matrices": (1, 1)}[self.output]
        numbers = (summed[:1], summed[1:]), ((0,), (0,))
        operands = left.astype(self.factor_dtype), right.astype(self.factor_dtype)
        dtype = self.rounded_dtype if is_final else self.wide
        return jax.lax.dot_general(*operands, numbers, self.precision, dtype)

    def _promoted(self, *others: np.dtype) -> np.dtype:
        own = (array.dtype for name, array in self.operands().items() if name in self.FACTORS)
        dtypes = {*own, *others}
        # JAX does not promote float8.
        return promoted(*(map(accumulator, dtypes) if len(dtypes) > 1 else dtypes))
