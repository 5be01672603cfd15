"""The kernel calls that the ops' bodies share. Rows lie along axis 0, and ids are flat int32."""

import jax
import jax.numpy as jnp

from jaxops import _kernels as kernels
from jaxops._arrays import is_symbolic, over_features, where
from jaxops._common import vjp
from jaxops._dispatch import Context
from jaxops._kernels import Grouping


def count(ctx: Context, groups: Grouping) -> jax.Array:
    return ctx.run(kernels.Count.on(groups))[0]


def total(ctx: Context, x: jax.Array, groups: Grouping) -> jax.Array:
    return vjp.reduce(ctx, kernels.total(groups, x))


def mean(ctx: Context, x: jax.Array, groups: Grouping) -> jax.Array:
    fill = kernels.Fill.of(0, x.dtype)
    return vjp.reduce(ctx, kernels.Mean.on(groups, x=x, dtype=x.dtype, fill=fill))


def peak(ctx: Context, x: jax.Array, groups: Grouping) -> jax.Array:
    """Each segment's max, with no gradient."""
    return ctx.run(kernels.extreme("max", groups, jax.lax.stop_gradient(x)))[0]


def positions(ctx: Context, groups: Grouping) -> jax.Array:
    """Each row's number within its segment, and -1 for padding. See `is_spoiled`."""
    (counts,) = ctx.run(kernels.Cumsum.on(groups, x=jnp.ones_like(groups.ids)))
    return where(counts < 0, counts, counts - 1) if groups.order == "sorted" else counts - 1


def is_spoiled(positions: jax.Array) -> jax.Array:
    """Which rows a running sum could not place, since ids that were sorted are out of order."""
    return positions < -1


def broadcast(ctx: Context, table: jax.Array, groups: Grouping) -> jax.Array:
    return ctx.run(kernels.broadcast(groups, table))[0]


def fused_broadcast(ctx: Context, table: jax.Array, groups: Grouping) -> jax.Array:
    """`broadcast` for a result that is read once, so that XLA can fuse it into its reader."""
    return ctx.run(kernels.broadcast(groups, table, fusion="wanted"))[0]


def take_rows(ctx: Context, x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]` for a vector of rows, and 0 for one out of range."""
    return fused_broadcast(ctx, x, Grouping(ids=index, segments=x.shape[0]))


def take_entries(ctx: Context, x: jax.Array, index: jax.Array) -> jax.Array:
    """`take_rows` for each feature on its own, from an index of `(segments, *features, count)`."""

    def of_column(column: jax.Array, index: jax.Array) -> jax.Array:
        return take_rows(ctx, column, index.reshape(index.size)).reshape(index.shape)

    return over_features(of_column, x.ndim - 1)(x, index)


def enforce(ctx: Context, check: kernels.Check) -> jax.Array:
    """Runs a check of one count, and returns its zero.

    Add the zero to something that the results depend on, or the check is removed as dead code.
    """
    if not is_symbolic(check.segments) and check.segments == 0:  # no result has room for the zero
        raise check.impossible(ctx.op, "a program with an empty result")
    # The devices of a `shard_map` cannot agree to fail together: that takes a collective, which
    # would hang wherever only some of them reach the check.
    mesh = jax.sharding.get_abstract_mesh()
    may_fail_alone = any(mesh.shape[name] > 1 for name in mesh.manual_axes)
    if ctx.implementation == "native":  # which must not fail where only XLA can check
        ctx = ctx.replace(implementation=None)
    return ctx.run(check.replace(ids=check.ids[None], logs=may_fail_alone))[0][0]
