"""Edge lists of large graphs, as NumPy arrays of sources and targets."""

import itertools

import numpy as np

DEGREE = 26


def lattice(side: int) -> tuple[np.ndarray, np.ndarray]:
    """A periodic cube whose cells read their 26 neighbours, numbered in Morton order."""
    cells = np.indices((side,) * 3)
    bits = itertools.product(range(3), range(side.bit_length()))
    codes = sum((cells[axis] >> bit & 1) << (3 * bit + axis) for axis, bit in bits)
    order = np.argsort(codes, axis=None)
    numbers = np.argsort(order).astype(np.int32).reshape(codes.shape)
    steps = filter(any, itertools.product((-1, 0, 1), repeat=3))
    sources = np.stack([np.roll(numbers, step, (0, 1, 2)).ravel()[order] for step in steps], 1)
    return sources.ravel(), np.arange(side**3, dtype=np.int32).repeat(DEGREE)


def power_law(nodes: int, edges: int) -> tuple[np.ndarray, np.ndarray]:
    """Random edges between nodes in a random order, whose degrees follow a power of -2.5."""
    rng = np.random.default_rng(0)
    by_degree = rng.permutation(nodes).astype(np.int32)
    sources, targets = (by_degree[(nodes * rng.random(edges) ** 3).astype(int)] for _ in range(2))
    return sources, targets
