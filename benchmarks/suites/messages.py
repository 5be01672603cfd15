"""Whole layers whose messages are arbitrary functions, and attention on edges sorted once."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.contestants import Contestant, Function, Problem
from benchmarks.data import Rows, noise
from benchmarks.harness import Cell, Workload
from benchmarks.suites.gather import describe

GRAPH = Rows(400_000, 64, 20_000, shuffled=True)
# Plain JAX holds 36 KB for each edge of the tensor-product network.
CRYSTAL = Rows(100_000, 32, 2_500, shuffled=True)
EDGE_FEATURES, RADIAL_FEATURES, HEADS, LAYERS = 16, 8, 4, 3
_TOLERANCES = (1e-3, 3e-2)  # as in models.py


def workloads(scale: float) -> Iterator[Workload]:
    for name, factor in (("graph", 1), ("ten times", 10)):
        graph = GRAPH.times(scale * factor)
        cells = [
            Cell(f"{op} + backward", functools.partial(_race, model, graph), _TOLERANCES)
            for op, model in (("relu", relu), ("edge MLP", edge_mlp))
        ]
        cells.append(
            Cell("attention, sorted once", functools.partial(_attention, graph), _TOLERANCES)
        )
        yield Workload(name, describe(graph), cells)
    graph = CRYSTAL.times(scale)
    cell = Cell("loss on forces", functools.partial(_race, force_field, graph), _TOLERANCES)
    yield Workload("tensor products", describe(graph), [cell])


def unchunked(
    fn: Function, sources: jax.Array, targets: jax.Array, num_segments: int, **data: Any
) -> Any:
    """`gather_map_reduce` as a user of plain JAX writes it."""
    pairs = (("source_data", sources), ("target_data", targets))
    rows = (jax.tree.map(lambda a, i=index: a[i], data.get(name)) for name, index in pairs)
    messages = fn(*rows, data.get("edge_data"))
    return jax.tree.map(lambda a: jax.ops.segment_sum(a, targets, num_segments), messages)


def _race(model: Function, graph: Rows) -> list[Contestant]:
    """A model gives its problem, its function of `(propagate, *arrays)`, and its constants."""
    problem, function, *constants = model(graph)
    constants += [graph.sources, graph.ids]
    ours = functools.partial(function, jaxops.gather_map_reduce)
    return [
        problem.in_jax("jaxops", ours, *constants, role="ours"),
        problem.in_jax("jax.ops", functools.partial(function, unchunked), *constants),
    ]


def relu(graph: Rows) -> tuple[Any, ...]:
    def layer(propagate: Function, x: Any, w: Any, e: Any, *edges: Any) -> Any:
        def message(source: Any, _: Any, edge: Any) -> Any:
            return jax.nn.relu(source + edge @ w)

        return propagate(message, *edges, len(x), source_data=x, edge_data=e)

    problem = graph.problem(True, graph.nodes, noise((EDGE_FEATURES, graph.features), 3))
    return problem, layer, noise((graph.rows, EDGE_FEATURES), 4)


def edge_mlp(graph: Rows) -> tuple[Any, ...]:
    def layer(propagate: Function, x: Any, first: Any, second: Any, e: Any, *edges: Any) -> Any:
        def message(*rows: Any) -> Any:
            return jax.nn.silu(jnp.concatenate(rows, 1) @ first) @ second

        return propagate(message, *edges, len(x), source_data=x, target_data=x, edge_data=e)

    width = graph.features
    weights = noise((2 * width + EDGE_FEATURES, width), 3) / 8, noise((width, width), 5) / 8
    return graph.problem(True, graph.nodes, *weights), layer, noise((graph.rows, EDGE_FEATURES), 4)


def force_field(graph: Rows) -> tuple[Any, ...]:
    """Scalars, vectors and matrices on each atom, each coupled to the direction of each bond."""
    width, atoms = graph.features, graph.segments

    def message(hidden: Any, last: Any, source: Any, target: Any, _: Any) -> Any:
        position, (s, v, m) = source
        step = target - position
        length = jnp.sqrt((step**2).sum(1, keepdims=True) + 0.01)
        waves = jnp.sin(length * jnp.arange(1.0, RADIAL_FEATURES + 1)[None]) / length
        w = jnp.split(jax.nn.silu(waves @ hidden) @ last, 9, axis=1)
        u = (step / length)[:, :, None]
        uu = u[:, :, None] * u[:, None] - jnp.eye(3)[None, :, :, None] / 3
        uv, mu = (u * v).sum(1), (m * u[:, None]).sum(2)
        return (
            w[0] * s + w[1] * uv + w[2] * (u * mu).sum(1),
            w[3][:, None] * v + (w[4] * s)[:, None] * u + w[5][:, None] * mu,
            w[6][:, None, None] * m
            + (w[7] * s)[:, None, None] * uu
            + (w[8][:, None] * v)[:, None] * u[:, :, None],
        )

    def energy(positions: Any, propagate: Function, weights: Any, x: Any, *edges: Any) -> Any:
        state = (x, jnp.zeros((atoms, 3, width)), jnp.zeros((atoms, 3, 3, width)))
        for hidden, last, mixing in zip(*weights, strict=True):
            data = {"source_data": (positions, state), "target_data": positions}
            sums = propagate(functools.partial(message, hidden, last), *edges, atoms, **data)
            s, v, m = (old + new @ mixing for old, new in zip(state, sums, strict=True))
            state = jax.nn.silu(s), v * jax.nn.sigmoid(s)[:, None], m
        return state[0].sum()

    def loss(propagate: Function, *arrays: Any) -> Any:
        forces = jax.grad(energy)(arrays[3], propagate, arrays[:3], *arrays[4:])
        return jnp.mean(forces**2, keepdims=True)

    shapes = ((RADIAL_FEATURES, 64), (64, 9 * width), (width, width))
    weights = tuple(noise((LAYERS, *shape), 3 + i) / 8 for i, shape in enumerate(shapes))
    return Problem(weights, jnp.ones((1, 1))), loss, 4 * noise((atoms, 3), 7), graph.nodes


def _attention(graph: Rows) -> list[Contestant]:
    def layers(x: Any, w: Any, sources: Any, targets: Any) -> Any:
        for projections in w:
            q, k, v = ((x @ matrix).reshape(len(x), HEADS, -1) for matrix in projections)
            scores = jaxops.gather_dot(k, sources, q, targets) / 4
            shares = jaxops.segment_softmax(scores, targets, len(x))
            x += jaxops.gather_reduce(v, sources, targets, len(x), weights=shares).reshape(x.shape)
        return x

    def sorted_once(x: Any, w: Any, sources: Any, targets: Any) -> Any:
        segments, order = jaxops.Segments.from_unsorted(targets, len(x))
        return layers(x, w, sources[order], segments)

    weights = noise((LAYERS, 3, graph.features, graph.features), 3) / 8
    problem, edges = graph.problem(True, graph.nodes, weights), (graph.sources, graph.ids)
    return [
        problem.in_jax("jaxops", sorted_once, *edges, role="ours"),
        problem.in_jax("jaxops unsorted", layers, *edges, role="baseline"),
    ]
