"""The fuzzer's random programs on the CUDA kernels, in several thread orders, against NumPy.

Run it as `python -m tests.cuda.fuzz --programs 100 --seed 1`, with or without a GPU.
"""

import argparse
import dataclasses
import math

import jax
import numpy as np

from jaxops._backends.cuda.rules import DTYPES
from tests.native import fuzz as shared

from . import emulator

ORDERS, DRAWS = 3, 3
OPS = ("sum", "mean", "max", "min", "argmax", "argmin", "softmax", "var", *shared.WEIGHTED)
MOST_VALUES = 40_000  # which still spans several tiles at every width


def random_program(rng, number):
    """The ops take turns, so that a short run has them all."""
    while True:
        p = shared.random_program(rng, [OPS[number % len(OPS)]])
        # The shared tests have the empty cases, which launch nothing.
        is_empty = 0 in (p.rows, p.nodes, p.segments, *p.features)
        if p.dtype in DTYPES and not is_empty:
            rows = min(p.rows, MOST_VALUES // (math.prod(p.features) + 3))
            return dataclasses.replace(p, rows=rows)


def fuzz(programs, seed):
    for number in range(programs):
        rng = np.random.default_rng([seed, number])
        p, deterministic = random_program(rng, number), number % 3 == 2
        program = shared.compile_program(p, "native", deterministic=deterministic)
        for _ in range(DRAWS):
            examples = [shared.random_inputs(rng, p) for _ in range(p.batch or 1)]
            truths = [shared.expected(p, *example) for example in examples]
            inputs, truth = examples[0], truths[0]
            if p.batch:
                inputs = jax.tree.map(lambda *arrays: np.stack(arrays), *examples)
                truth = list(zip(*truths, strict=True))
            bits = set()
            for order in range(ORDERS):
                actual = emulator.in_order(order, program, *inputs)
                shared.compare(p, actual, truth, f"NumPy in thread order {order}")
                bits.add(b"".join(np.asarray(array).tobytes() for array in actual))
            assert len(bits) == 1 or not deterministic, f"the thread order shows in {p}"
    print(f"{programs * DRAWS} cases agree in {ORDERS} thread orders")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    with emulator.card_or_emulator():
        fuzz(**vars(parser.parse_args()))
