"""Runs a kernel as a JAX primitive, whose back end is chosen when the program is lowered.

Autodiff and `vmap` see only the kernel's own rules, never how a back end chunks or accumulates. A
primitive's operands are the kernel's pytree leaves, and its parameter `tree` is the rest.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jaxops._arrays import keeping_64_bits
from jaxops._autodiff import perturbed
from jaxops._dispatch import registry
from jaxops._dispatch.batching import batch
from jaxops._kernels import Check, Kernel, Results
from jaxops._options import Options
from jaxops._sharding import partitioner, parts
from jaxops._sharding.splitting import Spec, named_axes, plan


class Context(Options):
    """A call's options, with the means to run its kernels."""

    def run(self, kernel: Kernel) -> Results:
        return bind(self, kernel)

    def lowered(self, module: Any, platform: str | None) -> Self:
        """Adds what the lowering's `mlir.ModuleContext` says about the program."""
        # A CPU always adds in the same order, so the default needs no slower form for that.
        is_free = platform == "cpu" and self.implementation is None
        return self.replace(
            platform=platform,
            platforms=tuple(module.platforms),
            devices=partitioner.device_count(module),
            exported=module.lowering_parameters.for_export,
            deterministic=self.deterministic and not is_free,
        )


def bind(ctx: Context, kernel: Kernel) -> Results:
    if reason := kernel.invalid_reason():
        raise ValueError(f"{ctx.op}: {type(kernel).__name__} cannot run: {reason}.")
    if ctx.plain:  # no primitive: JAX transforms the stock operations themselves
        plain, xla = registry.BACKENDS["plain"], registry.BACKENDS["xla"]
        return (plain if plain.has(kernel) else xla).compute(kernel, ctx)
    arrays, tree = jax.tree.flatten(kernel)
    return _primitive(type(kernel)).bind(*arrays, tree=tree, context=ctx)


@functools.cache
def _primitive(kind: type[Kernel]) -> Primitive:
    primitive = Primitive(f"jaxops_{kind.__name__.lower()}")
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_abstract_eval(_result_types)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    for platform in (None, "cpu", "cuda", "tpu"):
        rule = functools.partial(_lower, platform)
        mlir.register_lowering(primitive, rule, platform, cacheable=kind.CACHEABLE)
    return primitive


_jitted = jax.jit(bind, static_argnums=0)


def _run_eagerly(*arrays: jax.Array, tree: PyTreeDef, context: Context) -> Results:
    with jax.disable_jit(False), keeping_64_bits([jax.typeof(array) for array in arrays]):
        return _jitted(context, tree.unflatten(arrays))


def _result_types(ids: Any, *others: Any, tree: PyTreeDef, context: Context) -> list[Any]:
    """Results vary over the same `shard_map` axes as the ids, as all operands do."""
    unsharded = ids.sharding.update(spec=jax.P())
    return [
        ids.update(shape=r.shape, dtype=r.dtype, weak_type=False, sharding=unsharded)
        for r in tree.unflatten([ids, *others]).results()
    ]


def _jvp(
    primals: Results, tangents: Sequence[Any], *, tree: PyTreeDef, context: Context
) -> tuple[Results, list[Any]]:
    kernel = tree.unflatten(primals)
    moving = perturbed(dict(zip(kernel.operands(), tangents, strict=True)))
    with keeping_64_bits([jax.typeof(array) for array in primals], kernel.results()):
        results, moved = kernel.differentiate(context.run, moving)
    zeros = (ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results)
    return results, [moved.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, tree: PyTreeDef, context: Context
) -> list[jax.Array | None]:
    unknown = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    result: list[jax.Array | None] = [None] * len(arrays)
    if isinstance(cotangents[0], ad.Zero):
        return result
    kernel = tree.unflatten([a.aval if i in unknown else a for i, a in enumerate(arrays)])
    if len(unknown) == 1:
        name, like = list(kernel.operands().items())[unknown[0]]
        with keeping_64_bits(kernel.results()):
            result[unknown[0]] = kernel.transpose(context.run, name, like, cotangents[0])
    if result[unknown[0]] is None:
        raise TypeError(f"{context.op} is not linear, so it has no transpose. Use jax.vjp.")
    return result


def _batch(axis: Any, arrays: Results, dims: Any, *, tree: PyTreeDef, context: Context) -> Any:
    return batch(context.run, tree.unflatten(arrays), dims, axis.size)


def _lower(
    platform: str | None, lowering: Any, *values: Any, tree: PyTreeDef, context: Context
) -> Sequence[Any]:
    ctx = context.lowered(lowering.module_context, platform)
    # Inside `shard_map` a back end sees one device's block, so drop how the blocks vary.
    types = list(map(partitioner.bare, lowering.avals_in))
    kernel, is_offloaded = tree.unflatten(types), ctx.platform not in (None, *ctx.platforms)
    splits = partitioner.can_split(lowering) and not is_offloaded
    with keeping_64_bits(types, lowering.avals_out):
        if not splits or isinstance(kernel, Check):
            backend = registry.choose(kernel, ctx)
        elif any(array.size == 0 for array in (*types, *lowering.avals_out)):
            backend = registry.BACKENDS["xla"]
        else:
            # Each device chooses for its own part. Asking now raises any error outside XLA.
            registry.choose(kernel, ctx.replace(devices=1))
            identity = tree, ctx, registry.usable(ctx)
            planner = functools.partial(_plan, kernel, context)
            return partitioner.lower(lowering, values, named_axes(kernel), planner, identity)
        compute: registry.Rule = backend.compute
        if ctx.devices > 1 and backend.name == "xla" and not ctx.in_parts:
            mesh = max((a.sharding.mesh for a in lowering.avals_in), key=lambda mesh: mesh.size)
            compute = functools.partial(parts.compute, mesh=mesh, xla=compute, bind=bind)
        lower = mlir.lower_fun(lambda *arrays: compute(tree.unflatten(arrays), ctx))
        return lower(lowering.replace(avals_in=types), *values)


def _plan(
    kernel: Kernel, context: Context, mesh: dict[str, int], specs: list[Spec]
) -> tuple[Callable[..., Results], list[Spec]]:
    chosen, tree = plan(kernel, context.run, mesh, specs), jax.tree.structure(kernel)
    return lambda *own: chosen.run(jax.tree.unflatten(tree, own)), chosen.operands + chosen.results
