"""Builds an op that only moves elements, and whose gradient is the opposite move."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

from jaxops._autodiff import vary_together
from jaxops._vision.linear import linear_op
from jaxops._vision.platforms import Platform

Ids = jax.Array | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Move:
    """Describes a linear map that keeps its operand's shape and dtype."""

    platform: Platform
    stands_alone: bool = False  # XLA must not fuse it with its neighbours

    def apply(self, x: jax.Array, ids: Ids) -> jax.Array:
        """Returns the moved array, as the composition that suits the platform. Ids may steer it."""
        raise NotImplementedError

    def opposite(self) -> Self:
        """Returns the transpose of this move."""
        raise NotImplementedError


def movement(name: str) -> Callable[[Move, ArrayLike, ArrayLike | None], jax.Array]:
    """Returns the jitted `op(move, x, ids)`, which jaxprs and profiles call `name`."""

    def call(move: Move, x: jax.Array, ids: Ids) -> jax.Array:
        return x if x.size == 0 else _op(move, *vary_together(ids, x))

    call.__name__ = name
    return jax.jit(call, static_argnums=0)


def transpose(x: jax.Array, order: Sequence[int], moved: int, platform: Platform) -> jax.Array:
    """Permutes the axes of `x`, of which `moved` is one that changes its place."""
    if not platform.is_cpu or jax.__version_info__ < (0, 11) or _nans_would_change(platform, x):
        return x.transpose(order)
    # On JAX 0.12, a bare transpose takes up to 18 times as long as a copy. Between two reversals
    # that cancel, it compiles as one fused loop.
    return lax.rev(lax.rev(x, (moved,)).transpose(order), (order.index(moved),))


def _forward(move: Move, ids: Ids, x: jax.Array) -> jax.Array:
    # Converters do not know `_paired`. So use it only where `linear_transpose` could not get
    # through the move itself: for a bitcast, and for `auto_axes`.
    if _nans_would_change(move.platform, x) or _is_sharded(ids, x):
        return _paired(move, ids, x)
    return _moved(move, ids, x)


def _backward(move: Move, ids: Ids, cotangent: jax.Array) -> jax.Array:
    # `linear_op` transposes this twice. Left to JAX, that turns a gather into a slow scatter, a
    # select into a sum that loses the sign of zero, and a pad into one that sends more frames
    # between devices. Pallas cannot lower `_paired`, and its forms have none of those.
    if move.platform is not Platform.LITERAL:
        return _paired(move.opposite(), ids, cotangent)
    return _forward(move.opposite(), ids, cotangent)


_op = linear_op(_forward, _backward)


def _paired(move: Move, ids: Ids, x: jax.Array) -> jax.Array:
    """The move, which JAX transposes by calling the opposite move instead of looking inside.

    JAX's `linear_call` is meant for this, but has no `vmap` rule. `custom_linear_solve` serves
    instead: it runs `solve`, transposes to `transpose_solve`, and never calls this `matvec`.
    """
    if jax.typeof(x).sharding.spec.reduced:  # which `custom_linear_solve` refuses
        return _moved(move, ids, x)
    solves = (lambda _, v: _moved(move, ids, v)), (lambda _, v: _moved(move.opposite(), ids, v))
    return lax.custom_linear_solve(lambda v: v, x, *solves)


def _moved(move: Move, ids: Ids, x: jax.Array) -> jax.Array:
    def apply(x: jax.Array, ids: Ids) -> jax.Array:
        # JAX 0.10 drops an `optimization_barrier` before it fuses, but keeps such a call.
        call = set_xla_metadata(inlineable="false")
        with call if move.stands_alone else contextlib.nullcontext():
            return _on_bits(move, x, ids)

    if _is_sharded(ids, x):
        # An explicit mesh refuses to reshape or slice a sharded axis, which XLA's partitioner can.
        mesh = jax.typeof(x if _is_sharded(x) else ids).sharding.mesh
        sharding = jax.NamedSharding(mesh, jax.typeof(x).sharding.spec)
        return jax.sharding.auto_axes(apply, axes=mesh.explicit_axes, out_sharding=sharding)(x, ids)
    return apply(x, ids)


def _is_sharded(*arrays: jax.Array | None) -> bool:
    specs = [jax.typeof(array).sharding.spec for array in arrays if array is not None]
    return any(any(spec.partitions) or spec.reduced for spec in specs)


# Without a `jit` of its own, a gather's constant indices would be saved for the backward pass.
@functools.partial(jax.jit, static_argnums=0)
def _on_bits(move: Move, x: jax.Array, ids: Ids) -> jax.Array:
    """Moves random keys, and the floats whose NaNs XLA would alter, as integers."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        words = move.apply(jax.random.key_data(x), ids)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
    if _nans_would_change(move.platform, x):
        return move.apply(x.view(f"uint{jnp.finfo(x.dtype).bits}"), ids).view(x.dtype)
    return move.apply(x, ids)


def _nans_would_change(platform: Platform, x: jax.Array) -> bool:
    """XLA's CPU back end widens float8 to move it, and bfloat16 too before JAX 0.12."""
    if not (platform.is_cpu and jnp.issubdtype(x.dtype, jnp.floating)):
        return False
    if x.dtype == jnp.bfloat16:
        return jax.__version_info__ < (0, 12)
    return jnp.finfo(x.dtype).bits == 8
