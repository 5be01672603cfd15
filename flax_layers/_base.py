"""What all segment layers share. Each flavour of Flax adds their constructors and parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxops
from jaxops._for_layers import ArrayLike, Ids, Options, Sharding, as_array, as_segments


class SegmentLayer:
    """What a layer's `__call__` needs from its flavour."""

    # Given `out_sharding`, the keywords that every segment op takes.
    _options: Callable[[Sharding], dict[str, Any]]
    # Given its name and shape, a parameter. Linen may have to create it.
    _param: Callable[[str, tuple[int, ...]], jax.Array]
    dtype: DTypeLike | None


def op_keywords(layer: object, *values: Any) -> dict[str, Any]:
    """Checks the options that every segment op takes, in the layer's name, and names them."""
    Options.checked(type(layer).__name__, *values)
    return dict(zip(("implementation", "deterministic", "out_sharding"), values, strict=True))


def check_parameters(layer: Any, **initialisers: object) -> None:
    """Checks the settings that every layer with parameters has."""
    op = type(layer).__name__
    for name, value in {"dtype": layer.dtype, "param_dtype": layer.param_dtype}.items():
        try:
            is_numeric = value is None or jnp.issubdtype(np.dtype(value), jnp.number)
        except (TypeError, ValueError):
            is_numeric = False
        if not is_numeric:
            raise TypeError(
                f"{op}: {name}={value!r} is no dtype of numbers. Pass jnp.float32 or the like."
            )
    for name, initialiser in initialisers.items():
        if not callable(initialiser):
            raise TypeError(
                f"{op}: {name}={initialiser!r:.80} is not a function. Pass one of "
                "(key, shape, dtype), such as those of jax.nn.initializers."
            )


def read_segments(
    op: str, ids: Ids, size: int | None, name: str = "segment_ids"
) -> jaxops.Segments:
    """`Segments.from_ids`, with errors that name the layer and its argument."""
    found = as_segments(op, ids, size, name)
    is_on_host = isinstance(jax.tree.leaves(found)[0], np.ndarray)
    return jax.tree.map(jnp.asarray, found) if is_on_host else found


def infer_features(op: str, x: ArrayLike, segments: jaxops.Segments) -> int:
    shape, ids = as_array(op, "x", x).shape, segments.ids
    if len(shape) <= ids.ndim or shape[-1] == 0:
        raise ValueError(
            f"{op}: x has shape {shape}, with no features after the axes that segment_ids of "
            f"shape {ids.shape} label. For one number a row, pass x[..., None]."
        )
    return shape[-1]


def read_rows(op: str, x: ArrayLike, segments: jaxops.Segments, name: str, size: int) -> jax.Array:
    """Checks that `x` has a row for each id, and a last axis of the layer's setting `name`."""
    rows, ids = as_array(op, "x", x), segments.ids
    if rows.shape[-1:] != (size,) or rows.shape[:-1][: ids.ndim] != ids.shape:
        raise ValueError(
            f"{op}: x has shape {rows.shape}, but segment_ids of shape {ids.shape} and "
            f"{name}={size} call for {(*ids.shape, size)}. Pass one id for each row "
            f"of x, and make {name} the size of its last axis."
        )
    return rows


def without_padding(rows: jax.Array, segments: jaxops.Segments) -> jax.Array:
    mask = jnp.expand_dims(segments.mask, range(segments.ids.ndim, rows.ndim))
    return jnp.where(mask, rows, rows.dtype.type(0))


def common_dtype(*arrays: jax.Array | DTypeLike) -> np.dtype:
    """Returns the dtype that Flax would promote to, under strict promotion as well."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)
