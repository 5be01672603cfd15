"""From rows to a padded batch with an axis of segments, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import ArrayLike, Implementation, Overflow, concrete
from jaxops._arrays import in_range, is_symbolic, spoil, where
from jaxops._calls.call import Call, Ids, check_call, check_table
from jaxops._calls.fills import as_fill
from jaxops._common import steps
from jaxops._common.indices import as_slots, may_overflow
from jaxops._dispatch import Context
from jaxops._grouping import batches
from jaxops._kernels import Check, Grouping
from jaxops._options import Sharding
from jaxops._segment.places import end_rows
from jaxops._sharding import meshes


def segment_to_dense(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    max_length: int | None = None,
    overflow: Overflow = "error",
    fill_value: ArrayLike = 0,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> tuple[jax.Array, jax.Array]:
    """Lays the segments side by side as a padded batch, each in row order.

    Args:
        max_length: static. By default the longest segment's, which traced ids cannot give.
        overflow: what a longer segment does. With `"error"` it raises, under traced ids when the
            program runs. With `"drop"` it loses its last rows.
        fill_value: what stands where a segment has ended.
        out_sharding: that of the batch. The mask takes it on the two axes that it has.

    The other arguments are those of `segment_sum`.

    Returns:
        The batch, `(num_segments, max_length, *features)`, and a `(num_segments, max_length)` mask
        that is true where it holds a row.

    Examples:
        >>> dense, mask = jaxops.segment_to_dense(jnp.array([3, 5, 8, 9]), [1, 0, 1, -1])
        >>> dense.tolist(), mask.tolist()
        ([[5, 0], [3, 8]], [[True, False], [True, True]])
    """
    ctx = Context.checked("segment_to_dense", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    if max_length is None:
        if (lengths := _concrete_lengths(call)) is None:
            raise ValueError(
                f"{ctx.op}: max_length=None needs the values of segment_ids, which are traced "
                "here. Pass max_length as a static int."
            )
        max_length = int(lengths.max(initial=0))
    length = call.slots("max_length", max_length)
    static: dict[str, Any] = {"length": length, "checks": _must_check(call, length, overflow)}
    fill = as_fill(ctx.op, fill_value, call.dtype)
    dense = call.apply(_to_dense, fill, shapes="rows->slots", **static)
    of_ids = call.on_ids(meshes.of_axes(out_sharding, call.axis, 2))
    return dense, of_ids.apply(_mask, shapes="rows->slots", **static)


def segment_from_dense(
    dense: ArrayLike,
    segment_ids: Ids,
    *,
    overflow: Overflow = "error",
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Takes a padded batch back to a row for each id, undoing `segment_to_dense`.

    `dense` is `(num_segments, max_length, *features)` from `axis` on. Padding gives 0. A segment of
    over `max_length` rows raises, or with `overflow="drop"` gives 0 for its last rows. The other
    arguments are those of `segment_sum`.

    Examples:
        >>> jaxops.segment_from_dense(jnp.array([[5, 0], [3, 8]]), jnp.array([1, 0, 1, -1]))
        Array([3, 5, 8, 0], dtype=int32)
    """
    ctx = Context.checked("segment_from_dense", implementation, deterministic, out_sharding)
    call = check_table(ctx, "dense", dense, segment_ids, axis)
    if call.data.ndim < call.axis + 2:
        raise ValueError(
            f"{ctx.op}: dense has shape {call.data.shape}. Pass (num_segments, max_length, "
            f"*features) from axis {axis} on, as segment_to_dense gives it."
        )
    length = as_slots(ctx.op, "max_length", call.data.shape[call.axis + 1], call.groups.segments)
    return call.apply(_from_dense, shapes="slots->rows", checks=_must_check(call, length, overflow))


def _concrete_lengths(call: Call) -> np.ndarray | None:
    """The number of rows in each segment up to the last that has any, unless they are traced."""
    groups = call.groups
    if is_symbolic(groups.segments) or (ids := concrete(groups.ids)) is None:
        return None
    ids = batches.renumbered(ids, call.per_row) if call.per_row else ids
    return np.bincount(ids[(ids >= 0) & (ids < groups.segments)])


def _must_check(call: Call, length: int, overflow: object) -> bool:
    """Raises if known ids overflow. Returns whether traced ones need a check at run time."""
    groups = call.groups
    most = groups.ids.shape[-1] if call.per_row else groups.ids.size
    if not may_overflow(call.ctx.op, overflow, most, length) or groups.segments == 0:
        return False
    if is_symbolic(length) or (lengths := _concrete_lengths(call)) is None:
        return True
    if (longest := lengths.max(initial=0)) > length:
        check = _check(longest, length, f"segment {lengths.argmax()}")
        raise ValueError(check.message(call.ctx.op, longest))
    return False


def _check(longest: Any, length: int, holder: str = "a segment") -> Check:
    return Check(ids=longest, segments=length, name="max_length", holder=holder, units="rows")


def _slots(ctx: Context, groups: Grouping, length: int, checks: bool) -> tuple[Grouping, jax.Array]:
    """Groups each row by its own place in the flattened batch, and marks the spoiled places."""
    positions = steps.positions(ctx, groups)
    if checks:
        positions += steps.enforce(ctx, _check(positions.max() + 1, length))
    slots = where(in_range(positions, length), groups.ids * jnp.int32(length) + positions, -1)
    return Grouping(ids=slots, segments=groups.segments * length), steps.is_spoiled(positions)


def _to_dense(
    ctx: Context, x: jax.Array, groups: Grouping, fill: jax.Array, *, length: int, checks: bool
) -> jax.Array:
    # Rows are gathered, and not added into place, so that -0.0 and NaNs keep their bits.
    slots, is_lost = _slots(ctx, groups, length, checks)
    dense = end_rows(ctx, x, slots, fill, kind="max")
    if groups.order == "sorted":
        dense = spoil(dense, is_lost.any())
    return dense.reshape(groups.segments, length, *x.shape[1:])


def _mask(ctx: Context, _: jax.Array, groups: Grouping, *, length: int, checks: bool) -> jax.Array:
    counts = steps.count(ctx, groups)
    if checks:
        counts += steps.enforce(ctx, _check(counts.max(), length))
    return jnp.arange(length, dtype=np.int32)[None] < counts[:, None]


def _from_dense(ctx: Context, dense: jax.Array, groups: Grouping, *, checks: bool) -> jax.Array:
    slots, is_lost = _slots(ctx, groups, dense.shape[1], checks)
    rows = steps.broadcast(ctx, jax.lax.collapse(dense, 0, 2), slots)
    return spoil(rows, is_lost) if groups.order == "sorted" else rows
