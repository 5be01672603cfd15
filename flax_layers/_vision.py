"""The layers that shuffle channels and pixels, and shift channels in time, for both flavours."""

import jax

import jaxops
from jaxops._for_layers import (
    ArrayLike,
    Ids,
    PixelConvention,
    ShiftConvention,
    as_int,
    checked_step,
    read_array,
    read_folds,
    read_letters,
    read_settings,
)


class ChannelShuffle:
    """Interleaves groups of channels. Its arguments are those of `jaxops.channel_shuffle`.

    Examples:
        >>> from flax_layers import linen
        >>> linen.ChannelShuffle(2).apply({}, jnp.arange(6)[None]).tolist()
        [[0, 3, 1, 4, 2, 5]]
    """

    groups: int
    data_format: str

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.channel_shuffle(x, self.groups, self.data_format)


class ChannelUnshuffle:
    """Undoes a `ChannelShuffle` with the same arguments."""

    groups: int
    data_format: str

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.channel_unshuffle(x, self.groups, self.data_format)


class PixelShuffle:
    """Trades channels for height and width. Its arguments are those of `jaxops.pixel_shuffle`.

    Examples:
        >>> from flax_layers import linen
        >>> linen.PixelShuffle(2).apply({}, jnp.ones((1, 5, 5, 12))).shape
        (1, 10, 10, 3)
    """

    factor: int
    data_format: str
    convention: PixelConvention

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.pixel_shuffle(x, self.factor, self.data_format, convention=self.convention)


class PixelUnshuffle:
    """Undoes a `PixelShuffle` with the same arguments."""

    factor: int
    data_format: str
    convention: PixelConvention

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.pixel_unshuffle(x, self.factor, self.data_format, convention=self.convention)


class TemporalShift:
    """Moves some channels by one frame. Its arguments are those of `jaxops.temporal_shift`.

    Examples:
        >>> from flax_layers import linen
        >>> clip = jnp.array([[[10, 11, 12, 13], [20, 21, 22, 23]]])
        >>> linen.TemporalShift(data_format="NTC").apply({}, clip).tolist()
        [[[0, 21, 12, 13], [10, 0, 22, 23]]]
    """

    seg_num: int | None
    shift_ratio: float
    data_format: str
    convention: ShiftConvention
    causal: bool

    def __call__(self, x: ArrayLike, segment_ids: Ids | None = None) -> jax.Array:
        """Shifts clips. `segment_ids` names each frame's clip, if they are packed or padded."""
        settings = self.seg_num, self.shift_ratio, self.data_format
        return jaxops.temporal_shift(
            x, *settings, convention=self.convention, causal=self.causal, segment_ids=segment_ids
        )


class Stream:
    """The settings of `StreamingTemporalShift`, whose cache each flavour keeps in its own way."""

    shift_ratio: float
    data_format: str
    convention: ShiftConvention


def check_groups(layer: ChannelShuffle | ChannelUnshuffle) -> None:
    as_int(type(layer).__name__, "groups", layer.groups, minimum=1)
    read_letters(type(layer).__name__, layer.data_format)


def check_pixels(layer: PixelShuffle | PixelUnshuffle) -> None:
    read_settings(type(layer).__name__, layer.factor, layer.data_format, layer.convention)


def check_shift(layer: TemporalShift | Stream, seg_num: int | None, causal: bool) -> None:
    op = type(layer).__name__
    read_letters(op, layer.data_format)
    if seg_num is not None:
        as_int(op, "seg_num", seg_num, minimum=1)
    read_folds(op, 0, layer.shift_ratio, layer.convention, causal)  # no channels are known yet


def new_cache(layer: Stream, frame: ArrayLike) -> jax.Array:
    """Returns the zeros with which a stream of such frames starts."""
    _check_rank(layer, frame)
    return jaxops.init_shift_cache(
        frame, layer.shift_ratio, data_format=layer.data_format, convention=layer.convention
    )


def step(
    layer: Stream, restart: str, frame: ArrayLike, cache: ArrayLike, *flags: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the shifted frame and the next cache. `restart` says how to get a cache that fits."""
    _check_rank(layer, frame)
    op, settings = "StreamingTemporalShift", (layer.shift_ratio, layer.convention)
    return checked_step(op, restart, settings, frame, cache, layer.data_format, *flags)


def _check_rank(layer: Stream, frame: ArrayLike) -> None:
    """A named layout has no time axis, so a chunk of frames would pass for one frame."""
    shape = read_array("StreamingTemporalShift", "frame", frame).shape
    name = layer.data_format.lower()
    if name in ("channels_first", "channels_last") and len(shape) > 2 and len(shape) != 4:
        chunk, one = ("NTC", "NLC") if len(shape) == 3 else ("NTHWC", "NDHWC")
        if name == "channels_first":
            chunk, one = (f"NC{letters[1:-1]}" for letters in (chunk, one))
        raise ValueError(
            f'StreamingTemporalShift: data_format="{layer.data_format}" takes frames of rank 2 or '
            f"4, and shape {shape} could be a frame or a chunk of frames. Pass a layout in "
            f'letters, such as "{chunk}" for a chunk or "{one}" for one frame.'
        )
