"""`Mean`: the average of each segment."""

import jax
import jax.numpy as jnp

from jaxops._arrays import divide_by_count
from jaxops._kernels.contraction import EdgeContraction, Reduction
from jaxops._kernels.count import Count
from jaxops._kernels.kernel import Results, Run, parameter, signature


@signature
class Mean(Reduction):
    """The sum of each segment over its number of edges. `with_count` adds that as a result.

    The count does not depend on the values, so d mean = d sum / count.
    """

    with_count: bool = parameter(default=False)

    def invalid_reason(self) -> str | None:
        return None if jnp.issubdtype(self.dtype, jnp.inexact) else f"a mean cannot be {self.dtype}"

    def results(self) -> list[jax.ShapeDtypeStruct]:
        mean = jax.ShapeDtypeStruct(self.table_shape(self.segments, self.x), self.dtype)
        return [mean, *Count.of(self.terms()).results()] if self.with_count else [mean]

    def linearise(self, run: Run) -> tuple[Results, EdgeContraction, jax.Array]:
        results = run(self.replace(with_count=True))
        return results, self.terms(), results[1]

    def transpose(
        self, run: Run, name: str, like: jax.ShapeDtypeStruct, cotangent: jax.Array
    ) -> jax.Array:
        terms = self.terms()
        return terms.transpose(run, name, like, divide_by_count(cotangent, run(Count.of(terms))[0]))
