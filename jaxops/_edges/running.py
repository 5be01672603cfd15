"""Applies a function to every edge of a checked `Graph`: in one chunk, or in a loop."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._arrays import MAX_ROWS, divide_by_count, is_symbolic, keeping_64_bits, where
from jaxops._autodiff import vary_over, vary_together, varying
from jaxops._common import steps
from jaxops._common.dtypes import float_type, sum_type
from jaxops._dispatch import Context
from jaxops._edges import tracing
from jaxops._edges.function import EdgeFunction, Kind, Port
from jaxops._edges.loop import Loop
from jaxops._edges.padding import guard, guard_plainly
from jaxops._edges.primitive import bind, inexact
from jaxops._kernels import Grouping, Results
from jaxops._sharding import meshes
from jaxops._sharding.gradient_sharding import keep_sharding

# By default a device's edges are one chunk if all the function's values take up to this many bytes.
ONE_CHUNK = 2**27
# On a CPU its widest array must also have at most this many values. Beyond that a loop, whose
# chunks stay in the cache, is several times as fast.
_CPU_WIDEST = 2**21

KINDS: tuple[Kind, ...] = ("source", "target", "edge")


class Graph(NamedTuple):
    """The checked operands of `gather_map`. `segments` bounds each of the two indices."""

    sources: Grouping
    targets: Grouping
    data: tuple[Any, Any, Any]  # the pytrees with a row for each source, target and edge


def map_edges(
    ctx: Context,
    fn: Callable[..., Any],
    graph: Graph,
    reduce: str | None,
    chunk_size: int | None = None,
    initializing: bool = False,
    budget: int = ONE_CHUNK,
) -> Any:
    """The rows of `fn` for each edge or, with `reduce`, their sums or means for each target."""
    leaves, tree = jax.tree.flatten(graph.data)
    kinds = [k for k, data in zip(KINDS, graph.data, strict=True) for _ in jax.tree.leaves(data)]
    ids, reduces = graph.targets.ids, reduce is not None
    with keeping_64_bits(list(map(jax.typeof, leaves))):
        whole = ctx.plain or initializing or is_symbolic(ids.size)
        devices = meshes.device_count([graph.sources.ids, ids, *leaves])
        devices = 1 if whole else math.gcd(ids.size, devices)
        share = ids.size // devices
        if ctx.plain or initializing:
            block = share
        else:
            block = chunk_size or tracing.block_length(share)
            block = block if is_symbolic(share) else min(block, share)
        # A trace on one edge would not show what mixes edges.
        block = block if is_symbolic(block) else max(block, 2)
        real, *rows = _block_types(graph, kinds, leaves, block)
        fn = tracing.checked(ctx.op, fn, tree, block)
        call = _Call(ctx, graph, reduce, kinds, list(map(tracing.key_data, leaves)), devices)
        if initializing:
            mask, _, stand_ins, given = call.gather(block, [real, *rows], [])
            results = fn(*map(tracing.with_keys, tracing.filled(mask, stand_ins, given), leaves))
            out = [tracing.finished(mask, a, reduces) for a in jax.tree.leaves(results)]
            return call.combine(out, results)

        function, shared, results = tracing.trace(ctx, fn, real, rows, reduces)
        if not function.outputs:
            return results
        blocks = 1 if ctx.plain else -(-share // block)
        fits = not (chunk_size or is_symbolic(share)) and _fits(function, blocks * block, budget)
        is_one_chunk = (blocks == 1 or fits) and (function.can_vmap or devices * blocks == 1)
        # A loop of no steps spares an empty graph a call on rows of zeros, which might never end.
        if ctx.plain or (is_one_chunk and share != 0 and _can_guard(real, shared)):
            mask, guarded, stand_ins, given = call.gather(blocks * block, [real, *rows], shared)
            arrays = [mask, *guarded, *stand_ins, *given]
            if ctx.plain or not any(meshes.partitions(mask)) or _maps_explicitly(function, arrays):
                return call.combine(function.call(*arrays), results)
        return call.loop(function, shared, 1 if chunk_size else blocks if fits else None, results)


def _block_types(graph: Graph, kinds: Sequence[Kind], leaves: Results, block: int) -> list[Port]:
    """Those of the mask of real edges, and of each leaf's rows, in one block."""
    axes = varying(graph.sources.ids, graph.targets.ids)
    # The rows will lie on the edges' mesh, even if their table is on none.
    mesh = meshes.find_mesh("", [graph.sources.ids, graph.targets.ids, *leaves], None)

    def port(kind: Kind, array: Any, **changes: Any) -> Port:
        like, rank = jax.typeof(array), graph.targets.ids.ndim if kind == "edge" else 1
        spec = jax.P(None, *like.sharding.spec.partitions[rank:])
        changes["sharding"] = like.sharding.update(mesh=mesh, spec=spec)
        changes["manual_axis_type"] = like.manual_axis_type.update(varying=axes | varying(like))
        return Port(kind, like.update((block, *like.shape[rank:]), weak_type=False, **changes))

    return [port("edge", graph.targets.ids, dtype=np.dtype(bool)), *map(port, kinds, leaves)]


