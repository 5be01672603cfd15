"""Applies a function to every edge of a checked `Graph`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxops._arrays import MAX_ROWS, divide_by_count, is_symbolic, keeping_64_bits, where
from jaxops._autodiff import vary_over, vary_together, varying
from jaxops._chunks import EdgeFunction, Loop, run_loop
from jaxops._dispatch import Context, keep_sharding
from jaxops._kernels import Grouping, Results
from jaxops._segment import meshes, steps
from jaxops._segment.dtypes import float_type, sum_type
from jaxops._segment.edges import Graph
from jaxops._segment.tracing import trace


def map_edges(
    ctx: Context, fn: Callable[..., Any], graph: Graph, reduce: str | None, chunk_size: int | None
) -> Any:
    """The rows of `fn` for each edge or, with `reduce`, their sums or means for each target."""
    indices = graph.sources.ids, graph.targets.ids
    with keeping_64_bits([jax.typeof(leaf) for leaf in jax.tree.leaves(graph.data)]):
        function, arrays, results = trace(ctx, fn, graph, reduce is not None, chunk_size)
        likes, tree = jax.tree.flatten(results)
        if not likes:
            return results
        if ctx.plain:
            arrays = _at_once(ctx, function, graph, arrays)

        def body(sources: jax.Array, ids: jax.Array, *arrays: jax.Array) -> Results:
            sources, targets = _real_edges(graph, sources, ids, *arrays)
            if not ctx.plain:
                out = _looped(ctx, function, sources, targets, _flat(function, ids.ndim, arrays))
            elif reduce is None:
                out = [where(targets.real(rows.ndim), rows[: ids.size], 0) for rows in arrays]
            else:
                out = [steps.total(ctx, rows[: ids.size], targets) for rows in arrays]
            if reduce is None:
                return [rows.reshape(ids.shape + rows.shape[1:]) for rows in out]
            count = steps.count(ctx, targets) if reduce == "mean" else None
            return [_rounded(*pair, count) for pair in zip(out, likes, strict=True)]

        def default_specs() -> list[PartitionSpec]:
            rows = (None,) if reduce else meshes.partitions(indices[1])
            features = (port.like.sharding.spec.partitions[1:] for port in function.outputs)
            return [PartitionSpec(*meshes.unless_in(own, rows), *own) for own in features]

        out = meshes.on_mesh(ctx.op, body, (*indices, *arrays), ctx.out_sharding, default_specs)
    return jax.tree.unflatten(tree, out)


def _real_edges(graph: Graph, *operands: jax.Array) -> tuple[jax.Array, Grouping]:
    """The flat sources and targets, where all padding has the target -1."""
    sources, targets = (vary_over(varying(*operands), index.ravel()) for index in operands[:2])
    real = graph.sources.replace(ids=sources).real() & graph.targets.replace(ids=targets).real()
    return sources, graph.targets.rearranged(ids=where(real, targets, -1))


def _flat(function: EdgeFunction, rank: int, arrays: Results) -> list[jax.Array]:
    """Joins the `rank` axes of the edges into one."""
    pairs = zip(function.inputs, arrays, strict=True)
    return [jax.lax.collapse(a, 0, rank) if port.kind == "edge" else a for port, a in pairs]


def _looped(
    ctx: Context, function: EdgeFunction, sources: jax.Array, targets: Grouping, arrays: Results
) -> Results:
    indices = {"source": where(targets.ids < 0, -1, sources), "target": targets.ids}
    operands, ports = [sources, targets.ids], []
    for port, array in zip(function.inputs, arrays, strict=True):
        array = vary_over(varying(sources) - function.summed_axes(port), array)
        if port.kind in indices:
            array, rows = keep_sharding(array), array.shape[0]
            # A loop would send, convert or copy all of a table of which it reads only a few rows.
            if not is_symbolic(rows, sources.size) and 2 * sources.size <= rows:
                array = steps.take_rows(ctx, array, indices[port.kind])
                port = port._replace(kind="edge")
        operands.append(array)
        ports.append(port)
    function = dataclasses.replace(function, inputs=tuple(ports))
    shapes = tuple(
        (targets.segments if port.kind == "target" else sources.size, *port.like.shape[1:])
        for port in function.outputs
    )
    return run_loop(Loop(ctx, function, shapes, targets.order), operands)


def _rounded(sums: jax.Array, like: Any, count: jax.Array | None) -> jax.Array:
    """The sums, or with a count the means, in the dtype that rows of type `like` call for."""
    if count is None:
        return sums.astype(sum_type(like.dtype))
    return divide_by_count(sums.astype(float_type(sums.dtype)), count).astype(
        float_type(like.dtype)
    )


def _at_once(ctx: Context, function: EdgeFunction, graph: Graph, arrays: Results) -> Results:
    """For `plain_jax`: one call on all edges, with the first real edge in the place of padding."""
    take = functools.partial(steps.take_rows, ctx)

    def gathered(sources: jax.Array, ids: jax.Array, *arrays: jax.Array) -> Results:
        sources, targets = _real_edges(graph, sources, ids, *arrays)
        numbers = jnp.arange(function.length, dtype=np.int32)  # with no edges, one of padding
        real = take(targets.ids + 1, vary_together(numbers, sources)[0]) > 0
        first = where(real, numbers, MAX_ROWS).min()
        places = where(real, numbers, first)
        index = {
            "edge": places,
            "source": take(sources, places),
            "target": take(targets.ids, places),
        }
        inputs = []
        for port, array in zip(function.inputs, _flat(function, ids.ndim, arrays), strict=True):
            if port.kind != "shared":
                array = take(*vary_together(array, index[port.kind]))
            # With no real edge, `function` sees zeros. Its gradients there must not get out.
            if varying(first) <= varying(array):
                array = jnp.where(first < MAX_ROWS, array, jax.lax.stop_gradient(array))
            inputs.append(array)
        return inputs

    operands = (graph.sources.ids, graph.targets.ids, *arrays)
    specs = [port.like.sharding.spec for port in function.inputs]
    return function.call(*meshes.on_mesh(ctx.op, gathered, operands, None, lambda: specs))
