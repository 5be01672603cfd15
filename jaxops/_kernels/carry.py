"""`Carry`: what a running sum with decay brings to each row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import expand, where
from jaxops._kernels.contraction import broadcast, total
from jaxops._kernels.extremum import extreme
from jaxops._kernels.kernel import (
    Linearised,
    Results,
    RowKernel,
    Run,
    Tangents,
    kernel_dataclass,
    parameter,
)
from jaxops._kernels.split import Split

Step = tuple[jax.Array, jax.Array]  # `(x, decay)`, for the map y -> x + decay * y


@kernel_dataclass
class Carry(RowKernel):
    """c[i] = y[the previous row of its segment], where y = x + weights * c. A first row gives 0.

    So c[next] = x[i] + weights[i] * c[i], which is linear in x. Its tangent follows the same
    recurrence with dx + dweights * c in the place of x. For a cotangent g, that of x[i] is
    g[next] + weights[next] * (that of x[next]): this kernel again, in the other direction.

    The product is that of `decayed`, so nothing crosses a weight of 0, in a derivative either.
    """

    SPLITS = ("edges", "features")

    weights: jax.Array  # (rows, *features[:k]), the decay, in the dtype of x
    reverse: bool = parameter(default=False)

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        (carried,), moved = run(self), tangents.get("x")
        if "weights" in tangents:
            change = expand(tangents["weights"], carried.ndim) * _finite_at_zero(
                carried, self.weights
            )
            moved = change if moved is None else moved + change
        return [carried], run(self.replace(x=moved))[0]

    def transpose(
        self, run: Run, name: str, like: jax.ShapeDtypeStruct, cotangent: jax.Array
    ) -> jax.Array | None:
        if name != "x":
            return None
        # The caller multiplies c by the weights, which at a 0 turns an infinite cotangent into NaN.
        cotangent = _finite_at_zero(cotangent, self.weights)
        return run(self.replace(x=cotangent, reverse=not self.reverse))[0]

    def spans(self) -> set[str | None]:
        return {"edges"}

    def combine_across_devices(self, split: Split) -> Results:
        """Adds what the devices before this one bring in, decayed by the rows before each row."""

        def is_first(reverse: bool) -> jax.Array:
            numbers = jax.lax.broadcasted_iota(np.int32, self.ids.shape, self.axis)
            (ends,) = split.run(extreme("max" if reverse else "min", self, numbers))
            return self.real() & (split.run(broadcast(self, ends, "wanted"))[0] == numbers)

        def at_last(rows: jax.Array) -> jax.Array:
            return split.run(total(self, where(expand(last, rows.ndim), rows, 0)))[0]

        def product_before(factors: jax.Array) -> jax.Array:
            products = self.replace(x=where(first, factors, 0), weights=factors)
            return where(first, 1, split.run(products)[0])

        decay, (carried,) = self.weights, split.run(self)
        first, last = expand(is_first(self.reverse), decay.ndim), is_first(not self.reverse)
        kept = product_before(decay)
        if jnp.issubdtype(decay.dtype, jnp.inexact):
            kept = _mark_underflow(kept, product_before(jnp.sign(decay)))
        has_rows = at_last(jnp.ones_like(decay)) != 0
        own = (
            at_last(self.x + decayed(decay, carried)),
            where(has_rows, at_last(_product(kept, decay)), 1),
        )
        before = nothing = jnp.zeros_like(own[0]), jnp.ones_like(own[1])
        for name in reversed(split.mesh_axes["edges"]):  # the nearest neighbours first
            parts, index = [split.stacked(part, name) for part in own], jax.lax.axis_index(name)
            earlier = own = nothing
            for i in range(jax.lax.axis_size(name))[:: -1 if self.reverse else 1]:
                earlier = jax.tree.map(functools.partial(jnp.where, index == i), own, earlier)
                own = compose(own, (parts[0][i], parts[1][i]))
            before = compose(earlier, before)
        return [carried + decayed(kept, split.run(broadcast(self, before[0], "wanted"))[0])]


def compose(earlier: Step, later: Step) -> Step:
    """The step that takes one and then the other."""
    return later[0] + decayed(later[1], earlier[0]), _product(earlier[1], later[1])


def decayed(decay: jax.Array, value: jax.Array) -> jax.Array:
    """`decay * value`, which is 0 if either is, even if the other is not finite.

    A product of decays that has underflowed takes a finite value to 0, and keeps any other.
    """
    decay = expand(decay, value.ndim)
    if not jnp.issubdtype(decay.dtype, jnp.inexact):
        return decay * value
    vanishes = _has_underflowed(decay) & jnp.isfinite(value)
    return where(vanishes, 0, _finite_at_zero(decay, value)) * _finite_at_zero(value, decay)


def _finite_at_zero(array: jax.Array, factor: jax.Array) -> jax.Array:
    """Clears infinities and NaN where `factor` is 0. Finite values stay, for its derivative."""
    return where(jnp.isfinite(array) | (expand(factor, array.ndim) != 0), array, 0)


def _product(earlier: jax.Array, later: jax.Array) -> jax.Array:
    """The product of two decays, which is 0 only if one of them is."""
    if not jnp.issubdtype(later.dtype, jnp.inexact):
        return earlier * later
    product = decayed(later, where(_has_underflowed(earlier), 0, earlier))
    return _mark_underflow(product, jnp.sign(earlier) * jnp.sign(later))


def _mark_underflow(product: jax.Array, sign: jax.Array) -> jax.Array:
    """Puts the least normal number, with the exact product's sign, for a 0 that would end a sum."""
    tiny = jnp.finfo(product.dtype).tiny
    return jnp.where((abs(product) < tiny) & (abs(sign) > 0), sign * tiny, product)


def _has_underflowed(product: jax.Array) -> jax.Array:
    return abs(product) == jnp.finfo(product.dtype).tiny
