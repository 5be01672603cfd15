"""Ops on arrays that are sharded over all devices, beside plain JAX and a `shard_map` by hand."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxops
from benchmarks import plain
from benchmarks.contestants import Contestant, Function, Problem
from benchmarks.data import Rows, noise, op_name
from benchmarks.harness import Cell, Workload


class _Case(NamedTuple):
    """Three ways to one result. `by_hand` is what each device runs, on its own part."""

    arrays: Function  # makes the input, then the indices, each with its spec
    out_spec: P
    ours: Function
    plain: Function
    by_hand: Function


def workloads(scale: float) -> Iterator[Workload]:
    """There are none on one device. `JAX_NUM_CPU_DEVICES=2` makes two of a CPU."""
    if jax.device_count() == 1:
        return
    for name, (shape, cases) in _cases(scale, jax.device_count()).items():
        cells = [
            Cell(op_name(op, backward), functools.partial(_contestants, case, backward))
            for op, case in cases.items()
            for backward in (False, True)
        ]
        yield Workload(name, shape, cells)


def _contestants(case: _Case, backward: bool) -> list[Contestant]:
    mesh = jax.sharding.Mesh(jax.devices(), ("d",))
    arrays, specs = zip(*case.arrays(), strict=True)
    x, *indices = jax.device_put(arrays, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    out = jax.NamedSharding(mesh, case.out_spec)
    shape = jax.eval_shape(case.ours, *arrays).shape
    problem = Problem((x,), jax.device_put(noise(shape, 2), out) if backward else None)

    def placed(function: Function) -> Function:
        return lambda *a: lax.with_sharding_constraint(function(*a), out)

    by_hand = jax.shard_map(case.by_hand, mesh=mesh, in_specs=specs, out_specs=case.out_spec)
    return [
        problem.in_jax("jaxops", placed(case.ours), *indices, role="ours"),
        problem.in_jax("jax.ops", placed(case.plain), *indices),
        problem.in_jax("shard_map by hand", by_hand, *indices, role="limit"),
    ]


def _cases(scale: float, devices: int) -> dict[str, tuple[str, dict[str, _Case]]]:
    def size(count: int) -> int:
        return devices * max(round(count * scale / devices), 1)

    rows, graph = Rows(size(400_000), 64, size(4_000)), Rows(size(400_000), 64, size(20_000))
    batch, table = (2 * devices, rows.rows // (2 * devices)), size(400_000)
    bags = (size(2_048), 32)
    return {
        "sharded rows": (
            str(rows),
            {op: _sharded_rows(rows, op) for op in ("sum", "mean", "max", "softmax", "var")},
        ),
        "sharded batch": (
            f"vmap over {batch[0]} of {batch[1]:,} x 64",
            {op: _sharded_batch(rows, batch, op) for op in ("sum", "softmax")},
        ),
        "bags": (
            f"{bags[0]:,} x {bags[1]} tokens, table of {table:,} x 64",
            {"replicated": _bags(table, bags, P()), "sharded": _bags(table, bags, P("d"))},
        ),
        "graph": (f"{graph.rows:,} edges, {graph.segments:,} x 64 nodes", {"sum": _graph(graph)}),
    }


def _sharded_rows(rows: Rows, op: str) -> _Case:
    def ours(op: str, x: jax.Array, ids: jax.Array) -> jax.Array:
        return getattr(jaxops, f"segment_{op}")(x, ids, rows.segments)

    def total(x: jax.Array, ids: jax.Array) -> jax.Array:
        return lax.psum(ours("sum", x, ids), "d")

    def mean(x: jax.Array, ids: jax.Array) -> jax.Array:
        counts = lax.psum(jaxops.segment_count(ids, rows.segments), "d")
        return total(x, ids) / counts.clip(1)[:, None]

    def peak(x: jax.Array, ids: jax.Array) -> jax.Array:
        own = ours("max", x, ids)  # `pmax` has no gradient
        return lax.psum(jnp.where(own == lax.pmax(lax.stop_gradient(own), "d"), own, 0), "d")

    def softmax(x: jax.Array, ids: jax.Array) -> jax.Array:
        peaks = lax.pmax(ours("max", lax.stop_gradient(x), ids), "d")
        powers = jnp.exp(x - jaxops.segment_broadcast(peaks, ids))
        return powers / jaxops.segment_broadcast(total(powers, ids), ids)

    def var(x: jax.Array, ids: jax.Array) -> jax.Array:
        return mean((x - jaxops.segment_broadcast(mean(x, ids), ids)) ** 2, ids)

    return _Case(
        lambda: [(rows.x, P("d")), (rows.ids, P("d"))],
        P("d") if op == "softmax" else P(),
        functools.partial(ours, op),
        lambda x, ids: plain.OPS[op](x, ids, rows.segments, True),
        {"sum": total, "mean": mean, "max": peak, "softmax": softmax, "var": var}[op],
    )


def _sharded_batch(rows: Rows, batch: tuple[int, int], op: str) -> _Case:
    def arrays() -> list[tuple[jax.Array, P]]:
        parts = (a[: batch[0] * batch[1]] for a in (rows.x, rows.ids))
        return [(a.reshape(*batch, *a.shape[1:]), P("d")) for a in parts]

    ours = jax.vmap(lambda x, ids: getattr(jaxops, f"segment_{op}")(x, ids, rows.segments))
    theirs = jax.vmap(lambda x, ids: plain.OPS[op](x, ids, rows.segments, True))
    return _Case(arrays, P("d"), ours, theirs, ours)


def _bags(rows: int, shape: tuple[int, int], spec: P) -> _Case:
    def arrays() -> list[tuple[jax.Array, P]]:
        tokens = np.random.default_rng(0).integers(rows, size=shape, dtype=np.int32)
        return [(noise((rows, 64), 0), spec), (jnp.array(tokens), P("d"))]

    def ours(table: jax.Array, tokens: jax.Array) -> jax.Array:
        return jaxops.gather_reduce(table, tokens, jaxops.Segments.from_mask(tokens >= 0))

    def on_a_slice(table: jax.Array, tokens: jax.Array) -> jax.Array:
        own = lax.all_gather(tokens, "d", tiled=True) - lax.axis_index("d") * len(table)
        return lax.psum_scatter(ours(table, own), "d", tiled=True)

    by_hand = on_a_slice if spec else ours
    return _Case(arrays, P("d"), ours, lambda table, tokens: table[tokens].sum(1), by_hand)


def _graph(graph: Rows) -> _Case:
    def ours(nodes: jax.Array, sources: jax.Array, ids: jax.Array) -> jax.Array:
        return jaxops.gather_reduce(nodes, sources, ids, graph.segments)

    def by_hand(nodes: jax.Array, *edges: jax.Array) -> jax.Array:
        sums = ours(lax.all_gather(nodes, "d", tiled=True), *edges)
        return lax.psum_scatter(sums, "d", tiled=True)

    return _Case(
        lambda: [(array, P("d")) for array in (graph.nodes, graph.sources, graph.ids)],
        P("d"),
        ours,
        lambda nodes, sources, ids: jax.ops.segment_sum(nodes[sources], ids, graph.segments, True),
        by_hand,
    )
