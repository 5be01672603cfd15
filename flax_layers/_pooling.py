"""The layers that pool the rows of each segment, for both flavours of Flax."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

import jaxops
from flax_layers import _base
from jaxops._for_layers import (
    ArrayLike,
    Ids,
    PoolType,
    Sharding,
    Ties,
    accumulator,
    as_choice,
    as_int,
    read_array,
)

Reduction = Literal["sum", "mean", "max", "min", "var", "std"]

default_init = jax.nn.initializers.lecun_normal()


class SegmentPool(_base.SegmentLayer):
    """Pools rows by sorted ids with PaddlePaddle's defaults, as `jaxops.segment_pool` does.

    Attributes:
        pooltype: `"SUM"`, `"MEAN"`, `"MAX"` or `"MIN"`.
        num_segments: Used when the call gives none.
        fill_value: The result for an empty segment.
        ties: Who gets the gradient of a tied extreme: `"all"`, `"split"` or `"first"`.
        implementation: `"xla"`, `"native"`, or `None` for the fastest that applies.
        deterministic: Give the same bits on every run, on a GPU too.

    Examples:
        >>> from flax_layers import linen
        >>> linen.SegmentPool("MAX").apply({}, jnp.array([4.0, 1.0, -6.0]), [0, 0, 2]).tolist()
        [4.0, 0.0, -6.0]
    """

    pooltype: PoolType
    num_segments: int | None
    fill_value: float
    ties: Ties

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Ids,
        num_segments: int | None = None,
        *,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        count = self.num_segments if num_segments is None else num_segments
        options = {"fill_value": self.fill_value, "ties": self.ties, **self._options(out_sharding)}
        return jaxops.segment_pool(x, segment_ids, self.pooltype, count, **options)


class SegmentReduce(_base.SegmentLayer):
    """Reduces rows by ids in any order. Ties split the gradient and empty segments are 0.

    Attributes:
        reduce: `"sum"`, `"mean"`, `"max"`, `"min"`, `"var"` or `"std"`, or a tuple of them, whose
            results are joined on the last axis.
        num_segments: Used when the call gives none.

    Examples:
        >>> from flax_layers import linen
        >>> x, ids = jnp.array([[1.0], [5.0], [3.0]]), jnp.array([1, 0, 1])
        >>> linen.SegmentReduce(("mean", "max"), 3).apply({}, x, ids).tolist()
        [[5.0, 5.0], [2.0, 3.0], [0.0, 0.0]]
    """

    reduce: Reduction | Sequence[Reduction]
    num_segments: int | None

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Ids,
        num_segments: int | None = None,
        *,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        count = self.num_segments if num_segments is None else num_segments
        segments = _base.read_segments("SegmentReduce", segment_ids, count)
        rows, options = read_array("SegmentReduce", "x", x), self._options(out_sharding)

        def apply(name: str, rows: jax.Array) -> jax.Array:
            fill = {"fill_value": 0} if name in ("max", "min") else {}
            return getattr(jaxops, f"segment_{name}")(rows, segments, **fill, **options)

        if isinstance(self.reduce, str):
            return apply(self.reduce, rows)
        # The reductions' gradients may cancel, so in half precision they branch from a float32
        # copy, where they are added. XLA removes the conversion there and back in the forward pass.
        working = accumulator(rows.dtype)
        wide = rows if working == rows.dtype else jnp.asarray(rows, working)
        results = [apply(name, wide.astype(rows.dtype)) for name in self.reduce]
        dtype = _base.common_dtype(*results)
        # Scalar rows have no feature axis, so each reduction becomes a column.
        join = jnp.stack if results[0].ndim == 1 else jnp.concatenate
        return join([result.astype(dtype) for result in results], axis=-1)


class AttentionPool(_base.SegmentLayer):
    """A learned softmax-weighted mean of each segment's rows.

    The scores are `x @ kernel`, one for each head, and a head weights its own slice of the
    features. The result has shape `(num_segments, in_features)`.

    Attributes:
        in_features: The size of the last axis of `x`. Linen infers it if it is left out.
        num_heads: The number of heads. It must divide `in_features`.
        dtype: The dtype of the result. By default that of `x` and `kernel`, promoted. Half
            precision is computed in float32 and rounded once.
        param_dtype: The dtype of `kernel`.
        kernel_init: The initialiser of `kernel`, of shape `(in_features, num_heads)`.

    Examples:
        >>> from flax_layers import linen
        >>> layer, x = linen.AttentionPool(num_heads=2), jnp.ones((3, 8))
        >>> layer.init_with_output(jax.random.key(0), x, [0, 0, 1])[0].shape
        (2, 8)
    """

    in_features: int | None
    num_heads: int

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: Ids,
        num_segments: int | None = None,
        *,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        op = "AttentionPool"
        segments = _base.read_segments(op, segment_ids, num_segments)
        features = self.in_features or _base.infer_features(op, x, segments)
        kernel = self._param("kernel", kernel_shape(features, self.num_heads))
        features, heads = kernel.shape
        rows = _base.read_rows(op, x, segments, "in_features", features)
        dtype = _base.common_dtype(rows, kernel) if self.dtype is None else self.dtype
        # In half precision scores overflow, and a long segment's weights and products underflow.
        working = accumulator(dtype)
        # Padding may hold NaN, which a zero cotangent would not keep out of the kernel's gradient.
        rows = _base.without_padding(jnp.asarray(rows, working), segments)
        scores = rows @ jnp.asarray(kernel, working)
        weights = jaxops.segment_softmax(scores, segments, **self._options(None))
        weighted = rows * jnp.repeat(weights, features // heads, axis=-1)
        return jaxops.segment_sum(weighted, segments, **self._options(out_sharding)).astype(dtype)


def check_pool(layer: SegmentPool) -> None:
    """Checks `SegmentPool`'s settings. Whether `fill_value` fits depends on the input's dtype."""
    op, fill = "SegmentPool", layer.fill_value
    as_choice(op, "pooltype", layer.pooltype, ("SUM", "MEAN", "MAX", "MIN"))
    as_choice(op, "ties", layer.ties, get_args(Ties))
    if layer.num_segments is not None:
        as_int(op, "num_segments", layer.num_segments, minimum=0)
    if fill is not None and (shape := read_array(op, "fill_value", fill).shape):
        raise ValueError(f"{op}: fill_value has shape {shape}. Pass a scalar.")


def reduction_names(reduce: Any, num_segments: int | None) -> Reduction | tuple[Reduction, ...]:
    """Checks `SegmentReduce`'s settings, and returns `reduce` in a hashable form."""
    op, choices = "SegmentReduce", get_args(Reduction)
    if num_segments is not None:
        as_int(op, "num_segments", num_segments, minimum=0)
    if not isinstance(reduce, tuple | list):
        return as_choice(op, "reduce", reduce, choices)
    if not reduce:
        raise ValueError(f"{op}: reduce={reduce!r} is empty. Name at least one reduction.")
    return tuple(as_choice(op, "reduce", name, choices) for name in reduce)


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
