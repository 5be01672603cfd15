"""What `EmbeddingBag` checks and computes, for both flavours of Flax."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxops
from flax_layers._pooling import common_dtype
from jaxops._arguments import as_array, as_choice, as_int
from jaxops._segment.call import Ids
from jaxops._segment.indices import as_indices, known, narrow
from jaxops._segment.segments import as_segments

_OP = "EmbeddingBag"

default_init = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


def check_settings(
    num_embeddings: int, features: int, mode: str, padding_idx: int | None
) -> tuple[int, int, str, int | None]:
    """Returns the settings with `mode` in lower case and `padding_idx` counted from the start."""
    num_embeddings = as_int(_OP, "num_embeddings", num_embeddings, minimum=1)
    features = as_int(_OP, "features", features, minimum=1)
    mode = as_choice(_OP, "mode", mode, ("sum", "mean", "max"))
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
    layer: Any,
    table: jax.Array,
    tokens: ArrayLike,
    segment_ids: Ids | None,
    num_segments: int | None,
    weights: ArrayLike | None,
    **options: Any,
) -> jax.Array:
    """Reduces the rows that each bag names, by the layer's `mode`, `padding_idx` and `dtype`."""
    words = as_indices(_OP, "tokens", tokens)
    bags = _bags(words.shape, segment_ids, num_segments)
    _check_range(words, bags, len(table))
    if weights is not None:
        _check_weights(weights, words.shape, layer.mode)

    sources = narrow(words, len(table))
    if layer.padding_idx is not None:
        sources = jnp.where(sources == layer.padding_idx, -1, sources)
    # A narrower dtype is applied to the bags, which spares a copy of the whole table.
    dtype = table.dtype if layer.dtype is None else layer.dtype
    table = table.astype(common_dtype(table, dtype))
    return jaxops.gather_reduce(
        table,
        sources,
        bags,
        reduce=layer.mode,
        weights=weights,
        ties="first",
        **options,
    ).astype(dtype)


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


def _check_range(tokens: Any, bags: jaxops.Segments, size: int) -> None:
    if (values := known(tokens)) is None:
        return
    stray = (values < 0) | (values >= size)
    if stray.any() and (ids := known(bags.ids)) is not None:
        stray &= (ids >= 0) & (ids < bags.num_segments)
    if stray.any():
        position = np.argwhere(stray)[0].tolist()
        raise ValueError(
            f"{_OP}: tokens{position}={values[tuple(position)]} is outside the table of "
            f"num_embeddings={size} rows. Pass tokens from 0 to {size - 1}, and mark padding with "
            "padding_idx or a segment id of -1."
        )


def _check_weights(weights: ArrayLike, shape: tuple[int, ...], mode: str) -> None:
    if mode != "sum":
        raise ValueError(f'{_OP}: weights cannot be used with mode={mode!r}. Pass mode="sum".')
    array = as_array(_OP, "weights", weights)
    if array.shape != shape:
        raise ValueError(
            f"{_OP}: weights have shape {array.shape}, but tokens have shape {shape}. "
            "Pass one weight for each token."
        )
