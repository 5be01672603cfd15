"""`Softmax`: each row's share of its segment."""

import jax.numpy as jnp

from jaxops._kernels.kernel import Linearised, RowKernel, Run, Tangents, signature
from jaxops._kernels.softmax_jacobian import SoftmaxJacobian


@signature
class Softmax(RowKernel):
    """The softmax of `x` within each segment. Padding gives 0, as does a segment of only -inf."""

    def invalid_reason(self) -> str | None:
        real = jnp.issubdtype(self.x.dtype, jnp.floating)
        return super().invalid_reason() if real else f"x must be floating-point, not {self.x.dtype}"

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        (shares,) = results = run(self)
        slope = SoftmaxJacobian.on(self, x=tangents["x"], shares=shares)
        return results, run(slope)[0]
