"""A `Loop` as a JAX primitive, whose derivatives and batches are loops again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._arrays import keeping_64_bits
from jaxops._chunks import lowering
from jaxops._chunks.loop import Loop
from jaxops._kernels import Results


def bind(loop: Loop, *operands: jax.Array) -> Results:
    return _loop_p.bind(*operands, loop=loop)


def inexact(arrays: Sequence[Any]) -> list[int]:
    """Where the arrays or types stand that have derivatives."""
    return [i for i, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.inexact)]


def _run_eagerly(*operands: jax.Array, loop: Loop) -> Results:
    with jax.disable_jit(False), keeping_64_bits(list(map(jax.typeof, operands))):
        return jax.jit(functools.partial(bind, loop))(*operands)


def _result_types(sources: Any, *_: Any, loop: Loop) -> tuple[list[Any], frozenset[Any]]:
    """Inside `shard_map`, results vary as the indices do, less any axes that are summed over."""
    function, types, kind = loop.function, [], sources.manual_axis_type
    scalar = sources.update(shape=(), sharding=sources.sharding.update(spec=jax.P()))
    for port, shape in zip(function.outputs, loop.shapes, strict=True):
        own = kind.update(varying=kind.varying - function.summed_axes(port))
        types.append(scalar.update(shape, port.like.dtype, weak_type=False, manual_axis_type=own))
    return types, function.effects


def _jvp(primals: Results, tangents: Sequence[Any], *, loop: Loop) -> tuple[Results, list[Any]]:
    results = bind(loop, *primals)
    out: list[Any] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    inputs = [i for i in inexact(primals[2:]) if not isinstance(tangents[2 + i], ad.Zero)]
    if inputs and (outputs := inexact(results)):
        function = loop.function.derivative("jvp", inputs, outputs)
        linear = loop._replace(function=function, shapes=tuple(loop.shapes[i] for i in outputs))
        moved = bind(linear, *primals, *(tangents[2 + i] for i in inputs))
        for i, tangent in zip(outputs, moved, strict=True):
            out[i] = tangent
    return results, out


def _transpose(cotangents: Sequence[Any], *operands: Any, loop: Loop) -> list[jax.Array | None]:
    sources, targets, *arrays = operands
    inputs = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    outputs = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    out: list[jax.Array | None] = [None] * len(operands)
    if outputs:
        function = loop.function.transposed(inputs, outputs)
        shapes = tuple(arrays[i].aval.shape for i in inputs)
        known = arrays[: len(function.inputs) - len(outputs)]
        known = [ad.zeros_like_aval(a.aval) if i in inputs else a for i, a in enumerate(known)]
        given = (sources, targets, *known, *(cotangents[i] for i in outputs))
        moved = bind(loop._replace(function=function, shapes=shapes), *given)
        for i, cotangent in zip(inputs, moved, strict=True):
            out[2 + i] = cotangent
    return out


def _batch(axis: Any, operands: Results, dims: Sequence[int | None], *, loop: Loop) -> Any:
    if all(dim is None for dim in dims):
        return bind(loop, *operands), [None] * len(loop.shapes)
    moved = (batching.bdim_at_front(*pair, 1) for pair in zip(operands, dims, strict=True))
    shapes = tuple((axis.size, *shape) for shape in loop.shapes)
    return bind(loop._replace(shapes=shapes), *moved), [0] * len(shapes)


_loop_p = Primitive("jaxops_chunks")
_loop_p.multiple_results = True
_loop_p.def_impl(_run_eagerly)
_loop_p.def_effectful_abstract_eval(_result_types)
ad.primitive_jvps[_loop_p] = _jvp
ad.primitive_transposes[_loop_p] = _transpose
batching.fancy_primitive_batchers[_loop_p] = _batch
mlir.register_lowering(_loop_p, lowering.lower, cacheable=False)
