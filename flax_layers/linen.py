"""Flax Linen layers. They are channels-last by default, unlike the functions of `jaxops`."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

import jaxops
from flax_layers import _embedding, _pooling
from jaxops._segment.call import Ids, Sharding

__all__ = [
    "AttentionPool",
    "ChannelShuffle",
    "ChannelUnshuffle",
    "EmbeddingBag",
    "SegmentPool",
    "SegmentReduce",
    "StreamingTemporalShift",
    "TemporalShift",
]


class ChannelShuffle(nn.Module):
    """Interleaves groups of channels, as `jaxops.channel_shuffle` does.

    Example:
        >>> ChannelShuffle(2).apply({}, jnp.arange(6)[None]).tolist()
        [[0, 3, 1, 4, 2, 5]]

    Attributes:
        groups: The number of groups. It must divide the channels.
        data_format: The layout of the input.
    """

    groups: int
    data_format: str = "channels_last"

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.channel_shuffle(x, self.groups, self.data_format)


class ChannelUnshuffle(nn.Module):
    """Undoes a `ChannelShuffle` with the same arguments.

    Example:
        >>> ChannelUnshuffle(2).apply({}, jnp.array([[0, 3, 1, 4, 2, 5]])).tolist()
        [[0, 1, 2, 3, 4, 5]]
    """

    groups: int
    data_format: str = "channels_last"

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.channel_unshuffle(x, self.groups, self.data_format)


class TemporalShift(nn.Module):
    """Moves some channels by one frame, as `jaxops.temporal_shift` does.

    Example:
        >>> clip = jnp.array([[[10, 11, 12, 13], [20, 21, 22, 23]]])
        >>> TemporalShift(data_format="NTC").apply({}, clip).tolist()
        [[[0, 21, 12, 13], [10, 0, 22, 23]]]

    Attributes:
        seg_num: Frames in a clip. Required unless the layout has a `T`.
        shift_ratio: The share of the channels in each fold, from 0 to 0.5.
        data_format: The layout of the input.
        convention: `"paddle"` or `"mit"`: the direction and rounding of the folds.
        causal: Take only from the past, so that `StreamingTemporalShift` can replace the layer.
    """

    seg_num: int | None = None
    shift_ratio: float = 0.25
    data_format: str = "channels_last"
    convention: str = "paddle"
    causal: bool = False

    def __call__(self, x: ArrayLike) -> jax.Array:
        settings = self.seg_num, self.shift_ratio, self.data_format
        return jaxops.temporal_shift(x, *settings, convention=self.convention, causal=self.causal)


class StreamingTemporalShift(nn.Module):
    """`TemporalShift(causal=True)` one frame at a time, with its state in the `"cache"` collection.

    `init` leaves zeros. Each `apply` advances the cache, and starts from zeros if it is given none.

    Example:
        >>> layer, frame = StreamingTemporalShift(), jnp.array([[10, 11, 12, 13]])
        >>> state = layer.init(jax.random.key(0), frame)
        >>> first, state = layer.apply(state, frame, mutable=["cache"])
        >>> second, state = layer.apply(state, frame + 10, mutable=["cache"])
        >>> first.tolist(), second.tolist()
        ([[0, 11, 12, 13]], [[10, 21, 22, 23]])

    Attributes:
        shift_ratio: The share of the channels that come from the frame before.
        data_format: The layout of one frame.
        convention: That of the `TemporalShift` that the model was trained with.
    """

    shift_ratio: float = 0.25
    data_format: str = "channels_last"
    convention: str = "paddle"

    @nn.compact
    def __call__(self, frame: ArrayLike, reset: ArrayLike | None = None) -> jax.Array:
        """Shifts a frame. `reset`, a bool or one for each batch row, starts a new clip here."""
        if not self.is_mutable_collection("cache"):
            raise ValueError(
                'StreamingTemporalShift: the "cache" collection is immutable, so the stream cannot '
                'advance. Call apply(..., mutable=["cache"]) and pass on the cache that it returns.'
            )
        fold = self.variable(
            "cache",
            "fold",
            lambda: jaxops.init_shift_cache(
                frame, self.shift_ratio, data_format=self.data_format, convention=self.convention
            ),
        )
        out, advanced = jaxops.temporal_shift_step(
            frame, fold.value, data_format=self.data_format, reset=reset
        )
        if not self.is_initializing():
            fold.value = advanced
        return out


class _SegmentLayer(nn.Module, kw_only=True):
    """Holds the keywords that a segment layer passes to its ops."""

    implementation: str | None = None
    deterministic: bool = False

    @nn.nowrap
    def _options(self, out_sharding: Sharding) -> dict[str, Any]:
        return {
            "implementation": self.implementation,
            "deterministic": self.deterministic,
            "out_sharding": out_sharding,
        }


class SegmentPool(_SegmentLayer):
    """Pools rows by sorted ids with PaddlePaddle's defaults, as `jaxops.segment_pool` does.

    Example:
        >>> SegmentPool("MAX").apply({}, jnp.array([4.0, 1.0, -6.0]), jnp.array([0, 0, 2])).tolist()
        [4.0, 0.0, -6.0]

    Attributes:
        pooltype: `"SUM"`, `"MEAN"`, `"MAX"` or `"MIN"`.
        num_segments: Used when the call gives none.
        fill_value: The result for an empty segment.
        ties: Who gets the gradient of a tied extreme: `"all"`, `"split"` or `"first"`.
        implementation: `"xla"`, `"native"`, or `None` for the fastest that applies.
        deterministic: Give the same bits on every run, on a GPU too.
    """

    pooltype: str = "SUM"
    num_segments: int | None = None
    fill_value: float = 0
    ties: str = "all"

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Ids,
        num_segments: int | None = None,
        *,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        count = self.num_segments if num_segments is None else num_segments
        options = self._options(out_sharding)
        return jaxops.segment_pool(
            x,
            segment_ids,
            self.pooltype,
            count,
            fill_value=self.fill_value,
            ties=self.ties,
            **options,
        )


class SegmentReduce(_SegmentLayer):
    """Reduces rows by ids in any order. Ties split the gradient and empty segments are 0.

    Example:
        >>> x, ids = jnp.array([[1.0], [5.0], [3.0]]), jnp.array([1, 0, 1])
        >>> SegmentReduce(("mean", "max"), 3).apply({}, x, ids).tolist()
        [[5.0, 5.0], [2.0, 3.0], [0.0, 0.0]]

    Attributes:
        reduce: `"sum"`, `"mean"`, `"max"`, `"min"`, `"var"` or `"std"`, or a tuple of them, whose
            results are joined on the last axis.
        num_segments, implementation, deterministic: As in `SegmentPool`.
    """

    reduce: str | Sequence[str] = "sum"
    num_segments: int | None = None

    def __post_init__(self) -> None:
        self.reduce = _pooling.reduction_names(self.reduce)
        super().__post_init__()

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Ids,
        num_segments: int | None = None,
        *,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        count = self.num_segments if num_segments is None else num_segments
        options = self._options(out_sharding)
        return _pooling.segment_reduce(x, segment_ids, count, self.reduce, **options)


class AttentionPool(_SegmentLayer):
    """A learned softmax-weighted mean of each segment's rows.

    The scores are `x @ kernel`, one for each head, and a head weights its own slice of the
    features. The result has shape `(num_segments, in_features)`.

    Example:
        >>> layer, x, ids = AttentionPool(8, num_heads=2), jnp.ones((5, 8)), jnp.arange(5) // 2
        >>> layer.apply(layer.init(jax.random.key(0), x, ids), x, ids).shape
        (3, 8)

    Attributes:
        in_features: The size of the last axis of `x`.
        num_heads: The number of heads. It must divide `in_features`.
        dtype: The dtype of the computation. By default that of `x` and `kernel`, promoted.
        param_dtype: The dtype of `kernel`.
        kernel_init: The initialiser of `kernel`, of shape `(in_features, num_heads)`.
        implementation, deterministic: As in `SegmentPool`.
    """

    in_features: int
    num_heads: int = 1
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()

    def __post_init__(self) -> None:
        self.in_features, self.num_heads = _pooling.kernel_shape(self.in_features, self.num_heads)
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Ids,
        num_segments: int | None = None,
        *,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        shape = self.in_features, self.num_heads
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        options = self._options(out_sharding)
        return _pooling.attention_pool(kernel, x, segment_ids, num_segments, self.dtype, **options)


class EmbeddingBag(_SegmentLayer):
    """Looks tokens up and reduces each bag of them, as `torch.nn.EmbeddingBag` does.

    It never holds a row for each token. An empty bag gives zeros.

    Example:
        >>> table = {"params": {"embedding": jnp.array([[9.0], [1.0], [3.0]])}}
        >>> EmbeddingBag(3, 1, padding_idx=0).apply(table, jnp.array([[1, 2], [2, 0]])).tolist()
        [[2.0], [3.0]]

    Attributes:
        num_embeddings: Rows of the table.
        features: Columns of the table.
        mode: `"sum"`, `"mean"` or `"max"`.
        padding_idx: A token that is left out of every bag. Its row starts as zeros and gets no
            gradient. A negative value counts from the end of the table.
        dtype: The dtype of the result. By default that of the table.
        param_dtype: The dtype of the table.
        embedding_init: The initialiser of the table, `embedding`.
        implementation, deterministic: As in `SegmentPool`.
    """

    num_embeddings: int
    features: int
    mode: str = "mean"
    padding_idx: int | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Initializer = _embedding.default_init

    def __post_init__(self) -> None:
        self.num_embeddings, self.features, self.mode, self.padding_idx = _embedding.check_settings(
            self.num_embeddings, self.features, self.mode, self.padding_idx
        )
        super().__post_init__()

    def setup(self) -> None:
        def initialise(key: jax.Array) -> jax.Array:
            # The table may come in a box of partitioning metadata.
            box = self.embedding_init(key, (self.num_embeddings, self.features), self.param_dtype)
            return jax.tree.map(lambda table: _embedding.zero_row(table, self.padding_idx), box)

        self.embedding = self.param("embedding", initialise)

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

        `weights` has the shape of `tokens` and needs `mode="sum"`.
        """
        options = self._options(out_sharding)
        return _embedding.embedding_bag(
            self, self.embedding, tokens, segment_ids, num_segments, weights, **options
        )
