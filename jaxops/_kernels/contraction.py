"""`EdgeContraction`: sums, broadcasts and dot products over edges. `Reduction` builds on it."""

import abc
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import accumulator, divide_by_count, expand, in_range, promoted
from jaxops._kernels.kernel import (
    Fill,
    Grouping,
    Kernel,
    Linearised,
    Results,
    Run,
    Tangents,
    kernel_dataclass,
    parameter,
)
from jaxops._kernels.multilinear import Multilinear
from jaxops._kernels.split import Split

Fusion = Literal["wanted", "either", "unwanted", "stacked"]


@kernel_dataclass
class EdgeContraction(Multilinear):
    """A derivative of S, the sum over e of `mask[e] * weights[e] * x[sources[e]] * y[ids[e]]`.

    - dS/dy[k] sums `weights[e] * x[sources[e]]` over the edges of segment k: a segment sum.
    - dS/dx[n] sums `weights[e] * y[ids[e]]` over the edges from node n. Without `sources` each node
      has one edge, so this is a broadcast.
    - dS/dweights[e] is the dot product of `x[sources[e]]` and `y[ids[e]]`.

    An edge whose source is out of range is padding. A table that `ids` or `sources` index may have
    size 1 on a batch axis, so that a shared one is not copied.

    The winner mask is 1 unless this is the derivative of a max or min. Then it is 1, feature by
    feature, for the edges that won: the one whose number is `winner_edge`, or those whose
    `winner_weights * winner_x` is NaN or equals `winner_value`.
    """

    FACTORS = ("x", "y", "weights")

    output: Literal["x", "y", "weights"] = parameter()
    # Whether a broadcast is better fused into its reader or stored. Its transpose keeps the hint.
    # "stacked" is "wanted", for a few arrays that are stacked on the first feature axis.
    fusion: Fusion = parameter(default="either")
    sources: jax.Array | None = None  # (edges,) int32; absent: edge e reads row e
    x: jax.Array | None = None  # (nodes, *features)
    y: jax.Array | None = None  # (segments, *features)
    weights: jax.Array | None = None  # (edges, *features[:k])
    winner_x: jax.Array | None = None  # like x
    winner_weights: jax.Array | None = None  # like weights
    winner_value: jax.Array | None = None  # like y
    winner_edge: jax.Array | None = None  # like y, int32

    @property
    def nodes(self) -> int:
        return (self.shape if self.x is None else self.x.shape)[self.axis]

    @property
    def features(self) -> tuple[int, ...]:
        return (self.shape if self.x is None else self.x.shape)[self.axis + 1 :]

    @property
    def wide(self) -> np.dtype:
        factors = (a.dtype for name, a in self.operands().items() if name in self.FACTORS)
        return promoted(*map(accumulator, (self.dtype, *factors)))

    @property
    def onto_table(self) -> bool:
        """Whether edges are added into the result's rows, rather than each having its own."""
        return self.output == "y" or (self.output == "x" and self.sources is not None)

    @property
    def has_winner_mask(self) -> bool:
        return self.winner_value is not None or self.winner_edge is not None

    def tables(self, index: str) -> dict[str, jax.Array]:
        names = ("y", "winner_value", "winner_edge") if index == "ids" else ("x", "winner_x")
        given = self.operands()
        return {name: given[name] for name in names if name in given and index in given}

    def writes_by(self, index: str) -> bool:
        """Whether the result is a table whose rows that index names."""
        return self.onto_table and (self.output == "y") == (index == "ids")

    def table_rows(self, index: str) -> tuple[int, ...]:
        """The batch axes and the rows that every table of that index can be broadcast to."""
        shapes = [table.shape for table in self.tables(index).values()]
        shapes += [self.shape] * self.writes_by(index)
        if index == "ids" and self.winner_edge is not None:  # each entry numbers its own edges
            shapes.append((*self.ids.shape[:-1], self.segments))
        return jnp.broadcast_shapes(*(shape[: self.axis + 1] for shape in shapes))

    def real(self, rank: int = 0) -> jax.Array:
        real = super().real()
        return expand(
            real if self.sources is None else real & in_range(self.sources, self.nodes), rank
        )

    def invalid_reason(self) -> str | None:
        given = self.operands()
        if self.output in given or {"x", "y"} - {self.output} - given.keys():
            return f"output {self.output} needs exactly the other factors, got {', '.join(given)}"
        mask = {name.removeprefix("winner_") for name in given if name.startswith("winner_")}
        if mask not in (set(), {"edge"}, {"x", "value"}, {"x", "weights", "value"}):
            return "a mask takes winner_edge alone, or winner_x, winner_value and any weights"
        shapes = {array.shape for name, array in given.items() if name.endswith("weights")}
        if len(shapes | ({self.shape} if self.output == "weights" else set())) > 1:
            return "weights and winner_weights must have one shape"
        return None

    def linearise(self, run: Run) -> tuple[Results, "EdgeContraction", None]:
        """As `Reduction.linearise`. A sum is its own linearisation."""
        return run(self), self, None

    def on_device(self, split: Split, shape: tuple[int, ...]) -> Self:
        own, edges = super().on_device(split, shape), self.ids.shape[-1]
        if self.winner_edge is None:
            return own
        number = self.winner_edge - split.start("edges", edges)
        return own.replace(winner_edge=jnp.where(in_range(number, edges), number, -1))

    def combine_across_devices(self, split: Split) -> Results:
        if self.onto_table or self.output != "x" or self.dtype.kind == "c":
            return super().combine_across_devices(split)
        # One device holds each row of a broadcast. Adding the bits keeps -0.0 and every NaN.
        (rows,) = split.run(self)
        if self.dtype == np.bool_:
            return [split.sum(rows.astype(np.uint8)) != 0]
        if jnp.issubdtype(self.dtype, jnp.floating):
            rows = rows.view(f"uint{jnp.finfo(self.dtype).bits}")
        return [split.sum(rows).view(self.dtype)]


