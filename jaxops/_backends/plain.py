"""The kernels as stock JAX operations in their plainest form, for tools that read a jaxpr.

Every index is moved into range first and padding is masked, so nothing relies on how a gather or
a scatter treats an index outside its table. `vmap` maps the operations, so there are no batch axes.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxops._arrays import (
    MAX_ROWS,
    Combiner,
    expand,
    identity,
    in_range,
    is_symbolic,
    keeping_64_bits,
    over_features,
    where,
)
from jaxops._autodiff import perturbed
from jaxops._backends import compositions
from jaxops._dispatch import Backend, Context, Rule
from jaxops._kernels import (
    Argsort,
    Carry,
    Check,
    Count,
    Cumsum,
    EdgeContraction,
    Extremum,
    Kernel,
    Matmul,
    Mean,
    Product,
    Rank,
    Results,
    Select,
    Shift,
    Softmax,
    SoftmaxJacobian,
    SortKernel,
    Top,
    Variance,
    compose,
)

PLAIN = Backend("plain")


def _with_derivative(rule: Rule) -> Rule:
    """Gives a rule its kernel's derivative. JAX differentiates the linear kernels' rules itself."""
    function = jax.custom_jvp(rule, nondiff_argnums=(1,))

    @functools.partial(function.defjvp, symbolic_zeros=True)
    def jvp(ctx: Context, primals: tuple[Kernel], tangents: tuple[Kernel]) -> Any:
        (kernel,), moving = primals, perturbed(tangents[0].operands())
        with keeping_64_bits(kernel.results()):
            results, moved = kernel.differentiate(ctx.run, moving)
        zeros = (SymbolicZero(jax.typeof(r).to_tangent_aval()) for r in results)
        return list(results), [moved.get(i, zero) for i, zero in enumerate(zeros)]

    return function


PLAIN.register(Matmul)(compositions.rule(compositions.matmul, PLAIN))
PLAIN.register(Mean, SoftmaxJacobian)(compositions.rule(compositions.in_steps, PLAIN))
PLAIN.register(Softmax)(_with_derivative(compositions.rule(compositions.in_steps, PLAIN)))
PLAIN.register(Variance)(_with_derivative(compositions.rule(compositions.variance, PLAIN)))


@PLAIN.register(Check)
def _check(k: Check, ctx: Context) -> Results:
    raise k.impossible(ctx.op, "a program traced inside plain_jax()")


@PLAIN.register(EdgeContraction)
def _contraction(k: EdgeContraction, ctx: Context) -> Results:
    # Each factor is masked, and not just their product, so that no transpose lets a NaN through.
    takes_part = _takes_part(k)
    factors = (where(takes_part, f, 0) for f in _factors(k, k.x, k.y, k.weights))
    terms = functools.reduce(operator.mul, factors)
    if k.onto_table:
        index = k.ids if k.output == "y" else k.sources
        terms = _combine("sum", terms, index, k.shape[0])
    elif k.output == "weights":
        terms = terms.sum(range(len(k.shape), terms.ndim), terms.dtype)
    return [terms.astype(k.dtype)]


@PLAIN.register(Count)
def _count(k: Count, ctx: Context) -> Results:
    return [_combine("sum", k.terms().real().astype(np.int32), k.ids, k.segments)]


@PLAIN.register(Extremum)
@_with_derivative
def _extremum(k: Extremum, ctx: Context) -> Results:
    terms = k.terms()
    values = functools.reduce(operator.mul, _factors(terms, k.x, None, k.weights))
    values = where(_takes_part(terms), values, identity(k.op, terms.wide))
    best = _combine(k.op, values, k.ids, k.segments)
    if jnp.issubdtype(best.dtype, jnp.floating):
        # onnxruntime, and XLA's collectives, may skip a NaN in a max.
        nans = _combine("sum", where(values != values, values, 0), k.ids, k.segments)
        best = where(nans != nans, nans, best)
    best = k.filled(best, ctx.run)
    if not k.with_winners:
        return [best.astype(k.dtype)]

    wins = _takes_part(k.winning_terms(best))
    if k.ties == "split":
        return [best.astype(k.dtype), _combine("sum", wins.astype(np.int32), k.ids, k.segments)]
    numbers = where(wins, expand(_positions(k.ids), wins.ndim), MAX_ROWS)
    first = _combine("min", numbers, k.ids, k.segments)
    return [best.astype(k.dtype), where(first == MAX_ROWS, -1, first)]


@PLAIN.register(Product)
@_with_derivative
def _product(k: Product, ctx: Context) -> Results:
    real = k.real(k.x.ndim)
    return [_combine("prod", where(real, k.x, 1), k.ids, k.segments)]


@PLAIN.register(Argsort)
def _argsort(k: Argsort, ctx: Context) -> Results:
    ids = where(k.real(), k.ids, jnp.asarray(k.segments, np.int32))
    order = jnp.argsort(ids).astype(np.int32)
    return [order, _read(ids, order)]


@PLAIN.register(Cumsum, Carry, Shift)
def _along_runs(k: Cumsum | Carry | Shift, ctx: Context) -> Results:
    """Scans the rows in order of id, in steps that double the reach, and puts them back."""
    real, step, place = k.real(k.x.ndim), -1 if k.reverse else 1, _positions(k.ids)
    if k.order == "proved":  # padding, which may stand within a run, only has to go to the end
        counted = jnp.cumsum(k.real().astype(np.int32), dtype=np.int32)
        places = where(k.real(), counted - 1, counted.max(initial=0) + place - counted)
        order = _combine("sum", place, places, place.size)
    else:
        order = jnp.argsort(k.ids).astype(np.int32)
    ids, sums = _read(k.ids, order), _read(where(real, k.x, 0), order)

    def earlier(rows: jax.Array, reach: int) -> jax.Array:
        """The row that far back in the same segment, or 0."""
        other = place - step * reach
        joined = in_range(other, ids.size) & (_read(ids, other) == ids)
        return where(expand(joined, rows.ndim), _read(rows, other), 0)

    if isinstance(k, Shift):
        sources = _combine("sum", earlier(order + 1, k.count), order, ids.size) - 1
        return [where(real & expand(sources >= 0, real.ndim), _read(k.x, sources), 0)]
    reaches = [2**n for n in range((MAX_ROWS if is_symbolic(ids.size) else ids.size).bit_length())]
    if isinstance(k, Cumsum):
        for reach in reaches:
            sums += earlier(sums, reach)
    else:
        decays = _read(where(k.real(k.weights.ndim), k.weights, 0), order)
        for reach in reaches:
            sums, decays = compose((earlier(sums, reach), earlier(decays, reach)), (sums, decays))
        sums = earlier(sums, 1)
    return [where(real, _combine("sum", sums, order, ids.size), 0)]


@PLAIN.register(Rank)
def _rank(k: Rank, ctx: Context) -> Results:
    starts = _starts(k)[0]

    def ranks(order: jax.Array) -> jax.Array:
        places = jnp.argsort(order).astype(np.int32)
        return where(k.real(), places - _read(starts, k.ids), -1)

    return [_for_each_feature(k, ranks)]


@PLAIN.register(Top, Select)
def _select(k: Top | Select, ctx: Context) -> Results:
    starts, counts = (table[:, None] for table in _starts(k))
    places = k.places if isinstance(k, Select) else jnp.arange(k.count, dtype=np.int32)[None]
    exists = (places >= 0) & (places < counts)
    return [_for_each_feature(k, lambda order: where(exists, _read(order, starts + places), -1))]


def _starts(k: SortKernel) -> tuple[jax.Array, jax.Array]:
    """Where each segment starts among the sorted rows, and how many rows it has."""
    counts = _combine("sum", k.real().astype(np.int32), k.ids, k.segments)
    return jnp.cumsum(counts, dtype=np.int32) - counts, counts


def _for_each_feature(k: SortKernel, answer: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Hands `answer` the rows in order of segment and value, from one stable sort for each key."""
    owners = where(k.real(), k.ids, MAX_ROWS)

    def of_column(x: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.floating):
            keys = [where(x == x, -x if k.descending else x, 0), (x == x).astype(np.int32)]
        else:
            keys = [~x if k.descending else x]
        order = _positions(k.ids)
        for key in (*keys, owners):
            order = _read(order, jnp.argsort(_read(key, order)).astype(np.int32))
        return answer(order)

    return over_features(of_column, k.x.ndim - 1)(k.x)


