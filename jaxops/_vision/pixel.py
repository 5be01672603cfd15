"""Pixel shuffle and its inverse, which trade channels for height and width."""

import dataclasses
import functools
import math
from typing import Literal, Self

import jax
from jax import lax

from jaxops._arguments import ArrayLike, as_array, as_choice, as_int
from jaxops._arrays import MAX_ROWS, is_symbolic
from jaxops._vision.layout import NAMED, Layout, channels_last_hint, read_layout, read_letters
from jaxops._vision.linear import linear_op
from jaxops._vision.meshes import sharded_like
from jaxops._vision.movement import transpose
from jaxops._vision.platforms import Platform, find_platform

PixelConvention = Literal["torch", "tensorflow"]

_NEEDS_AXES = (
    "needs one height axis and one width axis. Pass a data_format with one H and one W, such as "
    '"NCHW", "NHWC" or "CHW".'
)


def pixel_shuffle(
    x: ArrayLike, factor: int, data_format: str = "NCHW", *, convention: PixelConvention = "torch"
) -> jax.Array:
    """Enlarges an image by spreading each pixel's channels over a square of `factor` pixels a side.

    This is the last step of a sub-pixel convolution, also known as depth to space. The gradient is
    `pixel_unshuffle` of the cotangent, and saves nothing.

    Args:
        x: An array of any dtype, with `C * factor**2` channels.
        factor: How many times higher and wider the result is.
        data_format: One letter per axis with one `C`, one `H` and one `W`, such as `"NCHW"`,
            `"NHWC"` or `"NTHWC"`. With `"channels_first"` or `"channels_last"`, height and width
            are the last two axes besides the channels.
        convention: The channel that goes to row `i` and column `j` of the square, in channel `c`.
            With `"torch"`, as in PyTorch and Paddle, it is `(c * factor + i) * factor + j`. With
            `"tensorflow"`, as in `depth_to_space`, it is `(i * factor + j) * C + c`.

    Returns:
        An array with `C` channels, and `factor` times the height and the width of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxops import pixel_shuffle
        >>> pixel = jnp.arange(8).reshape(8, 1, 1)
        >>> pixel_shuffle(pixel, 2, "CHW").tolist()
        [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
        >>> pixel_shuffle(pixel, 2, "CHW", convention="tensorflow").tolist()
        [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]
    """
    op = "pixel_shuffle"
    x, layout, move = _check(op, x, factor, data_format, convention)
    channels, square = x.shape[move.channel], move.factor**2
    if channels % square != 0:
        hint = channels_last_hint(layout, x.ndim) if x.shape[-1] % square == 0 else ""
        raise ValueError(
            f"{op}: factor={move.factor} needs a multiple of {square} channels, but "
            f"{layout.description} has {channels}. Pass another factor.{hint}"
        )
    return _pixel_shuffle(move, x)


def pixel_unshuffle(
    x: ArrayLike, factor: int, data_format: str = "NCHW", *, convention: PixelConvention = "torch"
) -> jax.Array:
    """Undoes `pixel_shuffle` with the same arguments. It is also known as space to depth.

    `factor` must divide the height and the width.
    """
    op = "pixel_unshuffle"
    x, layout, move = _check(op, x, factor, data_format, convention)
    height, width = x.shape[move.height], x.shape[move.width]
    if height % move.factor != 0 or width % move.factor != 0:
        fix = f"Pad or crop both to multiples of {move.factor}."
        if is_symbolic(height, width):
            fix = f'Declare both as multiples of the factor, such as "{move.factor}*h".'
        raise ValueError(
            f"{op}: factor={move.factor} does not divide the height {height} and the width {width} "
            f"of {layout.description}. {fix}{channels_last_hint(layout, x.ndim)}"
        )
    return _pixel_shuffle(move.opposite(), x)


