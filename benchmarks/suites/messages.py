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
# Each atom has about 50 neighbours. A neighbour list comes sorted by one of its ends.
LIQUID = Rows(400_000, 3, 8_000)
SMALL_GRAPHS, DEEP = 256, 24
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
    for name, factor in (("pair potential", 1), ("fifty times", 50)):
        graph = LIQUID.times(scale * factor)
        race = functools.partial(_race, pair_potential, graph)
        yield Workload(name, describe(graph), [Cell("energy and forces", race, _TOLERANCES)])
    graphs = max(round(SMALL_GRAPHS * scale), 2)
    cell = Cell("grad of vmap", functools.partial(_small_graphs, graphs), _TOLERANCES)
    yield Workload("small graphs", f"{graphs} x 32 edges, an MLP of width 1,024", [cell])
    graph, layers = GRAPH.times(scale), max(round(DEEP * min(scale, 1)), 1)
    cell = Cell("compiling the gradient", functools.partial(_compiling, graph, layers), None)
    yield Workload(f"{DEEP} edge MLPs", describe(graph), [cell])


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
    return _both(problem, function, *constants, graph.sources, graph.ids)


def _both(
    problem: Problem, function: Function, *constants: Any, **options: Any
) -> list[Contestant]:
    ours, plain = (functools.partial(function, f) for f in (jaxops.gather_map_reduce, unchunked))
    return [
        problem.in_jax("jaxops", ours, *constants, role="ours", **options),
        problem.in_jax("jax.ops", plain, *constants, **options),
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


def pair_potential(graph: Rows) -> tuple[Any, ...]:
    """Lennard-Jones with a soft core, in a periodic box. The backward pass gives the forces."""

    def pair(source: Any, target: Any, _: Any) -> Any:
        step = target - source
        squared = ((step - 4 * jnp.round(step / 4)) ** 2).sum(1)
        sixth = (squared + 0.8) ** -3
        return jnp.where(squared < 2.5**2, 4 * (sixth**2 - sixth), 0)

    def energy(propagate: Function, positions: Any, *edges: Any) -> Any:
        data = {"source_data": positions, "target_data": positions}
        return propagate(pair, *edges, len(positions), **data)

    return Problem((2 * graph.nodes,), jnp.ones(graph.segments)), energy


def _small_graphs(graphs: int, nodes: int = 12, edges: int = 32) -> list[Contestant]:
    def layer(propagate: Function, first: Any, second: Any, *batch: Any) -> Any:
        def message(source: Any, target: Any, _: Any) -> Any:
            return jax.nn.silu(jnp.concatenate([source, target], 1) @ first) @ second

        def of_graph(x: Any, *ends: Any) -> Any:
            return propagate(message, *ends, nodes, source_data=x, target_data=x)

        return jax.vmap(of_graph)(*batch)

    weights = noise((128, 1024), 3) / 8, noise((1024, 1024), 4) / 32
    problem = Problem(weights, noise((graphs, nodes, 1024), 2))
    ends = jax.random.randint(jax.random.key(0), (2, graphs, edges), 0, nodes)
    return _both(problem, layer, noise((graphs, nodes, 64), 1), *ends)


def _compiling(graph: Rows, layers: int) -> list[Contestant]:
    """Each call traces, lowers and compiles the whole model, and runs nothing."""
    problem, layer, e = edge_mlp(graph)
    x, *weights = problem.inputs

    def compile_model(propagate: Function) -> Any:
        def loss(weights: Any, x: Any, *graph: Any) -> Any:
            for own in weights:
                x += layer(propagate, x, *own, *graph)
            return x.sum()

        jax.jit(jax.grad(loss)).lower([weights] * layers, x, e, graph.sources, graph.ids).compile()
        return x

    return _both(Problem(()), compile_model, jit=False)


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
