"""Trains one graph network with the graph's nodes and edges split over several processes.

The graph links each of scikit-learn's handwritten digits (the UCI set by Alpaydin and Kaynak) to
its nearest neighbours, and a tenth of the nodes are labelled. Every device holds the parameters,
and its share of the nodes and of the edges. The model is the same as on one device.

By default this starts two CPU processes on the loopback interface. To use several machines, run it
on each with the same --coordinator and --processes, and its own --process-id. At the end the first
process trains again by itself, and fails unless the two runs had the same loss at every step.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from common import Progress, at_least
from jax.sharding import AxisType, Mesh, NamedSharding
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph

import jaxops

NEIGHBOURS, TOLERANCE = 10, 1e-4


class Edges(NamedTuple):
    """Weighted edges. An index of -1 is padding."""

    senders: Any
    receivers: Any
    weights: Any


class Graph(NamedTuple):
    """Each node's features, and its label: `given` for training or `hidden`, and otherwise -1."""

    x: Any
    given: Any
    hidden: Any
    edges: Edges


def propagate(x: jax.Array, edges: Edges) -> jax.Array:
    """Gives each node the weighted sum of its neighbours, on one device or on many."""
    sharding = jax.typeof(x).sharding
    return jaxops.gather_reduce(
        x,
        edges.senders,
        edges.receivers,
        len(x),
        weights=edges.weights,
        out_sharding=None if sharding.mesh.empty else sharding,
    )


def shard(arrays: Any, mesh: Mesh) -> Any:
    """Pads arrays with -1 to equal shares, and gives each of this process's devices its own."""

    def place(array: np.ndarray) -> jax.Array:
        padding = np.full((-len(array) % mesh.size, *array.shape[1:]), -1, array.dtype)
        array, sharding = np.concatenate([array, padding]), NamedSharding(mesh, jax.P("shares"))
        return jax.make_array_from_callback(array.shape, sharding, lambda share: array[share])

    return jax.tree.map(place, arrays)


class GCN(nn.Module):
    """A two-layer graph convolutional network."""

    @nn.compact
    def __call__(self, x: jax.Array, edges: Edges) -> jax.Array:
        x = nn.gelu(propagate(nn.Dense(64)(x), edges))
        return propagate(nn.Dense(10)(x), edges)


def load() -> Graph:
    """Returns the graph with its edges in a random order, weighted as a GCN's are."""
    pixels, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    # The noise breaks ties in distance, so that every machine builds the same graph.
    near = kneighbors_graph(
        pixels + rng.normal(0, 0.01, pixels.shape), NEIGHBOURS, include_self=True
    )
    receivers, senders = rng.permutation(np.array((near + near.T).nonzero(), np.int32), axis=1)
    degree = np.bincount(receivers).astype(np.float32)
    edges = Edges(senders, receivers, (degree[senders] * degree[receivers]) ** -0.5)
    is_given = np.arange(len(labels)) % 10 == 0
    given, hidden = (np.where(mask, labels, -1).astype(np.int32) for mask in (is_given, ~is_given))
    return Graph((pixels / 16).astype(np.float32), given, hidden, edges)


def train(params: Any, graph: Graph, steps: int, home: Any) -> tuple[np.ndarray, float]:
    """Returns the loss at each step, and the accuracy on the unlabelled nodes.

    `home` is the device or sharding that holds the parameters.
    """
    optimizer = optax.adam(1e-2)

    def loss_of(params: Any, graph: Graph) -> jax.Array:
        logits = GCN().apply(params, graph.x, graph.edges)
        losses = optax.softmax_cross_entropy(logits, graph.given[:, None] == np.arange(10)[None])
        return losses.sum() / (graph.given >= 0).sum()

    @jax.jit
    def step(params: Any, state: Any, graph: Graph) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(params, graph)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    @jax.jit
    def accuracy(params: Any, graph: Graph) -> jax.Array:
        guesses = GCN().apply(params, graph.x, graph.edges).argmax(-1)
        return (guesses == graph.hidden).sum() / (graph.hidden >= 0).sum()

    params, state = jax.device_put((params, jax.device_get(optimizer.init(params))), home)
    progress = Progress(steps)
    for _ in range(steps):
        params, state, loss = step(params, state, graph)
        progress.record(float(loss))
    return np.array(progress.losses), float(accuracy(params, graph))


def work(steps: int) -> None:
    """Runs in every process, once they have connected."""
    if jax.process_index():
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    graph = load()
    params = jax.device_get(jax.jit(GCN().init)(jax.random.key(0), graph.x, graph.edges))

    mesh = Mesh(jax.devices(), ("shares",), axis_types=(AxisType.Explicit,))
    shares = shard(graph, mesh)
    nodes, edges = (
        f"{sum(len(part.data) for part in own.addressable_shards)} of {len(whole)}"
        for own, whole in [(shares.x, graph.x), (shares.edges.senders, graph.edges.senders)]
    )
    print(f"{jax.process_count()} processes; this one holds {edges} edges and {nodes} nodes")
    losses, accuracy = train(params, shares, steps, NamedSharding(mesh, jax.P()))
    print(f"Accuracy on the unlabelled nodes: {accuracy:.1%}")
    jax.distributed.shutdown()
    if jax.process_index():
        return

    print("One process, with the whole graph")
    expected, _ = train(params, graph, steps, jax.local_devices()[0])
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
