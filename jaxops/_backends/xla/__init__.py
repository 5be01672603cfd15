"""The XLA back end: every kernel as a composition that runs on every platform."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _kernels as kernels
from jaxops._arrays import MAX_ROWS, accumulator, expand, identity, in_range
from jaxops._backends import blocks, compositions, sparse
from jaxops._backends.target import Target
from jaxops._backends.xla.combining import accumulate
from jaxops._backends.xla.edges import Edges, gate, terms
from jaxops._backends.xla.indexing import positions, scatter, take
from jaxops._backends.xla.order import within_segments
from jaxops._backends.xla.runs import running
from jaxops._kernels import Contract, Extremum, Kernel, Results


def run(k: Kernel, target: Target) -> Results:
    def copies(_: Kernel, table: jax.Array) -> bool:
        """XLA's CPU back end converts a whole table of narrow floats before a loop reads it."""
        return target.on_cpu and accumulator(table.dtype) != table.dtype

    again = functools.partial(run, target=target)
    if target.devices == 1 and (results := sparse.run_on_used_rows(k, again, copies)):
        return results
    like = k.results()[0]
    match k:
        case Contract() if k.onto_table:
            sums = accumulate("sum", like.update(dtype=k.wide), Edges(k, target), terms)
            return [sums.astype(k.dtype)]
        case Contract(output="x"):
            return [Edges(k, target).map(like, terms)]
        case Contract():
            summed = tuple(range(len(k.shape) + 1, k.axis + 2 + len(k.features)))
            return [Edges(k, target).map(like, lambda *c: jax.lax.reduce_sum(terms(*c), summed))]
        case kernels.Count():
            edges = Edges(k.terms(), target)
            return [accumulate("sum", like, edges, lambda chunk, _: jnp.ones_like(chunk.ids))]
        case kernels.Cumsum():
            return [_cumsum(k, target)]
        case kernels.Rank() | kernels.Top() | kernels.Select():
            return [within_segments(k, target)]
        case kernels.Matmul():
            return blocks.matmul(k, run, target)
        case Extremum():
            best = _extremum(k, Edges(k.terms(), target)).astype(k.dtype)
            return (
                [best, _winners(k, Edges(k.winning_terms(best), target))]
                if k.with_winners
                else [best]
            )
        case kernels.Product():
            return [
                accumulate(
                    "prod", like, Edges(kernels.total(k.ids, k.segments, k.x), target), terms
                )
            ]
    # A softmax's narrow rows queue on a GPU's atomic operations, which is worse than a second read.
    target = target._replace(dense=isinstance(k, kernels.Softmax | kernels.SoftmaxJacobian))
    return compositions.COMPOSED[type(k)](k, functools.partial(run, target=target))


def _extremum(k: Extremum, edges: Edges) -> jax.Array:
    target, like = edges.target, k.results()[0].update(dtype=edges.whole.wide)
    # A CPU would hold a key for every value, where other platforms make them inside the scatter.
    needs_keys = target.devices > 1 or target.deterministic or (k.fills and not target.on_cpu)
    if needs_keys and jnp.issubdtype(like.dtype, jnp.floating):
        return _extremum_by_keys(k, like, edges)
    best = accumulate(k.op, like, edges, terms)
    return compositions.filled(k, best, functools.partial(run, target=target))


def _winners(k: Extremum, edges: Edges) -> jax.Array:
    like = k.results()[1]
    if k.ties == "split":
        return accumulate("sum", like, edges, lambda *chunk: gate(*chunk).astype(np.int32))

    def winners(chunk: Contract, numbers: jax.Array) -> jax.Array:
        return jnp.where(gate(chunk, numbers), expand(numbers, like.ndim + 1), MAX_ROWS)

    first = accumulate("min", like, edges, winners)
    return jnp.where(first == MAX_ROWS, -1, first)


def _extremum_by_keys(k: Extremum, like: jax.ShapeDtypeStruct, edges: Edges) -> jax.Array:
    """A max over integers that are ordered as the floats are, with NaN on top.

    It gives the same bits in any order, and keeps the NaN that a collective of floats would drop.
    No value has the lowest keys, so an untouched one marks an empty segment.
    """
    wide, integer = like.dtype, np.dtype(f"int{8 * like.dtype.itemsize}")
    lowest, highest = identity("max", integer), identity("min", integer)

    def signed(values: jax.Array) -> jax.Array:
        return values if k.op == "max" else -values

    def reorder(bits: jax.Array) -> jax.Array:
        return jnp.where(bits < 0, bits ^ highest, bits)

    def keys(chunk: Contract, numbers: jax.Array) -> jax.Array:
        values = signed(terms(chunk, numbers))
        return jnp.where(jnp.isnan(values), highest, reorder(values.view(integer)))

    best = accumulate("max", like.update(dtype=integer), edges, keys)
    # A test for equality would make XLA hold a second table of the lowest key.
    return jnp.where(best <= lowest + 1, k.fill.to(wide), signed(reorder(best).view(wide)))


def _cumsum(k: kernels.Cumsum, target: Target) -> jax.Array:
    def in_order(array: jax.Array) -> jax.Array:
        return jnp.flip(array, k.axis) if k.reverse else array

    _, order, sums = running("sum", in_order(k.ids), k.segments, in_order(k.x), target)
    sums = in_order(take(sums, scatter("max", jnp.zeros_like(order), order, positions(order))))
    return jnp.where(expand(in_range(k.ids, k.segments), sums.ndim), sums, 0)
