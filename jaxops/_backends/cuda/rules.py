"""Brings each kernel call to launches, with XLA for the steps that only map values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import batch_starts
from jaxops._backends import ffi, sparse
from jaxops._backends.cuda import launches
from jaxops._backends.cuda.launches import Arrays
from jaxops._backends.xla import XLA
from jaxops._dispatch import Context
from jaxops._kernels import Count, EdgeContraction, Extremum, Results

DTYPES = ("float32", "bfloat16", "float16")
_INDICES = ("ids", "sources", "winner_edge")
_SIGN = np.uint32(2**31)


def _needs_copy(k: EdgeContraction, table: jax.Array, ctx: Context) -> bool:
    converts = table is not k.winner_edge and table.dtype.name not in DTYPES
    return converts or ffi.is_shared_in_part(k, table)


@sparse.on_used_rows(_needs_copy)
def contraction(k: EdgeContraction, ctx: Context) -> Results:
    if k.onto_table:
        return ffi.unflatten(k, [_sum(k, ctx)])
    if k.output == "weights":
        heads = math.prod(k.shape[k.axis + 1 :])
        return ffi.unflatten(k, [launches.dot(_flat(k), _sizes(k), heads)])
    return XLA.compute(k, ctx)  # a broadcast is one gather, which XLA fuses into its reader


def count(k: Count, ctx: Context) -> Results:
    arrays, sizes = _flat(k.terms(), without=("x",)), _sizes(k.terms())._replace(width=1)
    return ffi.unflatten(k, [launches.reduce(arrays, sizes, "one", "sum")])


@sparse.on_used_rows(_needs_copy)
def extremum(k: Extremum, ctx: Context) -> Results:
    return ffi.unflatten(k, _extremum(k))


def _sum(k: EdgeContraction, ctx: Context) -> jax.Array:
    """Sorts the indices for `deterministic`, since each sorted row then gets one atomic add."""
    arrays, onto = _flat(k), "sources" if k.output == "x" else "ids"
    is_sorted = onto == "ids" and k.order == "sorted" and k.shape[: k.axis] == k.ids.shape[:-1]
    if ctx.deterministic and not is_sorted:
        arrays, is_sorted = _sorted(arrays, onto), True
    options = {"onto_sources": onto == "sources", "may_have_hubs": not is_sorted}
    return launches.reduce(arrays, _sizes(k), "product", "sum", **options)


def _sorted(arrays: Arrays, by: str) -> Arrays:
    """Sorts the indices. The rows and weights stay where they are, and are read by number."""
    numbers = jnp.arange(arrays[by].size, dtype=np.int32)
    # Every version of XLA has a radix sort for pairs with unsigned keys.
    index, numbers = lax.sort((arrays[by].view(np.uint32), numbers), num_keys=1, is_stable=True)
    others: Arrays = {
        name: arrays[name].at[numbers].get(mode="clip", wrap_negative_indices=False)
        for name in ("ids", "sources")
        if name in arrays and name != by
    }
    return {**arrays, **others, by: index.view(np.int32), "numbers": numbers}


def _extremum(k: Extremum) -> Results:
    sizes, shape = _sizes(k.terms()), k.results()[0].shape
    keys = launches.reduce(_flat(k.terms()), sizes, "key", "max", negated=k.op == "min")
    bits = jnp.where(keys >= _SIGN, keys ^ _SIGN, ~keys)  # undoes `key_of` in terms.cuh
    values = (bits ^ _SIGN if k.op == "min" else bits).view(np.float32)
    best = jnp.where(keys == 0, k.fill.to(np.float32), values).astype(k.dtype).reshape(shape)
    if not k.with_winners:
        return [best]

    masked = _flat(k.winning_terms(best), without=("x", "weights"))
    if k.ties == "split":
        return [best, launches.reduce(masked, sizes, "one", "sum")]
    first = (~launches.reduce(masked, sizes, "number", "max")).view(np.int32).reshape(shape)
    return [best, jnp.where(first < 0, -1, first - batch_starts(k.ids.shape, first.ndim))]


def _flat(k: EdgeContraction, without: tuple[str, ...] = ()) -> Arrays:
    return {
        name: array if name in _INDICES or array.dtype.name in DTYPES else array.astype(np.float32)
        for name, array in ffi.flatten(k).items()
        if name not in without
    }


def _sizes(k: EdgeContraction) -> launches.Sizes:
    nodes = k.ids.size if k.sources is None else math.prod(k.table_rows("sources"))
    return launches.Sizes(nodes, math.prod(k.table_rows("ids")), math.prod(k.features))
