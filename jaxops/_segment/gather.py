"""Gathering and reducing in one step."""

from typing import Any, get_args

import jax
import jax.numpy as jnp

from jaxops._arguments import ArrayLike, Implementation, Ties, as_array, as_choice
from jaxops._calls.call import Ids, check_call, table_size
from jaxops._common.dtypes import float_type, product_type, sum_type
from jaxops._common.indices import as_indices, as_size, to_int32
from jaxops._dispatch import Context
from jaxops._grouping.segments import Segments
from jaxops._options import Sharding
from jaxops._segment.reduction import Kind, run_reduction

_OP = "gather_reduce"


def gather_reduce(
    x: ArrayLike,
    sources: Ids,
    segment_ids: Ids,
    num_segments: int | None = None,
    *,
    reduce: Kind = "sum",
    weights: ArrayLike | None = None,
    fill_value: ArrayLike = 0,
    ties: Ties = "split",
    indices_are_sorted: bool = False,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Reduces `weights[e] * x[sources[e]]` into segment `segment_ids[e]`, for every edge `e`.

    This is message passing, an embedding bag and a sparse matrix product. It never holds a row per
    edge, forward or backward. Gradients reach `x` and `weights`.

    Args:
        x: the table, of shape `(nodes, *features)`.
        sources: the row of `x` that each edge reads, or `Segments`. An edge whose source is out of
            range is padding.
        segment_ids: each edge's segment, in any order, or `Segments`. Sorted ids are faster.
        num_segments: required, unless `Segments` carries it.
        reduce: `"sum"`, `"mean"` (over the number of edges), `"weighted_mean"` (over the total of
            the weights), `"max"`, `"min"`, or the `"var"` or `"std"` that `segment_var` and
            `segment_std` would give.
        weights: of a leading part of the shape `(edges, *features)`. So `(edges, heads)` fits `x`
            of shape `(nodes, heads, features)`.
        fill_value: the result of a segment with no edge, or of a weighted mean whose weights total
            0.
        ties: as in `segment_max`.

    The other arguments are those of `segment_sum`.

    Returns:
        An array of shape `(num_segments, *features)`.

    Examples:
        >>> x, sources, targets = jnp.array([1.0, 10.0]), jnp.array([0, 1, 1]), jnp.array([0, 0, 1])
        >>> jaxops.gather_reduce(x, sources, targets, 3, weights=jnp.array([2.0, 1.0, 0.5]))
        Array([12.,  5.,  0.], dtype=float32)
    """
    kind: Kind = as_choice(_OP, "reduce", reduce, get_args(Kind))
    if num_segments is None and not isinstance(segment_ids, Segments):
        raise ValueError(
            f"{_OP}: num_segments is required, since inferring it would drop the last segments "
            "if they have no edge. Pass it (for message passing, x.shape[0]), or pass Segments."
        )
    ctx = Context.checked(_OP, implementation, deterministic, out_sharding)
    call = check_call(
        ctx, x, segment_ids, num_segments, indices_are_sorted, name="x", rows="unrelated"
    )
    nodes, features = table_size(_OP, "x", call.data, 0, sources), call.data.shape[1:]
    edges = call.groups.ids.shape
    index = as_indices(_OP, "sources", sources.ids if isinstance(sources, Segments) else sources)
    if index.shape != edges:
        raise ValueError(
            f"{_OP}: sources of shape {index.shape} do not match segment_ids of shape {edges}. "
            "Pass one of each per edge."
        )
    index = to_int32(index, as_size(_OP, "the number of rows of x", nodes))

    dtype = call.dtype
    if weights is not None:
        weights = _as_weights(weights, edges, features)
        dtype = product_type(call.data, weights)
    elif kind == "weighted_mean":
        kind = "mean"
    if kind not in ("max", "min"):
        dtype = sum_type(dtype) if kind == "sum" else float_type(dtype)
    if kind in ("var", "std"):
        dtype = jnp.finfo(dtype).dtype
    return run_reduction(call, kind, dtype, fill_value, ties, index, weights)


def _as_weights(value: Any, edges: tuple[int, ...], features: tuple[int, ...]) -> Any:
    weights = as_array(_OP, "weights", value)
    if weights.ndim < len(edges) or weights.shape != (edges + features)[: weights.ndim]:
        meant = weights.shape
        while len(meant) > len(edges) and meant[-1] == 1:
            meant = meant[:-1]
        fix = f"Drop the last axes of size 1: pass shape {meant}."
        if len(meant) < len(edges) or meant != (edges + features)[: len(meant)]:
            fix = f"For one weight per edge, pass shape {edges}."
        raise ValueError(
            f"{_OP}: weights of shape {weights.shape} are not a leading part of "
            f"{edges + features}, the edges and then the features of x. {fix}"
        )
    return weights
