"""The linear map of a streaming step, from frames and a cache to frames and a cache."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._vision.linear import linear_op, with_transpose
from jaxops._vision.platforms import Platform

Pair = tuple[jax.Array, jax.Array]


class Exchange(NamedTuple):
    """The axes of a frame, or of a chunk. A chunk's cache has a `time` axis of length 1."""

    channel: int
    time: int | None
    platform: Platform


class Flags(NamedTuple):
    """Booleans shaped like the cache, or for `reset_each` like the fold of a chunk."""

    reset_first: jax.Array | None
    reset_each: jax.Array | None
    active: jax.Array | None


def _forward(move: Exchange, flags: Flags, arrays: Pair) -> Pair:
    frames, cache = arrays
    head, rest = _sliced(frames, cache.shape[move.channel], move.channel)
    delayed, kept = _advanced(move, flags, cache, head)
    return lax.concatenate([delayed, rest], move.channel), kept


def _backward(move: Exchange, flags: Flags, cotangents: Pair) -> Pair:
    out, kept = cotangents
    delayed, rest = _split(out, kept.shape[move.channel], move.channel)
    # `with_transpose` uses `custom_linear_solve`, which fails in Pallas and on `reduced` shardings.
    can_pair = move.platform is not Platform.LITERAL and not jax.typeof(out).sharding.spec.reduced
    if flags.active is not None and can_pair:
        cache, head = _rewound_exactly(move, flags, delayed, kept)
    else:
        cache, head = _rewound(move, flags, delayed, kept, lax.add)
    return lax.concatenate([head, rest], move.channel), cache


exchange = linear_op(_forward, _backward)


def _advanced(move: Exchange, flags: Flags, cache: jax.Array, head: jax.Array) -> Pair:
    """Returns the delayed fold and the next cache."""
    delayed, kept = _cleared(cache, flags.reset_first), head
    if move.time is not None:
        queue = lax.concatenate([delayed, head], move.time)
        delayed, kept = _sliced(queue, head.shape[move.time], move.time)
    if flags.active is not None:
        kept = lax.select(flags.active, kept, cache)
    return _cleared(delayed, flags.reset_each), kept


def _rewound(
    move: Exchange, flags: Flags, delayed: jax.Array, kept: jax.Array, add: Callable[..., jax.Array]
) -> Pair:
    """The transpose of `_advanced`."""
    cache, head = _cleared(delayed, flags.reset_each), kept
    if flags.active is not None:
        head = lax.select(flags.active, kept, jnp.zeros_like(kept))
    if move.time is not None:
        cache, head = _split(lax.concatenate([cache, head], move.time), 1, move.time)
    cache = _cleared(cache, flags.reset_first)
    if flags.active is not None:
        cache = lax.select(flags.active, cache, add(cache, kept))
    return cache, head


def _rewound_exactly(move: Exchange, flags: Flags, delayed: jax.Array, kept: jax.Array) -> Pair:
    """`_rewound`, but bit for bit.

    An idle stream's cache is both shifted in and kept, so its two cotangents are added. Adding a 0
    would turn -0.0 into 0.0, so `add` skips it. That is not linear to JAX, hence `with_transpose`.
    """
    axis = move.channel if move.time is None else move.time

    def add(extra: jax.Array, x: jax.Array) -> jax.Array:
        return lax.select(extra == jnp.zeros_like(extra), x, extra + x)

    def rewind(both: jax.Array) -> jax.Array:
        parts = _split(both, delayed.shape[axis], axis)
        return lax.concatenate(_rewound(move, flags, *parts, add), axis)

    def advance(both: jax.Array) -> jax.Array:
        return lax.concatenate(_advanced(move, flags, *_split(both, kept.shape[axis], axis)), axis)

    both = with_transpose(rewind, advance, lax.concatenate([delayed, kept], axis))
    return _split(both, kept.shape[axis], axis)


def _cleared(fold: jax.Array, reset: jax.Array | None) -> jax.Array:
    return fold if reset is None else lax.select(reset, jnp.zeros_like(fold), fold)


def _sliced(x: jax.Array, at: int, axis: int) -> Pair:
    """Cuts with two slices, since `sparsify` has no rule for `lax.split`."""
    return lax.slice_in_dim(x, 0, at, axis=axis), lax.slice_in_dim(x, at, None, axis=axis)


def _split(x: jax.Array, at: int, axis: int) -> Pair:
    """Cuts with `lax.split`. Two slices would transpose to a sum, which turns -0.0 into 0.0."""
    first, second = lax.split(x, (at, x.shape[axis] - at), axis)
    return first, second
