"""`Extremum`: the max or min of each segment, and which rows won it."""

from typing import Literal

import jax
import numpy as np

from jaxops._arguments import Ties
from jaxops._arrays import MAX_ROWS, accumulator, expand, identity, materialize, where, wide_type
from jaxops._kernels.contraction import EdgeContraction, Reduction
from jaxops._kernels.count import Count
from jaxops._kernels.kernel import Fill, Grouping, Results, Run, kernel_dataclass, parameter
from jaxops._kernels.split import Split


@kernel_dataclass
class Extremum(Reduction):
    """The largest or smallest term of each segment, feature by feature. NaN wins.

    `with_winners` adds an int32 result: how many edges tie under `ties="split"`, and the first of
    them, or -1, under `ties="first"`.

    Near its inputs a max equals its winning term. So its tangent is the sum of the winners'
    tangents: over their number for `"split"`, whole for `"all"`, and the first's for `"first"`.
    """

    op: Literal["max", "min"] = parameter()
    ties: Ties = parameter(default="all")
    with_winners: bool = parameter(default=False)

    @property
    def fills(self) -> bool:
        """Whether `fill` differs from the identity, so that empty segments have to be found."""
        wide = accumulator(self.dtype)
        return self.fill.to(wide).tobytes() != identity(self.op, wide).tobytes()

    def invalid_reason(self) -> str | None:
        if self.with_winners and self.ties == "all":
            return 'ties="all" has no winners to report'
        if self.dtype != wide_type(self.dtype) and (
            self.weights is not None or self.x.dtype != self.dtype
        ):
            return f"rounding the terms to {self.dtype} would make false ties"
        return None

    def results(self) -> list[jax.ShapeDtypeStruct]:
        shape = self.table_shape(self.segments, self.x)
        dtypes = (self.dtype, np.int32) if self.with_winners else (self.dtype,)
        return [jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes]

    def winning_terms(self, best: jax.Array) -> EdgeContraction:
        """The sum of the terms that equal `best`."""
        return self.terms().replace(winner_x=self.x, winner_weights=self.weights, winner_value=best)

    def linearise(self, run: Run) -> tuple[Results, EdgeContraction, jax.Array | None]:
        # The winner mask compares the terms with their maximum, so both must see the same numbers.
        weights = None if self.weights is None else materialize(self.weights)
        stored = self.replace(
            x=materialize(self.x), weights=weights, with_winners=self.ties != "all"
        )
        results = run(stored)
        if self.ties == "first":
            return results, stored.terms().replace(winner_edge=results[1]), None
        divisor = results[1] if self.ties == "split" else None
        return results, stored.winning_terms(results[0]), divisor

    def filled(self, best: jax.Array, run: Run) -> jax.Array:
        """Puts the fill into the segments of `best` that have no edge."""
        if not self.fills:
            return best
        (counts,) = run(Count.of(self.terms()))
        return where(expand(counts > 0, best.ndim), best, self.fill.to(best.dtype))

    def combine_across_devices(self, split: Split) -> Results:
        """A device's winners count only where its extreme is that of all devices."""
        unfilled = Fill.of(identity(self.op, self.dtype), self.dtype)
        own, *winners = split.run(self.replace(fill=unfilled))
        best = split.extreme(self.op, own)
        has_won = (own == best) | (own != own)
        if self.with_winners and self.ties == "split":
            winners = [split.sum(where(has_won, winners[0], 0))]
        elif self.with_winners:
            numbers = winners[0] + split.start("edges", self.ids.shape[-1])
            first = split.extreme("min", where(has_won & (winners[0] >= 0), numbers, MAX_ROWS))
            winners = [where(first == MAX_ROWS, -1, first)]
        return [self.filled(best, lambda count: count.combine_across_devices(split)), *winners]


def extreme(op: Literal["max", "min"], groups: Grouping, x: jax.Array) -> Extremum:
    """The max or min of each segment's rows, with the identity in empty ones."""
    fill = Fill.of(identity(op, x.dtype), x.dtype)
    return Extremum.on(groups, op=op, x=x, dtype=fill.dtype, fill=fill)
