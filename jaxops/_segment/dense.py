"""From rows to a padded batch with an axis of segments, and back."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._arguments import as_array
from jaxops._arrays import in_range, is_symbolic, where
from jaxops._backends import Limit, enforce
from jaxops._segment import meshes
from jaxops._segment.call import Call, Ids, as_axis, check_call, table_size
from jaxops._segment.indices import as_slots, known, may_overflow
from jaxops._segment.meshes import Sharding
from jaxops._segment.moments import count_rows
from jaxops._segment.places import as_fill, end_rows, row_positions
from jaxops._segment.plan import Plan
from jaxops._segment.segments import Segments


def segment_to_dense(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    max_length: int | None = None,
    overflow: str = "error",
    fill_value: ArrayLike = 0,
    axis: int = 0,
    implementation: str | None = None,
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
    op, options = "segment_to_dense", (implementation, deterministic)
    call = check_call(
        op, data, segment_ids, num_segments, indices_are_sorted, axis, *options, out_sharding
    )
    if max_length is None:
        if (lengths := _known_lengths(call.segments)) is None:
            raise ValueError(
                f"{op}: max_length=None needs the values of segment_ids, which are traced here. "
                "Pass max_length as a static int."
            )
        max_length = int(lengths.max(initial=0))
    length = call.slots("max_length", max_length)
    call = _checked(call, length, overflow)
    dense = call.run(_to_dense, as_fill(call, fill_value), shapes="rows->slots", length=length)
    of_ids = call._replace(
        data=call.segments.ids, axis=0, out_sharding=meshes.of_axes(out_sharding, call.axis, 2)
    )
    return dense, of_ids.run(_mask, shapes="rows->slots", length=length)


def segment_from_dense(
    dense: ArrayLike,
    segment_ids: Ids,
    *,
    overflow: str = "error",
    axis: int = 0,
    implementation: str | None = None,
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
    op = "segment_from_dense"
    batch = as_array(op, "dense", dense)
    start = as_axis(op, "dense", batch, axis)
    if batch.ndim < start + 2:
        raise ValueError(
            f"{op}: dense has shape {batch.shape}. Pass (num_segments, max_length, *features) from "
            f"axis {axis} on, as segment_to_dense gives it."
        )
    size = table_size(op, "dense", batch, axis, segment_ids)
    length = as_slots(op, "max_length", batch.shape[start + 1], size)
    call = check_call(
        op,
        batch,
        segment_ids,
        size,
        False,
        axis,
        implementation,
        deterministic,
        out_sharding,
        name="dense",
        rows="unrelated",
    )
    return _checked(call, length, overflow).run(_from_dense, shapes="slots->rows")


def _known_lengths(segments: Segments) -> np.ndarray | None:
    """The number of rows in each segment up to the last that has any, unless they are traced."""
    size = segments.num_segments
    ids = None if is_symbolic(size) else known(segments.ids)
    return None if ids is None else np.bincount(ids[(ids >= 0) & (ids < size)])


def _checked(call: Call, length: int, overflow: object) -> Call:
    """Raises if a segment has over `length` rows: now for known ids, else when the program runs."""
    segments, limit = call.segments, Limit("max_length", length, "a segment", "rows")
    if not may_overflow(call.op, overflow, segments.num_rows, length) or call.plan.size == 0:
        return call
    if not is_symbolic(length) and (lengths := _known_lengths(segments)) is not None:
        if (longest := lengths.max(initial=0)) > length:
            raise ValueError(limit.message(call.op, longest, f"segment {lengths.argmax()}"))
        return call
    counts = call._replace(data=segments.ids, axis=0, out_sharding=None).run(count_rows)
    ids = segments.ids + enforce(call.plan.run, limit, counts.max())
    plan = call.plan._replace(run=call.plan.run.on(segments.ids).only_for(ids))
    return call._replace(plan=plan, segments=dataclasses.replace(segments, ids=ids))


def _slots(plan: Plan, ids: jax.Array, length: int) -> jax.Array:
    """Where each row lies in the flattened batch, or -1."""
    positions = row_positions(plan, ids)
    return where(in_range(positions, length), ids * jnp.asarray(length, np.int32) + positions, -1)


def _to_dense(
    plan: Plan, x: jax.Array, ids: jax.Array, fill: jax.Array, *, length: int
) -> jax.Array:
    # Rows are fetched, and not added into place, so that they arrive bit for bit.
    batch = plan.regrouped(plan.size * length)
    dense = end_rows(batch, x, _slots(plan, ids, length), fill, kind="max")
    return dense.reshape(plan.size, length, *x.shape[1:])


def _mask(plan: Plan, _: jax.Array, ids: jax.Array, *, length: int) -> jax.Array:
    return jnp.arange(length, dtype=np.int32)[None] < plan.lengths(ids)[:, None]


def _from_dense(plan: Plan, dense: jax.Array, ids: jax.Array) -> jax.Array:
    flat = jax.lax.collapse(dense, 0, 2)
    return plan.regrouped(flat.shape[0]).broadcast(flat, _slots(plan, ids, dense.shape[1]))
