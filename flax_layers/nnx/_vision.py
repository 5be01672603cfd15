"""The layers that shuffle channels and pixels, and shift channels in time."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import jaxops
from flax_layers import _streaming, _vision
from jaxops._for_layers import Ids, Sharding


class ChannelShuffle(nnx.Module):
    """Interleaves `groups` groups of channels, as `jaxops.channel_shuffle` does.

    Examples:
        >>> ChannelShuffle(2)(jnp.arange(6)[None]).tolist()
        [[0, 3, 1, 4, 2, 5]]
    """

    def __init__(self, groups: int, data_format: str = "channels_last") -> None:
        _vision.check_shuffle("ChannelShuffle", groups, data_format)
        self.groups = groups
        self.data_format = data_format

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.channel_shuffle(x, self.groups, self.data_format)


class ChannelUnshuffle(nnx.Module):
    """Undoes a `ChannelShuffle` with the same arguments.

    Examples:
        >>> ChannelUnshuffle(2)(jnp.array([[0, 3, 1, 4, 2, 5]])).tolist()
        [[0, 1, 2, 3, 4, 5]]
    """

    def __init__(self, groups: int, data_format: str = "channels_last") -> None:
        _vision.check_shuffle("ChannelUnshuffle", groups, data_format)
        self.groups = groups
        self.data_format = data_format

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.channel_unshuffle(x, self.groups, self.data_format)


class PixelShuffle(nnx.Module):
    """Trades channels for `factor` times the height and width, as `jaxops.pixel_shuffle` does.

    Examples:
        >>> PixelShuffle(2)(jnp.ones((1, 5, 5, 12))).shape
        (1, 10, 10, 3)
    """

    def __init__(
        self, factor: int, data_format: str = "channels_last", convention: str = "torch"
    ) -> None:
        _vision.check_pixels("PixelShuffle", factor, data_format, convention)
        self.factor = factor
        self.data_format = data_format
        self.convention = convention

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.pixel_shuffle(x, self.factor, self.data_format, convention=self.convention)


class PixelUnshuffle(nnx.Module):
    """Undoes a `PixelShuffle` with the same arguments.

    Examples:
        >>> PixelUnshuffle(2)(jnp.ones((1, 10, 10, 3))).shape
        (1, 5, 5, 12)
    """

    def __init__(
        self, factor: int, data_format: str = "channels_last", convention: str = "torch"
    ) -> None:
        _vision.check_pixels("PixelUnshuffle", factor, data_format, convention)
        self.factor = factor
        self.data_format = data_format
        self.convention = convention

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.pixel_unshuffle(x, self.factor, self.data_format, convention=self.convention)


class TemporalShift(nnx.Module):
    """Moves some channels by one frame, as `jaxops.temporal_shift` does.

    Examples:
        >>> clip = jnp.array([[[10, 11, 12, 13], [20, 21, 22, 23]]])
        >>> TemporalShift(data_format="NTC")(clip).tolist()
        [[[0, 21, 12, 13], [10, 0, 22, 23]]]
    """

    def __init__(
        self,
        seg_num: int | None = None,
        shift_ratio: float = 0.25,
        data_format: str = "channels_last",
        convention: str = "paddle",
        causal: bool = False,
    ) -> None:
        _vision.check_shift("TemporalShift", seg_num, shift_ratio, data_format, convention, causal)
        self.seg_num = seg_num
        self.shift_ratio = shift_ratio
        self.data_format = data_format
        self.convention = convention
        self.causal = causal

    def __call__(self, x: ArrayLike, segment_ids: Ids | None = None) -> jax.Array:
        """Shifts clips. `segment_ids` names each frame's clip, if they are packed or padded."""
        settings = self.seg_num, self.shift_ratio, self.data_format
        return jaxops.temporal_shift(
            x, *settings, convention=self.convention, causal=self.causal, segment_ids=segment_ids
        )


class StreamingTemporalShift(nnx.Module):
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
        convention: str = "paddle",
    ) -> None:
        _vision.check_shift(
            "StreamingTemporalShift", None, shift_ratio, data_format, convention, True
        )
        self.shift_ratio = shift_ratio
        self.data_format = data_format
        self.convention = convention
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
        self.fold = nnx.Cache(_streaming.new_cache(self, frame))

    def __call__(
        self, frame: ArrayLike, reset: ArrayLike | None = None, active: ArrayLike | None = None
    ) -> jax.Array:
        """Shifts a frame or chunk. `reset` starts a new clip; a row that is not `active` waits."""
        if self._on_start:
            self._on_start(self, _streaming.new_cache(self, frame))
            return jnp.asarray(frame)
        if self.fold is None:
            raise ValueError(
                "StreamingTemporalShift: the cache is not initialised. First call "
                "init_caches(model, frame), or this layer's init_cache(frame.shape, frame.dtype)."
            )
        restart = "Call init_caches(model, frame), or init_cache, to start a new stream."
        out, fold = _streaming.step(self, frame, self.fold[...], reset, active, restart)
        self.fold.set_value(fold)
        return out
