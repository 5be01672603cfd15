"""What `SegmentReduce` and `AttentionPool` compute, for both flavours of Flax.

`options` are the keywords that every segment op takes.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

import jaxops
from jaxops._arguments import as_array, as_choice, as_int
from jaxops._segment.call import Ids
from jaxops._segment.segments import as_segments

_REDUCTIONS = ("sum", "mean", "max", "min", "var", "std")


def common_dtype(*arrays: Any) -> DTypeLike:
    """Returns the dtype that Flax would promote to, under strict promotion as well."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


def reduction_names(reduce: str | Sequence[str]) -> str | tuple[str, ...]:
    """Checks `SegmentReduce`'s `reduce` and returns it in a hashable form."""
    if not isinstance(reduce, tuple | list):
        return as_choice("SegmentReduce", "reduce", reduce, _REDUCTIONS)
    if not reduce:
        raise ValueError(f"SegmentReduce: reduce={reduce!r} is empty. Name at least one reduction.")
    return tuple(as_choice("SegmentReduce", "reduce", name, _REDUCTIONS) for name in reduce)


def segment_reduce(
    x: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None,
    reduce: str | Sequence[str],
    **options: Any,
) -> jax.Array:
    """Applies one reduction, or several joined on the last axis, with empty segments 0."""
    segments = as_segments("SegmentReduce", segment_ids, num_segments)

    def apply(name: str) -> jax.Array:
        fill = {"fill_value": 0} if name in ("max", "min") else {}
        return getattr(jaxops, f"segment_{name}")(x, segments, **fill, **options)

    if isinstance(reduce, str):
        return apply(reduce)
    results = [apply(name) for name in reduce]
    dtype = common_dtype(*results)
    # Scalar rows have no feature axis, so each reduction becomes a column.
    join = jnp.stack if results[0].ndim == 1 else jnp.concatenate
    return join([result.astype(dtype) for result in results], axis=-1)


def kernel_shape(in_features: int, num_heads: int) -> tuple[int, int]:
    """Checks `AttentionPool`'s sizes and returns the shape of its kernel."""
    in_features = as_int("AttentionPool", "in_features", in_features, minimum=1)
    num_heads = as_int("AttentionPool", "num_heads", num_heads, minimum=1)
    if in_features % num_heads:
        raise ValueError(
            f"AttentionPool: num_heads={num_heads} does not divide in_features={in_features}. "
            "The heads split the features, so pass a divisor."
        )
    return in_features, num_heads


def attention_pool(
    kernel: jax.Array,
    x: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None,
    dtype: DTypeLike | None,
    out_sharding: Any,
    **options: Any,
) -> jax.Array:
    """Weights each head's share of the features by a softmax of `x @ kernel` in each segment."""
    rows = as_array("AttentionPool", "x", x)
    segments = as_segments("AttentionPool", segment_ids, num_segments)
    features, heads = kernel.shape
    mask = jnp.asarray(segments.mask)
    if rows.shape[-1:] != (features,) or rows.shape[:-1][: mask.ndim] != mask.shape:
        raise ValueError(
            f"AttentionPool: x has shape {rows.shape}, but segment_ids of shape {mask.shape} and "
            f"in_features={features} call for {(*mask.shape, features)}. Pass one id for each row "
            "of x, and make in_features the size of its last axis."
        )
    dtype = common_dtype(rows, kernel) if dtype is None else dtype
    # Padding may hold NaN, which its zero cotangent would not keep out of the kernel's gradient.
    mask = jnp.expand_dims(mask, range(mask.ndim, rows.ndim))
    rows = jnp.where(mask, jnp.asarray(rows, dtype), 0)
    scores = rows @ kernel.astype(dtype)
    weights = jaxops.segment_softmax(scores, segments, **options)
    weighted = rows * jnp.repeat(weights, features // heads, axis=-1)
    return jaxops.segment_sum(weighted, segments, out_sharding=out_sharding, **options)