@dataclasses.dataclass(frozen=True)
class _Pixels:
    """Moves the rows and columns of each square from the channels into the image, or back."""

    channel: int
    height: int
    width: int
    factor: int
    convention: str
    platform: Platform
    enlarges: bool = True

    def apply(self, x: jax.Array) -> jax.Array:
        before, after = self._parts(x.ndim), self.opposite()._parts(x.ndim)
        old, new = ([part for parts in side for part in parts] for side in (before, after))
        sizes = dict(enumerate(self.coarse_shape(x.shape))) | dict.fromkeys(_SQUARE, self.factor)
        sharding = jax.typeof(x).sharding

        def reshape(x: jax.Array, shape: list[int], axes: list[int]) -> jax.Array:
            if not sharding.mesh.explicit_axes:
                return x.reshape(shape)
            names = [None if axis in _SQUARE else sharding.spec.partitions[axis] for axis in axes]
            spec = sharding.spec.update(partitions=names)
            return lax.reshape(x, shape, out_sharding=sharding.update(spec=spec))

        split = reshape(x, [sizes[part] for part in old], old)
        order = [old.index(part) for part in new]
        if self.factor in (2, 4) and not self.enlarges:  # XLA has fast CPU loops for these
            moved = split.transpose(order)
        else:
            moved = transpose(split, order, old.index(_ROW), self.platform)
        merged = [math.prod(sizes[part] for part in parts) for parts in after]
        return reshape(moved, merged, list(range(x.ndim)))

    def opposite(self) -> Self:
        return dataclasses.replace(self, enlarges=not self.enlarges)

    def coarse_shape(self, shape: tuple[int, ...]) -> list[int]:
        """The operand's shape with the squares taken out: few channels, and a small image."""
        parts = self._parts(len(shape))
        return [size // self.factor ** (len(p) - 1) for size, p in zip(shape, parts, strict=True)]

    def _parts(self, rank: int) -> list[list[int]]:
        """What each axis of the operand is made of, major first."""
        parts = [[axis] for axis in range(rank)]
        if not self.enlarges:
            parts[self.height].append(_ROW)
            parts[self.width].append(_COLUMN)
        elif self.convention == "torch":
            parts[self.channel] = [self.channel, _ROW, _COLUMN]
        else:
            parts[self.channel] = [_ROW, _COLUMN, self.channel]
        return parts


_SQUARE = _ROW, _COLUMN = -2, -1


def _forward(move: _Pixels, _: None, x: jax.Array) -> jax.Array:
    return move.apply(x)


_op = linear_op(_forward, lambda move, _, cotangent: move.opposite().apply(cotangent))


@functools.partial(jax.jit, static_argnums=0)
def _pixel_shuffle(move: _Pixels, x: jax.Array) -> jax.Array:
    if move.factor == 1:
        return x
    # On an explicit mesh, an axis stays sharded if its devices also divide what remains of it.
    sharding, sizes = jax.typeof(x).sharding, move.coarse_shape(x.shape)
    uneven = [
        axis
        for axis, names in enumerate(sharding.spec.partitions)
        if names and sizes[axis] % math.prod(sharding.mesh.shape[n] for n in jax.tree.leaves(names))
    ]
    return _op(move, None, sharded_like(x, x, *uneven))


def read_settings(op: str, factor: int, data_format: str, convention: str) -> tuple[int, str, str]:
    """Checks what needs no array, and returns it with the format in capitals."""
    letters = read_letters(op, data_format)
    if letters not in NAMED and not letters.count("H") == letters.count("W") == 1:
        raise ValueError(f'{op}: data_format="{data_format}" {_NEEDS_AXES}')
    convention = as_choice(op, "convention", convention, ("torch", "tensorflow"))
    return as_int(op, "factor", factor, minimum=1), letters, convention


def _check(
    op: str, x: ArrayLike, factor: int, data_format: str, convention: str
) -> tuple[jax.Array, Layout, _Pixels]:
    array = as_array(op, "x", x)
    layout = read_layout(op, "x", array.shape, data_format)
    factor, letters, convention = read_settings(op, factor, data_format, convention)
    # Any factor divides an axis of size 0, so an empty array needs its own limit.
    if not is_symbolic(factor, *array.shape) and array.size == 0 and factor**2 > MAX_ROWS:
        raise ValueError(
            f"{op}: factor={factor} asks for squares of {factor**2} pixels, above the limit of "
            "2^31 - 1. Pass a smaller factor."
        )
    rank = array.ndim
    if letters == "CHANNELS_FIRST" and rank >= 4:
        height, width = rank - 2, rank - 1
    elif letters == "CHANNELS_LAST" and rank >= 3:
        height, width = rank - 3, rank - 2
    elif letters not in NAMED:
        height, width = letters.index("H"), letters.index("W")
    else:
        raise ValueError(f"{op}: {layout.description} {_NEEDS_AXES}")
    platform = find_platform(array, layout.channel)
    return array, layout, _Pixels(layout.channel, height, width, factor, convention, platform)
