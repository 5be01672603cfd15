"""`gather_reduce`: message passing, an embedding bag and a sparse matrix product."""

import functools
from collections.abc import Iterator
from typing import Any

import jaxops
from benchmarks.contestants import Contestant, Function, to_torch
from benchmarks.data import Rows
from benchmarks.harness import Workload
from benchmarks.machine import on_cpu, torch
from benchmarks.suites.pooling import embedding_bag, jax_ops, sum_and_max

GRAPH = Rows(1_000_000, 64, 100_000, "power law")


def workloads(scale: float) -> Iterator[Workload]:
    graph = GRAPH.sized_as_graph(scale)
    yield Workload("gather", describe(graph), sum_and_max(functools.partial(_contestants, graph)))


def describe(graph: Rows) -> str:
    return f"{graph.rows:,} edges, {graph.segments:,} x {graph.features} nodes, {graph.lengths}"


def gather_reduce(graph: Rows, reduce: str) -> Function:
    return functools.partial(
        jaxops.gather_reduce, num_segments=graph.segments, reduce=reduce, indices_are_sorted=True
    )


def adjacency(graph: Rows, wide: bool = False) -> Any:
    """Returns the graph as PyTorch's CSR matrix, one row a destination."""
    offsets, sources = to_torch(graph.offsets), to_torch(graph.sources)
    if wide:
        offsets, sources = offsets.long(), sources.long()
    ones = torch.ones(graph.rows, device=sources.device)
    return torch.sparse_csr_tensor(offsets, sources, ones, (graph.segments, graph.segments))


def _contestants(graph: Rows, reduce: str, backward: bool) -> list[Contestant]:
    problem = graph.problem(backward, graph.nodes)
    edges = (graph.sources, graph.ids)
    matrix = functools.partial(adjacency, graph)
    entries = [
        *problem.ours(gather_reduce(graph, reduce), *edges, xla=True, sorted_into=graph.segments),
        problem.in_jax("jax.ops", lambda x, src, ids: jax_ops(graph, reduce)(x[src], ids), *edges),
        problem.in_torch(
            "torch embedding_bag", embedding_bag(reduce), graph.sources, graph.offsets
        ),
    ]
    if reduce == "sum":
        entries.append(
            problem.in_torch("torch sparse.mm", lambda x, a: torch.sparse.mm(a, x), matrix)
        )
    if on_cpu():  # With `reduce` it is another kernel, which only the CPU has.
        # Its gradient is wrong with int32 indices once rows times columns exceed their range.
        matrix = functools.partial(adjacency, graph, wide=True)
        entries.append(
            problem.in_torch(
                "torch sparse.mm reduce", lambda x, a: torch.sparse.mm(a, x, reduce), matrix
            )
        )
    return entries
