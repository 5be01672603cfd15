"""The layer that looks up and reduces bags of tokens, for both flavours of Flax."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from flax_layers import _base
from jaxops._for_layers import (
    ArrayLike,
    Ids,
    Sharding,
    as_array,
    as_choice,
    as_int,
    concrete,
    of_axes,
    read_array,
)

Mode = Literal["sum", "mean", "max", "weighted_mean"]
_OP = "EmbeddingBag"

default_init = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class EmbeddingBag(_base.SegmentLayer):
    """Looks tokens up and reduces each bag of them, as `torch.nn.EmbeddingBag` does.

    It never holds a row for each token. An empty bag gives zeros. A negative token is padding.
    One beyond the table raises or, if it is traced, makes its bag NaN.

    Attributes:
        num_embeddings: Rows of the table.
        features: Columns of the table.
        mode: `"sum"`, `"mean"`, `"max"`, or `"weighted_mean"`, which divides the weighted sum by
            the total of the weights and gives zeros where that is 0.
        padding_idx: A token that is left out of every bag. Its row starts as zeros and gets no
            gradient. A negative value counts from the end of the table.
        dtype: The dtype of the result. By default that of the table.
        param_dtype: The dtype of the table.
        embedding_init: The initialiser of the table, `embedding`.

    Examples:
        >>> from flax_layers import linen
        >>> table = {"params": {"embedding": jnp.array([[9.0], [1.0], [3.0]])}}
        >>> linen.EmbeddingBag(3, 1, padding_idx=0).apply(table, [[1, 2], [2, 0]]).tolist()
        [[2.0], [3.0]]
    """

    embedding: Any  # in Linen the table, and in NNX its `Param`
    mode: Mode
    padding_idx: int | None

    def __call__(
        self,
        tokens: ArrayLike,
        segment_ids: Ids | None = None,
        num_segments: int | None = None,
        *,
        weights: ArrayLike | None = None,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        """Returns one row a bag. Without `segment_ids`, each row of 2-D `tokens` is a bag.

        `weights` has the shape of `tokens` and needs `mode="sum"` or `"weighted_mean"`.
        """
        table, options = as_array(_OP, "embedding", self.embedding), self._options(out_sharding)
        # Tokens index the table as ids index segments, so reuse the ids' checks and int32 cast.
        sources = _base.read_segments(_OP, tokens, len(table), "tokens").ids
        bags = _bags(sources.shape, segment_ids, num_segments)
        are_checked = _check_range(tokens, segment_ids, bags, len(table))
        shares = None if weights is None else _as_weights(weights, sources.shape, self.mode)

        is_stray = sources >= len(table)
        if self.padding_idx is not None:
            sources = jnp.where(sources == self.padding_idx, -1, sources)
        # Converting the table to `dtype` would copy all of it. For a narrower dtype, convert the
        # bags. For a wider one, give it to the weights, so that the op widens the rows it reads.
        dtype = np.dtype(table.dtype if self.dtype is None else self.dtype)
        if (wider := _base.common_dtype(table, dtype)) != table.dtype:
            shares = jnp.ones_like(sources, bool) if shares is None else jnp.asarray(shares)
            shares = shares.astype(_base.common_dtype(shares, wider))
        out = jaxops.gather_reduce(
            table, sources, bags, reduce=self.mode, weights=shares, ties="first", **options
        ).astype(dtype)
        if are_checked:
            return out

        # A bag with a stray token becomes NaN, or the least integer, as in `flax.linen.Embed`.
        marks = jnp.where(is_stray[..., None], np.float32(np.nan), np.float32(0))
        marks = jaxops.segment_sum(marks, bags, **self._options(of_axes(out_sharding, 0, 1)))
        if jnp.issubdtype(dtype, jnp.inexact):  # unlike a select, a sum applies to unreduced bags
            return out + marks.astype(dtype)
        return jnp.where(marks != 0, dtype.type(jnp.iinfo(dtype).min), out)


def check_settings(
    num_embeddings: int, features: int, mode: Mode, padding_idx: int | None
) -> tuple[int, int, Mode, int | None]:
    """Returns the settings with `mode` in lower case and `padding_idx` counted from the start."""
    num_embeddings = as_int(_OP, "num_embeddings", num_embeddings, minimum=1)
    features = as_int(_OP, "features", features, minimum=1)
    mode = as_choice(_OP, "mode", mode, get_args(Mode))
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
    bags = _base.read_segments(_OP, segment_ids, num_segments)
    if bags.ids.shape != shape:
        raise ValueError(
            f"{_OP}: tokens have shape {shape}, but segment_ids have shape {bags.ids.shape}. "
            "Pass one id for each token, or Segments.from_starts for PyTorch's offsets."
        )
    return bags


def _check_range(
    tokens: ArrayLike, segment_ids: Ids | None, bags: jaxops.Segments, size: int
) -> bool:
    """Raises for a token beyond the table. Returns whether the tokens were known."""
    if (values := concrete(read_array(_OP, "tokens", tokens))) is None:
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


def _as_weights(weights: ArrayLike, shape: tuple[int, ...], mode: str) -> jax.Array:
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
