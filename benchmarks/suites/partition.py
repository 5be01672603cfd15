"""A partitioned lattice beside the same one sharded plainly, and `partition_graph` itself."""

import functools
import threading
import tracemalloc
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jaxops
from benchmarks import graphs
from benchmarks.contestants import Contestant, Function, Problem
from benchmarks.data import noise, op_name
from benchmarks.harness import Cell, Workload

SIDE, FEATURES = 64, 64
EDGES, EDGES_PER_NODE = 20_000_000, 20


def _sum(x: jax.Array, table: jax.Array, sources: Any, targets: Any) -> jax.Array:
    return jaxops.gather_reduce(table, sources, targets, len(x))


def _attention(x: jax.Array, table: jax.Array, sources: Any, targets: Any) -> jax.Array:
    shares = jaxops.segment_softmax(jaxops.gather_dot(table, sources, x, targets), targets, len(x))
    return jaxops.gather_reduce(table, sources, targets, len(x), weights=shares)


def lattice(scale: float) -> Iterator[Workload]:
    """There is none on one device. `JAX_NUM_CPU_DEVICES=2` makes two of a CPU."""
    if (devices := jax.device_count()) == 1:
        return
    side = devices * max(round(SIDE * scale ** (1 / 3) / devices), 1)
    cells = [
        Cell(op_name(op, backward), functools.partial(_both_ways, layer, side, backward))
        for op, layer in (("sum", _sum), ("attention", _attention))
        for backward in (False, True)
    ]
    shape = f"{side**3 * graphs.DEGREE:,} edges, {side**3:,} x {FEATURES} nodes"
    yield Workload("lattice", shape, cells)


def _both_ways(layer: Function, side: int, backward: bool) -> list[Contestant]:
    """The devices divide the nodes, so placed rows are in the order of the whole graph."""
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d"))
    edges = graphs.lattice(side)
    graph = jaxops.partition_graph(*edges, side**3, jax.device_count())
    x, cotangent = (noise((side**3, FEATURES), seed) for seed in (1, 2))
    x, cotangent, edges, graph = jax.device_put((x, cotangent, edges, graph), rows)

    @jax.shard_map(mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec)
    def in_parts(x: jax.Array, graph: jaxops.GraphPartition) -> jax.Array:
        return layer(x, graph.with_halo(x, "d"), graph.sources, graph.targets)

    def sharded(x: jax.Array, *edges: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(layer(x, x, *edges), rows)

    problem = Problem((x,), cotangent if backward else None)
    return [
        problem.in_jax("jaxops", in_parts, graph, role="ours"),
        problem.in_jax("jaxops, sharded plainly", sharded, *edges, role="baseline"),
    ]


def partitioning(scale: float) -> Iterator[Workload]:
    tenth = max(round(EDGES * scale / 10), EDGES_PER_NODE)

    def both_sizes(parts: int) -> list[Contestant]:
        return [
            Contestant("jaxops", "ours", lambda: _Partitioning(10 * tenth, parts)),
            Contestant("a tenth of the edges", "baseline", lambda: _Partitioning(tenth, parts)),
        ]

    cells = [Cell(f"{n} parts", functools.partial(both_sizes, n), None) for n in (8, 64)]
    shape = f"{10 * tenth:,} edges, {10 * tenth // EDGES_PER_NODE:,} nodes"
    yield Workload("power law", shape, cells)


class _Partitioning:
    """A `Program` whose temporaries are the peak of all that it allocates, its result included."""

    _tracing = threading.Lock()  # `tracemalloc` counts what every thread allocates

    def __init__(self, edges: int, parts: int) -> None:
        nodes = edges // EDGES_PER_NODE
        self._arguments = *graphs.power_law(nodes, edges), nodes, parts

    def compile(self) -> int:
        with self._tracing:
            tracemalloc.start()
            try:
                self.call()
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    def call(self) -> Sequence[Any]:
        return [jaxops.partition_graph(*self._arguments).sources]

    def wait(self, outputs: Sequence[Any]) -> None:
        pass

    def to_numpy(self, output: Any) -> np.ndarray:
        return output
