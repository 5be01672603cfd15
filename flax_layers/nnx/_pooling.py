"""The layers that pool the rows of each segment."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from flax_layers import _pooling
from flax_layers._arguments import Ids, Sharding, check_parameters
from flax_layers.nnx._base import SegmentLayer


class SegmentPool(SegmentLayer):
    """Pools rows by sorted ids with PaddlePaddle's defaults, as `jaxops.segment_pool` does.

    Examples:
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
        _pooling.check_pool(self)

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
        _pooling.check_count("SegmentReduce", num_segments)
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
        options = self._options(out_sharding)
        return _pooling.segment_reduce(self, x, segment_ids, num_segments, options)


class AttentionPool(SegmentLayer):
    """A learned softmax-weighted mean of each segment's rows, with heads splitting the features.

    Examples:
        >>> from flax import nnx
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
        kernel_init: Initializer = _pooling.default_init,
        implementation: str | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(implementation, deterministic)
        self.in_features, self.num_heads = shape = _pooling.kernel_shape(in_features, num_heads)
        check_parameters("AttentionPool", dtype, param_dtype, kernel_init=kernel_init)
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
        return _pooling.attention_pool(kernel, x, segment_ids, num_segments, self.dtype, options)
