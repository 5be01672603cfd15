"""`Multilinear`: the kernels that are closed under differentiation."""

import abc
import functools
import operator
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxops._kernels.kernel import (
    Kernel,
    Linearised,
    Results,
    Run,
    Tangents,
    kernel_dataclass,
    parameter,
)
from jaxops._kernels.split import Split


@kernel_dataclass
class Multilinear(Kernel):
    """dS/d`output`, where the number S(a, b, c) is linear in each of its `FACTORS`.

    Say the result is R(b, c) = dS/da. It is linear in b and in c, so its tangent is
    R(db, c) + R(b, dc). For a cotangent g, <g, R(b, c)> = S(g, b, c), so the cotangent of b is
    dS/db with g in the place of a. Both are calls of this kernel again, which gives every order.
    """

    FACTORS: ClassVar[tuple[str, ...]]
    SPLITS = ("edges", "nodes", "segments", "features")
    CAN_REDUCE_SCATTER = True

    output: str = parameter()
    shape: tuple[int, ...] = parameter()  # of the result
    dtype: np.dtype = parameter()

    @property
    @abc.abstractmethod
    def wide(self) -> np.dtype:
        """The dtype in which terms are multiplied and added."""

    @abc.abstractmethod
    def tables(self, index: str) -> dict[str, jax.Array]:
        """The operands whose rows `"ids"` or `"sources"` name."""

    def batched(self, position: int, size: int) -> Self:
        return self.replace(shape=(*self.shape[:position], size, *self.shape[position:]))

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.shape, self.dtype)]

    def tangent(self, run: Run, tangents: Tangents) -> jax.Array | None:
        terms = [run(self.replace(**{n: t}))[0] for n, t in tangents.items() if n in self.FACTORS]
        return functools.reduce(operator.add, terms) if terms else None

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        return run(self), self.tangent(run, tangents)

    def transpose(self, run: Run, name: str, like: Any, cotangent: jax.Array) -> jax.Array:
        swapped = {self.output: cotangent, name: None}
        return run(self.replace(output=name, shape=like.shape, dtype=like.dtype, **swapped))[0]

    def rows_of(self, name: str | None) -> str | None:
        return super().rows_of(name or self.output)

    def on_device(self, split: Split, shape: tuple[int, ...]) -> Self:
        return super().on_device(split, shape).replace(shape=shape)

    def combine_across_devices(self, split: Split) -> Results:
        return [split.sum(split.run(self.replace(dtype=self.wide))[0]).astype(self.dtype)]
