"""What the layers with a result for each row check and compute, for both flavours of Flax."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

import jaxops
from flax_layers._arguments import (
    Ids,
    Options,
    as_array,
    as_flag,
    as_int,
    as_rows,
    as_segments,
    context,
    unsharded,
)
from flax_layers._dtypes import common_dtype, working_dtype
from jaxops._segment.products import as_precision, multiply

# Each segment's matrix starts as the kernel of a dense layer does.
matrices_init = jax.nn.initializers.lecun_normal(batch_axis=0)


def norm_settings(features: int, epsilon: float) -> tuple[int, float]:
    """Checks `SegmentNorm`'s arguments."""
    value = as_array("SegmentNorm", "epsilon", epsilon)
    if value.ndim or value.dtype.kind == "c" or not 0 <= value < math.inf:
        raise ValueError(f"SegmentNorm: epsilon={epsilon!r} is not usable. Pass 0 or more.")
    return as_int("SegmentNorm", "features", features, minimum=1), float(value)


def segment_norm(
    scale: jax.Array,
    bias: jax.Array,
    x: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None,
    epsilon: float,
    dtype: DTypeLike | None,
    options: Options,
) -> jax.Array:
    """Normalises each feature within each segment, then scales and shifts it. Padding gives 0."""
    segments = as_segments("SegmentNorm", segment_ids, num_segments)
    rows = as_rows("SegmentNorm", x, segments, "features", scale.shape[0])
    dtype = common_dtype(rows, scale, bias) if dtype is None else dtype
    working = working_dtype(common_dtype(rows, dtype))
    rows = jaxops.segment_normalize(jnp.asarray(rows, working), segments, eps=epsilon, **options)
    scale, bias = (jnp.expand_dims(a.astype(working), range(rows.ndim - 1)) for a in (scale, bias))
    mask = jnp.expand_dims(segments.mask, range(segments.ids.ndim, rows.ndim))
    return jnp.where(mask, rows * scale + bias, working.type(0)).astype(dtype)


def matrices_shape(num_segments: int, in_features: int, features: int) -> tuple[int, ...]:
    """Checks `SegmentDense`'s sizes and returns the shape of its kernel."""
    sizes = {"num_segments": num_segments, "in_features": in_features, "features": features}
    return tuple(as_int("SegmentDense", name, size, minimum=1) for name, size in sizes.items())


def check_product(use_bias: bool, precision: jax.lax.PrecisionLike) -> None:
    as_flag("SegmentDense", "use_bias", use_bias)
    if precision is not None:
        as_precision("SegmentDense", precision)


def segment_dense(
    kernel: jax.Array,
    bias: jax.Array | None,
    x: ArrayLike,
    segment_ids: Ids,
    dtype: DTypeLike | None,
    precision: jax.lax.PrecisionLike,
    options: Options,
) -> jax.Array:
    """Gives each row the product with its segment's kernel, plus its segment's bias."""
    if isinstance(segment_ids, jaxops.Segments) and segment_ids.num_segments != len(kernel):
        raise ValueError(
            f"SegmentDense: num_segments={len(kernel)} contradicts the {segment_ids.num_segments} "
            "segments of the Segments given. The layer has one kernel for each segment."
        )
    segments = as_segments("SegmentDense", segment_ids, len(kernel))
    rows = as_rows("SegmentDense", x, segments, "in_features", kernel.shape[1])
    dtype = common_dtype(rows, kernel) if dtype is None else dtype
    if common_dtype(kernel, dtype) != dtype:  # the op widens only the kernels that it reads
        kernel = kernel.astype(dtype)
    ctx = context("SegmentDense", options)
    out = multiply(ctx, jnp.asarray(rows, dtype), kernel, segments, precision)
    if bias is None:
        return out
    shifts = jaxops.segment_broadcast(bias.astype(dtype), segments, **unsharded(options))
    return out + jnp.expand_dims(shifts, range(segments.ids.ndim, out.ndim - 1))
