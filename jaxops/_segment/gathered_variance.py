"""The variance of gathered rows, with no row per edge."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import expand, where, wide_type
from jaxops._common.dtypes import as_factor, float_type, product_type
from jaxops._dispatch import Context
from jaxops._edges.running import Graph, map_edges
from jaxops._kernels import Extremum, Fill, Grouping, Mean, unit_for


def gathered_variance(
    ctx: Context,
    x: jax.Array,
    groups: Grouping,
    sources: jax.Array,
    weights: jax.Array | None,
    *,
    root: bool,
) -> jax.Array:
    """The variance, or its root, of each segment's terms `weights * x[sources]`.

    For any constant `centre`, and d = term - centre, it is mean(d^2) - mean(d)^2. So the formula is
    also right in every derivative. A centre near the mean keeps the two parts from cancelling.
    """
    wide = wide_type(x.dtype if weights is None else product_type(x, weights))
    x, weights = jax.tree.map(lambda array: as_factor(array, wide), (x, weights))
    constants = jax.lax.stop_gradient({"x": x, "sources": sources, "weights": weights})
    centre, unit, is_flat = _centre_and_unit(ctx, groups, constants, wide)

    def powers(rows: jax.Array, own: Any, weights: jax.Array | None) -> Any:
        terms = rows.astype(wide)
        terms = terms if weights is None else terms * expand(weights.astype(wide), rows.ndim)
        d = _difference(terms, own[0])
        d = d * own[1].astype(d.dtype)
        return d, _squared(d)

    nodes = Grouping(ids=sources, segments=x.shape[0])
    graph = Graph(nodes, groups, (x, (centre, 1 / unit), weights))
    mean, square = map_edges(ctx.replace(out_sharding=None), powers, graph, "mean", budget=0)
    scaled = square - _squared(mean)
    # Equal terms give exactly 0, and rounding no negative number. The derivatives stay as they are.
    scaled -= jax.lax.stop_gradient(where(is_flat | (scaled < 0), scaled, 0))
    if not root:
        return scaled * unit * unit
    return where(scaled == 0, 0, jnp.sqrt(where(scaled == 0, 1, scaled))) * unit


def _centre_and_unit(
    ctx: Context, groups: Grouping, terms: dict[str, Any], wide: np.dtype
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A value near each mean, what to divide deviations by, and where all terms are equal."""
    inexact = float_type(wide)
    mean = ctx.run(Mean.on(groups, dtype=inexact, fill=Fill.of(0, inexact), **terms))[0]
    if jnp.issubdtype(wide, jnp.complexfloating):  # which have no max or min
        return mean, jnp.ones_like(mean.real), jnp.zeros_like(mean, bool)
    extremum = functools.partial(Extremum.on, groups, dtype=wide, fill=Fill.of(0, wide), **terms)
    low, high = (ctx.run(extremum(op=op))[0] for op in ("min", "max"))
    centre = mean.astype(wide).clip(low, high)
    reach = jnp.maximum(_difference(high, centre), _difference(centre, low))
    return centre, unit_for(reach), low == high


def _difference(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a - b` as a float. Integers are subtracted first, since large ones would be rounded."""
    if jnp.issubdtype(a.dtype, jnp.inexact):
        return a - b
    size = (jnp.maximum(a, b) - jnp.minimum(a, b)).astype(f"uint{8 * a.dtype.itemsize}")
    return where(a < b, -size.astype(float_type(a.dtype)), size.astype(float_type(a.dtype)))


def _squared(d: jax.Array) -> jax.Array:
    return (d * d.conj()).real
