"""Flax NNX layers. They are channels-last by default, unlike the functions of `jaxops`.

Each takes the arguments of its namesake in `flax_layers.linen`, where they are described, and
names its variables alike. Those with parameters also take `rngs`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

import jaxops
from flax_layers import _embedding, _pooling, linen
from jaxops._segment.call import Ids, Sharding

__all__ = list(linen.__all__)


class ChannelShuffle(nnx.Module):
    """Interleaves `groups` groups of channels, as `jaxops.channel_shuffle` does.

    Example:
        >>> ChannelShuffle(2)(jnp.arange(6)[None]).tolist()
        [[0, 3, 1, 4, 2, 5]]
    """

    def __init__(self, groups: int, data_format: str = "channels_last") -> None:
        self.groups = groups
        self.data_format = data_format

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.channel_shuffle(x, self.groups, self.data_format)


class ChannelUnshuffle(nnx.Module):
    """Undoes a `ChannelShuffle` with the same arguments.

    Example:
        >>> ChannelUnshuffle(2)(jnp.array([[0, 3, 1, 4, 2, 5]])).tolist()
        [[0, 1, 2, 3, 4, 5]]
    """

    def __init__(self, groups: int, data_format: str = "channels_last") -> None:
        self.groups = groups
        self.data_format = data_format

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxops.channel_unshuffle(x, self.groups, self.data_format)


class TemporalShift(nnx.Module):
    """Moves some channels by one frame, as `jaxops.temporal_shift` does.

    Example:
        >>> clip = jnp.array([[[10, 11, 12, 13], [20, 21, 22, 23]]])
        >>> TemporalShift(data_format="NTC")(clip).tolist()
        [[[0, 21, 12, 13], [10, 0, 22, 23]]]
    """

    def __init__(
        self,
        seg_num: int | None = None,
        shift_ratio: float = 0.25,
        data_format: str = "channels_last",
        convention: str = "paddle",
        causal: bool = False,
    ) -> None:
        self.seg_num = seg_num
        self.shift_ratio = shift_ratio
        self.data_format = data_format
        self.convention = convention
        self.causal = causal

    def __call__(self, x: ArrayLike) -> jax.Array:
        settings = self.seg_num, self.shift_ratio, self.data_format
        return jaxops.temporal_shift(x, *settings, convention=self.convention, causal=self.causal)


class StreamingTemporalShift(nnx.Module):
    """`TemporalShift(causal=True)` one frame at a time, with its state in an `nnx.Cache`.

    Example:
        >>> layer, frame = StreamingTemporalShift(), jnp.array([[10, 11, 12, 13]])
        >>> layer.init_cache(frame.shape, frame.dtype)
        >>> layer(frame).tolist(), layer(frame + 10).tolist()
        ([[0, 11, 12, 13]], [[10, 21, 22, 23]])
    """

    def __init__(
        self,
        shift_ratio: float = 0.25,
        data_format: str = "channels_last",
        convention: str = "paddle",
    ) -> None:
        self.shift_ratio = shift_ratio
        self.data_format = data_format
        self.convention = convention
        self.fold: nnx.Cache[jax.Array] | None = nnx.data(None)

    def init_cache(
        self, frame_shape: Sequence[int], dtype: DTypeLike = jnp.float32, *, sharding: Any = None
    ) -> None:
        """Starts a stream of frames of this shape and dtype, dropping any earlier one.

        On an explicit mesh, give the frames' `sharding` if the cache is to be a scan's carry.
        """
        frame = jnp.zeros(frame_shape, dtype, out_sharding=sharding)
        self.fold = nnx.Cache(
            jaxops.init_shift_cache(
                frame, self.shift_ratio, data_format=self.data_format, convention=self.convention
            )
        )

    def __call__(self, frame: ArrayLike, reset: ArrayLike | None = None) -> jax.Array:
        """Shifts a frame. `reset`, a bool or one for each batch row, starts a new clip here."""
        if self.fold is None:
            raise ValueError(
                "StreamingTemporalShift: the cache is not initialised. "
                "Call init_cache(frame.shape, frame.dtype) before the first frame."
            )
        out, fold = jaxops.temporal_shift_step(
            frame, self.fold[...], data_format=self.data_format, reset=reset
        )
        self.fold.set_value(fold)
        return out


class _SegmentLayer(nnx.Module):
    """Holds the keywords that a segment layer passes to its ops."""

    def __init__(self, implementation: str | None, deterministic: bool) -> None:
        self.implementation = implementation
        # `train()` and `eval()` overwrite every attribute named `deterministic`, for dropout.
        self.reproducible = deterministic

    def _options(self, out_sharding: Sharding) -> dict[str, Any]:
        return {
            "implementation": self.implementation,
            "deterministic": self.reproducible,
            "out_sharding": out_sharding,
        }


class SegmentPool(_SegmentLayer):
    """Pools rows by sorted ids with PaddlePaddle's defaults, as `jaxops.segment_pool` does.

    Example:
        >>> SegmentPool("MAX")(jnp.array([4.0, 1.0, -6.0]), jnp.array([0, 0, 2])).tolist()
        [4.0, 0.0, -6.0]
    """

    def __init__(
        self,
        pooltype: str = "SUM",
        num_segments: int | None = None,
        fill_value: float = 0,
        ties: str = "all",
        *,
        implementation: str | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(implementation, deterministic)
        self.pooltype = pooltype
        self.num_segments = num_segments
        self.fill_value = fill_value
        self.ties = ties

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
        >>> SegmentReduce(("mean", "max"), 3)(x, ids).tolist()
        [[5.0, 5.0], [2.0, 3.0], [0.0, 0.0]]
    """

    def __init__(
        self,
        reduce: str | Sequence[str] = "sum",
        num_segments: int | None = None,
        *,
        implementation: str | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(implementation, deterministic)
        self.reduce = _pooling.reduction_names(reduce)
        self.num_segments = num_segments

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
    """A learned softmax-weighted mean of each segment's rows, with heads splitting the features.

    Example:
        >>> layer = AttentionPool(8, num_heads=2, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((5, 8)), jnp.arange(5) // 2).shape
        (3, 8)
    """

    def __init__(
        self,
        in_features: int,
        num_heads: int = 1,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = linen.AttentionPool.kernel_init,
        implementation: str | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(implementation, deterministic)
        self.in_features, self.num_heads = shape = _pooling.kernel_shape(in_features, num_heads)
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Ids,
        num_segments: int | None = None,
        *,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        kernel, options = self.kernel[...], self._options(out_sharding)
        return _pooling.attention_pool(kernel, x, segment_ids, num_segments, self.dtype, **options)


class EmbeddingBag(_SegmentLayer):
    """Looks tokens up and reduces each bag of them, as `torch.nn.EmbeddingBag` does.

    Example:
        >>> layer = EmbeddingBag(3, 1, padding_idx=0, rngs=nnx.Rngs(0))
        >>> layer.embedding[...] = jnp.array([[9.0], [1.0], [3.0]])
        >>> layer(jnp.array([[1, 2], [2, 0]])).tolist()
        [[2.0], [3.0]]
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        mode: str = "mean",
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = _embedding.default_init,
        implementation: str | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(implementation, deterministic)
        settings = _embedding.check_settings(num_embeddings, features, mode, padding_idx)
        self.num_embeddings, self.features, self.mode, self.padding_idx = settings
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.embedding = nnx.Param(embedding_init(rngs.params(), settings[:2], param_dtype))
        self.embedding[...] = _embedding.zero_row(self.embedding[...], self.padding_idx)

    def __call__(
        self,
        tokens: ArrayLike,
        segment_ids: Ids | None = None,
        num_segments: int | None = None,
        *,
        weights: ArrayLike | None = None,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        """Returns one row a bag. Without `segment_ids`, each row of 2-D `tokens` is a bag."""
        options = self._options(out_sharding)
        return _embedding.embedding_bag(
            self, self.embedding[...], tokens, segment_ids, num_segments, weights, **options
        )
