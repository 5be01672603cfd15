"""`Shift`: each row's neighbour within its segment."""

import jax
import jax.numpy as jnp

from jaxops._arrays import expand, where
from jaxops._kernels.kernel import DirectedKernel, kernel_dataclass, parameter


@kernel_dataclass
class Shift(DirectedKernel):
    """The row `count` places earlier in the segment, or 0 where there is none, and for padding.

    It only moves rows, so it takes any dtype.
    """

    SPLITS = ("features",)

    count: int = parameter()

    def invalid_reason(self) -> str | None:
        return None if self.count > 0 else "count must be positive"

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