def _can_guard(real: Port, shared: Results) -> bool:
    """Inside `shard_map`, JAX would add up the devices' gradients of a parameter before `guard` can
    mask those of a device without edges. The loop, even of one step, adds them afterwards."""
    return all(varying(real.like) <= varying(shared[i]) for i in inexact(shared))


def _maps_explicitly(function: EdgeFunction, arrays: Results) -> bool:
    """Whether the function and any gradient that it has can be traced on explicitly sharded edges.

    Many of JAX's `vmap` rules fail on such an axis. The loop makes it automatic, where they work.
    """

    def traces(f: Callable[..., Any], types: Sequence[Any]) -> bool:
        try:
            jax.make_jaxpr(f)(*types)
        except Exception:  # the rules raise several types, some of them private
            return False
        return True

    def with_gradient(*arrays: jax.Array) -> Results:
        out = function.call(*arrays)
        pullback = function.pullback(inexact(arrays), inexact(out))
        return pullback.call(*arrays, *(out[i] for i in inexact(out)))

    sharded, on_block = list(map(jax.typeof, arrays)), [port.like for port in function.inputs]
    return traces(with_gradient, sharded) or (
        traces(function.call, sharded) and not traces(with_gradient, on_block)
    )


def _fits(function: EdgeFunction, edges: int, budget: int) -> bool:
    is_too_wide = jax.default_backend() == "cpu" and edges * function.width > _CPU_WIDEST
    return edges * function.footprint <= budget and not is_too_wide


