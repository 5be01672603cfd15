"""Every kernel on row counts and widths around each vector and tile size, against NumPy.

Run it as `python -m tests.cuda.seams`, with or without a GPU.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._backends.cuda import grids
from tests.segment import catalogue, reference

from . import emulator

SEGMENTS = 7
# For each size of vector: one lane, a few, and 32, then one vector to either side of that.
WIDTHS = {
    "float32": (1, 2, 3, 4, 6, 8, 12, 31, 33, 35, 62, 64, 66, 124, 128, 132),
    "bfloat16": (1, 2, 4, 8, 12, 33, 66, 248, 256, 264),
}
# Each op, and whether its ids are sorted by construction. Half precision takes the first two.
CALLS = [("sum", False), ("max", True), ("mean", True), ("min", False)]
CALLS += [("softmax", True), ("var", False), ("dot", False)]


def row_counts(dtype, width):
    """Around the edges of a group of lanes, and of a tile."""
    variant = grids.variant("reduce", {"x": np.zeros(0, dtype)}, width, width)
    group = variant.rows
    tile = group * variant.threads >> grids.log2_lanes(width // variant.vector)
    return group - 1, group, group + 1, 2 * group - 1, tile - 1, tile, tile + 1, 3 * tile - 1


def actual(name, is_sorted, x, ids):
    if name == "dot":
        return jaxops.gather_dot(x, jnp.arange(len(x)), x, ids, implementation="native")
    op = functools.partial(getattr(jaxops, f"segment_{name}"), implementation="native")
    out, pullback = jax.vjp(lambda x: op(x, jaxops.Segments(ids, SEGMENTS, is_sorted)), x)
    return jnp.stack([out, *pullback(x)]) if name == "softmax" else out


def desired(name, x, ids):
    if name == "dot":
        return (x * reference.broadcast(x, ids)).sum(1)
    out = reference.value(name, x, ids, SEGMENTS)
    if name == "softmax":
        return np.stack([out, reference.gradient(name, x, ids, SEGMENTS, x)])
    return out


def check(dtype, width):
    """The first two calls meet every row count, and each other call every second one."""
    rng, cases = np.random.default_rng(width), []
    for i, rows in enumerate(row_counts(dtype, width)):
        # The last row is real, the first and last segments are empty, and one is long.
        ids = np.sort(rng.choice(np.int32([1, 2, 2, 2, 2, 4, 5]), rows))
        ids[:-1][rng.random(rows - 1) < 0.2] = -1
        x = rng.integers(-4, 5, (rows, width)).astype(dtype)
        others = CALLS[2:][(i + width) % 2 :: 2] if dtype == np.float32 else []
        cases += [(*call, x, ids) for call in CALLS[:2] + others]

    @jax.jit
    def program(operands):
        return [actual(*case[:2], *own) for case, own in zip(cases, operands, strict=True)]

    results = emulator.in_order(width, program, [case[2:] for case in cases])
    for (name, _, x, ids), out in zip(cases, results, strict=True):
        truth = desired(name, np.float64(x), ids).astype(dtype)
        catalogue.assert_close(out, truth, label=f"{name} of {x.dtype}{x.shape}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", help="only these")
    chosen = parser.parse_args(argv).widths
    for dtype, widths in WIDTHS.items():
        for width in widths:
            if chosen is None or width in chosen:
                check(jnp.dtype(dtype), width)
                print(f"{dtype} agrees at width {width}", flush=True)


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    with emulator.card_or_emulator():
        main()
