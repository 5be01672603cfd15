"""`Cumsum`: running sums."""

import jax

from jaxops._kernels.kernel import Linearised, RowKernel, Run, Tangents, parameter, signature


@signature
class Cumsum(RowKernel):
    """The running sum of `x` within each segment, each row included. Padding gives 0.

    It is linear. Row i of x reaches every later row of its segment, so the cotangent of row i is
    the sum of the later cotangents: the running sum in the other direction.
    """

    reverse: bool = parameter(default=False)

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        return run(self), run(self.replace(x=tangents["x"]))[0]

    def transpose(
        self, run: Run, name: str, like: jax.ShapeDtypeStruct, cotangent: jax.Array
    ) -> jax.Array:
        return run(self.replace(x=cotangent, reverse=not self.reverse))[0]
