"""`Mean`: the average of each segment."""

import jax
import jax.numpy as jnp

from jaxops._arrays import divide_by_count, expand, where
from jaxops._kernels.contraction import EdgeContraction, Reduction
from jaxops._kernels.count import Count
from jaxops._kernels.kernel import Results, Run, kernel_dataclass, parameter
from jaxops._kernels.split import Split


@kernel_dataclass
class Mean(Reduction):
    """The sum of each segment over its number of edges. `with_count` adds that as a result.

    The count does not depend on the values, so d mean = d sum / count.
    """

    CAN_REDUCE_SCATTER = True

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

    def in_steps(self, run: Run) -> Results:
        """The mean from a sum and a count."""
        (sums,), (counts,) = run(self.terms()), run(Count.of(self.terms()))
        out = divide_by_count(sums, counts)
        if not self.fill.equals(0):
            out = where(expand(counts > 0, out.ndim), out, self.fill.to(out.dtype))
        return [out.astype(self.dtype), counts][: len(self.results())]

    def combine_across_devices(self, split: Split) -> Results:
        return self.in_steps(lambda step: step.combine_across_devices(split))
