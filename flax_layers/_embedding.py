"""What `EmbeddingBag` checks and computes, for both flavours of Flax."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import jaxops
from flax_layers._arguments import (
    Array,
    Ids,
    Options,
    as_array,
    as_choice,
    as_int,
    as_segments,
    concrete,
    read_array,
)
from flax_layers._dtypes import common_dtype
from flax_layers._rectangles import laid_out, reduce_rectangle
from jaxops._arrays import where
from jaxops._options import in_plain_jax
from jaxops._sharding.meshes import of_axes

_OP = "EmbeddingBag"

default_init = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class Bag(Protocol):
    mode: str
    padding_idx: int | None
    dtype: DTypeLike | None


def check_settings(
    num_embeddings: int, features: int, mode: str, padding_idx: int | None
) -> tuple[int, int, str, int | None]:
    """Returns the settings with `mode` in lower case and `padding_idx` counted from the start."""
    num_embeddings = as_int(_OP, "num_embeddings", num_embeddings, minimum=1)
    features = as_int(_OP, "features", features, minimum=1)
    mode = as_choice(_OP, "mode", mode, ("sum", "mean", "max", "weighted_mean"))
    if padding_idx is not None:
        padding_idx = as_int(_OP, "padding_idx", padding_idx)
        if not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(
                f"{_OP}: padding_idx={padding_idx} is outside the table of {num_embeddings} rows. "
                f"Pass a value from {-num_embeddings} to {num_embeddings - 1}."
            )
        padding_idx %= num_embeddings
    return num_embeddings, features, mode, padding_idx


def zero_row(table: jax.Array, row: int | None) -> jax.Array:
    """Returns the table with one row zeroed. Unlike a scatter, `where` keeps any sharding."""
    if row is None:
        return table
    return jnp.where(jnp.arange(len(table))[:, None] == row, 0, table)


def embedding_bag(
    layer: Bag,
    table: jax.Array,
    tokens: ArrayLike,
    segment_ids: Ids | None,
    num_segments: int | None,
    weights: ArrayLike | None,
    options: Options,
) -> jax.Array:
    """Reduces the rows that each bag names, by the layer's `mode`, `padding_idx` and `dtype`."""
    table = as_array(_OP, "embedding", table)
    # Tokens index the table as ids index segments, so reuse the ids' checks and int32 cast.
    sources = as_segments(_OP, tokens, len(table), "tokens").ids
    bags = _bags(sources.shape, segment_ids, num_segments)
    may_stray = not _check_range(read_array(_OP, "tokens", tokens), segment_ids, bags, len(table))
    if weights is not None:
        weights = _as_weights(weights, sources.shape, layer.mode)

    is_stray = sources >= len(table)
    if layer.padding_idx is not None:
        sources = jnp.where(sources == layer.padding_idx, -1, sources)
    # Converting the table to `dtype` would copy all of it. For a narrower dtype, convert the bags.
    # For a wider one, give the weights that dtype, so that the op widens the rows that it reads.
    dtype = np.dtype(table.dtype if layer.dtype is None else layer.dtype)
    if (wider := common_dtype(table, dtype)) != table.dtype:
        weights = jnp.ones_like(sources, bool) if weights is None else jnp.asarray(weights)
        weights = weights.astype(common_dtype(weights, wider))
    is_rectangle = segment_ids is None and sources.shape[1] != 0 and in_plain_jax()
    if is_rectangle:
        out = reduce_rectangle(table, sources, weights, layer.mode, options)
    else:
        out = jaxops.gather_reduce(
            table, sources, bags, reduce=layer.mode, weights=weights, ties="first", **options
        )
    out = out.astype(dtype)
    return _spoiled(out, is_stray, None if is_rectangle else bags, options) if may_stray else out


def _spoiled(
    out: jax.Array, is_stray: jax.Array, bags: jaxops.Segments | None, options: Options
) -> jax.Array:
    """Makes each bag with a stray token NaN, or the least integer, as `flax.linen.Embed` does.

    Without `bags`, each row of `is_stray` is one.
    """
    is_float = jnp.issubdtype(out.dtype, jnp.inexact)
    marks = where(is_stray[..., None], np.array(np.nan, np.float32), 0)
    options = {**options, "out_sharding": of_axes(options["out_sharding"], 0, 1)}
    if bags is None:
        marks = laid_out(marks.sum(1), options)
    else:
        marks = jaxops.segment_sum(marks, bags, **options)
    if is_float:  # unlike a select, a sum also applies to an unreduced result
        return out + marks.astype(out.dtype)
    return where(marks != 0, jnp.iinfo(out.dtype).min, out)


def _bags(
    shape: tuple[int, ...], segment_ids: Ids | None, num_segments: int | None
) -> jaxops.Segments:
    if segment_ids is None:
        if len(shape) != 2:
            raise ValueError(
                f"{_OP}: tokens have shape {shape}, but without segment_ids they must be 2-D, one "
                "bag a row. Pass segment_ids, or Segments.from_starts for PyTorch's offsets."
            )
        if num_segments not in (None, shape[0]):
            raise ValueError(
                f"{_OP}: num_segments={num_segments}, but without segment_ids each of the "
                f"{shape[0]} rows of tokens is a bag. Leave num_segments out."
            )
        segment_ids = jaxops.Segments.from_mask(jnp.ones(shape, bool))
    bags = as_segments(_OP, segment_ids, num_segments)
    if bags.ids.shape != shape:
        raise ValueError(
            f"{_OP}: tokens have shape {shape}, but segment_ids have shape {bags.ids.shape}. "
            "Pass one id for each token, or Segments.from_starts for PyTorch's offsets."
        )
    return bags


def _check_range(tokens: Array, segment_ids: Ids | None, bags: jaxops.Segments, size: int) -> bool:
    """Raises for a token beyond the table. Returns whether the tokens were known."""
    if (values := concrete(tokens)) is None:
        return False
    stray = values >= size
    if stray.any() and segment_ids is not None:
        given = segment_ids.ids if isinstance(segment_ids, jaxops.Segments) else segment_ids
        if (ids := concrete(read_array(_OP, "segment_ids", given))) is not None:
            stray &= (ids >= 0) & (ids < bags.num_segments)
    if stray.any():
        position = np.argwhere(stray)[0].tolist()
        raise ValueError(
            f"{_OP}: tokens{position}={values[tuple(position)]} is outside the table of "
            f"num_embeddings={size} rows. Pass tokens from 0 to {size - 1}, and mark padding with "
            "a negative token, padding_idx or a segment id of -1."
        )
    return True


def _as_weights(weights: ArrayLike, shape: tuple[int, ...], mode: str) -> Array:
    if mode not in ("sum", "weighted_mean"):
        raise ValueError(
            f"{_OP}: weights cannot be used with mode={mode!r}. "
            'Pass mode="sum" or mode="weighted_mean".'
        )
    array = as_array(_OP, "weights", weights)
    if array.shape != shape:
        raise ValueError(
            f"{_OP}: weights have shape {array.shape}, but tokens have shape {shape}. "
            "Pass one weight for each token."
        )
    return array
