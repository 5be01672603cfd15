"""What the pooling layers check and compute, for both flavours of Flax."""

from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

import jaxops
from flax_layers._arguments import (
    Ids,
    Options,
    as_array,
    as_choice,
    as_int,
    as_rows,
    as_segments,
    read_array,
    unsharded,
)
from flax_layers._dtypes import common_dtype, working_dtype

_REDUCTIONS = ("sum", "mean", "max", "min", "var", "std")

default_init = jax.nn.initializers.lecun_normal()


class Pool(Protocol):
    pooltype: str
    num_segments: int | None
    fill_value: float
    ties: str


class Reduce(Protocol):
    num_segments: int | None

    @property
    def reduce(self) -> str | Sequence[str]: ...


def check_count(layer: str, num_segments: int | None) -> None:
    if num_segments is not None:
        as_int(layer, "num_segments", num_segments, minimum=0)


def check_pool(layer: Pool) -> None:
    """Checks `SegmentPool`'s settings. Whether `fill_value` fits depends on the input's dtype."""
    as_choice("SegmentPool", "pooltype", layer.pooltype, ("SUM", "MEAN", "MAX", "MIN"))
    as_choice("SegmentPool", "ties", layer.ties, ("all", "split", "first"))
    check_count("SegmentPool", layer.num_segments)
    if layer.fill_value is not None and (
        shape := read_array("SegmentPool", "fill_value", layer.fill_value).shape
    ):
        raise ValueError(f"SegmentPool: fill_value has shape {shape}. Pass a scalar.")


def segment_pool(
    layer: Pool, x: ArrayLike, segment_ids: Ids, num_segments: int | None, options: Options
) -> jax.Array:
    """Pools by the layer's settings. The call's `num_segments` wins over the layer's."""
    count = layer.num_segments if num_segments is None else num_segments
    return jaxops.segment_pool(
        x,
        segment_ids,
        layer.pooltype,
        count,
        fill_value=layer.fill_value,
        ties=layer.ties,
        **options,
    )


def reduction_names(reduce: str | Sequence[str]) -> str | tuple[str, ...]:
    """Checks `SegmentReduce`'s `reduce` and returns it in a hashable form."""
    if not isinstance(reduce, tuple | list):
        return as_choice("SegmentReduce", "reduce", reduce, _REDUCTIONS)
    if not reduce:
        raise ValueError(f"SegmentReduce: reduce={reduce!r} is empty. Name at least one reduction.")
    return tuple(as_choice("SegmentReduce", "reduce", name, _REDUCTIONS) for name in reduce)


def segment_reduce(
    layer: Reduce, x: ArrayLike, segment_ids: Ids, num_segments: int | None, options: Options
) -> jax.Array:
    """Applies one reduction, or several joined on the last axis, with empty segments 0."""
    count = layer.num_segments if num_segments is None else num_segments
    segments = as_segments("SegmentReduce", segment_ids, count)
    rows = read_array("SegmentReduce", "x", x)

    def apply(name: str, rows: ArrayLike) -> jax.Array:
        fill = {"fill_value": 0} if name in ("max", "min") else {}
        return getattr(jaxops, f"segment_{name}")(rows, segments, **fill, **options)

    if isinstance(layer.reduce, str):
        return apply(layer.reduce, rows)
    if (working := working_dtype(rows.dtype)) == rows.dtype:
        results = [apply(name, rows) for name in layer.reduce]
    else:
        # The reductions' gradients may cancel, so add them in float32, by branching from a float32
        # copy. XLA removes the conversion there and back from the forward pass.
        wide = jnp.asarray(rows, working)
        results = [apply(name, wide.astype(rows.dtype)) for name in layer.reduce]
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
    options: Options,
) -> jax.Array:
    """Weights each head's share of the features by a softmax of `x @ kernel` in each segment."""
    kernel = as_array("AttentionPool", "kernel", kernel)
    segments = as_segments("AttentionPool", segment_ids, num_segments)
    features, heads = kernel.shape
    rows, mask = as_rows("AttentionPool", x, segments, "in_features", features), segments.mask
    dtype = common_dtype(rows, kernel) if dtype is None else dtype
    # In half precision scores overflow, and a long segment's weights and products underflow.
    working = working_dtype(dtype)
    # Padding may hold NaN, which its zero cotangent would not keep out of the kernel's gradient.
    mask = jnp.expand_dims(mask, range(mask.ndim, rows.ndim))
    rows = jnp.where(mask, jnp.asarray(rows, working), working.type(0))
    weights = jaxops.segment_softmax(rows @ kernel.astype(working), segments, **unsharded(options))
    weighted = rows * jnp.repeat(weights, features // heads, axis=-1)
    return jaxops.segment_sum(weighted, segments, **options).astype(dtype)
