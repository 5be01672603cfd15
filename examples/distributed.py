"""Trains one graph network with the graph's nodes and edges split over several processes.

The graph links each of scikit-learn's handwritten digits (the UCI set by Alpaydin and Kaynak) to
its nearest neighbours, and a tenth of the nodes are labelled. `jaxops.partition_graph` gives each
device a part: some nodes and the edges that lead to them. A device holds the parameters and its
part, and in each layer it receives only the rows that its edges read.

By default this starts two CPU processes on the loopback interface. To use several machines, run it
on each with the same --coordinator and --processes, and its own --process-id. At the end the first
process trains again by itself, and fails unless the two runs had the same loss at every step.
"""

import argparse
import functools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from common import Progress, at_least
from jax.sharding import AxisType, Mesh, NamedSharding
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph

import jaxops

NEIGHBOURS, TOLERANCE = 10, 1e-4


class Nodes(NamedTuple):
    """Each node's features and label, and whether that is `given` for training or `hidden`.

    Padding is zeros, so it is neither.
    """

    x: Any
    labels: Any
    given: Any
    hidden: Any


class Edges(NamedTuple):
    sources: Any
    targets: Any
    weights: Any


class GCN(nn.Module):
    """A two-layer graph convolutional network. `propagate` sums over each node's neighbours."""

    @nn.compact
    def __call__(self, x: jax.Array, propagate: Callable[[jax.Array], jax.Array]) -> jax.Array:
        x = nn.gelu(propagate(nn.Dense(64)(x)))
        return propagate(nn.Dense(10)(x))


def predict_whole(params: Any, x: jax.Array, edges: Edges) -> jax.Array:
    def propagate(x: jax.Array) -> jax.Array:
        return jaxops.gather_reduce(x, edges.sources, edges.targets, len(x), weights=edges.weights)

    return GCN().apply(params, x, propagate)


def predict_part(params: Any, x: jax.Array, edges: tuple[jaxops.GraphPartition, Any]) -> jax.Array:
    """Runs on each device, inside `shard_map`."""
    graph, weights = edges

    def propagate(x: jax.Array) -> jax.Array:
        table = graph.with_halo(x, "parts")
        return jaxops.gather_reduce(table, graph.sources, graph.targets, weights=weights)

    return GCN().apply(params, x, propagate)


def load() -> tuple[Nodes, Edges]:
    """Returns the graph with its edges in a random order, weighted as a GCN's are."""
    pixels, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    # The noise breaks ties in distance, so that every machine builds the same graph.
    near = kneighbors_graph(
        pixels + rng.normal(0, 0.01, pixels.shape), NEIGHBOURS, include_self=True
    )
    targets, sources = rng.permutation(np.array((near + near.T).nonzero(), np.int32), axis=1)
    degree = np.bincount(targets).astype(np.float32)
    is_given = np.arange(len(labels)) % 10 == 0
    nodes = Nodes((pixels / 16).astype(np.float32), labels, is_given, ~is_given)
    return nodes, Edges(sources, targets, (degree[sources] * degree[targets]) ** -0.5)


def partition(edges: Edges, num_nodes: int, rows: NamedSharding) -> jaxops.GraphPartition:
    """Keeps neighbours together, and gives each of this process's devices its own part."""
    adjacency = csr_array((edges.weights, (edges.targets, edges.sources)), (num_nodes, num_nodes))
    ranks = np.argsort(reverse_cuthill_mckee(adjacency, symmetric_mode=True))
    parts = rows.num_devices
    graph = jaxops.partition_graph(
        edges.sources, edges.targets, num_nodes, parts, owners=ranks * parts // num_nodes
    )
    # `jax.device_put` would gather every process's copy on the devices, to compare them.
    return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, rows, a.__getitem__), graph)


