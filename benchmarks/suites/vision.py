"""Channel shuffle, temporal shift and pixel shuffle, in both layouts."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import limits
from benchmarks.contestants import Contestant, Function, Problem
from benchmarks.data import enlarged, noise, op_name
from benchmarks.harness import Cell, Workload
from benchmarks.machine import paddle, torch

SHUFFLES = {  # NCHW: groups
    (32, 116, 28, 28): 2,
    (64, 464, 7, 7): 2,
    (32, 240, 28, 28): 3,
    (32, 272, 28, 28): 4,
    (32, 768, 14, 14): 8,
}
SHIFTS = [(16, 256, 28, 28), (16, 1024, 14, 14), (32, 256, 56, 56)]
PIXELS = {(8, 256, 48, 48): 2, (8, 27, 180, 180): 3, (8, 48, 128, 128): 4}  # NCHW: factor
FRAMES = 8
RATIO = 1 / 8


def shuffle(scale: float) -> Iterator[Workload]:
    for shape, groups in SHUFFLES.items():
        contestants = functools.partial(_shuffles, groups)
        yield _workload(shape, scale, 1, f"{groups} groups", contestants)


def shift(scale: float) -> Iterator[Workload]:
    for shape in SHIFTS:
        yield _workload(shape, scale, FRAMES, f"{FRAMES} frames", _shifts)


def converted(scale: float) -> Iterator[Workload]:
    """Both contestants are converted by jax2onnx, and run by onnxruntime."""

    def cell(shape: tuple[int, ...], layout: str, groups: int | None) -> list[Contestant]:
        problem = Problem((noise(shape, 0),))
        if groups:
            ours = functools.partial(jaxops.channel_shuffle, groups=groups, data_format=layout)
            theirs = functools.partial(transposed, groups, layout)
        else:
            ours = functools.partial(_shifted, layout)
            theirs = functools.partial(concatenated, jnp, layout)
        return [problem.in_onnx("jaxops", ours, "ours"), problem.in_onnx("by hand", theirs, "peer")]

    for (n, c, h, w), groups in [*SHUFFLES.items(), (SHIFTS[0], None), (SHIFTS[1], None)]:
        n = FRAMES * max(round(n * scale / FRAMES), 1)
        shapes = {"NCHW": (n, c, h, w), "NHWC": (n, h, w, c)}
        cells = [Cell(k, functools.partial(cell, v, k, groups), (0, 0)) for k, v in shapes.items()]
        detail = f"{groups} groups" if groups else f"shift over {FRAMES} frames"
        yield Workload(f"{c}x{h}x{w}", f"batch {n}, {detail}", cells)


def packed(scale: float) -> Iterator[Workload]:
    for shape in SHIFTS:
        yield _workload(shape, scale, FRAMES, "clips of 2 to 5 frames", _packed_shifts)


def pixel(scale: float) -> Iterator[Workload]:
    for shape, factor in PIXELS.items():
        contestants = functools.partial(_pixel_shuffles, factor)
        yield _workload(shape, scale, 1, f"factor {factor}", contestants, factor)


def _workload(
    nchw: tuple[int, ...],
    scale: float,
    clip: int,
    detail: str,
    contestants: Function,
    factor: int = 1,
) -> Workload:
    n, c, h, w = nchw
    n = clip * max(round(n / clip * enlarged(scale, 4 * math.prod(nchw))), 1)
    shapes = {"NCHW": (n, c, h, w), "NHWC": (n, h, w, c)}
    result = {"N": n, "C": c // factor**2, "H": h * factor, "W": w * factor}
    data = functools.cache(noise)

    def cell(layout: str, backward: bool) -> list[Contestant]:
        x = data(shapes[layout], 0)
        problem = Problem((x,), data(tuple(map(result.get, layout)), 1) if backward else None)
        entries = contestants(problem, layout)
        has_limit = any(entry.role == "limit" for entry in entries)
        return entries if has_limit else [*entries, *limits.copy(x, problem.cotangent)]

    cells = [
        Cell(op_name(layout, backward), functools.partial(cell, layout, backward), (0, 0))
        for layout in shapes
        for backward in (False, True)
    ]
    return Workload(f"{c}x{h}x{w}", f"batch {n}, {detail}", cells)


def transposed(groups: int, layout: str, x: Any) -> Any:
    axis = layout.index("C")
    split = x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :])
    return split.swapaxes(axis, axis + 1).reshape(x.shape)


def _shifted(layout: str, x: jax.Array) -> jax.Array:
    return jaxops.temporal_shift(x, FRAMES, RATIO, layout)


def concatenated(library: Any, layout: str, x: Any) -> Any:
    """The shift by hand, where `library` is `jnp` or `torch`."""
    clips, axis = x.reshape(-1, FRAMES, *x.shape[1:]), layout.index("C") + 1
    fold = int(clips.shape[axis] * RATIO)
    if library is torch:
        first, second, rest = clips.split([fold, fold, clips.shape[axis] - 2 * fold], axis)
    else:
        first, second, rest = jnp.split(clips, [fold, 2 * fold], axis)
    zero, join = library.zeros_like(first[:, :1]), library.concatenate
    folds = [join([zero, first[:, :-1]], 1), join([second[:, 1:], zero], 1), rest]
    return join(folds, axis).reshape(x.shape)


def _shuffles(groups: int, problem: Problem, layout: str) -> list[Contestant]:
    shape, axis = problem.inputs[0].shape, layout.index("C")
    order = np.arange(shape[axis]).reshape(groups, -1).T.ravel()
    transpose = functools.partial(transposed, groups, layout)

    def built_in(x: Any) -> Any:
        return _in_torch_layout(lambda x: torch.channel_shuffle(x, groups), x, layout)

    return [
        problem.in_jax("jaxops", lambda x: jaxops.channel_shuffle(x, groups, layout), role="ours"),
        problem.in_jax("jnp transpose", transpose),
        problem.in_jax(
            "jnp take", lambda x: jnp.take(x, order, axis, mode="clip", unique_indices=True)
        ),
        problem.in_torch("torch channel_shuffle", built_in),
        problem.in_torch("torch transpose", transpose),
        problem.in_paddle(
            "paddle", lambda x: paddle.nn.functional.channel_shuffle(x, groups, layout)
        ),
    ]


def _shifts(problem: Problem, layout: str) -> list[Contestant]:
    shape = problem.inputs[0].shape
    clips = (-1, FRAMES, *shape[1:])
    axis = layout.index("C") + 1
    fold = int(clips[axis] * RATIO)

    def part(frames: slice, start: int, stop: int | None) -> tuple[slice, ...]:
        return (slice(None), frames, *[slice(None)] * (axis - 2), slice(start, stop))

    early, late, every = slice(None, -1), slice(1, None), slice(None)

    def slicing(x: Any) -> Any:
        x = x.view(clips)
        out = torch.zeros_like(x)
        out[part(late, 0, fold)] = x[part(early, 0, fold)]
        out[part(early, fold, 2 * fold)] = x[part(late, fold, 2 * fold)]
        out[part(every, 2 * fold, None)] = x[part(every, 2 * fold, None)]
        return out.view(shape)

    return [
        problem.in_jax("jaxops", functools.partial(_shifted, layout), role="ours"),
        problem.in_jax("jnp concatenate", functools.partial(concatenated, jnp, layout)),
        problem.in_torch("torch slicing", slicing),
        problem.in_torch("torch cat", functools.partial(concatenated, torch, layout)),
        problem.in_paddle(
            "paddle",
            lambda x: paddle.nn.functional.temporal_shift(x, FRAMES, RATIO, data_format=layout),
        ),
    ]


def _packed_shifts(problem: Problem, layout: str) -> list[Contestant]:
    """The limit that matters here is the same shift without ids."""
    frames, axis = len(problem.inputs[0]), layout.index("C")
    fold = int(problem.inputs[0].shape[axis] * RATIO)
    ids = np.repeat(np.arange(frames), np.resize([5, 2, 4, 3], frames))[:frames]
    ids[-1] = -1

    def jnp_where(x: jax.Array, ids: jax.Array) -> jax.Array:
        def taken(part: jax.Array, delay: int) -> jax.Array:
            padding = [(delay, -delay, 0), *[(0, 0, 0)] * 3]
            same = (ids >= 0) & (ids == jax.lax.pad(ids, -1, padding[:1]))
            return jnp.where(same[:, None, None, None], jax.lax.pad(part, 0.0, padding), 0)

        parts = jnp.split(x, [fold, 2 * fold], axis)
        return jnp.concatenate(list(map(taken, parts, (1, -1, 0))), axis)

    def shifted(x: jax.Array, ids: jax.Array | None = None) -> jax.Array:
        seg_num = FRAMES if ids is None else None
        return jaxops.temporal_shift(x, seg_num, RATIO, layout, segment_ids=ids)

    return [
        problem.in_jax("jaxops", shifted, jnp.asarray(ids, np.int32), role="ours"),
        problem.in_jax("jnp where", jnp_where, jnp.asarray(ids, np.int32)),
        problem.in_jax("no-ids jaxops", shifted, role="limit"),
    ]


def _pixel_shuffles(factor: int, problem: Problem, layout: str) -> list[Contestant]:
    def transpose(x: jax.Array) -> jax.Array:
        if layout == "NCHW":
            n, _, h, w = x.shape
            squares = x.reshape(n, -1, factor, factor, h, w).transpose(0, 1, 4, 2, 5, 3)
            return squares.reshape(n, -1, h * factor, w * factor)
        n, h, w, _ = x.shape
        squares = x.reshape(n, h, w, -1, factor, factor).transpose(0, 1, 4, 2, 5, 3)
        return squares.reshape(n, h * factor, w * factor, -1)

    def built_in(x: Any) -> Any:
        return _in_torch_layout(lambda x: torch.pixel_shuffle(x, factor), x, layout)

    return [
        problem.in_jax("jaxops", lambda x: jaxops.pixel_shuffle(x, factor, layout), role="ours"),
        problem.in_jax("jnp transpose", transpose),
        problem.in_torch("torch pixel_shuffle", built_in),
        problem.in_paddle(
            "paddle", lambda x: paddle.nn.functional.pixel_shuffle(x, factor, layout)
        ),
    ]


def _in_torch_layout(function: Function, x: Any, layout: str) -> Any:
    if layout == "NCHW":
        return function(x)
    # These views are PyTorch's channels_last memory format.
    return function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
