"""Lowers a `Loop`. In a partitioned program each device loops over its own edges.

Left to itself, XLA's partitioner would send rows between devices for every chunk.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxops._arrays import keeping_64_bits
from jaxops._chunks.function import EdgeFunction, Port
from jaxops._chunks.loop import Loop, Shape, compute
from jaxops._dispatch import partitioner, registry, words
from jaxops._dispatch.splitting import Spec
from jaxops._kernels import Axes, MeshAxes, Results


def lower(lowering: Any, *values: Any, loop: Loop) -> Sequence[Any]:
    module, types = lowering.module_context, list(map(partitioner.bare, lowering.avals_in))
    arrays = [*types, *lowering.avals_out]
    # The partitioner calls back on another thread, without `shard_map`'s axes or a host callback.
    can_move = not (loop.function.mesh.manual_axes or loop.function.effects)
    with keeping_64_bits(arrays):
        if partitioner.can_split(module) and can_move and types[0].size:
            axes = _named_axes(loop, types)
            planner = functools.partial(_plan, loop, arrays, axes)
            return words.lower(lowering, values, axes, planner, _identity(loop, module))
        rule = mlir.lower_fun(functools.partial(_on_device, loop, [()] * len(loop.shapes), False))
        return rule(lowering.replace(avals_in=types), *values)


def _on_device(loop: Loop, over: list[MeshAxes], is_part: bool, *operands: jax.Array) -> Results:
    """`over` has, for each result, the mesh axes along which devices hold other terms of it."""
    function, batch = loop.function, loop.batch(operands)
    call = functools.partial(_call_p.bind, function=function, batch=batch, is_part=is_part)
    return [
        (jax.lax.psum(result, names) if names else result).astype(port.like.dtype)
        for result, names, port in zip(
            compute(loop, call, *operands), over, function.outputs, strict=True
        )
    ]


def _named_axes(loop: Loop, operands: Sequence[Any]) -> list[Axes]:
    """Devices split the batch and the edges. Each holds whole tables, and whole rows."""
    batch, function = loop.batch(operands), loop.function
    kinds = ["edge", "edge", *(port.kind for port in (*function.inputs, *function.outputs))]
    shapes = [*(array.shape for array in operands), *loop.shapes]

    def axes(kind: str, shape: Shape) -> Axes:
        names = [f"batch {i}" if size == shape[i] else None for i, size in enumerate(batch)]
        names += ["edges"] * (kind == "edge")
        return (*names, *[None] * (len(shape) - len(names)))

    return list(map(axes, kinds, shapes))


def _plan(
    loop: Loop, arrays: Sequence[Any], axes: list[Axes], mesh: dict[str, int], specs: list[Spec]
) -> tuple[Callable[..., Results], list[Spec]]:
    """Splits each named axis as the largest array does that is split along it."""
    chosen: dict[str | None, MeshAxes] = {}
    for i in sorted(range(len(arrays)), key=lambda i: -arrays[i].size):
        for axis, size, names in zip(axes[i], arrays[i].shape, specs[i], strict=True):
            free = tuple(name for name in names if name not in sum(chosen.values(), ()))
            if axis and free and size % math.prod(mesh[name] for name in free) == 0:
                chosen.setdefault(axis, free)
    specs = [tuple(chosen.get(axis, ()) for axis in names) for names in axes]
    first = len(arrays) - len(loop.shapes)
    shapes = tuple(
        tuple(
            n // math.prod(map(mesh.__getitem__, own)) for n, own in zip(shape, spec, strict=True)
        )
        for shape, spec in zip(loop.shapes, specs[first:], strict=True)
    )
    used = sum(chosen.values(), ())
    over = [tuple(name for name in used if name not in sum(spec, ())) for spec in specs[first:]]
    return functools.partial(_on_device, loop._replace(shapes=shapes), over, True), specs


def _identity(loop: Loop, module: Any) -> object:
    """What tells this loop from any other, in every process. Its function shows as a program."""
    function, platforms = loop.function, tuple(module.platforms)
    with function.as_traced():
        traced = jax.jit(function.call).trace(*(port.like for port in function.inputs))
        text = traced.lower(lowering_platforms=platforms).as_text()
    ports = [(port.kind, port.is_cotangent) for port in (*function.inputs, *function.outputs)]
    backends = registry.usable(loop.ctx.lowered(module, platforms[0]))
    return loop, ports, hashlib.sha256(text.encode()).hexdigest(), backends


# Calls the function on one chunk. The loop's arrays have lost their shardings and how they vary
# inside `shard_map`, so this gives the function the types that it was traced with.
_call_p = Primitive("jaxops_chunk")
_call_p.multiple_results = True


@_call_p.def_effectful_abstract_eval
def _call_types(*_: Any, function: EdgeFunction, batch: Shape, is_part: bool) -> Any:
    types = (jax.core.ShapedArray(batch + p.like.shape, p.like.dtype) for p in function.outputs)
    return list(types), function.effects


def _lower_call(
    lowering: Any, *values: Any, function: EdgeFunction, batch: Shape, is_part: bool
) -> Sequence[Any]:
    def typed(port: Port, array: Any) -> Any:
        spec = port.like.sharding.spec
        spec = spec.update(partitions=(*[None] * len(batch), *spec.partitions))
        return port.like.update(array.shape, sharding=port.like.sharding.update(spec=spec))

    types = list(map(typed, function.inputs, lowering.avals_in))
    with function.as_traced():
        rule = mlir.lower_fun(functools.partial(_mapped, function.call, batch))
        results = rule(lowering.replace(avals_in=types), *values)
    if is_part and any(array.sharding.mesh.explicit_axes for array in types):
        return _without_shardings(lowering.module_context.module, results)
    return results


def _mapped(call: Callable[..., Results], batch: Shape, *arrays: jax.Array) -> Results:
    """Maps `call` over the batch axes, sharing the arrays that have size 1 there."""
    if not batch:
        return call(*arrays)
    axes = [0 if len(array) == batch[0] else None for array in arrays]
    own = (array.squeeze(0) if i is None else array for array, i in zip(arrays, axes, strict=True))
    return jax.vmap(functools.partial(_mapped, call, batch[1:]), tuple(axes), axis_size=batch[0])(
        *own
    )


def _without_shardings(module: ir.Module, results: Sequence[Any]) -> Sequence[Any]:
    """Removes the constraints that explicit mesh axes add. One device's program can have none."""
    kept = list(results)

    def remove(op: ir.Operation) -> ir.WalkResult:
        if op.name == "sdy.sharding_constraint":
            kept[:] = [op.operands[0] if value == op.result else value for value in kept]
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
        return ir.WalkResult.ADVANCE

    module.operation.walk(remove)
    return kept


mlir.register_lowering(_call_p, _lower_call, cacheable=False)
