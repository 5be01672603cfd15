"""What the memory system allows: a bare read or copy, each in several forms of which one wins."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contestants import Contestant, Problem
from benchmarks.machine import CORES, on_cpu


def read(x: jax.Array) -> list[Contestant]:
    """Returns ways to read `x` once. On a GPU the limit is always a copy."""
    if not on_cpu():
        return copy(x)
    problem = Problem((x,))
    ones = jnp.ones(math.gcd(x.size, 25_600))
    return [
        Contestant("read numpy", "limit", lambda: _ThreadedRead(x)),
        problem.in_jax("read jax", jnp.sum, role="limit"),
        # This streams several rows at once, which memory serves about a tenth faster.
        problem.in_jax("read matvec", lambda x, v: x.reshape(-1, len(v)) @ v, ones, role="limit"),
        problem.in_torch("read torch", lambda x: x.sum(), role="limit"),
    ]


def copy(*arrays: jax.Array | None) -> list[Contestant]:
    """Returns ways to write each array to a new one, allocated as any result is."""
    problem = Problem(tuple(array for array in arrays if array is not None))
    return [
        # XLA may drop a plain copy, or run it on one thread. It does neither to a negation.
        problem.in_jax("copy jax", lambda *xs: tuple(-x for x in xs), role="limit"),
        problem.in_torch("copy torch", lambda *xs: tuple(x.clone() for x in xs), role="limit"),
    ]


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES)


class _ThreadedRead:
    """NumPy's vectorised integer maximum, over one part of the array on each core."""

    def __init__(self, x: jax.Array) -> None:
        self._parts = np.array_split(np.asarray(x).reshape(-1).view(np.int32), CORES)

    def compile(self) -> None:
        return None

    def call(self) -> Sequence[Any]:
        return [_pool().submit(part.max, initial=0) for part in self._parts]

    def wait(self, outputs: Sequence[Any]) -> None:
        for output in outputs:
            output.result()

    def to_numpy(self, output: Any) -> np.ndarray:
        return np.asarray(output.result())
