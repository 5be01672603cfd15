"""`SoftmaxJacobian`: the derivative of a softmax."""

import jax
import jax.numpy as jnp

from jaxops._arrays import where
from jaxops._kernels.contraction import broadcast, total
from jaxops._kernels.kernel import Linearised, RowKernel, Run, Tangents, signature


@signature
class SoftmaxJacobian(RowKernel):
    """The Jacobian of the softmax that gave the shares s, times x: `s * (x - sum(s * x))`.

    From s = exp(z) / sum(exp(z)), ds = s * dz - s * sum(s * dz), with sums over the segment. That
    matrix is symmetric, so this gives tangents and cotangents alike. Where s is 0, x is ignored,
    even if it is infinite.
    """

    shares: jax.Array  # like x, and 0 for padding

    def invalid_reason(self) -> str | None:
        fits = jnp.issubdtype(self.x.dtype, jnp.floating) and self.shares.dtype == self.x.dtype
        return (
            super().invalid_reason() if fits else "x and shares must have one floating-point dtype"
        )

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        """It is linear in x. By s, the tangent is `ds * (x - sum(s * x)) - s * sum(ds * x)`."""

        def over_segment(rows: jax.Array) -> jax.Array:
            return run(broadcast(self, run(total(self, rows))[0]))[0]

        tangent = run(self.replace(x=tangents["x"]))[0] if "x" in tangents else None
        if (moved := tangents.get("shares")) is not None:
            shares, x = self.shares, where(self.shares == 0, 0, self.x)
            term = moved * (x - over_segment(shares * x)) - shares * over_segment(moved * x)
            tangent = term if tangent is None else tangent + term
        return run(self), tangent

    def transpose(
        self, run: Run, name: str, like: jax.ShapeDtypeStruct, cotangent: jax.Array
    ) -> jax.Array | None:
        return run(self.replace(x=cotangent))[0] if name == "x" else None
