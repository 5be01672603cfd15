"""Shuffle and shift inside stacks of blocks, where XLA fuses them with their neighbours."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

import jaxops
from benchmarks.contestants import Contestant, Function, Problem
from benchmarks.data import enlarged, noise, op_name
from benchmarks.harness import Cell, Workload
from benchmarks.suites.vision import FRAMES, RATIO, concatenated, transposed

DEPTH = 4
SIDE = 28


def workloads(scale: float) -> Iterator[Workload]:
    for name, (channels, *_) in NETWORKS.items():
        batch = FRAMES * max(round(enlarged(scale, 32 * FRAMES * channels * SIDE**2)), 1)
        cells = [
            Cell(
                op_name(f"{layout} {dtype}", backward),
                functools.partial(_contestants, name, batch, layout, dtype, backward),
                _TOLERANCES[dtype],
                effort=12,
            )
            for layout in ("NCHW", "NHWC")
            for dtype in _TOLERANCES
            for backward in (False, True)
        ]
        yield Workload(name, f"{DEPTH} blocks, batch {batch} of {channels}x{SIDE}x{SIDE}", cells)


def _contestants(
    name: str, batch: int, layout: str, dtype: str, backward: bool
) -> list[Contestant]:
    channels, block, kernels, ours, by_hand = NETWORKS[name]
    shape = tuple({"N": batch, "C": channels}.get(letter, SIDE) for letter in layout)
    x, cotangent = (noise(shape, seed).astype(dtype) for seed in (0, 1))
    weights = [
        (noise(kernel, seed) / (kernel[0] * kernel[2] ** 0.5)).astype(dtype)
        for seed, kernel in enumerate(DEPTH * kernels, start=2)
    ]

    def network(op: Function, x: jax.Array, *weights: jax.Array) -> jax.Array:
        for start in range(0, len(weights), len(kernels)):
            x = block(functools.partial(op, layout), layout, x, weights[start:][: len(kernels)])
        return x

    problem = Problem((x, *weights), cotangent if backward else None)
    return [
        problem.in_jax("jaxops", functools.partial(network, ours), role="ours"),
        problem.in_jax("jnp by hand", functools.partial(network, by_hand)),
    ]


def _shuffle_block(
    shuffle: Function, layout: str, x: jax.Array, weights: Sequence[jax.Array]
) -> jax.Array:
    kept, y = jnp.split(x, 2, layout.index("C"))
    y = jax.nn.relu(_norm(layout, _convolve(layout, y, weights[0])))
    y = _norm(layout, _depthwise(layout, y, weights[1]))
    y = jax.nn.relu(_norm(layout, _convolve(layout, y, weights[2])))
    return shuffle(jnp.concatenate([kept, y], layout.index("C")))


def _shift_block(
    shift: Function, layout: str, x: jax.Array, weights: Sequence[jax.Array]
) -> jax.Array:
    y = jax.nn.relu(_norm(layout, _convolve(layout, shift(x), weights[0])))
    y = jax.nn.relu(_norm(layout, _convolve(layout, y, weights[1])))
    return jax.nn.relu(x + _norm(layout, _convolve(layout, y, weights[2])))


def _convolve(layout: str, x: jax.Array, kernel: jax.Array) -> jax.Array:
    numbers = layout, "HWIO", layout
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=numbers)


def _depthwise(layout: str, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Nine products, since XLA's grouped convolution is so slow on a CPU as to hide the rest."""
    padded = jnp.pad(x, [(1, 1) if letter in "HW" else (0, 0) for letter in layout])
    out = jnp.zeros_like(x)
    for i, j in itertools.product(range(3), repeat=2):
        window = {"H": slice(i, i + SIDE), "W": slice(j, j + SIDE)}
        tap = padded[tuple(window.get(letter, slice(None)) for letter in layout)]
        out += tap * _by_channel(layout, kernel[i, j, 0])
    return out


def _norm(layout: str, x: jax.Array) -> jax.Array:
    """A frozen batch norm. The sums for a batch's own statistics would hide the op's cost."""
    scale = np.linspace(1, 2, x.shape[layout.index("C")]).astype(x.dtype)
    return x * _by_channel(layout, scale) + _by_channel(layout, scale[::-1] - 1)


def _by_channel(layout: str, vector: ArrayLike) -> jax.Array:
    return jnp.expand_dims(vector, [axis for axis, letter in enumerate(layout) if letter != "C"])


# The channels, a block, the shapes of its kernels, and its op from jaxops and by hand.
NETWORKS = {
    "ShuffleNetV2": (
        116,
        _shuffle_block,
        [(1, 1, 58, 58), (3, 3, 1, 58), (1, 1, 58, 58)],
        lambda layout, x: jaxops.channel_shuffle(x, 2, layout),
        functools.partial(transposed, 2),
    ),
    "TSM": (
        128,
        _shift_block,
        [(1, 1, 128, 32), (3, 3, 32, 32), (1, 1, 32, 128)],
        lambda layout, x: jaxops.temporal_shift(x, FRAMES, RATIO, layout),
        functools.partial(concatenated, jnp),
    ),
}
# Rounding moves the odd activation across a ReLU's kink, which changes a gradient visibly. In
# bfloat16, XLA skips roundings according to what it fuses.
_TOLERANCES = {"float32": (1e-3, 3e-2), "bfloat16": (3e-2, 0.2)}