def _factors(
    k: EdgeContraction, x: jax.Array | None, y: jax.Array | None, weights: jax.Array | None
) -> list[jax.Array]:
    """A row per edge of each that is present. Converting first keeps a transposed sum wide."""
    pairs = ((x, k.sources), (y, k.ids), (weights, None))
    rows = (_read(array.astype(k.wide), index) for array, index in pairs if array is not None)
    return [expand(array, 1 + len(k.features)) for array in rows]


def _takes_part(k: EdgeContraction) -> jax.Array:
    real = expand(k.real(), 1 + len(k.features))
    if k.winner_edge is not None:
        return real & (_read(k.winner_edge, k.ids) == expand(_positions(k.ids), real.ndim))
    if k.winner_value is None:
        return real
    key = functools.reduce(operator.mul, _factors(k, k.winner_x, None, k.winner_weights))
    return real & ((key == _read(k.winner_value, k.ids).astype(key.dtype)) | (key != key))


def _positions(ids: jax.Array) -> jax.Array:
    return jnp.arange(ids.size, dtype=np.int32)


def _read(table: jax.Array, index: jax.Array | None) -> jax.Array:
    if index is None:
        return table
    if table.size == 0:
        return jnp.zeros(index.shape + table.shape[1:], table.dtype)
    if table.shape[0] == 1:
        return jnp.broadcast_to(table[0], index.shape + table.shape[1:])
    return jnp.asarray(table)[where(in_range(index, table.shape[0]), index, 0)]


def _combine(op: Combiner, rows: jax.Array, index: jax.Array | None, size: int) -> jax.Array:
    """Rows whose index is out of range must hold the identity."""
    assert index is not None
    if rows.dtype == np.bool_:  # which onnxruntime cannot scatter
        return _combine(op, rows.astype(np.int32), index, size) > 0
    table = jax.lax.full((size, *rows.shape[1:]), identity(op, rows.dtype), rows.dtype)
    if size == 0 or rows.size == 0:
        return table
    if size == 1:  # a row of a rectangle, which converters prefer to a scatter
        return getattr(rows, op)(0, keepdims=True).astype(rows.dtype)
    slots = table.at[where(in_range(index, size), index, 0)]
    return getattr(slots, {"sum": "add", "prod": "multiply"}.get(op, op))(rows)
