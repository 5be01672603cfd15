"""Random data, ids and sizes for the workloads."""

import dataclasses
import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contestants import Problem
from benchmarks.machine import on_cpu

_GPU_BYTES = 1e9  # An H100 reads 128 MB in about the time that a call takes to dispatch.

Lengths = Literal["uniform", "power law", "one giant", "mostly empty"]


def enlarged(scale: float, input_bytes: int) -> float:
    """Returns `scale`, times whatever makes an input of that size large enough for a GPU."""
    return scale if on_cpu() else scale * math.ceil(_GPU_BYTES / input_bytes)


@functools.partial(jax.jit, static_argnums=0)
def noise(shape: tuple[int, ...], seed: int) -> jax.Array:
    """Returns float32 noise in [-1, 1) in which no column repeats a value within 2^24 rows.

    Libraries share a maximum's gradient among ties differently, and ordinary random floats tie a
    few times in a million rows. Each step here permutes the 24-bit row numbers.
    """
    grid = (shape[0], math.prod(shape[1:]))
    value, key = (jax.lax.broadcasted_iota(jnp.uint32, grid, axis) for axis in (0, 1))
    key += (jnp.uint32(seed) + 1) * 0x3C6EF372
    for odd in (0x9E3779, 0x85EBCB, 0xC2B2AF):
        key = (key ^ (key >> 15)) * odd
        value = ((value + (key >> 8)) * odd) & 0xFFFFFF
        value ^= value >> 12
    return (value.astype(jnp.float32) / 2**23 - 1).reshape(shape)


def op_name(op: str, backward: bool) -> str:
    return f"{op} + backward" if backward else op


@dataclasses.dataclass(frozen=True)
class Rows:
    """Rows of features in segments, or a graph's edges. Arrays are made on first use."""

    rows: int
    features: int
    segments: int
    lengths: Lengths = "uniform"
    shuffled: bool = False

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.features} into {self.segments:,}, {self.lengths}"

    def times(self, scale: float) -> "Rows":
        rows, segments = (max(round(count * scale), 2) for count in (self.rows, self.segments))
        return dataclasses.replace(self, rows=rows, segments=segments)

    def sized(self, scale: float, itemsize: int = 4) -> "Rows":
        """Scales a workload whose input is `x`."""
        return self.times(enlarged(scale, itemsize * self.rows * self.features))

    def sized_as_graph(self, scale: float, itemsize: int = 4) -> "Rows":
        """Scales a workload whose input is `nodes`, each of which at least 8 edges read."""
        return self.times(enlarged(scale, 8 * itemsize * self.segments * self.features))

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        weights: np.ndarray = np.ones(self.segments)
        if self.lengths == "power law":
            weights = np.arange(1, self.segments + 1) ** -0.9
        elif self.lengths == "one giant":
            weights[0] = 9 * self.segments
        elif self.lengths == "mostly empty":
            weights[math.ceil(self.segments / 50) :] = 0
        counts = rng.permutation(rng.multinomial(self.rows - 1, weights / weights.sum()))
        counts[-1] += 1  # Paddle takes the number of segments from the last id.
        return counts

    @functools.cached_property
    def ids(self) -> jax.Array:
        ids = np.repeat(np.arange(self.segments, dtype=np.int32), self._counts)
        return jnp.array(np.random.default_rng(1).permutation(ids) if self.shuffled else ids)

    @functools.cached_property
    def offsets(self) -> jax.Array:
        return jnp.array(np.append(0, self._counts.cumsum()).astype(np.int32))

    @functools.cached_property
    def sources(self) -> jax.Array:
        """Where each edge comes from, when the rows are edges and the segments nodes."""
        rng = np.random.default_rng(2)
        return jnp.array(rng.integers(self.segments, size=self.rows, dtype=np.int32))

    @functools.cached_property
    def x(self) -> jax.Array:
        return noise((self.rows, self.features), 0)

    @functools.cached_property
    def nodes(self) -> jax.Array:
        return noise((self.segments, self.features), 1)

    @functools.cached_property
    def _cotangent(self) -> jax.Array:
        return noise((self.segments, self.features), 2)

    def problem(self, backward: bool, *inputs: jax.Array) -> Problem:
        """Returns the problem of computing one row a segment from `inputs`."""
        return Problem(inputs, self._cotangent if backward else None)
