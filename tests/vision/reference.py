"""Plain NumPy loops that the vision ops are compared with, and what their tests share."""

import itertools

import jax
import numpy as np
from jax.sharding import Mesh

COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"


def shuffle(x, groups, axis):
    x = np.moveaxis(np.asarray(x), axis, 0)
    out, size = np.empty_like(x), len(x) // groups
    for i, j in itertools.product(range(groups), range(size)):
        out[j * groups + i] = x[i * size + j]
    return np.moveaxis(out, 0, axis)


def shift(x, frames, offsets, time, channel):
    """Channel c of frame t takes frame `t + offsets[c]` of its clip, and stays if not listed."""
    x = np.moveaxis(np.asarray(x), (time, channel), (0, 1))
    out = x.copy()
    for t, (c, offset) in itertools.product(range(len(x)), enumerate(offsets)):
        inside = 0 <= t % frames + offset < frames
        out[t, c] = x[t + offset, c] if inside else 0
    return np.moveaxis(out, (0, 1), (time, channel))


def shift_each_clip(x, ids, offsets, data_format):
    """Shifts each run of equal ids alone, and zeroes padding. Without a T, axis 0 is time."""
    data_format = data_format if "T" in data_format else "T" + data_format[1:]
    ids = np.asarray(ids)
    if "N" not in data_format:
        return shift_each_clip(np.asarray(x)[None], ids[None], offsets, "N" + data_format)[0]
    axes = [data_format.index(letter) for letter in "NTC"]
    x, ids = np.moveaxis(np.asarray(x), axes, (0, 1, 2)), ids if axes[0] < axes[1] else ids.T
    out = np.zeros_like(x)
    for row in range(len(x)):
        for label, run in itertools.groupby(range(x.shape[1]), ids[row].__getitem__):
            frames = list(run)
            if label >= 0:
                out[row, frames] = shift(x[row, frames], len(frames), offsets, 0, 1)
    return np.moveaxis(out, (0, 1, 2), axes)


def pixel_shuffle(x, factor, data_format, convention="torch"):
    axes = [data_format.index(letter) for letter in "CHW"]
    x = np.moveaxis(np.asarray(x), axes, (0, 1, 2))
    channels = len(x) // factor**2
    out = np.empty((channels, x.shape[1] * factor, x.shape[2] * factor, *x.shape[3:]), x.dtype)
    for c, i, j in itertools.product(range(channels), range(factor), range(factor)):
        place = i * factor + j
        source = c * factor**2 + place if convention == "torch" else place * channels + c
        out[c, i::factor, j::factor] = x[source]
    return np.moveaxis(out, (0, 1, 2), axes)


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def make_mesh(**types):
    devices = np.reshape(jax.devices("cpu")[:4], (4,) if len(types) == 1 else (2, 2))
    return Mesh(devices, tuple(types), axis_types=tuple(types.values()))


def with_gradient(function):
    """Returns `both(x, cotangent, *others)`, which gives the value and the gradient of `x`."""

    def both(x, cotangent, *others):
        out, pullback = jax.vjp(lambda x: function(x, *others), x)
        return out, *pullback(cotangent)

    return jax.jit(both)


def random_bits(shape, dtype, seed=0):
    """Any bit patterns, with NaNs, subnormals and negative zeros among them."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    size = int(np.prod(shape)) * dtype.itemsize
    octets = rng.choice(np.array([0, 0, 1, 0x3C, 0x7F, 0x80, 0xC5, 0xFF], np.uint8), size)
    return octets.view(dtype).reshape(shape)


def assert_same_bits(actual, expected):
    actual, expected = np.ascontiguousarray(actual), np.ascontiguousarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


def torch_shift(x, frames, fold, offsets):
    """The shift of an NCHW tensor in PyTorch: fold i of frame t takes frame `t + offsets[i]`."""
    clips = x.unflatten(0, (-1, frames))
    out = clips.clone()
    for t, (i, offset) in itertools.product(range(frames), enumerate(offsets)):
        channels = slice(i * fold, (i + 1) * fold)
        out[:, t, channels] = clips[:, t + offset, channels] if 0 <= t + offset < frames else 0
    return out.flatten(0, 1)
