"""The layers that pool the rows of each segment."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from flax_layers import _pooling
from flax_layers._arguments import Ids, Sharding, check_parameters
from flax_layers.linen._base import SegmentLayer


class SegmentPool(SegmentLayer):
    """Pools rows by sorted ids with PaddlePaddle's defaults, as `jaxops.segment_pool` does.

    Examples:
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

    def __post_init__(self) -> None:
        _pooling.check_pool(self)
        super().__post_init__()

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Ids,
        num_segments: int | None = None,
        *,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        options = self._options(out_sharding)
        return _pooling.segment_pool(self, x, segment_ids, num_segments, options)


class SegmentReduce(SegmentLayer):
    """Reduces rows by ids in any order. Ties split the gradient and empty segments are 0.

    Examples:
        >>> x, ids = jnp.array([[1.0], [5.0], [3.0]]), jnp.array([1, 0, 1])
        >>> SegmentReduce(("mean", "max"), 3).apply({}, x, ids).tolist()
        [[5.0, 5.0], [2.0, 3.0], [0.0, 0.0]]

    Attributes:
        reduce: `"sum"`, `"mean"`, `"max"`, `"min"`, `"var"` or `"std"`, or a tuple of them, whose
            results are joined on the last axis.
        num_segments: Used when the call gives none.
    """

    reduce: str | Sequence[str] = "sum"
    num_segments: int | None = None

    def __post_init__(self) -> None:
        _pooling.check_count("SegmentReduce", self.num_segments)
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
        options = self._options(out_sharding)
        return _pooling.segment_reduce(self, x, segment_ids, num_segments, options)


class AttentionPool(SegmentLayer):
    """A learned softmax-weighted mean of each segment's rows.

    The scores are `x @ kernel`, one for each head, and a head weights its own slice of the
    features. The result has shape `(num_segments, in_features)`.

    Examples:
        >>> layer, x, ids = AttentionPool(8, num_heads=2), jnp.ones((5, 8)), jnp.arange(5) // 2
        >>> layer.apply(layer.init(jax.random.key(0), x, ids), x, ids).shape
        (3, 8)

    Attributes:
        in_features: The size of the last axis of `x`.
        num_heads: The number of heads. It must divide `in_features`.
        dtype: The dtype of the result. By default that of `x` and `kernel`, promoted. Half
            precision is computed in float32 and rounded once.
        param_dtype: The dtype of `kernel`.
        kernel_init: The initialiser of `kernel`, of shape `(in_features, num_heads)`.
    """

    in_features: int
    num_heads: int = 1
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = _pooling.default_init

    def __post_init__(self) -> None:
        self.in_features, self.num_heads = _pooling.kernel_shape(self.in_features, self.num_heads)
        check_parameters(
            "AttentionPool", self.dtype, self.param_dtype, kernel_init=self.kernel_init
        )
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
        return _pooling.attention_pool(kernel, x, segment_ids, num_segments, self.dtype, options)
