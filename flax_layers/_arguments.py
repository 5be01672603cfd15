"""The types and checks of the arguments that several layers take."""

import contextlib
from collections.abc import Iterator
from typing import TypedDict

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

import jaxops
from jaxops._arguments import as_array, as_choice, as_int, read_array

__all__ = [
    "Array",
    "Ids",
    "Options",
    "Sharding",
    "as_array",
    "as_choice",
    "as_int",
    "as_rows",
    "as_segments",
    "read_array",
    "renaming",
    "unsharded",
]

Array = jax.Array | np.ndarray
Ids = ArrayLike | jaxops.Segments
Sharding = NamedSharding | PartitionSpec | None


class Options(TypedDict):
    """The keywords that every segment op takes."""

    implementation: str | None
    deterministic: bool
    out_sharding: Sharding


def unsharded(options: Options) -> Options:
    """Returns the options for an op whose result is not the layer's."""
    return {**options, "out_sharding": None}


@contextlib.contextmanager
def renaming(old: str, new: str) -> Iterator[None]:
    """Makes the errors of a function that a layer calls speak of what the layer's caller wrote."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = tuple(a.replace(old, new) if isinstance(a, str) else a for a in error.args)
        raise


def as_segments(layer: str, segment_ids: Ids, num_segments: int | None) -> jaxops.Segments:
    """Checks either way of giving a grouping."""
    with renaming("Segments.from_ids:", f"{layer}:"):
        return jaxops.Segments.from_ids(segment_ids, num_segments)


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
