"""Bags of equal length as a gather and a masked reduction, for converters that dislike scatters."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxops
from flax_layers._arguments import Options, context, unsharded
from flax_layers._dtypes import common_dtype, working_dtype
from jaxops._kernels import unit_for
from jaxops._segment.rows import look_up


def reduce_rectangle(
    table: jax.Array, tokens: jax.Array, weights: ArrayLike | None, mode: str, options: Options
) -> jax.Array:
    """Reduces each row of `tokens` as `gather_reduce` would. A token out of range is padding."""
    dtype = table.dtype if weights is None else common_dtype(table, weights)
    if mode in ("mean", "weighted_mean"):
        dtype = common_dtype(dtype, 1.0)
    dtype = working_dtype(dtype)
    lookup = jaxops.Segments.from_ids(tokens, len(table))
    ctx = context("EmbeddingBag", unsharded(options))
    # Widening comes first, so that the table's gradient is added up in float32 too.
    rows = look_up(ctx, table.astype(dtype), lookup)
    real = lookup.mask[..., None]
    # jax2onnx's `where` would take a Python number to float64.
    zero, one = dtype.type(0), dtype.type(1)

    if mode == "max":
        # Compare in the table's own dtype. XLA may skip the rounding of values that it widens
        # again, and then rows that should tie would not.
        keys = rows
        if table.dtype != dtype:
            keys = look_up(ctx, table, lookup)
        out = jnp.where(_first_maximum(keys, real), rows, zero).sum(1, dtype)
    else:
        shares = real.astype(dtype)
        if weights is not None:
            shares = jnp.where(real, jnp.asarray(weights, dtype)[..., None], zero)
        if mode == "sum":
            out = (rows if weights is None else rows * shares).sum(1, dtype)
        else:
            # As in `gather_reduce`, a constant keeps the square of the divisor in range.
            total = jax.lax.stop_gradient(shares.sum(1, keepdims=True))
            shares = jnp.where(total != 0, shares / unit_for(jnp.abs(total)).astype(dtype), zero)
            products = jnp.where(total != 0, rows, zero) * shares
            out = products.sum(1) / jnp.where(total[:, 0] != 0, shares.sum(1), one)

    return laid_out(out, options)


def laid_out(out: jax.Array, options: Options) -> jax.Array:
    """Shards a row for each bag as the segment ops do, by looking each one up."""
    if options["out_sharding"] is None and not any(jax.typeof(out).sharding.spec):
        return out
    return jaxops.segment_broadcast(out, jnp.arange(out.shape[0]), **options)


def _first_maximum(rows: jax.Array, real: jax.Array) -> jax.Array:
    """Marks the first real row along axis 1 that holds a NaN, or else the maximum."""
    floating = jnp.issubdtype(rows.dtype, jnp.floating)
    keys = jnp.where(
        real, rows, rows.dtype.type(-jnp.inf if floating else jnp.iinfo(rows.dtype).min)
    )
    nan = jnp.isnan(keys)
    position = jnp.arange(rows.shape[1])[None, :, None]

    def first(marks: jax.Array) -> jax.Array:
        return position == jnp.argmax(marks, 1, keepdims=True)

    def either(preferred: jax.Array, otherwise: jax.Array) -> jax.Array:
        return real & (preferred | (otherwise & ~preferred.any(1, keepdims=True)))

    # ONNX's argmax may skip a NaN, so look for one first. If the argmax is padding, which ties with
    # a real row of -inf, take the first real row.
    return either(either(nan & first(nan), first(keys)), first(real))
