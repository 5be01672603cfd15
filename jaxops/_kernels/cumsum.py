"""`Cumsum`: running sums."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import expand
from jaxops._kernels.contraction import broadcast, total
from jaxops._kernels.kernel import DirectedKernel, Results, kernel_dataclass
from jaxops._kernels.split import Split


@kernel_dataclass
class Cumsum(DirectedKernel):
    """The running sum of `x` within each segment, each row included. Padding gives 0.

    It is linear. Row i of x reaches every later row of its segment, so the cotangent of row i is
    the sum of the later cotangents: the running sum in the other direction.
    """

    SPLITS = ("edges", "features")

    def spans(self) -> set[str | None]:
        return {"edges"}

    def combine_across_devices(self, split: Split) -> Results:
        """Adds to each row its segment's sum over the devices that come before this one."""
        (sums,) = split.run(total(self, self.x))
        before = jnp.zeros_like(sums)
        for name in reversed(split.mesh_axes["edges"]):  # the nearest neighbours first
            parts, own = split.stacked(sums, name), jax.lax.axis_index(name)
            others = expand(jnp.arange(len(parts), dtype=np.int32), parts.ndim)
            earlier = jnp.where(others > own if self.reverse else others < own, parts, 0)
            before, sums = before + earlier.sum(0, sums.dtype), parts.sum(0, sums.dtype)
        return [split.run(self)[0] + split.run(broadcast(self, before, fusion="wanted"))[0]]
