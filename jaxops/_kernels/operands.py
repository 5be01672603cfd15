"""What a kernel is given: its arrays and its static description."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

MAX_ROWS = 2**31 - 1


class Operands(NamedTuple):
    """A kernel call's arrays, `None` where absent. Edge `e` joins `x[sources[e]]` to a segment.

    All begin with the same batch axes, which only `vmap` adds. With `sources`, `x` and `gate_x`
    may have size 1 on a batch axis, so that a shared table is not copied. An edge whose id or
    source is out of range takes no part.

    The gate opens, feature by feature, for the edges that won a max or min: those whose
    `gate_weights * gate_x` is NaN or equals `gate_best`. Without `gate_x`, `gate_best` holds the
    number of the one edge that won.
    """

    ids: Any  # (edges,) int32
    sources: Any = None  # (edges,) int32; absent: edge e reads row e
    x: Any = None  # (nodes, *features)
    y: Any = None  # (segments, *features)
    weights: Any = None  # (edges, *features[:k]) in the accumulator's dtype
    gate_x: Any = None  # like x
    gate_weights: Any = None  # like weights
    gate_best: Any = None  # like y

    @property
    def axis(self) -> int:
        """The axis of edges, nodes or segments, which is also the number of batch axes."""
        return self.ids.ndim - 1

    def present(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Backend(NamedTuple):
    """The caller's wishes on how kernels run. `op` names the caller in a lowering error."""

    op: str
    implementation: str | None
    deterministic: bool


@dataclasses.dataclass(frozen=True)
class Spec:
    """The static side of a kernel call."""

    kind: str  # which variant of the kernel
    shape: tuple[int, ...]  # of the result
    dtype: np.dtype
    backend: Backend
    fill: Any = 0  # the result of an empty segment
    ties: str = "all"
    tally: bool = False  # whether a reduction has a second result
    segments: Any = None  # their number, where no array shows it

    def results(self, axis: int) -> list[jax.ShapeDtypeStruct]:
        out = [jax.ShapeDtypeStruct(self.shape, self.dtype)]
        if self.tally:
            shape = self.shape[: axis + 1] if self.kind == "mean" else self.shape
            out.append(jax.ShapeDtypeStruct(shape, np.int32))
        return out


def accumulator(dtype: Any) -> np.dtype:
    """The dtype in which values of `dtype` are combined."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if narrow else dtype)


def identity(op: str, dtype: Any) -> np.ndarray:
    """The scalar that changes nothing in a "sum", "prod", "max" or "min"."""
    value: Any
    if op not in ("max", "min"):
        value = op == "prod"
    elif jnp.issubdtype(dtype, jnp.inexact):
        value = -np.inf if op == "max" else np.inf
    elif dtype == np.bool_:
        value = op == "min"
    else:
        value = jnp.iinfo(dtype).min if op == "max" else jnp.iinfo(dtype).max
    return np.array(value, dtype)


def expand(array: jax.Array, rank: int) -> jax.Array:
    """Appends axes of size 1 up to `rank`."""
    return jax.lax.expand_dims(array, range(array.ndim, rank))


def in_range(index: jax.Array, size: int) -> jax.Array:
    return (index >= 0) & (index < jnp.asarray(size, np.int32))


def table_sizes(spec: Spec, o: Operands) -> tuple[int, int]:
    """The numbers of nodes and of segments. A table that is not an operand is the result."""
    nodes, segments = (spec.shape if table is None else table.shape for table in (o.x, o.y))
    return nodes[o.axis], segments[o.axis] if spec.segments is None else spec.segments
