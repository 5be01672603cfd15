"""`Shift`: each row's neighbour within its segment."""

import jax
import jax.numpy as jnp

from jaxops._arrays import expand, where
from jaxops._kernels.kernel import Linearised, RowKernel, Run, Tangents, kernel_dataclass, parameter


@kernel_dataclass
class Shift(RowKernel):
    """The row `count` places earlier in the segment, or 0 where there is none, and for padding.

    It only moves rows, so its transpose moves them back.
    """

    SPLITS = ("features",)

    count: int = parameter()
    reverse: bool = parameter(default=False)

    def invalid_reason(self) -> str | None:
        return None if self.count > 0 else "count must be positive"

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        return run(self), run(self.replace(x=tangents["x"]))[0]

    def transpose(
        self, run: Run, name: str, like: jax.ShapeDtypeStruct, cotangent: jax.Array
    ) -> jax.Array:
        return run(self.replace(x=cotangent, reverse=not self.reverse))[0]

    def by_slices(self) -> jax.Array:
        """The result, if no other row stands between two of one segment."""
        rows = self.ids.shape[-1]
        count = jax.core.min_dim(self.count, rows)

        def moved(array: jax.Array, fill: int) -> jax.Array:
            start, widths = count if self.reverse else 0, [(0, 0, 0)] * array.ndim
            widths[self.axis] = (count - start, start, 0)
            kept = jax.lax.slice_in_dim(array, start, start + rows - count, axis=self.axis)
            return jax.lax.pad(kept, jnp.array(fill, array.dtype), widths)

        is_joined = self.real() & (moved(self.ids, -1) == self.ids)
        return where(expand(is_joined, self.x.ndim), moved(self.x, 0), 0)
