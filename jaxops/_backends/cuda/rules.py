"""Brings each kernel call to launches, with XLA for the steps that only map values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import batch_starts, divide_by_count, spoil, where
from jaxops._backends import compositions, ffi, used_rows
from jaxops._backends.cuda import launches
from jaxops._backends.cuda.launches import Edges
from jaxops._backends.cuda.variants import Term
from jaxops._backends.xla import XLA
from jaxops._dispatch import Context
from jaxops._dispatch.registry import BACKENDS, Rule
from jaxops._kernels import (
    Count,
    EdgeContraction,
    Extremum,
    Fill,
    Kernel,
    Mean,
    Results,
    Softmax,
    SoftmaxJacobian,
    Variance,
    total,
)

DTYPES = ("float32", "bfloat16", "float16")
_INDICES = ("ids", "sources", "winner_edge")
_SIGN = np.uint32(2**31)


def _needs_copy(k: EdgeContraction, table: jax.Array, ctx: Context) -> bool:
    converts = table is not k.winner_edge and table.dtype.name not in DTYPES
    return converts or ffi.is_shared_in_part(k, table)


def _checking_order(rule: Rule) -> Rule:
    """A direct store loses rows that are out of order, so spoil its results if there are any."""

    def checked(k: Kernel, ctx: Context) -> Results:
        results = rule(k, ctx)
        if k.order != "sorted" or getattr(k, "output", "y") != "y":
            return results
        real, keys = k.real(), where(k.real(), k.ids, -1)
        is_wrong = (real & (keys < lax.cummax(keys, k.axis))).any()
        return [spoil(result, is_wrong) for result in results]

    return checked


@_checking_order
@used_rows.on_used_rows(_needs_copy)
def contraction(k: EdgeContraction, ctx: Context) -> Results:
    if k.output == "weights":
        return ffi.unflatten(k, [launches.dot(_edges(k), math.prod(k.shape[k.axis + 1 :]))])
    if not k.onto_table:
        return XLA.compute(k, ctx)  # a broadcast is one gather, which XLA fuses into its reader
    if (edges := _for_sums(k, ctx)).is_sorted:
        return ffi.unflatten(k, _stored(edges, "product", k.dtype, Fill.of(0, k.dtype))[:1])
    return ffi.unflatten(k, launches.accumulate(edges, "product"))


def count(k: Count, ctx: Context) -> Results:
    edges = _edges(k.terms(), without=("x",))._replace(width=1)
    return ffi.unflatten(k, launches.accumulate(edges, "one"))


@_checking_order
@used_rows.on_used_rows(_needs_copy)
def mean(k: Mean, ctx: Context) -> Results:
    if (edges := _for_sums(k.terms(), ctx)).is_empty:  # rows with no features still have a count
        return _in_steps(k, ctx)
    if edges.is_sorted:
        means, counts = _stored(edges, "product", k.dtype, k.fill, mean=True)
    else:
        sums, counts = launches.accumulate(edges, "product", counts=True)
        means = divide_by_count(sums, counts)
        if not k.fill.equals(0):
            means = where(counts[:, None] > 0, means, k.fill.to(np.float32))
    return ffi.unflatten(k, [means, counts][: len(k.results())])


@_checking_order
@used_rows.on_used_rows(_needs_copy)
def extremum(k: Extremum, ctx: Context) -> Results:
    edges, shape = _edges(k.terms())._replace(negated=k.op == "min"), k.results()[0].shape
    if edges.is_sorted:
        best, _ = _stored(edges, "key", k.dtype, k.fill)
    else:
        keys = launches.accumulate(edges, "key")[0]
        bits = jnp.where(keys >= _SIGN, keys ^ _SIGN, ~keys)  # as `value_of` in terms.cuh
        values = (bits ^ _SIGN if k.op == "min" else bits).view(np.float32)
        # No key is 1. For `keys == 0`, XLA would compare with the table's initial zeros, and so
        # have to keep a copy of them.
        best = jnp.where(keys <= 1, k.fill.to(np.float32), values)
    best = best.astype(k.dtype).reshape(shape)
    if not k.with_winners:
        return [best]

    masked = _edges(k.winning_terms(best), without=("x", "weights"))
    if k.ties == "split":
        return ffi.unflatten(k, [best, launches.accumulate(masked, "one")[0]])
    first = (~launches.accumulate(masked, "number")[0]).view(np.int32).reshape(shape)
    return [best, jnp.where(first < 0, -1, first - batch_starts(k.ids.shape, first.ndim))]


@_checking_order
def softmax(k: Softmax | SoftmaxJacobian, ctx: Context) -> Results:
    if not (edges := _edges(total(k, k.x))).is_sorted:
        return _in_steps(k, ctx)
    term: Term = "exponential" if isinstance(k, Softmax) else "share"
    return ffi.unflatten(k, [launches.softmax(edges._replace(arrays=ffi.flatten(k)), term)])


def variance(k: Variance, ctx: Context) -> Results:
    """One pass in float64: (sum(d^2) - sum(d)^2 / rows) / (rows - ddof), for d = x - pivot.

    The pivot is the segment's first row, so a common offset costs no digits, and equal rows
    deviate by exactly 0.
    """
    if (edges := _edges(terms := total(k, k.x))).is_empty:
        return compositions.rule(compositions.variance, BACKENDS["cuda"])(k, ctx)
    numbering = edges._replace(arrays={"ids": edges.arrays["ids"]}, width=1)
    firsts = launches.accumulate(numbering, "number")[0][:, 0]
    edges = _for_sums(terms, ctx)
    edges = edges._replace(arrays=edges.arrays | {"firsts": firsts})
    with jax.enable_x64(True):
        sums, squares, counts = launches.accumulate(edges, "deviation", counts=True)
        rows = counts[:, None].astype(np.float64)
        offset = sums / rows.clip(1)
        result = where(rows > k.ddof, (squares - sums * offset).clip(0) / (rows - k.ddof), 0)
        pivot = edges.arrays["x"].at[~firsts].get(mode="fill", fill_value=0).astype(np.float64)
        # `astype` alone would not round here, since XLA drops a conversion that is undone.
        centre = lax.reduce_precision(pivot + offset, exponent_bits=8, mantissa_bits=23)
        results = [jnp.sqrt(result) if k.root else result, centre, pivot - centre + offset, counts]
        return ffi.unflatten(k, results[: len(k.results())])


def _in_steps(k: Mean | Softmax | SoftmaxJacobian, ctx: Context) -> Results:
    return k.in_steps(lambda step: BACKENDS["cuda"].compute(step, ctx))


def _stored(edges: Edges, term: Term, dtype: np.dtype, fill: Fill, mean: bool = False) -> Results:
    dtype = dtype if dtype.name in DTYPES else np.dtype(np.float32)
    stored = launches.store(edges, term, dtype, fill.to(np.float32), mean)
    return stored["result"], stored["counts"]


def _for_sums(k: EdgeContraction, ctx: Context) -> Edges:
    """Sorts the indices for `deterministic`. Rows and weights stay put, and are read by number."""
    edges = _edges(k)
    if edges.is_sorted or edges.is_empty or not ctx.deterministic:
        return edges
    arrays, by = edges.arrays, "sources" if edges.onto_sources else "ids"
    numbers = jnp.arange(edges.size, dtype=np.int32)
    # Every version of XLA has a radix sort for pairs with unsigned keys.
    index, numbers = lax.sort((arrays[by].view(np.uint32), numbers), num_keys=1, is_stable=True)
    others: dict[str, jax.Array] = {
        name: arrays[name].at[numbers].get(mode="clip", wrap_negative_indices=False)
        for name in ("ids", "sources")
        if name in arrays and name != by
    }
    arrays = {**arrays, **others, by: index.view(np.int32), "numbers": numbers}
    return edges._replace(arrays=arrays, is_sorted=True)


def _edges(k: EdgeContraction, without: tuple[str, ...] = ()) -> Edges:
    arrays = {
        name: array if name in _INDICES or array.dtype.name in DTYPES else array.astype(np.float32)
        for name, array in ffi.flatten(k).items()
        if name not in without
    }
    nodes = k.ids.size if k.sources is None else math.prod(k.table_rows("sources"))
    segments, width = math.prod(k.table_rows("ids")), math.prod(k.features)
    edges = Edges(arrays, nodes, segments, width, onto_sources=k.output == "x")
    # Where a `vmap` batch adds into one result, each entry brings its own run to the same row.
    is_sorted = k.in_order and k.output == "y" and k.shape[: k.axis] == k.ids.shape[:-1]
    return edges._replace(is_sorted=is_sorted and not edges.is_empty)
