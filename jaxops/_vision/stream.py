"""The causal temporal shift, a frame or a chunk of frames at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arguments import ArrayLike, as_array
from jaxops._vision.exchange import Flags, exchange
from jaxops._vision.folds import ShiftConvention, read_folds
from jaxops._vision.layout import Layout, read_layout
from jaxops._vision.meshes import sharded_like


def init_shift_cache(
    frame: ArrayLike | jax.ShapeDtypeStruct,
    shift_ratio: float = 0.25,
    *,
    data_format: str,
    convention: ShiftConvention = "paddle",
) -> jax.Array:
    """Returns the cache with which `temporal_shift_step` starts a clip.

    Args:
        frame: A frame or a chunk of each stream. Only its shape, dtype and sharding are used.
        shift_ratio: The share of the channels that is delayed, from 0 to 1.
        data_format: The layout of `frame`, such as `"NHWC"` or `"NC"`, or `"NTHWC"` for a chunk.
        convention: `"paddle"` or `"mit"`. Here it only decides how the fold is rounded.

    Returns:
        Zeros shaped like the first fold of one frame, so with no `T` axis.
    """
    op = "init_shift_cache"
    if isinstance(frame, jax.ShapeDtypeStruct):
        frame = jnp.zeros(frame.shape, frame.dtype, device=frame.sharding)
    array = as_array(op, "frame", frame)
    layout = read_layout(op, "frame", array.shape, data_format)
    fold, *_ = read_folds(op, array.shape[layout.channel], shift_ratio, convention, causal=True)
    whole = sharded_like(array, array, layout.channel, layout.time)
    head = lax.slice_in_dim(whole, 0, fold, axis=layout.channel)
    if layout.time is not None and array.shape[layout.time] == 0:
        head = jnp.zeros_like(head, shape=_without(head.shape, layout.time))
    elif layout.time is not None:
        head = lax.index_in_dim(head, 0, layout.time, keepdims=False)
    return jnp.zeros_like(head, dtype=head.dtype if jax.typeof(head).weak_type else None)


def temporal_shift_step(
    frame: ArrayLike,
    cache: ArrayLike,
    *,
    data_format: str,
    reset: ArrayLike | None = None,
    active: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Shifts the next frame, or chunk of frames, of a stream, and caches the last frame's fold.

    Stepping through a clip equals `temporal_shift(..., causal=True)`, gradients included. Chunks
    of any length and single frames can alternate on one cache.

    Args:
        frame: The next frame of each stream, or the next chunk if `data_format` has a `T`.
        cache: The result of `init_shift_cache`, or of the previous step.
        data_format: The layout of `frame`, such as `"NHWC"` or `"NC"`, or `"NTHWC"` for a chunk.
        reset: True starts a new clip. A bool, or one for each row of the `N` axis, applies to the
            first active frame. For a chunk, an array shaped like the `N` and `T` axes, in the
            layout's order, applies to each frame.
        active: Shaped as `reset` may be. An inactive frame is neither shifted into the next one
            nor cached, whatever it and its `reset` hold. With a bool for each frame it comes out
            as zeros, with no gradient. Otherwise the whole stream is idle: ignore its output.

    Returns:
        The shifted frame or chunk, and the cache for the next step.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxops import init_shift_cache, temporal_shift_step
        >>> clip = jnp.array([[10, 11, 12, 13], [20, 21, 22, 23], [30, 31, 32, 33]])
        >>> cache = init_shift_cache(clip[0], data_format="C")
        >>> for frame in clip:
        ...     out, cache = temporal_shift_step(frame, cache, data_format="C")
        ...     print(out)
        [ 0 11 12 13]
        [10 21 22 23]
        [20 31 32 33]
    """
    fix = "Make it with init_shift_cache from a frame like this one."
    return checked_step("temporal_shift_step", fix, None, frame, cache, data_format, reset, active)


def checked_step(
    op: str,
    fix: str,
    settings: tuple[float, str] | None,
    frame: ArrayLike,
    cache: ArrayLike,
    data_format: str,
    reset: ArrayLike | None,
    active: ArrayLike | None,
) -> tuple[jax.Array, jax.Array]:
    """`temporal_shift_step` under the caller's own name. `fix` says how to get a fitting cache.

    `settings` are a `shift_ratio` and a `convention`. Without them the cache sets the fold.
    """
    array = as_array(op, "frame", frame)
    layout = read_layout(op, "frame", array.shape, data_format)
    if cache is None:
        raise TypeError(f"{op}: cache is None. {fix}")
    cache = as_array(op, "cache", cache)
    _check_cache(op, fix, cache, array, layout, settings)
    reset = _read_flags(op, "reset", reset, array, layout)
    return exchange(layout, array, cache, reset, _read_flags(op, "active", active, array, layout))


def _check_cache(
    op: str,
    fix: str,
    cache: jax.Array,
    frame: jax.Array,
    layout: Layout,
    settings: tuple[float, str] | None,
) -> None:
    shape = _without(frame.shape, layout.time)
    axis = _without(tuple(range(frame.ndim)), layout.time).index(layout.channel)
    if settings is not None:
        fold, *_ = read_folds(op, shape[axis], *settings, causal=True)
        expected = (*shape[:axis], fold, *shape[axis + 1 :])
        if cache.shape != expected:
            raise ValueError(
                f"{op}: cache has shape {cache.shape}, but shift_ratio={settings[0]} and "
                f"convention={settings[1]!r} call for {expected} with {layout.description}. {fix}"
            )
    elif (
        cache.ndim != len(shape)
        or _without(cache.shape, axis) != _without(shape, axis)
        or cache.shape[axis] > shape[axis]
    ):
        wanted = ", ".join("fold" if i == axis else str(size) for i, size in enumerate(shape))
        raise ValueError(
            f"{op}: cache has shape {cache.shape}, which does not fit {layout.description}: it "
            f"must have shape ({wanted}), where fold is shift_ratio's share of the {shape[axis]} "
            f"channels. {fix}"
        )
    cached, given = (jax.typeof(array).dtype for array in (cache, frame))
    if cached != given:
        raise TypeError(f"{op}: cache has dtype {cached}, but frame has dtype {given}. {fix}")


def _read_flags(
    op: str, name: str, flags: ArrayLike | None, frame: jax.Array, layout: Layout
) -> Flags:
    """Returns one bool, one for each stream, or one for each frame."""
    if flags is None:
        return None
    array = as_array(op, name, flags)
    if array.dtype != np.bool_:
        raise TypeError(f"{op}: {name} has dtype {array.dtype}. Pass a bool or an array of bools.")
    choices = layout.stream_axes, layout.frame_axes
    shapes = {axes: tuple(frame.shape[axis] for axis in axes) for axes in choices if axes}
    if array.ndim and array.shape not in shapes.values():
        ways = ["one bool"]
        for axes, shape in shapes.items():
            letters = " and ".join("T" if axis == layout.time else "N" for axis in axes)
            ways.append(f"shape {shape} for the {letters} {'axes' if len(axes) > 1 else 'axis'}")
        hint = " For one bool a stream, name the N axis." if layout.batch is None else ""
        raise ValueError(
            f"{op}: {name} has shape {array.shape}, which does not fit {layout.description}. "
            f"Pass {', or '.join(ways)}.{hint}"
        )
    return array


def _without(values: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return tuple(value for i, value in enumerate(values) if i != axis)
