"""The layers that give a result for each row."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from flax_layers import _rows
from flax_layers._arguments import Ids, Sharding, check_parameters
from flax_layers.linen._base import SegmentLayer


class SegmentNorm(SegmentLayer):
    """Normalises each feature within each segment, then applies a learned scale and bias.

    This is instance normalisation for graphs and sets. Padding gives 0.

    Examples:
        >>> layer, x, ids = SegmentNorm(1, epsilon=0), jnp.array([[1.0], [5.0]]), jnp.array([0, 0])
        >>> layer.apply(layer.init(jax.random.key(0), x, ids), x, ids).tolist()
        [[-1.0], [1.0]]

    Attributes:
        features: The size of the last axis of `x`, and of the parameters `scale` and `bias`.
        epsilon: Added to the variance.
        dtype: The dtype of the result. By default that of `x` and the parameters, promoted. Half
            precision is computed in float32 and rounded once.
        param_dtype: The dtype of the parameters.
        scale_init: The initialiser of `scale`.
        bias_init: The initialiser of `bias`.
    """

    features: int
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer = initializers.ones
    bias_init: Initializer = initializers.zeros

    def __post_init__(self) -> None:
        self.features, self.epsilon = _rows.norm_settings(self.features, self.epsilon)
        check_parameters(
            "SegmentNorm",
            self.dtype,
            self.param_dtype,
            scale_init=self.scale_init,
            bias_init=self.bias_init,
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
        scale = self.param("scale", self.scale_init, (self.features,), self.param_dtype)
        bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        settings = self.epsilon, self.dtype, self._options(out_sharding)
        return _rows.segment_norm(scale, bias, x, segment_ids, num_segments, *settings)


class SegmentDense(SegmentLayer):
    """A dense layer with a kernel and a bias for each segment, such as each type of edge.

    Padding gives 0.

    Examples:
        >>> layer, x, types = SegmentDense(3, 8, 4), jnp.ones((5, 8)), jnp.array([2, 0, 0, 1, 2])
        >>> layer.apply(layer.init(jax.random.key(0), x, types), x, types).shape
        (5, 4)

    Attributes:
        num_segments: How many kernels there are.
        in_features: The size of the last axis of `x`.
        features: The size of the last axis of the result.
        use_bias: Whether to add `bias`, of shape `(num_segments, features)`.
        dtype: The dtype of the computation. By default that of `x` and `kernel`, promoted.
        param_dtype: The dtype of the parameters.
        precision: As in `jnp.matmul`.
        kernel_init: The initialiser of `kernel`, of shape `(num_segments, in_features, features)`.
        bias_init: The initialiser of `bias`.
    """

    num_segments: int
    in_features: int
    features: int
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    kernel_init: Initializer = _rows.matrices_init
    bias_init: Initializer = initializers.zeros

    def __post_init__(self) -> None:
        shape = _rows.matrices_shape(self.num_segments, self.in_features, self.features)
        self.num_segments, self.in_features, self.features = shape
        check_parameters(
            "SegmentDense",
            self.dtype,
            self.param_dtype,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
        )
        _rows.check_product(self.use_bias, self.precision)
        super().__post_init__()

    @nn.compact
    def __call__(
        self, x: ArrayLike, segment_ids: Ids, *, out_sharding: Sharding = None
    ) -> jax.Array:
        shape, dtype = (self.num_segments, self.in_features, self.features), self.param_dtype
        kernel = self.param("kernel", self.kernel_init, shape, dtype)
        bias = self.param("bias", self.bias_init, shape[::2], dtype) if self.use_bias else None
        settings = self.dtype, self.precision, self._options(out_sharding)
        return _rows.segment_dense(kernel, bias, x, segment_ids, *settings)
