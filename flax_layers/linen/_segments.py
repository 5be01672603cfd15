"""The segment layers' fields in Linen. Their first base classes describe and compute them."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flax_layers import _embedding, _pooling, _rows
from flax_layers._base import check_parameters, op_keywords
from jaxops._for_layers import Implementation, PoolType, Sharding, Ties, as_int


class SegmentLayer(nn.Module, kw_only=True):
    implementation: Implementation | None = None
    deterministic: bool = False

    def __post_init__(self) -> None:
        self._options(None)  # which checks them
        super().__post_init__()

    @nn.nowrap
    def _options(self, out_sharding: Sharding) -> dict[str, Any]:
        return op_keywords(self, self.implementation, self.deterministic, out_sharding)

    @nn.nowrap
    def _param(self: Any, name: str, shape: tuple[int, ...]) -> jax.Array:
        return self.param(name, getattr(self, f"{name}_init"), shape, self.param_dtype)


class SegmentPool(_pooling.SegmentPool, SegmentLayer):
    __doc__ = _pooling.SegmentPool.__doc__

    pooltype: PoolType = "SUM"
    num_segments: int | None = None
    fill_value: float = 0
    ties: Ties = "all"

    def __post_init__(self) -> None:
        _pooling.check_pool(self)
        super().__post_init__()


class SegmentReduce(_pooling.SegmentReduce, SegmentLayer):
    __doc__ = _pooling.SegmentReduce.__doc__

    reduce: _pooling.Reduction | Sequence[_pooling.Reduction] = "sum"
    num_segments: int | None = None

    def __post_init__(self) -> None:
        self.reduce = _pooling.reduction_names(self.reduce, self.num_segments)
        super().__post_init__()


class AttentionPool(_pooling.AttentionPool, SegmentLayer):
    __doc__ = _pooling.AttentionPool.__doc__
    __call__ = nn.compact(_pooling.AttentionPool.__call__)

    in_features: int | None = None
    num_heads: int = 1
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = _pooling.default_init

    def __post_init__(self) -> None:
        self.num_heads = as_int("AttentionPool", "num_heads", self.num_heads, minimum=1)
        if self.in_features is not None:
            self.in_features, _ = _pooling.kernel_shape(self.in_features, self.num_heads)
        check_parameters(self, kernel_init=self.kernel_init)
        super().__post_init__()


class EmbeddingBag(_embedding.EmbeddingBag, SegmentLayer):
    __doc__ = _embedding.EmbeddingBag.__doc__

    num_embeddings: int
    features: int
    mode: _embedding.Mode = "mean"
    padding_idx: int | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Initializer = _embedding.default_init

    def __post_init__(self) -> None:
        self.num_embeddings, self.features, self.mode, self.padding_idx = _embedding.check_settings(
            self.num_embeddings, self.features, self.mode, self.padding_idx
        )
        check_parameters(self, embedding_init=self.embedding_init)
        super().__post_init__()

    def setup(self) -> None:
        def initialise(key: jax.Array) -> jax.Array:
            # The table may come in a box of partitioning metadata.
            box = self.embedding_init(key, (self.num_embeddings, self.features), self.param_dtype)
            return jax.tree.map(lambda table: _embedding.zero_row(table, self.padding_idx), box)

        self.embedding = self.param("embedding", initialise)


class SegmentNorm(_rows.SegmentNorm, SegmentLayer):
    __doc__ = _rows.SegmentNorm.__doc__
    __call__ = nn.compact(_rows.SegmentNorm.__call__)

    features: int | None = None
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer = nn.initializers.ones
    bias_init: Initializer = nn.initializers.zeros

    def __post_init__(self) -> None:
        self.epsilon = _rows.as_epsilon(self.epsilon)
        if self.features is not None:
            self.features = as_int("SegmentNorm", "features", self.features, minimum=1)
        check_parameters(self, scale_init=self.scale_init, bias_init=self.bias_init)
        super().__post_init__()


class SegmentDense(_rows.SegmentDense, SegmentLayer):
    __doc__ = _rows.SegmentDense.__doc__
    __call__ = nn.compact(_rows.SegmentDense.__call__)

    num_segments: int
    in_features: int
    features: int
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    kernel_init: Initializer = _rows.matrices_init
    bias_init: Initializer = nn.initializers.zeros

    def __post_init__(self) -> None:
        shape = _rows.matrices_shape(self, self.num_segments, self.in_features, self.features)
        self.num_segments, self.in_features, self.features = shape
        check_parameters(self, kernel_init=self.kernel_init, bias_init=self.bias_init)
        super().__post_init__()
