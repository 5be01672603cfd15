"""The types and checks of the arguments that several layers take."""

from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import jaxops
from jaxops._arguments import as_array, as_choice, as_flag, as_int, concrete, read_array
from jaxops._dispatch import Context
from jaxops._grouping import segments
from jaxops._options import Sharding

__all__ = [
    "Array",
    "Ids",
    "Options",
    "Sharding",
    "as_array",
    "as_choice",
    "as_flag",
    "as_int",
    "as_rows",
    "as_segments",
    "check_options",
    "check_parameters",
    "concrete",
    "context",
    "read_array",
    "unsharded",
]

Array = jax.Array | np.ndarray
Ids = ArrayLike | jaxops.Segments


class Options(TypedDict):
    """The keywords that every segment op takes."""

    implementation: str | None
    deterministic: bool
    out_sharding: Sharding


def check_options(layer: str, implementation: str | None, deterministic: bool) -> None:
    if implementation is not None:
        as_choice(layer, "implementation", implementation, ("xla", "native"))
    as_flag(layer, "deterministic", deterministic)


def check_parameters(
    layer: str, dtype: DTypeLike | None, param_dtype: DTypeLike, **initialisers: object
) -> None:
    """Checks the settings that every layer with parameters has."""
    for name, value in {"dtype": dtype, "param_dtype": param_dtype}.items():
        try:
            is_numeric = value is None or jnp.issubdtype(np.dtype(value), jnp.number)
        except (TypeError, ValueError):
            is_numeric = False
        if not is_numeric:
            raise TypeError(
                f"{layer}: {name}={value!r} is no dtype of numbers. Pass jnp.float32 or the like."
            )
    for name, initialiser in initialisers.items():
        if not callable(initialiser):
            raise TypeError(
                f"{layer}: {name}={initialiser!r:.80} is not a function. Pass one of "
                "(key, shape, dtype), such as those of jax.nn.initializers."
            )


def unsharded(options: Options) -> Options:
    """Returns the options for an op whose result is not the layer's."""
    return {**options, "out_sharding": None}


def context(layer: str, options: Options) -> Context:
    """The context for an op whose errors should name the layer."""
    return Context.checked(layer, **options)


def as_segments(
    layer: str, segment_ids: Ids, num_segments: int | None, name: str = "segment_ids"
) -> jaxops.Segments:
    """`Segments.from_ids`, with errors that name the layer and its argument."""
    found = segments.as_segments(layer, segment_ids, num_segments, name)
    is_on_host = isinstance(jax.tree.leaves(found)[0], np.ndarray)
    return jax.tree.map(jnp.asarray, found) if is_on_host else found


def as_rows(layer: str, x: ArrayLike, segments: jaxops.Segments, name: str, size: int) -> Array:
    """Checks that `x` has a row for each id, and a last axis of the layer's setting `name`."""
    rows, ids = as_array(layer, "x", x), segments.ids
    if rows.shape[-1:] != (size,) or rows.shape[:-1][: ids.ndim] != ids.shape:
        raise ValueError(
            f"{layer}: x has shape {rows.shape}, but segment_ids of shape {ids.shape} and "
            f"{name}={size} call for {(*ids.shape, size)}. Pass one id for each row "
            f"of x, and make {name} the size of its last axis."
        )
    return rows
