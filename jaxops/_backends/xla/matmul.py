"""`Matmul` as dense products, on blocks of rows that each lie in one segment.

Each segment is padded to whole blocks, so the work grows with the rows plus the segments, however
unequal the segments are. A loop over the blocks holds no copy of the rows. Off a CPU, a call that
fits a budget takes a few large products instead, and a TPU prefers `ragged.py`.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import flat_index, is_symbolic, where
from jaxops._backends import compositions, used_rows
from jaxops._backends.indexing import loop_carry_dtype, positions, scatter, take
from jaxops._backends.xla import ragged, tuning
from jaxops._backends.xla.runs import sort_by_index
from jaxops._dispatch import Backend, Context, Rule
from jaxops._kernels import Count, Cumsum, Grouping, Matmul, Results, Run, total


def rule(backend: Backend) -> Rule:
    """The rule of a back end, which computes the simpler kernels that this is made of."""

    @used_rows.on_used_rows(used_rows.xla_converts)
    def unbatched(k: Matmul, ctx: Context) -> Results:
        run = functools.partial(backend.compute, ctx=ctx)
        if _is_small(k):
            return compositions.matmul(k, run)
        if ctx.platform == "tpu" and ragged.suits(k):
            return [ragged.matmul(k, lambda: _in_a_loop(k, run, ctx))]
        if not ctx.on_cpu and _fits_at_once(k):
            return [_at_once(k, run, ctx)]
        if ctx.devices > 1 and not is_symbolic(k.ids.size, k.segments, *k.sides):
            return _without_a_loop(k, run, ctx)
        return [_in_a_loop(k, run, ctx)]

    def matmul(k: Matmul, ctx: Context) -> Results:
        """Lays a batch end to end, as one call."""
        if 0 in (k.ids.size, k.segments, *k.sides):
            return [jnp.zeros(k.shape, k.dtype)]
        table, shape = k.table_rows("ids"), k.shape
        if k.axis:
            flat = {name: lax.collapse(a, 0, k.axis + 1) for name, a in k.operands().items()}
            flat["ids"], rows = flat_index(k.ids, table), math.prod(shape[: k.axis + 1])
            k = k.replace(**flat, segments=math.prod(table), shape=(rows, *shape[k.axis + 1 :]))
        return [unbatched(k, ctx)[0].reshape(shape)]

    return matmul


def _is_small(k: Matmul) -> bool:
    """Whether a matrix for each row costs less than finding the blocks."""
    products = k.ids.size * math.prod(k.sides)
    return not is_symbolic(products) and products <= tuning.FEW_PRODUCTS


def _without_a_loop(k: Matmul, run: Run, ctx: Context) -> Results:
    """For a call that XLA's partitioner splits, which would send rows on every trip of a loop."""
    is_short = k.ids.size <= ctx.devices * k.segments  # so a device gathers at most a whole table
    if is_short or _sizes_at_once(k)[1] > tuning.LONGEST_BLOCK:
        return compositions.matmul(k, run)
    return [_at_once(k, run, ctx)]


def _at_once(k: Matmul, run: Run, ctx: Context) -> jax.Array:
    """Block `i` holds the first rows of segment `i`, so these blocks need no copy of a matrix.

    The other rows follow in further blocks, as many as one segment with all the rows would fill.
    """
    ranks, counts = _ranks(k, run, ctx)
    length, further, group = _sizes_at_once(k)
    owned = jnp.maximum(counts - 1, 0) // length
    second = k.segments + take(_starts(owned), k.ids)  # the second block of each row's segment
    places = where(k.real(), jnp.where(ranks < length, k.ids, second - 1) * length + ranks, -1)
    first, rest = jnp.split(_inverse(places, k.segments + further, length), [k.segments])
    steps = [rest[start : start + group] for start in range(0, further, group)]

    if k.matrices is None:
        out = k.product(*_gathered(k, ctx, first), is_final=not steps)
        for blocks in steps:
            products = k.product(*_gathered(k, ctx, blocks))
            out = _added(k, run, ctx, out, _owners(k, blocks), products)
        return out.astype(k.dtype)
    parts = [_times(k, ctx, first, k.matrices)]
    for blocks in steps:
        # Without the barrier XLA copies the matrices of all steps at once, and keeps those copies
        # for the backward pass.
        owners, parts[-1] = lax.optimization_barrier((_owners(k, blocks), parts[-1]))
        parts.append(_times(k, ctx, blocks, take(k.matrices, owners)))
    return where(k.real(2), take(jnp.concatenate(parts), places), 0)


