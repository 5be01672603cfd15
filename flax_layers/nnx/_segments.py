"""The segment layers' constructors in NNX. Their first base classes describe and compute them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flax_layers import _embedding, _pooling, _rows
from flax_layers._base import check_parameters, op_keywords
from jaxops._for_layers import Implementation, PoolType, Sharding, Ties, as_int


class SegmentLayer(nnx.Module):
    def __init__(self, implementation: Implementation | None, deterministic: bool) -> None:
        op_keywords(self, implementation, deterministic, None)  # which checks them
        self.implementation = implementation
        # `train()` and `eval()` overwrite every attribute named `deterministic`, for dropout.
        self.reproducible = deterministic

    def _options(self, out_sharding: Sharding) -> dict[str, Any]:
        return op_keywords(self, self.implementation, self.reproducible, out_sharding)

    def _param(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        return getattr(self, name)[...]


class SegmentPool(_pooling.SegmentPool, SegmentLayer):
    __doc__ = _pooling.SegmentPool.__doc__

    def __init__(
        self,
        pooltype: PoolType = "SUM",
        num_segments: int | None = None,
        fill_value: float = 0,
        ties: Ties = "all",
        *,
        implementation: Implementation | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(implementation, deterministic)
        self.pooltype = pooltype
        self.num_segments = num_segments
        self.fill_value = fill_value
        self.ties = ties
        _pooling.check_pool(self)


class SegmentReduce(_pooling.SegmentReduce, SegmentLayer):
    __doc__ = _pooling.SegmentReduce.__doc__

    def __init__(
        self,
        reduce: _pooling.Reduction | Sequence[_pooling.Reduction] = "sum",
        num_segments: int | None = None,
        *,
        implementation: Implementation | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(implementation, deterministic)
        self.reduce = _pooling.reduction_names(reduce, num_segments)
        self.num_segments = num_segments


class AttentionPool(_pooling.AttentionPool, SegmentLayer):
    __doc__ = _pooling.AttentionPool.__doc__

    def __init__(
        self,
        in_features: int,
        num_heads: int = 1,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _pooling.default_init,
        implementation: Implementation | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(implementation, deterministic)
        self.in_features, self.num_heads = shape = _pooling.kernel_shape(in_features, num_heads)
        self.dtype, self.param_dtype = dtype, param_dtype
        check_parameters(self, kernel_init=kernel_init)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))


class EmbeddingBag(_embedding.EmbeddingBag, SegmentLayer):
    __doc__ = _embedding.EmbeddingBag.__doc__

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        mode: _embedding.Mode = "mean",
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = _embedding.default_init,
        implementation: Implementation | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(implementation, deterministic)
        settings = _embedding.check_settings(num_embeddings, features, mode, padding_idx)
        self.num_embeddings, self.features, self.mode, self.padding_idx = settings
        self.dtype, self.param_dtype = dtype, param_dtype
        check_parameters(self, embedding_init=embedding_init)
        self.embedding = nnx.Param(embedding_init(rngs.params(), settings[:2], param_dtype))
        self.embedding[...] = _embedding.zero_row(self.embedding[...], self.padding_idx)


class SegmentNorm(_rows.SegmentNorm, SegmentLayer):
    __doc__ = _rows.SegmentNorm.__doc__

    def __init__(
        self,
        features: int,
        epsilon: float = 1e-5,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer = nnx.initializers.ones,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(implementation, deterministic)
        self.epsilon = _rows.as_epsilon(epsilon)
        self.features = as_int("SegmentNorm", "features", features, minimum=1)
        self.dtype, self.param_dtype = dtype, param_dtype
        check_parameters(self, scale_init=scale_init, bias_init=bias_init)
        self.scale = nnx.Param(scale_init(rngs.params(), (self.features,), param_dtype))
        self.bias = nnx.Param(bias_init(rngs.params(), (self.features,), param_dtype))


class SegmentDense(_rows.SegmentDense, SegmentLayer):
    __doc__ = _rows.SegmentDense.__doc__

    def __init__(
        self,
        num_segments: int,
        in_features: int,
        features: int,
        use_bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: Initializer = _rows.matrices_init,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(implementation, deterministic)
        self.use_bias, self.precision = use_bias, precision
        shape = _rows.matrices_shape(self, num_segments, in_features, features)
        self.num_segments, self.in_features, self.features = shape
        self.dtype, self.param_dtype = dtype, param_dtype
        check_parameters(self, kernel_init=kernel_init, bias_init=bias_init)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = (
            nnx.Param(bias_init(rngs.params(), shape[::2], param_dtype)) if use_bias else None
        )
