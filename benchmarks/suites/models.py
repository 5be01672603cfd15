"""The value and parameter gradients of two-layer GraphSAGE and graph attention networks."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.contestants import Contestant, Function, Problem, to_torch
from benchmarks.data import Rows, noise
from benchmarks.harness import Cell, Workload
from benchmarks.machine import torch, torch_geometric
from benchmarks.suites.gather import adjacency, describe, gather_reduce
from benchmarks.suites.pooling import jax_ops
from benchmarks.suites.softmax import plain_softmax, softmax

GRAPH = Rows(400_000, 64, 20_000, "power law")
HEADS = 4
# Rounding moves the odd activation across a ReLU's kink, which changes a gradient visibly.
_TOLERANCES = (1e-3, 3e-2)


def workloads(scale: float) -> Iterator[Workload]:
    # A step holds several arrays the size of the node features, so half the usual growth will do.
    graph = GRAPH.sized_as_graph(scale, itemsize=8)
    cells = [
        Cell("sage step", functools.partial(_sage, graph), _TOLERANCES),
        Cell("gat step", functools.partial(_gat, graph), _TOLERANCES),
    ]
    yield Workload("two layers", describe(graph), cells)


def _sage(graph: Rows) -> list[Contestant]:
    width = graph.features
    problem = _problem(graph, (width, width), (width, width))

    def plain_mean(x: jax.Array, sources: jax.Array, ids: jax.Array) -> jax.Array:
        total = jax_ops(graph, "sum")
        return total(x[sources], ids) / jnp.maximum(total(jnp.ones((graph.rows, 1)), ids), 1)

    def layer(mean: Function, weights: Any, x: jax.Array, *edges: jax.Array) -> jax.Array:
        return _linear(mean(x, *edges), weights[0]) + _linear(x, weights[1])

    def sage_conv() -> Any:
        return torch_geometric.nn.SAGEConv(width, width, bias=False)

    def graph_conv() -> Any:
        # The same layer, but able to use the transpose that an EdgeIndex caches.
        return torch_geometric.nn.GraphConv(width, width, aggr="mean", bias=False)

    names = ("lin_l.weight", "lin_r.weight")
    return [
        _in_jax(problem, graph, "jaxops", functools.partial(layer, gather_reduce(graph, "mean"))),
        _in_jax(problem, graph, "jax.ops", functools.partial(layer, plain_mean)),
        _in_pyg(problem, graph, "edge list", sage_conv, names),
        _in_pyg(problem, graph, "sparse matrix", sage_conv, names),
        _in_pyg(problem, graph, "EdgeIndex", graph_conv, ("lin_rel.weight", "lin_root.weight")),
    ]


def _gat(graph: Rows) -> list[Contestant]:
    width = graph.features
    attention = (1, HEADS, width // HEADS)
    problem = _problem(graph, (width, width), attention, attention)

    def ours(h: Any, at_source: Any, at_target: Any, sources: Any, ids: Any) -> jax.Array:
        scores = jaxops.segment_broadcast(at_source, sources)
        scores += jaxops.segment_broadcast(at_target, ids)
        weights = softmax(graph)(jax.nn.leaky_relu(scores, 0.2), ids)
        return gather_reduce(graph, "sum")(h, sources, ids, weights=weights)

    def plain(h: Any, at_source: Any, at_target: Any, sources: Any, ids: Any) -> jax.Array:
        scores = jax.nn.leaky_relu(at_source[sources] + at_target[ids], 0.2)
        return jax_ops(graph, "sum")(plain_softmax(graph, scores, ids)[..., None] * h[sources], ids)

    def layer(attend: Function, weights: Any, x: jax.Array, *edges: jax.Array) -> jax.Array:
        h = _linear(x, weights[0]).reshape(len(x), HEADS, -1)
        return attend(h, (h * weights[1]).sum(-1), (h * weights[2]).sum(-1), *edges).reshape(
            x.shape
        )

    def gat_conv() -> Any:
        return torch_geometric.nn.GATConv(
            width, width // HEADS, HEADS, add_self_loops=False, bias=False
        )

    return [
        _in_jax(problem, graph, "jaxops", functools.partial(layer, ours)),
        _in_jax(problem, graph, "jax.ops", functools.partial(layer, plain)),
        *(
            _in_pyg(problem, graph, form, gat_conv, ("lin.weight", "att_src", "att_dst"))
            for form in ("edge list", "EdgeIndex")
        ),
    ]


def _problem(graph: Rows, *layer_shapes: tuple[int, ...]) -> Problem:
    weights = [noise(shape, 3 + i) / 4 for i, shape in enumerate(2 * layer_shapes)]
    return graph.problem(True, *weights)


def _linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.matmul(x, weight.T, precision="highest")  # PyTorch's default; JAX's is TF32 on GPUs.


def _two_layers(layer: Function, relu: Function, weights: Any, x: Any, *edges: Any) -> Any:
    half = len(weights) // 2
    return layer(weights[half:], relu(layer(weights[:half], x, *edges)), *edges)


def _in_jax(problem: Problem, graph: Rows, name: str, layer: Function) -> Contestant:
    def model(*arrays: jax.Array) -> jax.Array:
        return _two_layers(layer, jax.nn.relu, arrays[:-3], *arrays[-3:])

    role: Any = "ours" if name == "jaxops" else "peer"
    return problem.in_jax(name, model, graph.nodes, graph.sources, graph.ids, role=role)


def _in_pyg(
    problem: Problem, graph: Rows, form: str, make_conv: Function, names: tuple[str, ...]
) -> Contestant:
    def edges() -> Any:
        if form == "sparse matrix":
            return adjacency(graph)
        pairs = torch.stack([to_torch(graph.sources), to_torch(graph.ids)]).long()
        if form == "edge list":
            return pairs
        size = (graph.segments, graph.segments)
        return torch_geometric.EdgeIndex(pairs, sparse_size=size, sort_order="col").fill_cache_()

    def layer(weights: Any, x: Any, edges: Any, conv: Any) -> Any:
        return torch.func.functional_call(conv, dict(zip(names, weights, strict=True)), (x, edges))

    def model(*tensors: Any) -> Any:
        return _two_layers(layer, torch.relu, tensors[:-3], *tensors[-3:])

    return problem.in_torch(
        f"PyG {form}", model, graph.nodes, edges, make_conv, needs="torch_geometric"
    )
