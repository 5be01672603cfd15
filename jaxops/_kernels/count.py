"""`Count`: how many edges each segment has."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._kernels.contraction import EdgeContraction, total
from jaxops._kernels.kernel import Kernel, kernel_dataclass, parameter


@kernel_dataclass
class Count(Kernel):
    """The number of edges in each segment, as int32, less those whose source is not a node."""

    SPLITS = ("edges", "segments")
    CAN_REDUCE_SCATTER = True

    sources: jax.Array | None = None
    nodes: int = parameter(default=0)

    @classmethod
    def of(cls, terms: EdgeContraction) -> "Count":
        return cls.on(terms, sources=terms.sources, nodes=terms.nodes)

    def terms(self) -> EdgeContraction:
        """A sum over the same edges, of rows with no features."""
        rows = self.ids.shape if self.sources is None else (*[1] * self.axis, self.nodes)
        nothing = jnp.zeros((*rows, 0), np.float32)
        return total(self, nothing, self.sources)

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((*self.ids.shape[:-1], self.segments), np.int32)]
