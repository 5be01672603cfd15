"""PaddlePaddle's segment pooling."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from jaxops._arguments import ArrayLike, Implementation, Ties, as_choice
from jaxops._calls.call import Ids, check_call, check_real
from jaxops._common.indices import as_indices, check_sorted
from jaxops._dispatch import Context
from jaxops._grouping.segments import Segments
from jaxops._options import Sharding
from jaxops._segment.reduction import Kind, run_reduction

PoolType = Literal["SUM", "MEAN", "MAX", "MIN", "sum", "mean", "max", "min"]
_KINDS: dict[str, Kind] = {"SUM": "sum", "MEAN": "mean", "MAX": "max", "MIN": "min"}


def segment_pool(
    x: ArrayLike,
    segment_ids: Ids,
    pooltype: PoolType = "SUM",
    num_segments: int | None = None,
    *,
    fill_value: ArrayLike = 0,
    ties: Ties = "all",
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Pools consecutive rows, as PaddlePaddle's `segment_pool` does.

    Args:
        x: the rows, of a floating-point or integer dtype, which the result keeps.
        segment_ids: sorted ids, or `Segments`. Ids that are known to be out of order raise, and so
            do negative ones without `num_segments`. Traced ids are grouped rightly in any order.
            A column, of shape `(rows, 1)`, is one id a row.
        pooltype: `"SUM"`, `"MEAN"`, `"MAX"` or `"MIN"`. An integer mean truncates toward zero.
        fill_value: the result of an empty segment.
        ties: as in `segment_max`, but by default each tied row takes the whole gradient.

    The other arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_pool(jnp.array([4.0, 7.0, -6.0]), jnp.array([0, 0, 2]), "MAX")
        Array([ 7.,  0., -6.], dtype=float32)
    """
    op = "segment_pool"
    kind = _KINDS[as_choice(op, "pooltype", pooltype, tuple(_KINDS))]
    segment_ids = _without_column(op, segment_ids)
    ctx = Context.checked(op, implementation, deterministic, out_sharding)
    call = check_call(ctx, x, segment_ids, num_segments, True, axis=axis, name="x")
    check_real(call)
    if call.dtype == np.bool_:
        raise TypeError(f"{op}: x has dtype bool. Convert it to numbers, or use segment_max.")
    if not isinstance(segment_ids, Segments):
        size = None if num_segments is None else call.groups.segments
        check_sorted(op, segment_ids, size)
    elif not segment_ids.in_order:
        check_sorted(op, segment_ids.ids, call.groups.segments)
    return run_reduction(call, kind, call.dtype, fill_value, ties)


def _without_column(op: str, segment_ids: Ids) -> Any:
    if not isinstance(segment_ids, Segments):
        ids = as_indices(op, "segment_ids", segment_ids)
        return ids.squeeze(1) if ids.shape[1:] == (1,) else ids
    # Keep `from_mask` ids of shape (batch, 1): that axis is the sequence, not a column.
    if segment_ids.in_order:
        return segment_ids
    return dataclasses.replace(segment_ids, ids=_without_column(op, segment_ids.ids))