def train(
    predict: Callable[..., jax.Array], params: Any, nodes: Nodes, edges: Any, steps: int, home: Any
) -> tuple[np.ndarray, float]:
    """Returns the loss at each step, and the accuracy on the unlabelled nodes.

    `home` is the device or sharding that holds the parameters.
    """
    optimizer = optax.adam(1e-2)

    def loss_of(params: Any, nodes: Nodes, edges: Any) -> jax.Array:
        logits = predict(params, nodes.x, edges)
        losses = optax.softmax_cross_entropy(logits, nodes.labels[:, None] == np.arange(10)[None])
        return losses.mean(where=nodes.given)

    @jax.jit
    def step(params: Any, state: Any, nodes: Nodes, edges: Any) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(params, nodes, edges)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    @jax.jit
    def accuracy(params: Any, nodes: Nodes, edges: Any) -> jax.Array:
        guesses = predict(params, nodes.x, edges).argmax(-1)
        return (guesses == nodes.labels).mean(where=nodes.hidden)

    params, state = jax.device_put((params, jax.device_get(optimizer.init(params))), home)
    progress = Progress(steps)
    for _ in range(steps):
        params, state, loss = step(params, state, nodes, edges)
        progress.record(float(loss))
    return np.array(progress.losses), float(accuracy(params, nodes, edges))


def count_own(mask: jax.Array) -> int:
    """How many true entries this process's devices hold."""
    return sum(int(shard.data.sum()) for shard in mask.addressable_shards)


def work(steps: int) -> None:
    """Runs in every process, once they have connected."""
    if jax.process_index():
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    nodes, edges = load()
    init = jax.jit(functools.partial(GCN().init, propagate=lambda x: x))
    params = jax.device_get(init(jax.random.key(0), np.zeros_like(nodes.x[:1])))

    mesh = Mesh(jax.devices(), ("parts",), axis_types=(AxisType.Explicit,))
    by_parts, whole = jax.P("parts"), jax.P()
    graph = partition(edges, len(nodes.x), NamedSharding(mesh, by_parts))
    # The graph is on devices by now, so each process places only the rows of its own.
    placed = graph.place_nodes(nodes), (graph, graph.place_edges(edges.weights))
    print(
        f"{jax.process_count()} processes; this one holds {count_own(graph.targets.mask)} of "
        f"{len(edges.sources)} edges and {count_own(graph.node_mask)} of {len(nodes.x)} nodes. "
        f"A device receives {graph.halo_per_part} rows in each layer."
    )
    predict = jax.shard_map(
        predict_part, mesh=mesh, in_specs=(whole, by_parts, by_parts), out_specs=by_parts
    )
    losses, accuracy = train(predict, params, *placed, steps, NamedSharding(mesh, whole))
    print(f"Accuracy on the unlabelled nodes: {accuracy:.1%}")
    jax.distributed.shutdown()
    if jax.process_index():
        return

    print("One process, with the whole graph")
    expected, _ = train(predict_whole, params, nodes, edges, steps, jax.local_devices()[0])
    gap = np.max(np.abs(losses - expected) / expected)
    print(f"Final loss: {losses[-1]:.6f} distributed, {expected[-1]:.6f} in one process")
    print(f"Largest relative difference in loss over {steps} steps: {gap:.1e}")
    if not gap <= TOLERANCE:
        raise SystemExit(f"The losses differ by more than {TOLERANCE}.")


def launch(processes: int, steps: int) -> None:
    """Runs this file as several CPU processes, and stops them all as soon as one fails."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--coordinator={address}", f"--processes={processes}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    workers = [
        subprocess.Popen([*command, f"--steps={steps}", f"--process-id={i}"], env=environment)
        for i in range(processes)
    ]
    try:
        while (codes := [worker.poll() for worker in workers]) != [0] * processes:
            if any(codes):
                raise SystemExit(f"A process failed. Exit codes: {codes}")
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=at_least(1), default=100, help="default: %(default)s")
    parser.add_argument("--processes", type=at_least(1), default=2, help="default: %(default)s")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    parser.add_argument("--process-id", type=int, help="from 0 to one less than --processes")
    args = parser.parse_args()
    if args.coordinator is None and args.process_id is None:
        launch(args.processes, args.steps)
        return
    if ":" not in (args.coordinator or "") or args.process_id not in range(args.processes):
        parser.error(
            f"pass both --coordinator HOST:PORT and a --process-id from 0 to {args.processes - 1}"
        )
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,
    )
    work(args.steps)


if __name__ == "__main__":
    main()
