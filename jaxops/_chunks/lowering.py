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
from jax.interpreters import mlir

from jaxops._arrays import keeping_64_bits
from jaxops._chunks.function import EdgeFunction, Port, equations
from jaxops._chunks.loop import Loop, Shape, compute
from jaxops._dispatch import partitioner, registry, words
from jaxops._dispatch.splitting import Spec
from jaxops._kernels import Axes, MeshAxes, Results

# What needs the program's devices or its host, which the partitioner's callback does not have.
_TIED = {"custom_partitioning", "device_put", "pure_callback", "shard_map"}


def lower(lowering: Any, *values: Any, loop: Loop) -> Sequence[Any]:
    module, types = lowering.module_context, list(map(partitioner.bare, lowering.avals_in))
    arrays = [*types, *lowering.avals_out]
    with keeping_64_bits(arrays):
        if (
            partitioner.can_split(module)
            and types[0].size
            and (identity := _identity(loop, module))
        ):
            axes = _named_axes(loop, types)
            planner = functools.partial(_plan, loop, arrays, axes)
            return words.lower(lowering, values, axes, planner, identity)
        whole = functools.partial(_on_device, loop, [()] * len(loop.shapes))
        return _lower_as(types, whole, lowering, values)


def _lower_as(
    types: list[Any], function: Callable[..., Results], lowering: Any, values: Sequence[Any]
) -> Sequence[Any]:
    """Lowers a function as if the operands had these types."""
    inner = lowering.replace(avals_in=types)
    results = mlir.lower_fun(function)(inner, *values)
    lowering.set_tokens_out(inner.tokens_out)  # which order effects such as prints
    return results


def _on_device(loop: Loop, over: list[MeshAxes], *operands: jax.Array) -> Results:
    """`over` has, for each result, the mesh axes along which devices hold other terms of it."""
    function, batch = loop.function, loop.batch(operands)
    call = functools.partial(_call_p.bind, function=function, batch=batch)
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
    return functools.partial(_on_device, loop._replace(shapes=shapes), over), specs


def _identity(loop: Loop, module: Any) -> object:
    """What tells this loop from any other in every process, or `None` if it cannot be split."""
    function, platforms = loop.function, tuple(module.platforms)
    if function.mesh.manual_axes or function.effects:
        return None
    with function.as_traced():
        traced = jax.jit(function.call).trace(*(port.like for port in function.inputs))
        if any(step.primitive.name in _TIED for step in equations(traced.jaxpr.jaxpr)):
            return None
        text = traced.lower(lowering_platforms=platforms).as_text()
    ports = [(port.kind, port.is_cotangent) for port in (*function.inputs, *function.outputs)]
    backends = registry.usable(loop.ctx.lowered(module, platforms[0]))
    return loop, ports, hashlib.sha256(text.encode()).hexdigest(), backends


# Calls the function on one chunk. The loop's arrays have lost their shardings and how they vary
# inside `shard_map`, so this gives the function the types that it was traced with.
_call_p = Primitive("jaxops_chunk")
_call_p.multiple_results = True


@_call_p.def_effectful_abstract_eval
def _call_types(*_: Any, function: EdgeFunction, batch: Shape) -> Any:
    types = (jax.core.ShapedArray(batch + p.like.shape, p.like.dtype) for p in function.outputs)
    return list(types), function.effects


def _lower_call(lowering: Any, *values: Any, function: EdgeFunction, batch: Shape) -> Sequence[Any]:
    def typed(port: Port, array: Any) -> Any:
        spec = port.like.sharding.spec
        spec = spec.update(partitions=(*[None] * len(batch), *spec.partitions))
        return port.like.update(array.shape, sharding=port.like.sharding.update(spec=spec))

    types = list(map(typed, function.inputs, lowering.avals_in))
    module = lowering.module_context
    if getattr(module.axis_context, "manual_axes", None) and not function.mesh.manual_axes:
        # In the partitioner's callback all axes are manual, which a sharding constraint refuses.
        lowering.module_context = module.replace(axis_context=mlir.ShardingContext(1))
    with function.as_traced():
        return _lower_as(types, functools.partial(_mapped, function.call, batch), lowering, values)


def _mapped(call: Callable[..., Results], batch: Shape, *arrays: jax.Array) -> Results:
    """Maps `call` over the batch axes, sharing the arrays that have size 1 there."""
    if not batch:
        return call(*arrays)
    axes = [None if len(array) == 1 else 0 for array in arrays]
    own = (array.squeeze(0) if i is None else array for array, i in zip(arrays, axes, strict=True))
    return jax.vmap(functools.partial(_mapped, call, batch[1:]), tuple(axes), axis_size=batch[0])(
        *own
    )


mlir.register_lowering(_call_p, _lower_call, cacheable=False)