def _sizes_at_once(k: Matmul) -> tuple[int, int, int]:
    """How many rows make a block, how many further blocks there are, and how many make a step."""
    length = _cheapest_length(k)
    further = (k.ids.size - 1) // length
    group = max(-(-further // tuning.FEW_STEPS), tuning.ACCELERATOR_CHUNK // math.prod(k.sides))
    return length, further, max(min(group, further), 1)


def _fits_at_once(k: Matmul) -> bool:
    if is_symbolic(k.ids.size, k.segments, *k.sides) or k.segments > k.ids.size:
        return False
    (length, further, group), matrix = _sizes_at_once(k), math.prod(k.sides)
    held = (k.segments + further) * length * sum(k.sides) + group * matrix
    most = max(tuning.HELD_VALUES, tuning.HELD_TABLES * k.segments * matrix)
    # More blocks than LONGEST_BLOCK would drift when they are added in turn.
    return held <= _budget(k, most) and further <= tuning.LONGEST_BLOCK


def _budget(k: Matmul, most: int) -> int:
    """How many values an accelerator may hold. Only wide matrices gain from more than a chunk."""
    return max(min(tuning.HELD_MATRICES * math.prod(k.sides), most), tuning.ACCELERATOR_CHUNK)


def _cheapest_length(k: Matmul) -> int:
    """For an accelerator. Long blocks copy fewer matrices, and short ones multiply less padding."""
    rows, matrix = k.ids.size, math.prod(k.sides)
    per_row = 2 * sum(k.sides) + matrix / tuning.PRODUCTS_PER_VALUE

    def values_moved(length: int) -> float:
        return (k.segments + (rows - 1) // length) * (length * per_row + 2 * matrix)

    return min((min(2**power, rows) for power in range(14)), key=values_moved)


def _in_a_loop(k: Matmul, run: Run, ctx: Context) -> jax.Array:
    """Each step gathers a few blocks, multiplies them and puts their results in place."""
    rows, (length, group) = k.ids.size, _loop_sizes(k, ctx)
    # Each segment that has rows may leave its last block nearly empty.
    most = (rows + jax.core.min_dim(k.segments, rows) * (length - 1)) // length
    if not is_symbolic(most):
        group = -(-most // -(-most // group))  # the fewest blocks that take no more steps
    steps = -(-most // group)
    ranks, counts = _ranks(k, run, ctx)
    owned = -(-counts // length)
    places = where(k.real(), take(_starts(owned), k.ids) * length + ranks, -1)
    order = _inverse(places, steps * group, length)

    def step(number: jax.Array, out: jax.Array) -> jax.Array:
        blocks = lax.dynamic_slice_in_dim(order, number * group, group)
        owners = _owners(k, blocks)
        if k.matrices is not None:
            products = _times(k, ctx, blocks, take(k.matrices, owners)).view(out.dtype)
            # Empty places get distinct indices past the end. Unless the indices are unique, a GPU
            # stores each value of half precision with a compare-and-swap.
            index = blocks.ravel()
            index = jnp.where(index < 0, rows + positions(index), index)
            return out.at[index].set(products, mode="drop", unique_indices=True)
        products = k.product(*_gathered(k, ctx, blocks))
        if not ctx.deterministic and (is_symbolic(most) or most > tuning.LONGEST_BLOCK):
            # A hub has so many blocks that adding them in turn would drift. So those of a step,
            # which are neighbours, are first added into the place of the last.
            is_last = (owners != jnp.roll(owners, -1)) | (positions(owners) == group - 1)
            last = lax.cummin(where(is_last, positions(owners), group), reverse=True)
            (products,) = run(total(Grouping(ids=last, segments=group), products))
            owners = where(is_last, owners, -1)
        return _added(k, run, ctx, out, owners, products)

    if k.matrices is None:
        out = jnp.zeros(k.shape, k.wide)
    else:
        out = jnp.zeros((rows, k.shape[1]), loop_carry_dtype(k.dtype) if ctx.on_cpu else k.dtype)
    # A trip count that depends on the ids needs a host sync on a GPU.
    out = lax.fori_loop(
        0, -(-lax.reduce_sum(owned, (0,)) // group) if ctx.on_cpu else steps, step, out
    )
    return out.astype(k.dtype) if k.matrices is None else out.view(k.dtype)


def _loop_sizes(k: Matmul, ctx: Context) -> tuple[int, int]:
    """How many rows make a block, and how many blocks a step."""
    rows, (inner, outer) = k.ids.size, k.sides
    if is_symbolic(rows, k.segments, inner, outer):
        return tuning.SYMBOLIC_BLOCK, tuning.SYMBOLIC_CHUNKS
    mean = max(rows // k.segments, 1)
    if ctx.on_cpu:
        budget, length = tuning.CPU_CHUNK, min(mean, 16 * math.isqrt(mean), tuning.LONGEST_PRODUCT)
    else:
        budget, length = _budget(k, tuning.HELD_VALUES // 4), min(mean, _cheapest_length(k))
    length = 1 << length.bit_length() - 1
    group = max(budget // (length * (inner + outer) + inner * outer), 1)
    # A deterministic sum makes a whole table in every step, so its steps must be long.
    return length, max(group, k.segments // 4 * (ctx.deterministic and k.matrices is None))


def _ranks(k: Matmul, run: Run, ctx: Context) -> tuple[jax.Array, jax.Array]:
    """Each row's position in its segment, and each segment's number of rows."""
    if ctx.on_cpu:
        return run(Cumsum.on(k, x=jnp.ones_like(k.ids)))[0] - 1, run(Count.on(k))[0]
    # A sort is right also for ids that have lost the order that they were made in.
    ids, order = sort_by_index(k.ids, k.segments, ctx)
    (counts,) = run(Count(ids=ids, segments=k.segments, order="hinted"))
    ranks = positions(ids) - take(_starts(counts), ids)
    return jnp.zeros_like(ids).at[order].set(ranks, unique_indices=True), counts


def _starts(sizes: jax.Array) -> jax.Array:
    # For a GPU, JAX 0.12.2 lowers a forward `cumsum` to a scan that a CPU cannot run in the tests.
    from_here = lax.cumsum(sizes, reverse=True)
    return from_here[0] - from_here


def _inverse(places: jax.Array, blocks: int, length: int) -> jax.Array:
    """The row in each place of the blocks, or -1."""
    empty = jnp.full(blocks * length, -1, np.int32)
    return scatter("max", empty, places, positions(places)).reshape(blocks, length)


def _owners(k: Matmul, blocks: jax.Array) -> jax.Array:
    """The segment of each block, or -1 for an empty one."""
    return where(blocks[:, 0] < 0, -1, take(k.ids, blocks[:, 0]))


def _gathered(k: Matmul, ctx: Context, blocks: jax.Array) -> list[jax.Array]:
    """The blocks of `x` and `y`. Only a sum over the rows needs zeros in the empty places.

    Off a CPU they always get zeros, so that a product and its gradients share one gather.
    """
    sides = [
        take(a, blocks.ravel()).reshape(*blocks.shape, -1) for a in (k.x, k.y) if a is not None
    ]
    if ctx.on_cpu and k.matrices is not None:
        return sides
    return [where(blocks[..., None] >= 0, side, 0) for side in sides]


def _times(k: Matmul, ctx: Context, blocks: jax.Array, matrices: jax.Array) -> jax.Array:
    """A row for each place of the blocks, given a matrix for each block."""
    products = k.product(_gathered(k, ctx, blocks)[0], matrices, is_final=not ctx.on_cpu)
    return products.astype(k.dtype).reshape(blocks.size, -1)


def _added(
    k: Matmul, run: Run, ctx: Context, out: jax.Array, owners: jax.Array, products: jax.Array
) -> jax.Array:
    if ctx.deterministic:
        return out + run(total(Grouping(ids=owners, segments=k.segments), products))[0]
    return scatter("sum", out, owners, products)
