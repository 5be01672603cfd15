"""The layers that give a result for each row, for both flavours of Flax."""

import math

import jax
import jax.numpy as jnp

import jaxops
from flax_layers import _base
from jaxops._for_layers import (
    ArrayLike,
    Ids,
    Sharding,
    accumulator,
    as_array,
    as_flag,
    as_int,
    as_precision,
)

# Each segment's matrix starts as the kernel of a dense layer does.
matrices_init = jax.nn.initializers.lecun_normal(batch_axis=0)


class SegmentNorm(_base.SegmentLayer):
    """Normalises each feature within each segment, then applies a learned scale and bias.

    This is instance normalisation for graphs and sets. Padding gives 0.

    Attributes:
        features: The size of the last axis of `x`, and of the parameters `scale` and `bias`. Linen
            infers it if it is left out.
        epsilon: Added to the variance.
        dtype: The dtype of the result. By default that of `x` and the parameters, promoted. Half
            precision is computed in float32 and rounded once.
        param_dtype: The dtype of the parameters.
        scale_init: The initialiser of `scale`.
        bias_init: The initialiser of `bias`.

    Examples:
        >>> from flax_layers import linen
        >>> layer, x = linen.SegmentNorm(epsilon=0), jnp.array([[1.0], [5.0]])
        >>> layer.init_with_output(jax.random.key(0), x, [0, 0])[0].tolist()
        [[-1.0], [1.0]]
    """

    features: int | None
    epsilon: float

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Ids,
        num_segments: int | None = None,
        *,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        op, options = "SegmentNorm", self._options(out_sharding)
        segments = _base.read_segments(op, segment_ids, num_segments)
        shape = (self.features or _base.infer_features(op, x, segments),)
        scale, bias = self._param("scale", shape), self._param("bias", shape)
        rows = _base.read_rows(op, x, segments, "features", len(scale))
        dtype = _base.common_dtype(rows, scale, bias) if self.dtype is None else self.dtype
        rows = jnp.asarray(rows, accumulator(_base.common_dtype(rows, dtype)))
        scale, bias = (jnp.array(a, rows.dtype, ndmin=rows.ndim) for a in (scale, bias))
        rows = jaxops.segment_normalize(rows, segments, eps=self.epsilon, **options)
        return _base.without_padding(rows * scale + bias, segments).astype(dtype)


class SegmentDense(_base.SegmentLayer):
    """A dense layer with a kernel and a bias for each segment, such as each type of edge.

    Padding gives 0.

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

    Examples:
        >>> from flax_layers import linen
        >>> layer, x = linen.SegmentDense(3, 8, 4), jnp.ones((5, 8))
        >>> layer.init_with_output(jax.random.key(0), x, [2, 0, 0, 1, 2])[0].shape
        (5, 4)
    """

    num_segments: int
    in_features: int
    features: int
    use_bias: bool
    precision: jax.lax.PrecisionLike

    def __call__(
        self, x: ArrayLike, segment_ids: Ids, *, out_sharding: Sharding = None
    ) -> jax.Array:
        op, shape = "SegmentDense", (self.num_segments, self.in_features, self.features)
        kernel, options = self._param("kernel", shape), self._options(out_sharding)
        if isinstance(segment_ids, jaxops.Segments) and segment_ids.num_segments != len(kernel):
            raise ValueError(
                f"{op}: num_segments={len(kernel)} contradicts the {segment_ids.num_segments} "
                "segments of the Segments given. The layer has one kernel for each segment."
            )
        segments = _base.read_segments(op, segment_ids, len(kernel))
        rows = _base.read_rows(op, x, segments, "in_features", kernel.shape[1])
        dtype = _base.common_dtype(rows, kernel) if self.dtype is None else self.dtype
        if _base.common_dtype(kernel, dtype) != dtype:  # the op widens only the kernels it reads
            kernel = kernel.astype(dtype)
        rows = jnp.asarray(rows, dtype)
        out = jaxops.segment_matmul(rows, kernel, segments, precision=self.precision, **options)
        if not self.use_bias:
            return out
        bias = self._param("bias", shape[::2]).astype(dtype)
        shifts = jaxops.segment_broadcast(bias, segments, **self._options(None))
        return out + jnp.expand_dims(shifts, range(segments.ids.ndim, out.ndim - 1))


def as_epsilon(epsilon: float) -> float:
    value = as_array("SegmentNorm", "epsilon", epsilon)
    if value.ndim or value.dtype.kind == "c" or not 0 <= value < math.inf:
        raise ValueError(f"SegmentNorm: epsilon={epsilon!r} is not usable. Pass 0 or more.")
    return float(value)


def matrices_shape(layer: SegmentDense, *sizes: int) -> tuple[int, ...]:
    """Checks `SegmentDense`'s settings, and returns its three sizes as the shape of its kernel."""
    as_flag("SegmentDense", "use_bias", layer.use_bias)
    if layer.precision is not None:
        as_precision("SegmentDense", layer.precision)
    named = zip(("num_segments", "in_features", "features"), sizes, strict=True)
    return tuple(as_int("SegmentDense", name, size, minimum=1) for name, size in named)
