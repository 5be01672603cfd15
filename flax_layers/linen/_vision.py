"""The layers that shuffle channels and pixels, and shift channels in time."""

import flax.linen as nn
import jax
from jax.typing import ArrayLike

import jaxops
from flax_layers import _streaming, _vision
from jaxops._for_layers import Ids, concrete, read_array


class ChannelShuffle(nn.Module):
    """Interleaves groups of channels, as `jaxops.channel_shuffle` does.

    Examples:
        >>> ChannelShuffle(2).apply({}, jnp.arange(6)[None]).tolist()
        [[0, 3, 1, 4, 2, 5]]

    Attributes:
        groups: The number of groups. It must divide the channels.
        data_format: The layout of the input.
    """

    groups: int
    data_format: str = "channels_last"

    def __post_init__(self) -> None:
        _vision.check_shuffle("ChannelShuffle", self.groups, self.data_format)
        super().__post_init__()

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.channel_shuffle(x, self.groups, self.data_format)


class ChannelUnshuffle(nn.Module):
    """Undoes a `ChannelShuffle` with the same arguments.

    Examples:
        >>> ChannelUnshuffle(2).apply({}, jnp.array([[0, 3, 1, 4, 2, 5]])).tolist()
        [[0, 1, 2, 3, 4, 5]]
    """

    groups: int
    data_format: str = "channels_last"

    def __post_init__(self) -> None:
        _vision.check_shuffle("ChannelUnshuffle", self.groups, self.data_format)
        super().__post_init__()

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.channel_unshuffle(x, self.groups, self.data_format)


class PixelShuffle(nn.Module):
    """Trades channels for height and width, as `jaxops.pixel_shuffle` does.

    Examples:
        >>> PixelShuffle(2).apply({}, jnp.ones((1, 5, 5, 12))).shape
        (1, 10, 10, 3)

    Attributes:
        factor: How many times higher and wider the result is. Its square must divide the channels.
        data_format: The layout of the input.
        convention: `"torch"` or `"tensorflow"`: the order of the channels.
    """

    factor: int
    data_format: str = "channels_last"
    convention: str = "torch"

    def __post_init__(self) -> None:
        _vision.check_pixels("PixelShuffle", self.factor, self.data_format, self.convention)
        super().__post_init__()

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.pixel_shuffle(x, self.factor, self.data_format, convention=self.convention)


class PixelUnshuffle(nn.Module):
    """Undoes a `PixelShuffle` with the same arguments.

    Examples:
        >>> PixelUnshuffle(2).apply({}, jnp.ones((1, 10, 10, 3))).shape
        (1, 5, 5, 12)
    """

    factor: int
    data_format: str = "channels_last"
    convention: str = "torch"

    def __post_init__(self) -> None:
        _vision.check_pixels("PixelUnshuffle", self.factor, self.data_format, self.convention)
        super().__post_init__()

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.pixel_unshuffle(x, self.factor, self.data_format, convention=self.convention)


class TemporalShift(nn.Module):
    """Moves some channels by one frame, as `jaxops.temporal_shift` does.

    Examples:
        >>> clip = jnp.array([[[10, 11, 12, 13], [20, 21, 22, 23]]])
        >>> TemporalShift(data_format="NTC").apply({}, clip).tolist()
        [[[0, 21, 12, 13], [10, 0, 22, 23]]]

    Attributes:
        seg_num: Frames in a clip. Required unless the layout has a `T` or the call has ids.
        shift_ratio: The share of the channels in each fold, from 0 to 0.5, or to 1 if `causal`.
        data_format: The layout of the input.
        convention: `"paddle"` or `"mit"`: the direction and rounding of the folds.
        causal: Take only from the past, so that `StreamingTemporalShift` can replace the layer.
    """

    seg_num: int | None = None
    shift_ratio: float = 0.25
    data_format: str = "channels_last"
    convention: str = "paddle"
    causal: bool = False

    def __post_init__(self) -> None:
        _vision.check_shift(
            "TemporalShift",
            self.seg_num,
            self.shift_ratio,
            self.data_format,
            self.convention,
            self.causal,
        )
        super().__post_init__()

    def __call__(self, x: ArrayLike, segment_ids: Ids | None = None) -> jax.Array:
        """Shifts clips. `segment_ids` names each frame's clip, if they are packed or padded."""
        settings = self.seg_num, self.shift_ratio, self.data_format
        return jaxops.temporal_shift(
            x, *settings, convention=self.convention, causal=self.causal, segment_ids=segment_ids
        )


class StreamingTemporalShift(nn.Module):
    """`TemporalShift(causal=True)` by frames or chunks. Its state is the `"cache"` collection.

    `init` leaves zeros. Each `apply` advances the cache. It needs one, unless `reset=True`.

    Examples:
        >>> layer, frame = StreamingTemporalShift(), jnp.array([[10, 11, 12, 13]])
        >>> state = layer.init(jax.random.key(0), frame)
        >>> first, state = layer.apply(state, frame, mutable=["cache"])
        >>> second, state = layer.apply(state, frame + 10, mutable=["cache"])
        >>> first.tolist(), second.tolist()
        ([[0, 11, 12, 13]], [[10, 21, 22, 23]])

    Attributes:
        shift_ratio: The share of the channels that come from the frame before, from 0 to 1.
        data_format: The layout of one frame, or with a `T`, of a chunk of any length.
        convention: That of the `TemporalShift` that the model was trained with.
    """

    shift_ratio: float = 0.25
    data_format: str = "channels_last"
    convention: str = "paddle"

    def __post_init__(self) -> None:
        _vision.check_shift(
            "StreamingTemporalShift",
            None,
            self.shift_ratio,
            self.data_format,
            self.convention,
            True,
        )
        super().__post_init__()

    @nn.compact
    def __call__(
        self, frame: ArrayLike, reset: ArrayLike | None = None, active: ArrayLike | None = None
    ) -> jax.Array:
        """Shifts a frame or chunk. `reset` starts a new clip; a row that is not `active` waits."""
        if not self.is_mutable_collection("cache"):
            raise ValueError(
                'StreamingTemporalShift: the "cache" collection is immutable, so the stream cannot '
                'advance. Call apply(..., mutable=["cache"]) and pass on the cache that it returns.'
            )
        if self.is_initializing() and self.has_variable("cache", "fold"):
            raise ValueError(
                "StreamingTemporalShift: init called this layer twice, but it holds one cache. "
                "Give each place in the model a layer of its own. In a loop over frames, call it "
                "only once during init."
            )
        fold = self.variable("cache", "fold", self._new_cache, frame, reset)
        restart = "Pass the cache of this layer's init, or none and reset=True to start a stream."
        out, advanced = _streaming.step(self, frame, fold.value, reset, active, restart)
        if not self.is_initializing():
            fold.value = advanced
        return out

    @nn.nowrap
    def _new_cache(self, frame: ArrayLike, reset: ArrayLike | None) -> jax.Array:
        op, cache = "StreamingTemporalShift", _streaming.new_cache(self, frame)
        flags = None if reset is None else concrete(read_array(op, "reset", reset))
        if self.is_initializing() or (flags is not None and flags.all()):
            return cache
        fix = "Or pass reset=True to start a stream."
        if reset is not None and flags is None:
            fix = (
                "Only a reset that is known to be True starts a stream without one, and reset is "
                "traced here: list it in the static_argnums of nn.remat or jit."
            )
        raise ValueError(
            f'{op}: there is no "cache" collection, so the frame before this one is lost. Pass on '
            f"the cache from init or from the last apply. {fix}"
        )
