"""The layers that give a result for each row."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from flax_layers import _rows
from flax_layers._arguments import Ids, Sharding, check_parameters
from flax_layers.nnx._base import SegmentLayer


class SegmentNorm(SegmentLayer):
    """Normalises each feature within each segment, then applies a learned scale and bias.

    Examples:
        >>> from flax import nnx
        >>> layer = SegmentNorm(1, epsilon=0, rngs=nnx.Rngs(0))
        >>> layer(jnp.array([[1.0], [5.0]]), jnp.array([0, 0])).tolist()
        [[-1.0], [1.0]]
    """

    def __init__(
        self,
        features: int,
        epsilon: float = 1e-5,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer = initializers.ones,
        bias_init: Initializer = initializers.zeros,
        implementation: str | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(implementation, deterministic)
        self.features, self.epsilon = _rows.norm_settings(features, epsilon)
        check_parameters(
            "SegmentNorm", dtype, param_dtype, scale_init=scale_init, bias_init=bias_init
        )
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.scale = nnx.Param(scale_init(rngs.params(), (self.features,), param_dtype))
        self.bias = nnx.Param(bias_init(rngs.params(), (self.features,), param_dtype))

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Ids,
        num_segments: int | None = None,
        *,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        scale, bias = self.scale[...], self.bias[...]
        settings = self.epsilon, self.dtype, self._options(out_sharding)
        return _rows.segment_norm(scale, bias, x, segment_ids, num_segments, *settings)


class SegmentDense(SegmentLayer):
    """A dense layer with a kernel and a bias for each segment, such as each type of edge.

    Examples:
        >>> from flax import nnx
        >>> layer = SegmentDense(3, 8, 4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((5, 8)), jnp.array([2, 0, 0, 1, 2])).shape
        (5, 4)
    """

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
        bias_init: Initializer = initializers.zeros,
        implementation: str | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(implementation, deterministic)
        shape = _rows.matrices_shape(num_segments, in_features, features)
        self.num_segments, self.in_features, self.features = shape
        self.use_bias = use_bias
        check_parameters(
            "SegmentDense", dtype, param_dtype, kernel_init=kernel_init, bias_init=bias_init
        )
        _rows.check_product(use_bias, precision)
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = (
            nnx.Param(bias_init(rngs.params(), shape[::2], param_dtype)) if use_bias else None
        )

    def __call__(
        self, x: ArrayLike, segment_ids: Ids, *, out_sharding: Sharding = None
    ) -> jax.Array:
        kernel, bias = self.kernel[...], None if self.bias is None else self.bias[...]
        settings = self.dtype, self.precision, self._options(out_sharding)
        return _rows.segment_dense(kernel, bias, x, segment_ids, *settings)
