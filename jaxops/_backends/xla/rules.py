"""The XLA rule of each kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _kernels as kernels
from jaxops._arrays import MAX_ROWS, expand, from_max_keys, identity, max_keys
from jaxops._backends import compositions, used_rows
from jaxops._backends.xla import check, matmul, order, runs
from jaxops._backends.xla.combining import accumulate
from jaxops._backends.xla.edges import Edges, terms, winner_mask
from jaxops._dispatch import Backend, Context
from jaxops._kernels import EdgeContraction, Extremum, Results

XLA = Backend("xla")
_on_used_rows = used_rows.on_used_rows(used_rows.xla_converts)

XLA.register(kernels.Check)(check.check)
XLA.register(kernels.Rank, kernels.Top, kernels.Select)(order.within_segments)
XLA.register(kernels.Cumsum, kernels.Carry, kernels.Shift)(runs.along_runs)
XLA.register(kernels.Matmul)(matmul.rule(XLA))
XLA.register(kernels.Mean)(compositions.rule(compositions.in_steps, XLA))
XLA.register(kernels.Variance)(compositions.rule(compositions.variance, XLA))


@XLA.register(kernels.Softmax, kernels.SoftmaxJacobian)
def _softmax(k: kernels.Softmax | kernels.SoftmaxJacobian, ctx: Context) -> Results:
    # Scores are narrow rows. On a GPU their atomic operations queue, which costs more than the
    # second read of a dense reduction.
    return k.in_steps(functools.partial(XLA.compute, ctx=ctx.replace(prefers_dense=True)))


@XLA.register(EdgeContraction)
@compositions.unstacking
@_on_used_rows
def _contraction(k: EdgeContraction, ctx: Context) -> Results:
    like, edges = k.results()[0], Edges(k, ctx)
    if k.onto_table:
        return [accumulate("sum", like.update(dtype=k.wide), edges, terms).astype(k.dtype)]
    if k.output == "x":
        return [edges.map(like, terms)]
    summed = tuple(range(len(k.shape), k.axis + 1 + len(k.features)))
    return [edges.map(like, lambda *chunk: jax.lax.reduce_sum(terms(*chunk), summed))]


@XLA.register(kernels.Count)
def _count(k: kernels.Count, ctx: Context) -> Results:
    edges = Edges(k.terms(), ctx)
    return [accumulate("sum", k.results()[0], edges, lambda chunk, _: jnp.ones_like(chunk.ids))]


@XLA.register(kernels.Product)
def _product(k: kernels.Product, ctx: Context) -> Results:
    return [accumulate("prod", k.results()[0], Edges(kernels.total(k, k.x), ctx), terms)]


@XLA.register(Extremum)
@_on_used_rows
def _extremum(k: Extremum, ctx: Context) -> Results:
    best = _best(k, Edges(k.terms(), ctx)).astype(k.dtype)
    return [best, _winners(k, Edges(k.winning_terms(best), ctx))] if k.with_winners else [best]


def _best(k: Extremum, edges: Edges) -> jax.Array:
    ctx, like = edges.ctx, k.results()[0].update(dtype=edges.whole.wide)
    # Keys also mark the empty segments, which saves counting. But XLA's CPU back end would store
    # them all, where other platforms compute them inside the scatter.
    needs_keys = ctx.devices > 1 or ctx.deterministic or (k.fills and not ctx.on_cpu)
    if needs_keys and jnp.issubdtype(like.dtype, jnp.floating):
        return _extremum_by_keys(k, like, edges)
    best = accumulate(k.op, like, edges, terms)
    return k.filled(best, functools.partial(XLA.compute, ctx=ctx))


def _winners(k: Extremum, edges: Edges) -> jax.Array:
    like = k.results()[1]
    if k.ties == "split":
        return accumulate("sum", like, edges, lambda *chunk: winner_mask(*chunk).astype(np.int32))

    def winners(chunk: EdgeContraction, numbers: jax.Array) -> jax.Array:
        return jnp.where(winner_mask(chunk, numbers), expand(numbers, like.ndim), MAX_ROWS)

    first = accumulate("min", like, edges, winners)
    return jnp.where(first == MAX_ROWS, -1, first)


def _extremum_by_keys(k: Extremum, like: jax.ShapeDtypeStruct, edges: Edges) -> jax.Array:
    """A max over integers that are ordered as the floats are, with NaN on top.

    It gives the same bits in any order, and keeps the NaN that a collective of floats would drop.
    No value has the lowest keys, so an untouched one marks an empty segment.
    """
    integer = np.dtype(f"int{8 * like.dtype.itemsize}")
    best = accumulate(
        "max", like.update(dtype=integer), edges, lambda *c: max_keys(k.op, terms(*c))
    )
    # With `==` and the lowest key, XLA's GPU back end (as of JAX 0.12) would share that
    # constant with the scatter's initial table, and so keep a second table.
    is_empty = best <= identity("max", integer) + 1
    return jnp.where(is_empty, k.fill.to(like.dtype), from_max_keys(k.op, best, like.dtype))


@XLA.register(kernels.Argsort)
def _argsort(k: kernels.Argsort, ctx: Context) -> Results:
    return runs.sort_by_index(k.ids, k.segments, ctx)[::-1]
