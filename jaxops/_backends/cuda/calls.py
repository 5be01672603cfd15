"""Brings each kernel call to launches, with XLA for the steps that only map values."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._backends import compositions, ffi, sparse, xla
from jaxops._backends.cuda import launches
from jaxops._backends.cuda.launches import Arrays
from jaxops._backends.target import Target
from jaxops._kernels import Contract, Count, Extremum, Kernel, Results

DTYPES = ("float32", "bfloat16", "float16")
_INDICES = ("ids", "sources", "gate_edge")
_SIGN = np.uint32(2**31)


def run(kernel: Kernel, target: Target) -> Results:
    if results := sparse.run_on_used_rows(kernel, functools.partial(run, target=target), _copies):
        return results
    pairs = zip(_compute(kernel, target), kernel.results(), strict=True)
    return [result.reshape(like.shape).astype(like.dtype) for result, like in pairs]


def _copies(k: Contract, table: jax.Array) -> bool:
    converts = table is not k.gate_edge and table.dtype.name not in DTYPES
    return converts or ffi.is_shared_in_part(k, table)


def _compute(kernel: Kernel, target: Target) -> Results:
    match kernel:
        case Contract() if kernel.onto_table:
            return [_sum(kernel, target)]
        case Contract(output="weights"):
            heads = math.prod(kernel.shape[kernel.axis + 1 :])
            return [launches.dot(_flat(kernel), _sizes(kernel), heads)]
        case Contract():
            return xla.run(kernel, target)  # a broadcast is one gather, fused into its reader
        case Count():
            terms = kernel.terms()
            arrays = _flat(terms, without=("x",))
            return [launches.reduce(arrays, _sizes(terms)._replace(width=1), "one", "sum")]
        case Extremum():
            return _extremum(kernel)
    return compositions.COMPOSED[type(kernel)](kernel, functools.partial(run, target=target))


def _sum(k: Contract, target: Target) -> jax.Array:
    """Only sums of floats depend on the order of atomic operations."""
    arrays, onto = _flat(k), "sources" if k.output == "x" else "ids"
    # The launches are right in any order, so even a false promise could only cost repeatability.
    is_sorted = onto == "ids" and target.surely_in_order and k.shape[: k.axis] == k.ids.shape[:-1]
    if target.deterministic and not is_sorted:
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

    gated = _flat(k.winning_terms(best), without=("x", "weights"))
    if k.ties == "split":
        return [best, launches.reduce(gated, sizes, "one", "sum")]
    first = (~launches.reduce(gated, sizes, "number", "max")).view(np.int32).reshape(shape)
    return [best, jnp.where(first < 0, -1, first - ffi.batch_starts(k.ids.shape, first.ndim))]


def _flat(k: Contract, without: tuple[str, ...] = ()) -> Arrays:
    return {
        name: array if name in _INDICES or array.dtype.name in DTYPES else array.astype(np.float32)
        for name, array in ffi.flatten(k).items()
        if name not in without
    }


def _sizes(k: Contract) -> launches.Sizes:
    nodes = k.ids.size if k.sources is None else math.prod(k.table_rows("sources"))
    return launches.Sizes(nodes, math.prod(k.table_rows("ids")), math.prod(k.features))
