"""`Carry`: what a running sum with decay brings to each row."""

import functools

import jax
import jax.numpy as jnp

from jaxops._arrays import expand, where
from jaxops._kernels.contraction import broadcast, total
from jaxops._kernels.cumsum import Cumsum
from jaxops._kernels.kernel import (
    Linearised,
    Results,
    RowKernel,
    Run,
    Tangents,
    parameter,
    signature,
)
from jaxops._kernels.split import Split

Step = tuple[jax.Array, jax.Array]  # `(x, decay)`, for the map y -> x + decay * y


@signature
class Carry(RowKernel):
    """c[i] = y[the previous row of its segment], where y = x + weights * c. A first row gives 0.

    So c[next] = x[i] + weights[i] * c[i], which is linear in x. Its tangent follows the same
    recurrence with dx + dweights * c in the place of x. For a cotangent g, that of x[i] is
    g[next] + weights[next] * (that of x[next]): this kernel again, in the other direction.
    """

    SPLITS = ("edges", "features")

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

    def spans(self) -> set[str | None]:
        return {"edges"}

    def across(self, split: Split) -> Results:
        """Adds what the devices before this one bring in, decayed by the rows before each row."""

        def is_first(reverse: bool) -> jax.Array:
            (places,) = split.run(Cumsum.on(self, x=jnp.ones_like(self.ids), reverse=reverse))
            return expand(places == 1, self.x.ndim)

        def at_last(rows: jax.Array) -> jax.Array:
            return split.run(total(self, where(is_first(not self.reverse), rows, 0)))[0]

        ones, first = jnp.ones_like(self.x), is_first(self.reverse)
        decay, (carried,) = expand(self.weights, ones.ndim) * ones, split.run(self)
        kept = where(first, 1, split.run(self.replace(x=where(first, decay, 0)))[0])
        has_rows = at_last(ones) != 0
        own = (
            at_last(self.x + decayed(decay, carried)),
            where(has_rows, at_last(decayed(decay, kept)), 1),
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
    return later[0] + decayed(later[1], earlier[0]), later[1] * earlier[1]


def decayed(decay: jax.Array, value: jax.Array) -> jax.Array:
    """`decay * value`, and 0 for a value of 0 even where a product of decays has overflowed."""
    decay = expand(decay, value.ndim)
    return where(jnp.isfinite(decay) | (value != 0), decay, 0) * value
