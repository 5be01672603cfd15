"""Brings each kernel call to the form that its C++ handler takes."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _kernels as kernels
from jaxops._arrays import accumulator, batch_starts, identity, wide_type
from jaxops._backends import compositions, ffi, used_rows
from jaxops._backends.cpu import choice, library
from jaxops._backends.cpu.dtypes import converted, needs_copy, readable, table_dtype
from jaxops._backends.xla import matmul
from jaxops._dispatch import Backend, Context
from jaxops._kernels import EdgeContraction, Fill, Kernel, Results

CPU = Backend("cpu", platform="cpu", unavailable_reason=library.unavailable_reason)
register = functools.partial(
    CPU.register, unsupported_reason=choice.unsupported_reason, is_faster=choice.is_not_tiny
)
_on_used_rows = used_rows.on_used_rows(needs_copy)

Types = list[jax.ShapeDtypeStruct]


def call(handler: str, k: Kernel, types: Types | None = None, **attributes: Any) -> Results:
    """Calls a handler on the flattened operands. `types` are its results', by default `k`'s."""
    types = k.results() if types is None else types
    flat_types = [ffi.flat_type(like, k.axis) for like in types]
    results = library.call(handler, flat_types, ffi.flatten(k), **attributes)
    return [result.reshape(like.shape) for result, like in zip(results, types, strict=True)]


def add_rows(table: jax.Array, directory: jax.Array, ids: jax.Array, rows: jax.Array) -> Results:
    """Adds each row into row `ids[e]` of a float32 or float64 table, in place.

    `directory` has -1 for each row of the table, and is returned so. The table is not flattened,
    since XLA would copy it for that.
    """
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (table, directory)]
    rows = rows.reshape(ffi.flat_type(rows, 0).shape)
    operands = {"table": table, "directory": directory, "ids": ids, "rows": rows}
    return library.call("add_rows", types, operands, {0: 0, 1: 1})


# XLA does the matrix products. C++ only groups the rows that share a matrix.
register(kernels.Matmul)(matmul.rule(CPU))


@register(EdgeContraction, is_faster=choice.is_faster_on_edges)
@compositions.unstacking
@_on_used_rows
def _contraction(k: EdgeContraction, ctx: Context) -> Results:
    if k.onto_table:
        results = _reduce(k, k.results(), "sum")
    elif k.output == "weights":
        results = call("dot", converted(k), [jax.ShapeDtypeStruct(k.shape, k.wide)])
    else:
        assert k.y is not None
        if k.winner_x is None or k.winner_x.dtype == k.dtype:
            k = k.replace(y=k.y.astype(k.dtype))  # rounding the table spares a pass over the rows
        results = call("broadcast", converted(k), [jax.ShapeDtypeStruct(k.shape, table_dtype(k))])
    return ffi.unflatten(k, results)


@register(kernels.Count)
def _count(k: kernels.Count, ctx: Context) -> Results:
    """The second result of a mean over rows that have no features."""
    terms = k.terms()
    return _reduce(terms, terms.results() + k.results(), "sum", mean=True, counted=True)[1:]


@register(kernels.Mean, is_faster=choice.is_faster_on_edges)
@_on_used_rows
def _mean(k: kernels.Mean, ctx: Context) -> Results:
    return ffi.unflatten(k, _reduce(k.terms(), k.results(), "sum", k.fill, mean=True, counted=True))


@register(kernels.Extremum, is_faster=choice.is_faster_on_edges)
@_on_used_rows
def _extremum(k: kernels.Extremum, ctx: Context) -> Results:
    finds_first, wide = k.with_winners and k.ties == "first", readable(k.terms().wide)
    op: _Op = "max_first" if finds_first else "max_count" if k.with_winners else "max"
    counted = finds_first or k.fill.to(wide).tobytes() != identity(k.op, wide).tobytes()
    best, *winners = _reduce(k.terms(), k.results(), op, k.fill, min=k.op == "min", counted=counted)
    return ffi.unflatten(
        k, [best, _within_entry(k, winners[0])] if finds_first else [best, *winners]
    )


@register(kernels.Product)
def _product(k: kernels.Product, ctx: Context) -> Results:
    one = Fill.of(1, k.x.dtype)
    return ffi.unflatten(k, _reduce(kernels.total(k, k.x), k.results(), "prod", one))


@register(kernels.Softmax, kernels.SoftmaxJacobian)
def _softmax(k: Kernel, ctx: Context) -> Results:
    return call("softmax", k, segments=ffi.all_segments(k))


@register(kernels.Variance, is_faster=lambda k: True)
def _variance(k: kernels.Variance, ctx: Context) -> Results:
    if k.x.dtype == np.float64:  # the one-pass loop needs a wider dtype to add in
        return compositions.rule(compositions.variance, CPU)(k, ctx)
    return call("variance", k.replace(x=k.x.astype(readable(k.x.dtype))), ddof=k.ddof, root=k.root)


@register(kernels.Cumsum, kernels.Carry, is_faster=lambda k: True)
def _cumsum(k: kernels.Cumsum | kernels.Carry, ctx: Context) -> Results:
    wide = {name: array.astype(readable(array.dtype)) for name, array in k.operands().items()}
    types = [jax.ShapeDtypeStruct(k.x.shape, wide["x"].dtype)]
    sums = library.call("cumsum", types, wide, segments=k.segments, reverse=k.reverse)
    return ffi.unflatten(k, sums)


@register(kernels.Shift, is_faster=lambda k: True)
def _shift(k: kernels.Shift, ctx: Context) -> Results:
    attributes = {"segments": ffi.all_segments(k), "count": k.count, "reverse": k.reverse}
    wide = k.replace(x=k.x.astype(readable(k.x.dtype)))
    return ffi.unflatten(k, call("shift", wide, None, **attributes))


@register(kernels.Argsort, is_faster=lambda k: True)
def _argsort(k: kernels.Argsort, ctx: Context) -> Results:
    ids = k.ids.reshape(math.prod(k.ids.shape[:-1]), k.ids.shape[-1])
    types = [jax.ShapeDtypeStruct(ids.shape, np.int32)] * 2
    return ffi.unflatten(k, library.call("argsort", types, {"ids": ids}, segments=k.segments))


@register(kernels.Rank, kernels.Top, kernels.Select, is_faster=choice.is_faster_to_order)
def _order(k: kernels.Rank | kernels.Top | kernels.Select, ctx: Context) -> Results:
    x = k.x.astype(wide_type(k.x.dtype))
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):  # the loops compare signed numbers
        signed = np.dtype(f"int{8 * x.dtype.itemsize}")
        x = x.view(signed) ^ identity("max", signed)
    if isinstance(k, kernels.Rank):
        return call("rank", k.replace(x=x), segments=ffi.all_segments(k), descending=k.descending)
    (rows,) = call("select", k.replace(x=x), count=k.count, descending=k.descending)
    return [_within_entry(k, rows)]


def _check_unsupported_reason(k: kernels.Check, ctx: Context) -> str | None:
    """A check reads one number, so a partitioned program can run it on every device."""
    return ffi.unsupported_reason(k, ctx.replace(devices=1))


@CPU.register(kernels.Check, unsupported_reason=_check_unsupported_reason)
def _check(k: kernels.Check, ctx: Context) -> Results:
    """Unlike XLA's Python callback, a handler lets JAX's persistent cache keep the program."""
    scalar, count = jax.ShapeDtypeStruct((), np.int32), k.ids.max(initial=0)
    operands = {"count": count, "token": jax.lax.create_token()}
    message = k.message(ctx.op, "{}")
    (zero,) = library.call(
        "check", [scalar], operands, limit=k.segments, message=message, logs=k.logs
    )
    return [jnp.full_like(k.ids, zero)]


def _within_entry(k: Kernel, rows: jax.Array) -> jax.Array:
    """From row numbers that run through the whole batch to those within each entry."""
    return jnp.where(rows < 0, -1, rows - batch_starts(k.ids.shape, rows.ndim)) if k.axis else rows


_Op = Literal["sum", "prod", "max", "max_count", "max_first"]


def _reduce(
    terms: EdgeContraction, types: Types, op: _Op, fill: Fill | None = None, **flags: bool
) -> Results:
    """`flags` sets `mean`, `min` and `counted` of `Work` in work.h."""
    wide, (out, *others) = readable(terms.wide), types
    dtype = readable(out.dtype) if accumulator(out.dtype) == wide else wide
    bits = 0 if fill is None else int.from_bytes(fill.to(wide).tobytes(), "little", signed=True)
    flags = {"mean": False, "min": False, "counted": False, **flags}
    types = [jax.ShapeDtypeStruct(out.shape, dtype), *others]
    return call("reduce", converted(terms), types, op=op, fill=bits, **flags)
