"""`Matmul` as dense products, on blocks of rows that each lie in one segment.

A loop gathers a few blocks, multiplies them and puts their results in place. So its work grows with
the rows plus the segments, and it holds no copy of the rows.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import flat_index, in_range, is_symbolic, where
from jaxops._backends import compositions, sparse
from jaxops._backends.indexing import loop_carry_dtype, positions, scatter, take
from jaxops._backends.xla import tuning
from jaxops._dispatch import Backend, Context
from jaxops._dispatch.registry import Rule
from jaxops._kernels import Count, Cumsum, Grouping, Matmul, Results, Run, total


def rule(backend: Backend) -> Rule:
    """The rule of a back end, which computes the simpler kernels that this is made of."""

    @sparse.on_used_rows(sparse.xla_converts)
    def unbatched(k: Matmul, ctx: Context) -> Results:
        run = functools.partial(backend.compute, ctx=ctx)
        if _is_small(k):
            return compositions.matmul(k, run)
        return [_in_blocks(k, run, ctx).astype(k.dtype)]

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


def _in_blocks(k: Matmul, run: Run, ctx: Context) -> jax.Array:
    rows, (length, group) = k.ids.size, _sizes(k, ctx)
    # Each segment that has rows may leave its last block nearly empty.
    blocks = (rows + jax.core.min_dim(k.segments, rows) * (length - 1)) // length
    group = group if is_symbolic(blocks) else min(group, blocks)
    steps = -(-blocks // group)
    order, used = _order(k, run, length, steps * group)

    def step(number: jax.Array, out: jax.Array) -> jax.Array:
        index = lax.dynamic_slice_in_dim(order, number * group * length, group * length)
        owners = where(index[::length] < 0, -1, take(k.ids, index[::length]))
        sides = [take(a, index).reshape(group, length, -1) for a in (k.x, k.y) if a is not None]
        if k.matrices is not None:
            products = k.product(sides[0], take(k.matrices, owners)).astype(k.dtype)
            products = products.reshape(index.size, -1).view(out.dtype)
            return out.at[index].set(products, mode="drop", wrap_negative_indices=False)
        is_filled = (index >= 0).reshape(group, length, 1)
        products = k.product(*(where(is_filled, side, 0) for side in sides))
        if ctx.deterministic:
            return out + run(total(Grouping(ids=owners, segments=k.segments), products))[0]
        if is_symbolic(blocks) or blocks > tuning.LONGEST_BLOCK:
            # A hub has so many blocks that adding them in turn would drift. So those of a step,
            # which are neighbours, are first added into the place of the last.
            is_last = (owners != jnp.roll(owners, -1)) | (positions(owners) == group - 1)
            last = lax.cummin(where(is_last, positions(owners), group), reverse=True)
            (products,) = run(total(Grouping(ids=last, segments=group), products))
            owners = where(is_last, owners, -1)
        return scatter("sum", out, owners, products)

    if k.matrices is None:
        out = jnp.zeros(k.shape, k.wide)
    else:
        out = jnp.zeros((rows, k.shape[1]), loop_carry_dtype(k.dtype))
    # A trip count that depends on the ids needs a host sync on a GPU.
    out = lax.fori_loop(0, -(-used // group) if ctx.on_cpu else steps, step, out)
    return out if k.matrices is None else out.view(k.dtype)


def _sizes(k: Matmul, ctx: Context) -> tuple[int, int]:
    """How many rows make a block, and how many blocks a step."""
    rows, (inner, outer) = k.ids.size, k.sides
    if is_symbolic(rows, k.segments, inner, outer):
        return tuning.SYMBOLIC_BLOCK, tuning.SYMBOLIC_CHUNKS
    budget = tuning.CPU_CHUNK if ctx.on_cpu else tuning.ACCELERATOR_CHUNK
    # Long blocks gather fewer matrices, and short ones multiply fewer padding rows.
    mean = max(rows // k.segments, 1)
    length = min(mean, 16 * math.isqrt(mean), tuning.LONGEST_PRODUCT)
    length = 1 << length.bit_length() - 1
    group = max(budget // (length * (inner + outer) + inner * outer), 1)
    # A deterministic sum makes a whole table in every step, so its steps must be long.
    return length, max(group, k.segments // 4 * (ctx.deterministic and k.matrices is None))


def _order(k: Matmul, run: Run, length: int, blocks: int) -> tuple[jax.Array, jax.Array]:
    """The row in each place of the blocks, or -1, and how many leading blocks hold any."""
    numbers, real = positions(k.ids), in_range(k.ids, k.segments)
    (seen,) = run(Cumsum.on(k, x=jnp.ones_like(k.ids)))
    (counts,) = run(Count.on(k))
    owned = -(-counts // length)
    ends = jnp.cumsum(owned)
    places = where(real, take(ends - owned, k.ids) * length + seen - 1, -1)
    return scatter("max", jnp.full(blocks * length, -1, np.int32), places, numbers), ends[-1]
