"""`Carry`: what a running sum with decay brings to each row."""

import jax
import jax.numpy as jnp

from jaxops._arrays import expand, where
from jaxops._kernels.kernel import Linearised, RowKernel, Run, Tangents, parameter, signature


@signature
class Carry(RowKernel):
    """c[i] = y[the previous row of its segment], where y = x + weights * c. A first row gives 0.

    So c[next] = x[i] + weights[i] * c[i], which is linear in x. Its tangent follows the same
    recurrence with dx + dweights * c in the place of x. For a cotangent g, that of x[i] is
    g[next] + weights[next] * (that of x[next]): this kernel again, in the other direction.
    """

    SPLITS = ("features",)

    weights: jax.Array  # (rows, *features[:k]), the decay, in the dtype of x
    reverse: bool = parameter(default=False)

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        (carried,), moved = run(self), tangents.get("x")
        if "weights" in tangents:
            change = expand(tangents["weights"], carried.ndim) * carried
            moved = change if moved is None else moved + change
        return [carried], run(self.replace(x=moved))[0]

    def transpose(
        self, run: Run, name: str, like: jax.ShapeDtypeStruct, cotangent: jax.Array
    ) -> jax.Array | None:
        return run(self.replace(x=cotangent, reverse=not self.reverse))[0] if name == "x" else None


def decayed(decay: jax.Array, value: jax.Array) -> jax.Array:
    """`decay * value`, and 0 for a value of 0 even where a product of decays has overflowed."""
    decay = expand(decay, value.ndim)
    return where(jnp.isfinite(decay) | (value != 0), decay, 0) * value
