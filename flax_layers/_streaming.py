"""What `StreamingTemporalShift` checks and computes, for both flavours of Flax."""

import functools
from collections.abc import Hashable
from typing import Protocol

import jax
import numpy as np
from jax.typing import ArrayLike

import jaxops
from flax_layers._arguments import read_array
from jaxops._vision.stream import checked_step

_OP = "StreamingTemporalShift"


class Stream(Protocol):
    shift_ratio: float
    data_format: str
    convention: str


def new_cache(layer: Stream, frame: ArrayLike) -> jax.Array:
    """Returns the zeros with which a stream of such frames starts."""
    _check_rank(layer, frame)
    return jaxops.init_shift_cache(
        frame, layer.shift_ratio, data_format=layer.data_format, convention=layer.convention
    )


def step(
    layer: Stream,
    frame: ArrayLike,
    cache: ArrayLike,
    reset: ArrayLike | None,
    active: ArrayLike | None,
    restart: str,
) -> tuple[jax.Array, jax.Array]:
    """Returns the shifted frame and the next cache. `restart` says how to get a cache that fits."""
    _check_rank(layer, frame)
    out, fold = checked_step(_OP, restart, frame, cache, layer.data_format, reset, active)
    # `checked_step` trusts the cache's width, so check it against this layer's settings.
    settings = layer.shift_ratio, layer.data_format, layer.convention
    hashable = all(isinstance(setting, Hashable) for setting in settings)
    expected = (_cache_shape if hashable else _cache_shape.__wrapped__)(out.shape, *settings)
    if fold.shape != expected:
        raise ValueError(
            f"StreamingTemporalShift: the cache has shape {fold.shape}, but shift_ratio="
            f"{layer.shift_ratio} and convention={layer.convention!r} call for {expected} with a "
            f"frame of shape {out.shape}, so it was made with other settings. {restart}"
        )
    return out, fold


def _check_rank(layer: Stream, frame: ArrayLike) -> None:
    """A named layout has no time axis, so a chunk of frames would pass for one frame."""
    shape = read_array(_OP, "frame", frame).shape
    name = str(layer.data_format).lower()
    if name in ("channels_first", "channels_last") and len(shape) > 2 and len(shape) != 4:
        chunk, one = ("NTC", "NLC") if len(shape) == 3 else ("NTHWC", "NDHWC")
        if name == "channels_first":
            chunk, one = (f"NC{letters[1:-1]}" for letters in (chunk, one))
        raise ValueError(
            f'StreamingTemporalShift: data_format="{layer.data_format}" takes frames of rank 2 or '
            f"4, and shape {shape} could be a frame or a chunk of frames. Pass a layout in "
            f'letters, such as "{chunk}" for a chunk or "{one}" for one frame.'
        )


@functools.lru_cache(maxsize=256)
def _cache_shape(
    frame_shape: tuple[int, ...], shift_ratio: float, data_format: str, convention: str
) -> tuple[int, ...]:
    def start(frame: jax.Array) -> jax.Array:
        return jaxops.init_shift_cache(
            frame, shift_ratio, data_format=data_format, convention=convention
        )

    return jax.eval_shape(start, jax.ShapeDtypeStruct(frame_shape, np.float32)).shape