@kernel_dataclass
class Reduction(Kernel):
    """A reduction of the terms `weights[e] * x[sources[e]]` of each segment.

    Its tangent is that of a sum of terms, divided by a count: of all terms for a mean, and of the
    winning terms for a max or min.
    """

    SPLITS = EdgeContraction.SPLITS

    x: jax.Array  # (nodes, *features), of any dtype that `dtype` can hold
    dtype: np.dtype = parameter()  # of the result
    fill: Fill = parameter()
    sources: jax.Array | None = None
    weights: jax.Array | None = None

    def terms(self) -> EdgeContraction:
        """The sum of the terms that this reduces, not rounded to half precision."""
        wide = accumulator(self.dtype)
        return total(self, self.x, self.sources, self.weights, wide)

    @abc.abstractmethod
    def linearise(self, run: Run) -> tuple[Results, EdgeContraction, jax.Array | None]:
        """Returns the results, then that sum, and that count or `None` for 1."""

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        results, linear, divisor = self.linearise(run)
        tangent = linear.tangent(run, tangents)
        assert tangent is not None
        return results[: len(self.results())], divide_by_count(tangent, divisor).astype(self.dtype)


def total(
    groups: Grouping,
    x: jax.Array,
    sources: jax.Array | None = None,
    weights: jax.Array | None = None,
    dtype: np.dtype | None = None,
) -> EdgeContraction:
    """The sum of each segment, by default in the dtype of `x`."""
    *batch, _ = groups.ids.shape
    return EdgeContraction.on(
        groups,
        output="y",
        shape=(*batch, groups.segments, *x.shape[len(batch) + 1 :]),
        dtype=x.dtype if dtype is None else dtype,
        sources=sources,
        x=x,
        weights=weights,
    )


def broadcast(groups: Grouping, y: jax.Array, fusion: Fusion = "either") -> EdgeContraction:
    """Each row's entry of the table `y`, and 0 for padding."""
    shape = (*groups.ids.shape, *y.shape[groups.ids.ndim :])
    return EdgeContraction.on(groups, output="x", shape=shape, dtype=y.dtype, y=y, fusion=fusion)


def total_each(run: Run, groups: Grouping, *rows: jax.Array) -> Results:
    """The sums of several arrays of one shape, from one pass over the ids."""
    stacked = total(groups, jnp.stack(rows, groups.ids.ndim)).replace(fusion="stacked")
    return jnp.unstack(run(stacked)[0], axis=groups.ids.ndim)


def broadcast_each(run: Run, groups: Grouping, *tables: jax.Array) -> Results:
    """The broadcasts of several tables of one shape, from one gather."""
    stacked = broadcast(groups, jnp.stack(tables, groups.ids.ndim), "stacked")
    return jnp.unstack(run(stacked)[0], axis=groups.ids.ndim)
