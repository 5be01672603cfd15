"""The vision layers' fields in Linen, and the cache of the streaming one."""

import flax.linen as nn
import jax

from flax_layers import _vision
from jaxops._for_layers import ArrayLike, PixelConvention, ShiftConvention, concrete, read_array


class ChannelShuffle(_vision.ChannelShuffle, nn.Module):
    __doc__ = _vision.ChannelShuffle.__doc__

    groups: int
    data_format: str = "channels_last"

    def __post_init__(self) -> None:
        _vision.check_groups(self)
        super().__post_init__()


class ChannelUnshuffle(_vision.ChannelUnshuffle, nn.Module):
    __doc__ = _vision.ChannelUnshuffle.__doc__

    groups: int
    data_format: str = "channels_last"

    def __post_init__(self) -> None:
        _vision.check_groups(self)
        super().__post_init__()


class PixelShuffle(_vision.PixelShuffle, nn.Module):
    __doc__ = _vision.PixelShuffle.__doc__

    factor: int
    data_format: str = "channels_last"
    convention: PixelConvention = "torch"

    def __post_init__(self) -> None:
        _vision.check_pixels(self)
        super().__post_init__()


class PixelUnshuffle(_vision.PixelUnshuffle, nn.Module):
    __doc__ = _vision.PixelUnshuffle.__doc__

    factor: int
    data_format: str = "channels_last"
    convention: PixelConvention = "torch"

    def __post_init__(self) -> None:
        _vision.check_pixels(self)
        super().__post_init__()


class TemporalShift(_vision.TemporalShift, nn.Module):
    __doc__ = _vision.TemporalShift.__doc__

    seg_num: int | None = None
    shift_ratio: float = 0.25
    data_format: str = "channels_last"
    convention: ShiftConvention = "paddle"
    causal: bool = False

    def __post_init__(self) -> None:
        _vision.check_shift(self, self.seg_num, self.causal)
        super().__post_init__()


class StreamingTemporalShift(_vision.Stream, nn.Module):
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
    convention: ShiftConvention = "paddle"

    def __post_init__(self) -> None:
        _vision.check_shift(self, None, causal=True)
        super().__post_init__()

    @nn.compact
    def __call__(
        self, frame: ArrayLike, reset: ArrayLike | None = None, active: ArrayLike | None = None
    ) -> jax.Array:
        """Shifts a frame or chunk. `reset` starts a new clip; what is not `active` is skipped."""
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
        out, advanced = _vision.step(self, restart, frame, fold.value, reset, active)
        if not self.is_initializing():
            fold.value = advanced
        return out

    @nn.nowrap
    def _new_cache(self, frame: ArrayLike, reset: ArrayLike | None) -> jax.Array:
        op, cache = "StreamingTemporalShift", _vision.new_cache(self, frame)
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
