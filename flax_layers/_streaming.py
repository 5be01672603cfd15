"""What `StreamingTemporalShift` checks and computes, for both flavours of Flax."""

from typing import Protocol

import jax
from jax.typing import ArrayLike

import jaxops
from jaxops._for_layers import checked_step, read_array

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
    settings = layer.shift_ratio, layer.convention
    return checked_step(_OP, restart, frame, cache, layer.data_format, reset, active, settings)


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
