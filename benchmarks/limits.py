"""What the memory system allows: moving the bytes that a cell must move, in several ways."""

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

Shape = tuple[int, ...]


def traffic(reads: Sequence[jax.Array], writes: Sequence[Shape]) -> list[Contestant]:
    """Returns ways to read each array once, and to fill a fresh float32 array of each shape.

    On a GPU the limit is always a copy of the first array.
    """
    if not on_cpu():
        return copy(reads[0])

    def in_jax(read_first: Any, first: jax.Array, *others: jax.Array) -> tuple[jax.Array, ...]:
        seen = read_first(first) + sum(a.sum().astype(first.dtype) for a in others)
        return tuple(jnp.full(shape, seen) for shape in writes)

    def by_matvec(x: jax.Array) -> jax.Array:
        """This streams several rows at once, which memory serves about a tenth faster."""
        return (x.reshape(-1, width) @ x.ravel()[:width]).sum()

    problem, width = Problem(tuple(reads)), math.gcd(reads[0].size, 25_600)
    return [
        Contestant("traffic numpy", "limit", lambda: _Threaded(reads, writes)),
        problem.in_jax("traffic jax", functools.partial(in_jax, jnp.sum), role="limit"),
        problem.in_jax("traffic matvec", functools.partial(in_jax, by_matvec), role="limit"),
    ]


def copy(*arrays: jax.Array | None) -> list[Contestant]:
    """Returns ways to write each array to a new one, allocated as XLA's own results are."""
    problem = Problem(tuple(array for array in arrays if array is not None))
    return [
        # XLA may drop a plain copy, or run it on one thread. It does neither to a negation.
        problem.in_jax("copy jax", lambda *xs: tuple(-x for x in xs), role="limit"),
        problem.in_torch("copy torch", lambda *xs: tuple(x.clone() for x in xs), role="limit"),
    ]


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES)


class _Threaded:
    """NumPy's vectorised maximum and fill, over one part of each array on each core.

    NumPy asks for huge pages for arrays of 4 MB and more, as the compiled kernels do.
    """

    def __init__(self, reads: Sequence[jax.Array], writes: Sequence[Shape]) -> None:
        self._reads = [np.array_split(np.asarray(a).ravel().view(np.int32), CORES) for a in reads]
        self._sizes = [math.prod(shape) for shape in writes]

    def compile(self) -> None:
        return None

    def call(self) -> Sequence[Any]:
        results = [np.array_split(np.empty(size, np.float32), CORES) for size in self._sizes]

        def move(core: int) -> list[list[np.ndarray]]:
            for parts in self._reads:
                parts[core].max(initial=0)
            for parts in results:
                parts[core].fill(0)
            return results  # so that they are freed after the timing, as any result is

        return [_pool().submit(move, core) for core in range(CORES)]

    def wait(self, outputs: Sequence[Any]) -> None:
        for output in outputs:
            output.result()

    def to_numpy(self, output: Any) -> np.ndarray:
        return np.concatenate(output.result()[0])
