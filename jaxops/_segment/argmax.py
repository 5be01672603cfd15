"""Which row holds a segment's extreme."""

from typing import Literal

import jax

from jaxops._arguments import ArrayLike, Implementation
from jaxops._calls.call import Ids, check_call, check_real
from jaxops._dispatch import Context
from jaxops._kernels import Grouping, extreme
from jaxops._options import Sharding


def segment_argmax(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The row of each segment's maximum, feature by feature, as int32.

    It is the first row on a tie, the first NaN if there is one, and -1 for an empty segment. Under
    ids of several dimensions, rows are numbered as `ravel` orders them. The arguments are those of
    `segment_sum`.

    Examples:
        >>> jaxops.segment_argmax(jnp.array([3, 3, 8]), jnp.array([0, 0, 2]))
        Array([ 0, -1,  2], dtype=int32)
    """
    ctx = Context.checked("segment_argmax", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    check_real(call)
    return call.apply(first_winner, numbers_rows=True, kind="max")


def segment_argmin(
    data: ArrayLike,
    segment_ids: Ids,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> jax.Array:
    """The row of each segment's minimum, by the rules of `segment_argmax`.

    Examples:
        >>> jaxops.segment_argmin(jnp.array([3, 1, 8]), jnp.array([0, 0, 2]))
        Array([ 1, -1,  2], dtype=int32)
    """
    ctx = Context.checked("segment_argmin", implementation, deterministic, out_sharding)
    call = check_call(ctx, data, segment_ids, num_segments, indices_are_sorted, axis=axis)
    check_real(call)
    return call.apply(first_winner, numbers_rows=True, kind="min")


def first_winner(
    ctx: Context, x: jax.Array, groups: Grouping, *, kind: Literal["max", "min"]
) -> jax.Array:
    kernel = extreme(kind, groups, jax.lax.stop_gradient(x))
    return kernel.replace(ties="first").linearise(ctx.run)[0][1]
