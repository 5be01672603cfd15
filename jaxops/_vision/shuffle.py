"""Channel shuffle and its inverse."""

import dataclasses
from typing import Self

import jax
import numpy as np
from jax import lax

from jaxops._arguments import ArrayLike, as_array, as_int
from jaxops._vision.layout import channels_last_hint, read_layout
from jaxops._vision.movement import Ids, Move, movement, transpose
from jaxops._vision.platforms import find_platform


def channel_shuffle(x: ArrayLike, groups: int, data_format: str = "NCHW") -> jax.Array:
    """Interleaves `groups` groups of channels, as ShuffleNet does between its convolutions.

    With `K = channels // groups`, output channel `j * groups + i` is input channel `i * K + j`.
    The gradient is `channel_unshuffle` of the cotangent, and saves nothing.

    Args:
        x: An array of any dtype.
        groups: A positive divisor of the number of channels.
        data_format: One letter per axis with one `C`, such as `"NCHW"`, `"NHWC"` or `"NLC"`,
            or `"channels_first"` or `"channels_last"`.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxops import channel_shuffle
        >>> channel_shuffle(jnp.arange(6), groups=2, data_format="C")
        Array([0, 3, 1, 4, 2, 5], dtype=int32)
    """
    return _shuffle(*_check("channel_shuffle", x, groups, data_format), None)


def channel_unshuffle(x: ArrayLike, groups: int, data_format: str = "NCHW") -> jax.Array:
    """Undoes `channel_shuffle` with the same arguments."""
    move, x = _check("channel_unshuffle", x, groups, data_format)
    return _shuffle(move.opposite(), x, None)


@dataclasses.dataclass(frozen=True)
class _Shuffle(Move):
    """Reads `axis` as a matrix of `groups` rows of `size` channels, and transposes it."""

    axis: int
    groups: int
    size: int

    def apply(self, x: jax.Array, ids: Ids) -> jax.Array:
        if 1 in (self.groups, self.size):
            return x
        is_innermost = self.axis == x.ndim - 1 and not jax.export.is_symbolic_dim(x.shape[-1])
        if self.platform.is_cpu and is_innermost and not self._vectorises():
            return self._gathered(x)
        return self._transposed(x)

    def opposite(self) -> Self:
        return dataclasses.replace(self, groups=self.size, size=self.groups)

    def _vectorises(self) -> bool:
        """Along the last axis, XLA's CPU transpose beats a gather only at these counts."""
        return self.groups in (2, 4, 8) or (self.size <= 4 and self.groups % 8 == 0)

    def _transposed(self, x: jax.Array) -> jax.Array:
        axis = self.axis
        matrices = x.reshape(*x.shape[:axis], self.groups, self.size, *x.shape[axis + 1 :])
        order = [*range(axis), axis + 1, axis, *range(axis + 2, matrices.ndim)]
        return transpose(matrices, order, axis, self.platform).reshape(x.shape)

    def _gathered(self, x: jax.Array) -> jax.Array:
        # A bare gather gets a transposed memory layout, and so a second pass. One that is then
        # reversed writes the layout of x.
        sources = np.arange(x.shape[-1], dtype=np.uint32).reshape(self.groups, -1).T.ravel()[::-1]
        flipped = x.at[..., sources].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return lax.rev(flipped, (self.axis,))


_shuffle = movement("channel_shuffle")


def _check(op: str, x: ArrayLike, groups: int, data_format: str) -> tuple[_Shuffle, jax.Array]:
    x = as_array(op, "x", x)
    layout = read_layout(op, "x", x.shape, data_format)
    groups = as_int(op, "groups", groups, minimum=1)
    channels = x.shape[layout.channel]
    if channels % groups != 0:
        hint = channels_last_hint(layout, x.ndim) if x.shape[-1] % groups == 0 else ""
        raise ValueError(
            f"{op}: groups={groups} does not divide the {channels} channels of "
            f"{layout.description}. Pass a divisor of {channels}.{hint}"
        )
    platform = find_platform(x, layout.channel)
    return _Shuffle(layout.channel, groups, channels // groups, platform=platform), x
