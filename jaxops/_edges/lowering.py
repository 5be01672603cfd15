"""Lowers a `Loop`. In a partitioned program each device loops over its own edges.

Left to itself, XLA's partitioner would send rows between devices for every chunk. So every array of
the loop gets a first axis with an entry for each device. Gathers and sums run under `shard_map`.
The function, whose types may name the mesh as the caller saw it, runs under `vmap`.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from jaxops._arrays import is_symbolic, keeping_64_bits
from jaxops._edges import rewriting
from jaxops._edges.loop import Loop, Shape, compute
from jaxops._kernels import Results
from jaxops._sharding.meshes import devices_along
from jaxops._sharding.partitioner import bare

Names = tuple[str, ...]


def lower(lowering: Any, *values: Any, loop: Loop) -> Sequence[Any]:
    module = lowering.module_context
    platform = module.platforms[0] if len(module.platforms) == 1 else None
    loop = loop._replace(ctx=loop.ctx.lowered(module, platform))
    meshes = [jax.sharding.get_abstract_mesh(), *(a.sharding.mesh for a in lowering.avals_in)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    # The loop's own arrays need no sharding, nor a record of how they vary inside `shard_map`.
    types = list(map(bare, lowering.avals_in))

    def run(*operands: jax.Array) -> Results:
        results = _on_mesh(loop, mesh, operands)
        return [a.astype(like.dtype) for a, like in zip(results, lowering.avals_out, strict=True)]

    inner = lowering.replace(avals_in=types)
    with keeping_64_bits(types, lowering.avals_out):
        results = mlir.lower_fun(run)(inner, *values)
    lowering.set_tokens_out(inner.tokens_out)  # which order effects such as prints
    return results


def _on_mesh(loop: Loop, typed: AbstractMesh, operands: Results) -> Results:
    function, batch = loop.function, loop.batch(operands)
    # The mesh of `jit`'s `in_shardings` shows in no type, but a line of the same devices will do.
    line = AbstractMesh((loop.ctx.devices,), ("devices",), (AxisType.Auto,))
    mesh = line if typed.empty else typed
    split = _split(loop, mesh, (*batch, operands[0].shape[-1]))
    if not (names := sum(split, ())) or (typed.empty and function.named_axes):
        return compute(
            loop, operands, functools.partial(_call, loop, (), {}), lambda f: f, operands
        )

    def spec(kind: str, shape: Shape) -> jax.P:
        """Tables and rows stay whole, and so does an array that the batch shares."""
        own = [split[i] if size == shape[i] else () for i, size in enumerate(batch)]
        return jax.P(*own, *split[-1:] * (kind == "edge"))

    def local(shape: Shape, spec: jax.P) -> Shape:
        pairs = itertools.zip_longest(shape, spec.partitions)
        return tuple(size // devices_along(mesh.shape, axes) for size, axes in pairs)

    by_device = jax.P(names)

    def mapped(f: Any, in_specs: Any = by_device, out_specs: Any = by_device) -> Any:
        specs = {"in_specs": in_specs, "out_specs": out_specs}
        return jax.shard_map(f, mesh=mesh, axis_names=set(names), check_vma=False, **specs)

    def on_each_device(f: Any) -> Any:
        return mapped(lambda *arrays: _stacked(f(*jax.tree.map(lambda a: a[0], arrays))))

    def summed(results: Results) -> Results:
        over = (tuple(n for n in names if n not in jax.tree.leaves(own.partitions)) for own in made)
        return [jax.lax.psum(a[0], axes) for a, axes in zip(results, over, strict=True)]

    kinds = ["edge", "edge", *(port.kind for port in function.inputs)]
    given = [spec(kind, array.shape) for kind, array in zip(kinds, operands, strict=True)]
    made = list(map(spec, (port.kind for port in function.outputs), loop.shapes))
    types = [bare(a).update(local(a.shape, own)) for a, own in zip(operands, given, strict=True)]
    ctx = loop.ctx.replace(devices=loop.ctx.devices // devices_along(mesh.shape, names))
    own = loop._replace(ctx=ctx, shapes=tuple(map(local, loop.shapes, made)))
    inputs = enumerate(zip(kinds[2:], given[2:], operands[2:], strict=True))
    common = {i: a for i, (kind, spec, a) in inputs if kind == "shared" and not any(spec)}
    with jax.sharding.use_abstract_mesh(mesh):
        stacks = mapped(_stacked, (given,))(list(operands))
        call = functools.partial(_call, loop, names, common)
        results = compute(own, types, call, on_each_device, stacks)
        return mapped(summed, out_specs=made)(results)


def _split(loop: Loop, mesh: AbstractMesh, sizes: Shape) -> list[Names]:
    """Gives each mesh axis to the first batch axis that it divides, or else to the edges.

    Only XLA's partitioner will know how the operands lie on automatic axes, so this is a guess.
    """
    split: list[Names] = [()] * len(sizes)
    if loop.ctx.devices == 1 or not loop.function.can_vmap or is_symbolic(*sizes) or 0 in sizes:
        return split
    for name in mesh.axis_names:
        if name not in (*mesh.manual_axes, *loop.function.named_axes) and mesh.shape[name] > 1:
            for i, size in enumerate(sizes[:-1] if name in loop.idle_axes else sizes):
                if size % devices_along(mesh.shape, (*split[i], name)) == 0:
                    split[i] += (name,)
                    break
    return split


def _stacked(tree: Any) -> Any:
    return jax.tree.map(lambda array: array[None], tree)


def _call(loop: Loop, devices: Names, common: dict[int, jax.Array], *own: jax.Array) -> Results:
    """Calls the function with the types that it was traced with, and for each of `devices`.

    The inputs in `common` are the same on all devices, and replace theirs. If they were mapped, a
    `cond` on one would run both branches.
    """
    function, arrays = loop.function, [common.get(i, array) for i, array in enumerate(own)]
    axes = [0 if devices and i not in common else None for i in range(len(own))]
    call = jax.vmap(function.call, axes) if devices else function.call
    types = [
        (port if axis is None else port.batched(len(array))).like.update(array.shape)
        for port, axis, array in zip(function.inputs, axes, arrays, strict=True)
    ]

    def changed(eqn: Any) -> Any:
        eqn = rewriting.without_sums(function.local_axes, eqn)
        return rewriting.with_flat_product(eqn) if loop.ctx.on_cpu else eqn

    with function.as_traced():
        traced = jax.make_jaxpr(jax.jit(call))(*types)  # in `jit`, so it is not traced again
        jaxpr = rewriting.rewritten(changed, traced.jaxpr)
        meshes = [function.mesh, *(like.sharding.mesh for like in types)]
        if any(name in mesh.explicit_axes for mesh in meshes for name in devices):
            # Many of JAX's `vmap` rules fail on an explicitly sharded axis. So the types leave the
            # device axis unsharded, and XLA infers its sharding. `_split` chose no axis they name.
            jaxpr = rewriting.with_auto_axes(devices, jaxpr)
        pairs = zip(arrays, jaxpr.invars, strict=True)
        given = [_retype_p.bind(array, like=var.aval) for array, var in pairs]
        results = jax.core.eval_jaxpr(jaxpr, traced.consts, *given)
        return [_retype_p.bind(array, like=bare(array)) for array in results]


# Returns its operand, under another sharding or way of varying. It exists only while lowering.
_retype_p = Primitive("jaxops_retype")
_retype_p.def_abstract_eval(lambda array, like: like)
mlir.register_lowering(_retype_p, lambda _, array, like: [array])
