"""The linear map of a streaming step, from frames and a cache to frames and a cache."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._autodiff import vary_together
from jaxops._options import in_plain_jax
from jaxops._vision.layout import Layout
from jaxops._vision.linear import linear_op
from jaxops._vision.meshes import sharded_like

Pair = tuple[jax.Array, jax.Array]
Flags = jax.Array | None
Cut = Callable[[jax.Array, int, int], Sequence[jax.Array]]


@functools.partial(jax.jit, static_argnums=0)
def exchange(
    layout: Layout, frame: jax.Array, cache: jax.Array, reset: Flags, active: Flags
) -> Pair:
    """`temporal_shift_step` of checked arguments."""
    # Gather the channel and time axes: the devices may not divide a fold, and a cache is one frame.
    whole = sharded_like(frame, frame, layout.channel, layout.time)
    time = () if layout.time is None else (layout.time,)
    cache = sharded_like(lax.expand_dims(cache, time), whole)

    def by_stream_and_by_frame(flags: Flags) -> tuple[Flags, Flags]:
        """Gives the flags the rank of the frame. One of the two results is `None`."""
        if flags is None:
            return None, None
        by_frame = flags.ndim > len(layout.stream_axes)
        axes = layout.frame_axes if by_frame else layout.stream_axes[: flags.ndim]
        others = [axis for axis in range(frame.ndim) if axis not in axes]
        flags = sharded_like(lax.expand_dims(flags, others), whole, *others)
        return (None, flags) if by_frame else (flags, None)

    *masks, whole, cache = vary_together(
        *by_stream_and_by_frame(reset), *by_stream_and_by_frame(active), whole, cache
    )
    out, cache = _op(layout, masks, (whole, cache))
    return sharded_like(out, frame), lax.squeeze(cache, time)


def _forward(cut: Cut, layout: Layout, masks: list[Flags], arrays: Pair) -> Pair:
    (frames, cache), (reset, reset_frames, active, active_frames) = arrays, masks
    head, rest = cut(frames, cache.shape[layout.channel], layout.channel)
    delayed, kept = _cleared(cache, reset), head
    if (time := layout.time) is not None:
        queue = lax.concatenate([delayed, head], time)
        if active_frames is not None:
            queue = _fill_forward(queue, active_frames, time)
            active = active_frames.any(time, keepdims=True)
        delayed, kept = cut(queue, head.shape[time], time)
    out = lax.concatenate([_cleared(delayed, reset_frames), rest], layout.channel)
    if active_frames is not None:
        out = _cleared(out, ~active_frames)
    return out, kept if active is None else jnp.where(active, kept, cache)


def _backward(layout: Layout, masks: list[Flags], cotangents: Pair) -> Pair:
    forward = functools.partial(_forward, _split, layout, masks)
    return jax.linear_transpose(forward, cotangents)(cotangents)[0]


def _fill_forward(queue: jax.Array, active: jax.Array, time: int) -> jax.Array:
    """In a cache followed by frames, replaces each inactive frame by what stands before it."""
    is_kept = lax.concatenate([jnp.ones_like(active.any(time, keepdims=True)), active], time)
    places = lax.broadcasted_iota(np.int32, is_kept.shape, time)
    latest = jnp.where(is_kept, places, np.int32(0))
    if in_plain_jax():  # jax2onnx has no `cummax` of integers, so compare every pair of places
        is_earlier = jnp.expand_dims(places, time + 1) <= jnp.expand_dims(places, time)
        latest = jnp.where(is_earlier, jnp.expand_dims(latest, time + 1), np.int32(0)).max(time)
    else:
        latest = lax.cummax(latest, time)
    return jnp.take_along_axis(queue, latest, time, mode="promise_in_bounds")


def _cleared(x: jax.Array, mask: Flags) -> jax.Array:
    return x if mask is None else jnp.where(mask, jnp.zeros_like(x), x)


def _sliced(x: jax.Array, at: int, axis: int) -> Pair:
    """Cuts with two slices, since `sparsify` has no rule for `lax.split`."""
    return lax.slice_in_dim(x, 0, at, axis=axis), lax.slice_in_dim(x, at, None, axis=axis)


def _split(x: jax.Array, at: int, axis: int) -> Sequence[jax.Array]:
    """Cuts with `lax.split`. Two slices would transpose to a sum, which turns -0.0 into 0.0."""
    return lax.split(x, (at, x.shape[axis] - at), axis)


_op = linear_op(functools.partial(_forward, _sliced), _backward)
