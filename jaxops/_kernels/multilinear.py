"""`Multilinear`: the kernels that are closed under differentiation."""

import functools
import operator
from typing import Any, ClassVar

import jax
import numpy as np

from jaxops._kernels.kernel import Kernel, Linearised, Run, Tangents, parameter, signature


@signature
class Multilinear(Kernel):
    """dS/d`output`, where the number S(a, b, c) is linear in each of its `FACTORS`.

    Say the result is R(b, c) = dS/da. It is linear in b and in c, so its tangent is
    R(db, c) + R(b, dc). For a cotangent g, <g, R(b, c)> = S(g, b, c), so the cotangent of b is
    dS/db with g in the place of a. Both are calls of this kernel again, which gives every order.
    """

    FACTORS: ClassVar[tuple[str, ...]]

    output: str = parameter()
    shape: tuple[int, ...] = parameter()  # of the result
    dtype: np.dtype = parameter()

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