@dataclasses.dataclass
class _Call:
    """What surrounds the function in one call: gathering its rows, and combining its results."""

    ctx: Context
    graph: Graph
    reduce: str | None
    kinds: Sequence[Kind]
    leaves: Results
    devices: int  # each has an equal share of the edges

    def gather(self, length: int, ports: Sequence[Port], shared: Results) -> list[Any]:
        """The arguments of an `EdgeFunction` for all edges, with `length` for each device."""

        def gathered(sources: jax.Array, ids: jax.Array, shared: Results, leaves: Results) -> Any:
            real, indices, leaves = self._flat(sources, ids, leaves)
            shared, stand_ins = self._guarded(real, indices, shared, leaves)
            rows = [
                self._padded(a, length)
                if kind == "edge"
                else self._take(a, self._padded(indices[kind], length))
                for kind, a in zip(self.kinds, leaves, strict=True)
            ]
            return [self._padded(real, length), shared, stand_ins, rows]

        def specs() -> Any:
            own = [tracing.key_data_type(port.like).sharding.spec.partitions for port in ports]
            taken = jax.tree.leaves([own, list(map(meshes.partitions, shared))])
            names = jax.tree.leaves(meshes.partitions(self.graph.targets.ids))
            edges = tuple(name for name in names if name not in taken and self.devices > 1)
            mask, *rows = (jax.P(edges or None, *spec[1:]) for spec in own)
            whole = [jax.P(*meshes.partitions(array)) for array in shared]
            return [mask, whole, [jax.P(*spec) for spec in own[1:]], rows]

        return self._on_mesh(gathered, (shared, self.leaves), None, specs)

    def combine(self, out: Results, results: Any) -> Any:
        """Puts together the rows that the function has made of those from `gather`."""

        def combined(sources: jax.Array, ids: jax.Array, out: Results) -> Results:
            _, indices, _ = self._flat(sources, ids, [])
            out = [self._padded(rows, ids.size // self.devices) for rows in out]
            if self.reduce is None:
                return out
            pairs = (vary_together(rows, indices["target"]) for rows in out)
            return [steps.total(self.ctx, rows, self._targets(index)) for rows, index in pairs]

        return self._results(combined, (out,), list(map(jax.typeof, out)), results)

    def loop(self, function: EdgeFunction, shared: Results, most: int | None, results: Any) -> Any:
        """Runs the function on `most` blocks at a time, or as many as suit the platform."""
        edges, mesh = self.graph.targets.ids, jax.typeof(self.graph.targets.ids).sharding.mesh
        idle = frozenset(mesh.explicit_axes) - set(jax.tree.leaves(meshes.partitions(edges)))

        def looped(sources: jax.Array, ids: jax.Array, shared: Results, leaves: Results) -> Results:
            real, indices, leaves = self._flat(sources, ids, leaves)
            shared, leaves = (
                [vary_over(function.local_axes, a) for a in arrays] for arrays in (shared, leaves)
            )
            shared, stand_ins = self._guarded(real, indices, shared, leaves)
            ports = list(function.inputs)
            for i, kind in enumerate(self.kinds, -len(leaves)):
                if kind != "edge":
                    leaves[i], rows = keep_sharding(leaves[i]), leaves[i].shape[0]
                    # A loop would send, convert or copy all of a table of which it reads few rows.
                    if not is_symbolic(rows, ids.size) and 2 * ids.size <= rows:
                        leaves[i] = self._take(leaves[i], indices[kind])
                        ports[i] = ports[i]._replace(kind="edge")
            count = self.graph.targets.segments if self.reduce else ids.size
            shapes = tuple((count, *port.like.shape[1:]) for port in function.outputs)
            own = dataclasses.replace(function, inputs=tuple(ports))
            loop = Loop(self.ctx, own, shapes, self.graph.targets.order, most, idle)
            return bind(loop, sources.ravel(), ids.ravel(), real, *shared, *stand_ins, *leaves)

        likes = [port.like for port in function.outputs]
        return self._results(looped, (shared, self.leaves), likes, results)

    def _flat(
        self, sources: jax.Array, ids: jax.Array, leaves: Results
    ) -> tuple[jax.Array, dict[str, jax.Array], list[jax.Array]]:
        """Gives the edges one axis. Returns which are real, their indices or -1, and the leaves."""
        rank, (sources, ids) = ids.ndim, vary_together(sources.ravel(), ids.ravel())
        real = self.graph.sources.replace(ids=sources).real() & self._targets(ids).real()
        indices = {"source": where(real, sources, -1), "target": where(real, ids, -1)}
        pairs = zip(self.kinds, leaves, strict=False)
        flat = (lax.collapse(a, 0, rank) if kind == "edge" else a for kind, a in pairs)
        return real, indices, [vary_over(varying(real), array) for array in flat]

    def _guarded(
        self, real: jax.Array, indices: dict[str, jax.Array], shared: Results, leaves: Results
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The arrays that the function closes over, and each leaf's row for the first real edge."""
        numbers = where(real, lax.broadcasted_iota(np.int32, real.shape, 0), MAX_ROWS)
        first = numbers.min(initial=MAX_ROWS, keepdims=True)
        places = {kind: self._take(index, first) for kind, index in indices.items()}
        places = {k: where(first < MAX_ROWS, i, -1) for k, i in (places | {"edge": first}).items()}
        stand_ins = [self._take(a, places[k]) for k, a in zip(self.kinds, leaves, strict=True)]
        guarded = [i for i in inexact(shared) if varying(real) <= varying(shared[i])]
        has_edges = first[0] < MAX_ROWS if guarded else jnp.asarray(True)
        protect = guard_plainly if self.ctx.plain else guard
        shared = [protect(has_edges, a) if i in guarded else a for i, a in enumerate(shared)]
        return shared, [protect(has_edges, rows, constant=True) for rows in stand_ins]

    def _take(self, table: jax.Array, index: jax.Array) -> jax.Array:
        return steps.take_rows(self.ctx, *vary_together(table, index))

    def _padded(self, rows: jax.Array, length: int) -> jax.Array:
        """Pads or cuts each device's share of the rows to `length`."""
        share, features = rows.shape[0] // self.devices, rows.shape[1:]
        if share == length:
            return rows
        widths = [(0, 0, 0), (0, length - share, 0), *[(0, 0, 0)] * len(features)]
        shares = rows.reshape(self.devices, share, *features)
        return lax.collapse(lax.pad(shares, np.zeros((), rows.dtype), widths), 0, 2)

    def _targets(self, ids: jax.Array) -> Grouping:
        return self.graph.targets.replace_keeping_order(ids=ids)

    def _on_mesh(self, f: Callable[..., Any], operands: Any, out_sharding: Any, specs: Any) -> Any:
        ends = self.graph.sources.ids, self.graph.targets.ids
        return meshes.on_mesh(self.ctx.op, f, (*ends, *operands), out_sharding, specs)

    def _results(self, f: Callable[..., Results], operands: Any, likes: Any, results: Any) -> Any:
        """Runs `f`, which gives flat rows or sums of types `likes`, and finishes `results`."""
        promised, tree = jax.tree.flatten(results)

        def finished(sources: jax.Array, ids: jax.Array, *operands: Any) -> Results:
            out = f(sources, ids, *operands)
            if self.reduce is None:
                return [rows.reshape(ids.shape + rows.shape[1:]) for rows in out]
            if self.reduce == "mean":
                index = self._flat(sources, ids, [])[1]["target"]
                count = steps.count(self.ctx, self._targets(index))
                out = [divide_by_count(sums.astype(float_type(sums.dtype)), count) for sums in out]
            dtype = float_type if self.reduce == "mean" else sum_type
            return [a.astype(dtype(like.dtype)) for a, like in zip(out, promised, strict=True)]

        def specs() -> list[jax.P]:
            rows = (None,) if self.reduce else meshes.partitions(self.graph.targets.ids)
            features = (like.sharding.spec.partitions[1:] for like in likes)
            return [jax.P(*meshes.unless_in(own, rows), *own) for own in features]

        out = self._on_mesh(finished, operands, self.ctx.out_sharding, specs)
        return jax.tree.unflatten(tree, out)
