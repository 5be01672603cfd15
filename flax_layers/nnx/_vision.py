"""The vision layers' constructors in NNX, and the cache of the streaming one."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from flax_layers import _vision
from jaxops._for_layers import ArrayLike, PixelConvention, Sharding, ShiftConvention


class ChannelShuffle(_vision.ChannelShuffle, nnx.Module):
    __doc__ = _vision.ChannelShuffle.__doc__

    def __init__(self, groups: int, data_format: str = "channels_last") -> None:
        self.groups, self.data_format = groups, data_format
        _vision.check_groups(self)


class ChannelUnshuffle(_vision.ChannelUnshuffle, nnx.Module):
    __doc__ = _vision.ChannelUnshuffle.__doc__

    def __init__(self, groups: int, data_format: str = "channels_last") -> None:
        self.groups, self.data_format = groups, data_format
        _vision.check_groups(self)


class PixelShuffle(_vision.PixelShuffle, nnx.Module):
    __doc__ = _vision.PixelShuffle.__doc__

    def __init__(
        self, factor: int, data_format: str = "channels_last", convention: PixelConvention = "torch"
    ) -> None:
        self.factor, self.data_format, self.convention = factor, data_format, convention
        _vision.check_pixels(self)


class PixelUnshuffle(_vision.PixelUnshuffle, nnx.Module):
    __doc__ = _vision.PixelUnshuffle.__doc__

    def __init__(
        self, factor: int, data_format: str = "channels_last", convention: PixelConvention = "torch"
    ) -> None:
        self.factor, self.data_format, self.convention = factor, data_format, convention
        _vision.check_pixels(self)


class TemporalShift(_vision.TemporalShift, nnx.Module):
    __doc__ = _vision.TemporalShift.__doc__

    def __init__(
        self,
        seg_num: int | None = None,
        shift_ratio: float = 0.25,
        data_format: str = "channels_last",
        convention: ShiftConvention = "paddle",
        causal: bool = False,
    ) -> None:
        self.seg_num, self.shift_ratio, self.data_format = seg_num, shift_ratio, data_format
        self.convention, self.causal = convention, causal
        _vision.check_shift(self, seg_num, causal)


class StreamingTemporalShift(_vision.Stream, nnx.Module):
    """`TemporalShift(causal=True)` by frames or chunks, with its state in an `nnx.Cache`.

    Examples:
        >>> layer, frame = StreamingTemporalShift(), jnp.array([[10, 11, 12, 13]])
        >>> layer.init_cache(frame.shape, frame.dtype)
        >>> layer(frame).tolist(), layer(frame + 10).tolist()
        ([[0, 11, 12, 13]], [[10, 21, 22, 23]])
    """

    # Set only in the copy of a model that `init_caches` traces, where it is told of each call.
    _on_start: Callable[["StreamingTemporalShift", jax.Array], None] | None = None

    def __init__(
        self,
        shift_ratio: float = 0.25,
        data_format: str = "channels_last",
        convention: ShiftConvention = "paddle",
    ) -> None:
        self.shift_ratio, self.data_format, self.convention = shift_ratio, data_format, convention
        _vision.check_shift(self, None, causal=True)
        self.fold: nnx.Cache[jax.Array] | None = nnx.data(None)

    def init_cache(
        self,
        frame_shape: Sequence[int],
        dtype: DTypeLike = jnp.float32,
        *,
        sharding: Sharding = None,
    ) -> None:
        """Starts a stream of frames, or chunks, of this shape and dtype, dropping any earlier one.

        On an explicit mesh, give the frames' `sharding` if the cache is to be a scan's carry.
        """
        frame = jnp.zeros(frame_shape, dtype, out_sharding=sharding)
        self.fold = nnx.Cache(_vision.new_cache(self, frame))

    def __call__(
        self, frame: ArrayLike, reset: ArrayLike | None = None, active: ArrayLike | None = None
    ) -> jax.Array:
        """Shifts a frame or chunk. `reset` starts a new clip; what is not `active` is skipped."""
        if self._on_start:
            self._on_start(self, _vision.new_cache(self, frame))
            return jnp.asarray(frame)
        if self.fold is None:
            raise ValueError(
                "StreamingTemporalShift: the cache is not initialised. First call "
                "init_caches(model, frame), or this layer's init_cache(frame.shape, frame.dtype)."
            )
        restart = "Call init_caches(model, frame), or init_cache, to start a new stream."
        out, fold = _vision.step(self, restart, frame, self.fold[...], reset, active)
        self.fold.set_value(fold)
        return out
