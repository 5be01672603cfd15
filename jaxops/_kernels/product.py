"""`Product`: the product of each segment."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import where
from jaxops._kernels.contraction import broadcast, total
from jaxops._kernels.kernel import Linearised, Results, RowKernel, Run, Tangents, kernel_dataclass
from jaxops._kernels.split import Split


@kernel_dataclass
class Product(RowKernel):
    """The product of the rows of each segment. An empty one gives 1."""

    SPLITS = ("edges", "segments", "features")
    RESULT_ROWS = "segments"

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.table_shape(self.segments, self.x), self.x.dtype)]

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        """d prod(x) is the sum over rows i of dx[i] times the product of the other rows."""
        moved = self._others(run) * tangents["x"]
        return run(self), run(total(self, moved))[0]

    def combine_across_devices(self, split: Split) -> Results:
        (product,) = split.run(self)
        for name in split.over:
            product = jax.lax.reduce_prod(split.stacked(product, name), (0,))
        return [product]

    def _others(self, run: Run) -> jax.Array:
        """For each row, the product of the other rows of its segment.

        Dividing the product by the row fails at zeros and wherever a part of the product leaves the
        dtype's range. So zeros, infinities and NaNs are counted apart, and the other rows are split
        into powers of two, whose exponents add up exactly, and mantissas near 1.
        """

        def sums(rows: jax.Array) -> jax.Array:
            return run(total(self, rows))[0]

        def products(rows: jax.Array) -> jax.Array:
            return run(self.replace(x=rows))[0]

        def per_row(table: jax.Array) -> jax.Array:
            return run(broadcast(self, table))[0]

        x = where(self.real(self.x.ndim), self.x, 1)
        fixed = jax.lax.stop_gradient(x)
        zero, infinite, nan = fixed == 0, jnp.isinf(fixed), jnp.isnan(fixed)
        sign = where(infinite & (fixed.real < 0), -jnp.ones_like(x), 1)
        ordinary = where(zero | infinite | nan, sign, x)
        exponent = jnp.round(jnp.log2(jnp.abs(jax.lax.stop_gradient(ordinary)))).astype(np.int32)
        mantissa = _scaled(ordinary, -exponent)

        # The product of hundreds of mantissas can still leave the range. Then add their logarithms.
        size = jnp.abs(mantissa)
        logarithm = sums(jnp.log2(size))
        direct = jnp.abs(jnp.log2(jnp.abs(products(jax.lax.stop_gradient(mantissa))))) < 64
        whole = where(direct, 0, jnp.round(logarithm))
        fraction = jnp.exp2(where(direct, 0, logarithm - whole)).astype(x.dtype)
        phase = mantissa / size.astype(x.dtype)
        product = products(where(per_row(direct), mantissa, phase)) * fraction

        own = jnp.stack([part.astype(np.int32) for part in (exponent, zero, infinite, nan)], -1)
        exponents, zeros, infinities, nans = jnp.moveaxis(per_row(sums(own)) - own, -1, 0)
        # The product of the other zeros is 0, but its derivatives are not. For one other zero a it
        # is a, and for two, a and b, it is ((a + b)^2 - (a^2 + b^2)) / 2, both made from sums.
        powers = jnp.stack([kept := where(zero, x, 0), kept * kept], -1)
        linear, square = jnp.moveaxis(per_row(sums(powers)) - powers, -1, 0)
        other_zeros = where(
            zeros == 1, linear, where(zeros == 2, (linear * linear - square) / 2, 0)
        )
        all_zeros = per_row(products(where(zero, x, 1)))
        vanishing = where(zeros == 0, 1, where(zero, other_zeros, all_zeros))
        nonfinite_factor = where(infinities > 0, jnp.inf, jnp.ones_like(x))
        nonfinite_factor = where(nans > 0, per_row(sums(fixed)), nonfinite_factor)
        others = per_row(product) / mantissa * vanishing * nonfinite_factor
        return _scaled(others, exponents + per_row(whole).astype(np.int32))


def _scaled(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent`, exactly, in steps that each fit the dtype."""
    limits = jnp.finfo(x.dtype)
    bias = limits.maxexp - 1
    for _ in range(2):
        step = exponent.clip(1 - bias, bias)
        bits = (step + bias).astype(f"int{limits.bits}") << limits.nmant
        x, exponent = x * bits.view(limits.dtype).astype(x.dtype), exponent - step
    return x
