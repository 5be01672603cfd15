"""`Contract`: sums, broadcasts and dot products over edges, and the reductions built on it."""

import abc
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import accumulator, in_range, promoted, share
from jaxops._kernels.form import Form
from jaxops._kernels.kernel import (
    Fill,
    Kernel,
    Linearised,
    Results,
    Run,
    Tangents,
    parameter,
    signature,
)


@signature
class Contract(Form):
    """The form that sums `gate[e] * weights[e] * x[sources[e]] * y[ids[e]]` over the edges e.

    Output `y` is a segment sum, `x` a broadcast or a sum onto the sources, and `weights` a dot
    product per edge. An edge whose source is out of range takes no part. A table that `ids` or
    `sources` index may have size 1 on a batch axis, so that a shared one is not copied.

    The gate opens, feature by feature, for the edges that won a max or min: the one whose number is
    `gate_edge`, or those whose `gate_weights * gate_x` is NaN or equals `gate_best`.
    """

    FACTORS = ("x", "y", "weights")

    output: Literal["x", "y", "weights"] = parameter()
    inline: bool = parameter(default=False)  # a hint: as a broadcast, it could fuse with its reader
    sources: jax.Array | None = None  # (edges,) int32; absent: edge e reads row e
    x: jax.Array | None = None  # (nodes, *features)
    y: jax.Array | None = None  # (segments, *features)
    weights: jax.Array | None = None  # (edges, *features[:k])
    gate_x: jax.Array | None = None  # like x
    gate_weights: jax.Array | None = None  # like weights
    gate_best: jax.Array | None = None  # like y
    gate_edge: jax.Array | None = None  # like y, int32

    @property
    def nodes(self) -> int:
        return (self.shape if self.x is None else self.x.shape)[self.axis]

    @property
    def features(self) -> tuple[int, ...]:
        return (self.shape if self.x is None else self.x.shape)[self.axis + 1 :]

    @property
    def wide(self) -> np.dtype:
        """The dtype in which terms are multiplied and added."""
        factors = (a.dtype for name, a in self.operands().items() if name in self.FACTORS)
        return promoted(*map(accumulator, (self.dtype, *factors)))

    @property
    def onto_table(self) -> bool:
        """Whether edges are added into the result's rows, rather than each having its own."""
        return self.output == "y" or (self.output == "x" and self.sources is not None)

    @property
    def is_gated(self) -> bool:
        return self.gate_best is not None or self.gate_edge is not None

    def tables(self, index: str) -> dict[str, jax.Array]:
        """The operands whose rows `"ids"` or `"sources"` name."""
        names = ("y", "gate_best", "gate_edge") if index == "ids" else ("x", "gate_x")
        given = self.operands()
        return {name: given[name] for name in names if name in given and index in given}

    def writes_by(self, index: str) -> bool:
        """Whether the result is a table whose rows that index names."""
        return self.onto_table and (self.output == "y") == (index == "ids")

    def table_rows(self, index: str) -> tuple[int, ...]:
        """The batch axes and the rows that every table of that index can be broadcast to."""
        shapes = [table.shape for table in self.tables(index).values()]
        shapes += [self.shape] * self.writes_by(index)
        if index == "ids" and self.gate_edge is not None:  # each entry numbers its own edges
            shapes.append((*self.ids.shape[:-1], self.segments))
        return jnp.broadcast_shapes(*(shape[: self.axis + 1] for shape in shapes))

    def real(self) -> jax.Array:
        """True for the edges that take part."""
        real = in_range(self.ids, self.segments)
        return real if self.sources is None else real & in_range(self.sources, self.nodes)

    def batched(self, position: int, size: int) -> Self:
        return self.replace(shape=(*self.shape[:position], size, *self.shape[position:]))

    def flaw(self) -> str | None:
        given = self.operands()
        if self.output in given or {"x", "y"} - {self.output} - given.keys():
            return f"output {self.output} needs exactly the other factors, got {', '.join(given)}"
        gate = {name.removeprefix("gate_") for name in given if name.startswith("gate_")}
        if gate not in (set(), {"edge"}, {"x", "best"}, {"x", "weights", "best"}):
            return "a gate is gate_edge alone, or gate_x and gate_best with or without gate_weights"
        shapes = {array.shape for name, array in given.items() if name.endswith("weights")}
        if len(shapes | ({self.shape} if self.output == "weights" else set())) > 1:
            return "weights and gate_weights must have one shape"
        return None

    def linearise(self, run: Run) -> tuple[Results, "Contract", None]:
        return run(self), self, None


@signature
class Reduction(Kernel):
    """A reduction of `weights[e] * x[sources[e]]` whose derivative is a sum over a divisor."""

    x: jax.Array  # (nodes, *features), of any dtype that `dtype` can hold
    dtype: np.dtype = parameter()  # of the result
    fill: Fill = parameter()
    sources: jax.Array | None = None
    weights: jax.Array | None = None

    def terms(self) -> Contract:
        """The sum of the terms that this reduces, not rounded to half precision."""
        wide = accumulator(self.dtype)
        return total(self.ids, self.segments, self.x, self.sources, self.weights, wide)

    @abc.abstractmethod
    def linearise(self, run: Run) -> tuple[Results, Contract, jax.Array | None]:
        """Returns the results, then the sum and the divisor."""

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        results, linear, divisor = self.linearise(run)
        tangent = linear.tangent(run, tangents)
        assert tangent is not None
        return results[: len(self.results())], share(tangent, divisor).astype(self.dtype)


def total(
    ids: jax.Array,
    segments: int,
    x: jax.Array,
    sources: jax.Array | None = None,
    weights: jax.Array | None = None,
    dtype: np.dtype | None = None,
) -> Contract:
    """The sum of each segment, by default in the dtype of `x`."""
    return Contract(
        output="y",
        shape=(*ids.shape[:-1], segments, *x.shape[ids.ndim :]),
        dtype=x.dtype if dtype is None else dtype,
        segments=segments,
        ids=ids,
        sources=sources,
        x=x,
        weights=weights,
    )


def broadcast(ids: jax.Array, y: jax.Array) -> Contract:
    """Each row's entry of the table `y`, and 0 for padding."""
    segments, *features = y.shape[ids.ndim - 1 :]
    shape = (*ids.shape, *features)
    return Contract(output="x", shape=shape, dtype=y.dtype, segments=segments, ids=ids, y=y)
