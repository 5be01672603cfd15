"""Temporal shift of whole clips."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arguments import ArrayLike, as_array
from jaxops._arrays import is_symbolic
from jaxops._grouping.segments import Segments
from jaxops._vision.clips import read_clips
from jaxops._vision.folds import ShiftConvention, read_folds
from jaxops._vision.layout import read_layout
from jaxops._vision.movement import Ids, Move, movement
from jaxops._vision.platforms import Platform, find_platform


def temporal_shift(
    x: ArrayLike,
    seg_num: int | None = None,
    shift_ratio: float = 0.25,
    data_format: str = "NCHW",
    *,
    convention: ShiftConvention = "paddle",
    causal: bool = False,
    segment_ids: ArrayLike | Segments | None = None,
) -> jax.Array:
    """Moves two folds of channels by one frame, as the Temporal Shift Module (TSM) does.

    The other channels stay. A frame beyond either end of a clip is zero, and nothing crosses
    between clips. The gradient is the opposite shift, and saves nothing but the ids.

    Args:
        x: Clips of any dtype. Unless `data_format` has a `T`, its first axis holds clip after
            clip, and it has rank 4 or comes with `segment_ids`.
        seg_num: The number of frames in a clip. Optional with a `T` or with `segment_ids`.
        shift_ratio: The share of the channels in each fold, from 0 to 0.5, or to 1 if `causal`.
        data_format: One letter per axis with one `C`, such as `"NCHW"`, `"NHWC"`, `"NTHWC"` or
            `"NTC"`, or `"channels_first"` or `"channels_last"`. A `T` marks time.
        convention: With `"paddle"`, the first fold takes the previous frame and the second the
            next. With `"mit"`, as in the TSM paper's code and mmaction2, it is the other way
            round. They also round the folds differently, and checkpoints do not carry over.
        causal: If true, the first fold takes the previous frame and there is no second fold, so
            that `temporal_shift_step` can give the same result frame by frame.
        segment_ids: Each frame's clip, as integers or `Segments`, for packed or padded clips. Its
            shape is that of the `N` and `T` axes in the layout's order, or of axis 0 if there is no
            `T`. A fold takes its neighbour only if that has the same id. A negative id, or padding
            in `Segments`, gives a frame of zeros with no gradient.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxops import temporal_shift
        >>> clip = jnp.array([[10, 11, 12, 13], [20, 21, 22, 23], [30, 31, 32, 33]])
        >>> print(temporal_shift(clip, data_format="TC"))
        [[ 0 21 12 13]
         [10 31 22 23]
         [20  0 32 33]]
        >>> print(temporal_shift(clip, data_format="TC", convention="mit"))
        [[20  0 12 13]
         [30 11 22 23]
         [ 0 21 32 33]]
    """
    op = "temporal_shift"
    x = as_array(op, "x", x)
    layout = read_layout(op, "x", x.shape, data_format)
    frames, ids, id_axes = read_clips(op, x.shape, layout, seg_num, segment_ids)
    folds = read_folds(op, x.shape[layout.channel], shift_ratio, convention, causal)
    time = layout.time or 0
    platform = find_platform(x, time)
    # Up to JAX 0.12, a CPU concatenates along the innermost axis at half the speed of a copy, so
    # there the shift selects. That form must stand alone: fused into a network, its three views
    # would each recompute the layers before them, and again for every reader.
    selects = platform is Platform.CPU and all(size == 1 for size in x.shape[layout.channel + 1 :])
    move = _Shift(
        time, layout.channel, id_axes, frames, *folds, platform=platform, stands_alone=selects
    )
    return _shift(move, x, ids)


@dataclasses.dataclass(frozen=True)
class _Shift(Move):
    """Delays channels `[:first]` by `delay` frames and `[first:second]` by `-delay`.

    The axis `time` holds one or more clips of `frames` frames. Ids, which lie along `id_axes`, cut
    them further.
    """

    time: int
    channel: int
    id_axes: tuple[int, ...]
    frames: int
    first: int
    second: int
    delay: int

    def apply(self, x: jax.Array, ids: Ids) -> jax.Array:
        if not self.second and ids is None:
            return x
        if ids is not None:
            ids = lax.expand_dims(ids, [i for i in range(x.ndim) if i not in self.id_axes])
        clips, time, channel = x, self.time, self.channel
        if x.shape[time] != self.frames:  # a lone clip keeps its rank, as TFLite pads only up to 5
            clips, ids = jax.tree.map(self._by_clip, (x, ids))
            time, channel = time + 1, channel + (channel > time)
        form = self._selected if self.stands_alone else self._concatenated
        return form(clips, ids, time, channel).reshape(x.shape)

    def opposite(self) -> Self:
        return dataclasses.replace(self, delay=-self.delay)

    def _by_clip(self, x: jax.Array) -> jax.Array:
        """With clips on an axis of their own, devices that hold whole clips exchange nothing."""
        count = x.shape[self.time] // self.frames
        return x.reshape(*x.shape[: self.time], count, self.frames, *x.shape[self.time + 1 :])

    def _concatenated(self, clips: jax.Array, ids: Ids, time: int, channel: int) -> jax.Array:
        """Delays each fold alone, so that only the folds pass between devices."""
        sizes = self.first, self.second - self.first, clips.shape[channel] - self.second
        delays = [d for d, size in zip((self.delay, -self.delay, 0), sizes, strict=True) if size]
        parts = lax.split(clips, [size for size in sizes if size], channel)
        moved = [self._taken(p, ids, time, d) for p, d in zip(parts, delays, strict=True)]
        return lax.concatenate(moved, channel)

    def _selected(self, clips: jax.Array, ids: Ids, time: int, channel: int) -> jax.Array:
        """Picks each channel from a delayed view of the whole array, in one fused loop."""
        index = lax.iota(np.int32, clips.shape[channel])
        out = self._taken(clips, ids, time, 0)
        for start, end, delay in (
            (self.first, self.second, -self.delay),
            (0, self.first, self.delay),
        ):
            if start < end:
                mask = lax.broadcast_in_dim(index < end, clips.shape, (channel,))
                out = lax.select(mask, self._taken(clips, ids, time, delay), out)
        return out

    def _taken(self, x: jax.Array, ids: Ids, time: int, delay: int) -> jax.Array:
        """Delays `x`, and leaves zeros in padding and in the frames that come from another clip."""
        x = self._delayed(x, time, delay) if delay else x
        if ids is None:
            return x
        kept = ids >= lax.full_like(ids, 0)
        if delay:
            kept &= ids == self._delayed(ids, time, delay)
        return lax.select(jnp.broadcast_to(kept, x.shape), x, jnp.zeros_like(x))

    def _delayed(self, x: jax.Array, time: int, delay: int) -> jax.Array:
        # `lax.pad` stores no zeros, and on a mesh XLA exchanges one frame for it, where for a
        # concatenation it sends them all. But Pallas cannot pad, nor jax2onnx a symbolic shape.
        if self.platform is not Platform.LITERAL and not is_symbolic(*x.shape):
            # Pad, then slice: on JAX 0.10 the partitioner ignores a negative pad that has
            # a replicated operand and a sharded result.
            before, after = (1, 0) if delay > 0 else (0, 1)
            padding = [(before, after, 0) if i == time else (0, 0, 0) for i in range(x.ndim)]
            padded = lax.pad(x, lax.full_like(x, 0, shape=()), padding)
            return lax.slice_in_dim(padded, after, after + self.frames, axis=time)
        if self.frames == 1:
            return jnp.zeros_like(x)
        if delay > 0:
            kept, last = lax.split(x, (self.frames - 1, 1), time)
            return lax.concatenate([jnp.zeros_like(last), kept], time)
        first, kept = lax.split(x, (1, self.frames - 1), time)
        return lax.concatenate([kept, jnp.zeros_like(first)], time)


_shift = movement("temporal_shift")
