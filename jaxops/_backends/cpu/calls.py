"""Brings each kernel call to the form that its C++ handler takes."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import accumulator, identity, wide_type
from jaxops._backends import blocks, compositions, ffi, sparse
from jaxops._backends.cpu import library
from jaxops._backends.target import Target
from jaxops._kernels import (
    Contract,
    Count,
    Cumsum,
    Extremum,
    Fill,
    Kernel,
    Matmul,
    Mean,
    Ordering,
    Product,
    Rank,
    Results,
    Select,
    Softmax,
    SoftmaxJacobian,
    Spread,
    Top,
    total,
)

DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")
# In the order of `Op` in work.h. The last three are a max under each rule for ties.
_Op = Literal["sum", "prod", "all", "split", "first"]
# In the order of `Operands` in handlers.cc.
_OPERANDS = ("ids", "sources", "x", "y", "weights", "gate_x", "gate_weights", "gate_best")
_SLOTS = {"gate_edge": "gate_best", "shares": "weights"}

Types = list[jax.ShapeDtypeStruct]


def run(kernel: Kernel, target: Target) -> Results:
    if results := sparse.run_on_used_rows(kernel, functools.partial(run, target=target), copies):
        return results
    return blocks.matmul(kernel, run, target) if isinstance(kernel, Matmul) else _run(kernel)


def copies(k: Contract | Matmul, table: jax.Array) -> bool:
    """Whether this table has to be converted or broadcast before the loops can read it."""
    if isinstance(k, Matmul):
        return accumulator(table.dtype) != table.dtype
    converts = table is not k.gate_edge and table.dtype != table_dtype(k)
    return converts or ffi.is_shared_in_part(k, table)


def _run(kernel: Kernel) -> Results:
    results = _KERNELS[type(kernel)](kernel)
    pairs = zip(results, kernel.results(), strict=True)
    return [result.reshape(like.shape).astype(like.dtype) for result, like in pairs]


def readable(dtype: np.dtype) -> np.dtype:
    """The dtype in which the loops hold values of `dtype`."""
    return dtype if dtype.name in DTYPES else wide_type(dtype)


def table_dtype(k: Contract) -> np.dtype:
    """The one dtype in which the loops read all tables: their own, if that will do."""
    own, *others = {array.dtype for name, array in k.operands().items() if name in ffi.TABLES}
    return readable(own if not others and accumulator(own) == k.wide else k.wide)


def _contract(k: Contract) -> Results:
    if k.onto_table:
        return _reduce(k, k.results(), "sum")
    if k.output == "weights":
        return _call("dot", _converted(k), [jax.ShapeDtypeStruct(k.shape, k.wide)])
    assert k.y is not None
    if k.gate_x is None or k.gate_x.dtype == k.dtype:
        k = k.replace(y=k.y.astype(k.dtype))  # rounding the table spares a pass over the rows
    return _call("broadcast", _converted(k), [jax.ShapeDtypeStruct(k.shape, table_dtype(k))])


def _count(k: Count) -> Results:
    terms = k.terms()
    return _reduce(terms, terms.results() + k.results(), "sum", mean=True, counted=True)[1:]


def _mean(k: Mean) -> Results:
    return _reduce(k.terms(), k.results(), "sum", k.fill, mean=True, counted=True)


def _extremum(k: Extremum) -> Results:
    op, wide = k.ties if k.with_winners else "all", readable(k.terms().wide)
    counted = op == "first" or k.fill.to(wide).tobytes() != identity(k.op, wide).tobytes()
    best, *winners = _reduce(k.terms(), k.results(), op, k.fill, min=k.op == "min", counted=counted)
    return [best, _unflattened_rows(k, winners[0])] if op == "first" else [best, *winners]


def _product(k: Product) -> Results:
    return _reduce(total(k.ids, k.segments, k.x), k.results(), "prod", Fill.of(1, k.x.dtype))


def _softmax(k: Softmax | SoftmaxJacobian) -> Results:
    return _call("softmax", k, k.results(), segments=ffi.all_segments(k))


def _spread(k: Spread) -> Results:
    if k.x.dtype == np.float64:  # the loop has nothing wider in which to add
        return compositions.spread(k, _run)
    k = k.replace(x=k.x.astype(readable(k.x.dtype)))
    return _call("spread", k, k.results(), ddof=k.ddof, root=k.root)


def _cumsum(k: Cumsum) -> Results:
    k = k.replace(x=k.x.astype(readable(k.x.dtype)))
    return _call("cumsum", k, k.results(), segments=ffi.all_segments(k), reverse=k.reverse)


def _rank(k: Rank) -> Results:
    return _order("rank", k, segments=ffi.all_segments(k))


def _select(k: Top | Select) -> Results:
    return [_unflattened_rows(k, _order("select", k, count=k.count)[0])]


def _order(handler: str, k: Ordering, **attributes: int) -> Results:
    x = k.x.astype(wide_type(k.x.dtype))
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):  # the loops compare signed numbers
        signed = np.dtype(f"int{8 * x.dtype.itemsize}")
        x = x.view(signed) ^ identity("max", signed)
    arrays, types = ffi.flatten(k.replace(x=x)).values(), [ffi.flat_type(k.results()[0], k.axis)]
    return library.call(handler, types, *arrays, descending=k.descending, **attributes)


def _unflattened_rows(k: Kernel, rows: jax.Array) -> jax.Array:
    """Takes a last result that numbers the rows of the whole batch to those of each entry."""
    if not k.axis:
        return rows
    rows = rows.reshape(k.results()[-1].shape)
    return jnp.where(rows < 0, -1, rows - ffi.batch_starts(k.ids.shape, rows.ndim))


def _reduce(
    terms: Contract, types: Types, op: _Op, fill: Fill | None = None, **on: bool
) -> Results:
    """`on` sets `mean`, `min` and `counted` of `Work` in work.h."""
    wide, (out, *others) = readable(terms.wide), types
    dtype = readable(out.dtype) if accumulator(out.dtype) == wide else wide
    return _call(
        "reduce",
        _converted(terms),
        [jax.ShapeDtypeStruct(out.shape, dtype), *others],
        op=get_args(_Op).index(op),
        fill=0 if fill is None else int.from_bytes(fill.to(wide).tobytes(), "little", signed=True),
        **{"mean": False, "min": False, "counted": False, **on},
    )


def _converted(k: Contract) -> Contract:
    dtypes = dict.fromkeys(ffi.TABLES, table_dtype(k))
    dtypes |= dict.fromkeys(("weights", "gate_weights"), readable(k.wide))
    return k.replace(**{n: a.astype(dtypes[n]) for n, a in k.operands().items() if n in dtypes})


def _call(handler: str, kernel: Kernel, types: Types, **attributes: int) -> Results:
    flat = {_SLOTS.get(name, name): array for name, array in ffi.flatten(kernel).items()}
    present = sum(1 << _OPERANDS.index(name) for name in flat)
    arrays = [flat[name] for name in _OPERANDS if name in flat]
    results = [ffi.flat_type(like, kernel.axis) for like in types]
    return library.call(handler, results, *arrays, present=present, **attributes)


_KERNELS: dict[type[Kernel], Callable[[Any], Results]] = {
    Contract: _contract,
    Count: _count,
    Cumsum: _cumsum,
    Extremum: _extremum,
    Mean: _mean,
    Product: _product,
    Rank: _rank,
    Select: _select,
    Softmax: _softmax,
    SoftmaxJacobian: _softmax,
    Spread: _spread,
    Top: _select,
}
