"""A `Loop` as a JAX primitive, whose derivatives and batches are loops again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._arrays import keeping_64_bits
from jaxops._autodiff import varying
from jaxops._edges import lowering
from jaxops._edges.loop import Loop
from jaxops._kernels import Results


def bind(loop: Loop, *operands: jax.Array) -> Results:
    return _loop_p.bind(*operands, loop=loop)


def inexact(arrays: Sequence[Any]) -> list[int]:
    """Where the arrays or types stand that have derivatives."""
    return [i for i, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.inexact)]


def _run_eagerly(*operands: jax.Array, loop: Loop) -> Results:
    with jax.disable_jit(False), keeping_64_bits(list(map(jax.typeof, operands))):
        return jax.jit(functools.partial(bind, loop))(*operands)


def _result_types(sources: Any, *others: Any, loop: Loop) -> tuple[list[Any], frozenset[Any]]:
    """Inside `shard_map`, results vary as the function's do, and over its local axes."""
    function, types, mesh = loop.function, [], jax.sharding.get_abstract_mesh()
    sharding = sources.sharding.update(mesh=mesh if mesh.manual_axes else sources.sharding.mesh)
    for (_, like), shape in zip(function.outputs, loop.shapes, strict=True):
        kind = like.manual_axis_type.update(varying=varying(like) | function.local_axes)
        own = {"sharding": sharding.update(spec=jax.P()), "manual_axis_type": kind}
        types.append(like.update(shape, weak_type=False, **own))
    return types, function.effects


def _jvp(primals: Results, tangents: Sequence[Any], *, loop: Loop) -> tuple[Results, list[Any]]:
    results, moved = bind(loop, *primals), {}
    inputs = [i for i in inexact(primals[2:]) if not isinstance(tangents[2 + i], ad.Zero)]
    if inputs and (outputs := inexact(results)):
        function = loop.function.pushforward(inputs, outputs)
        linear = loop._replace(function=function, shapes=tuple(loop.shapes[i] for i in outputs))
        given = (*primals, *(tangents[2 + i] for i in inputs))
        moved = dict(zip(outputs, bind(linear, *given), strict=True))
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [moved.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *operands: Any, loop: Loop) -> list[jax.Array | None]:
    sources, targets, *arrays = operands
    inputs = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    outputs = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    if not outputs:
        return [None] * len(operands)
    function = loop.function.transposed(inputs, outputs)
    loop = loop._replace(function=function, shapes=tuple(arrays[i].aval.shape for i in inputs))
    known = arrays[: len(function.inputs) - len(outputs)]
    known = [ad.zeros_like_aval(a.aval) if i in inputs else a for i, a in enumerate(known)]
    given = (sources, targets, *known, *(cotangents[i] for i in outputs))
    moved = dict(zip(inputs, bind(loop, *given), strict=True))
    return [None, None, *map(moved.get, range(len(arrays)))]


def _batch(axis: Any, operands: Results, dims: Sequence[int | None], *, loop: Loop) -> Any:
    if all(dim is None for dim in dims):
        return bind(loop, *operands), [None] * len(loop.shapes)
    # The two indices and the mask of real edges are mapped together, and with them every row that
    # is gathered. An array with a row for each edge, or none, is mapped only if it was given so.
    by_edges = any(dim is not None for dim in dims[:3])
    sizes = [axis.size if by_edges and i < 3 else 1 for i in range(len(dims))]
    moved = list(map(batching.bdim_at_front, operands, dims, sizes))
    mapped = [by_edges] + [
        dim is not None or (by_edges and port.kind in ("source", "target"))
        for port, dim in zip(loop.function.inputs[1:], dims[3:], strict=True)
    ]
    function = loop.function.batched(axis.size, mapped)
    shapes = tuple((axis.size, *shape) for shape in loop.shapes)
    return bind(loop._replace(function=function, shapes=shapes), *moved), [0] * len(shapes)


_loop_p = Primitive("jaxops_chunks")
_loop_p.multiple_results = True
_loop_p.def_impl(_run_eagerly)
_loop_p.def_effectful_abstract_eval(_result_types)
ad.primitive_jvps[_loop_p] = _jvp
ad.primitive_transposes[_loop_p] = _transpose
batching.fancy_primitive_batchers[_loop_p] = _batch
mlir.register_lowering(_loop_p, lowering.lower, cacheable=False)
