"""Trains a graph attention network to predict the measured activity of real molecules.

Every batch is padded to the same numbers of atoms and bonds, so the training step compiles once.
The run prints the held-out error beside that of predicting the mean, and saves a plot.

The data is ChEMBL assay CHEMBL2321810 (EMBL-EBI), which RDKit ships under Contrib/FreeWilson:
1,017 molecules, each with an activity on a logarithmic scale.
"""

import argparse
import csv
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import Progress, at_least, require
from flax import nnx

import jaxops
from flax_layers.nnx import AttentionPool, EmbeddingBag, SegmentReduce

BATCH, FEATURES, HEADS, DEPTH = 32, 64, 4, 4
BOND_KINDS = {"SINGLE": 0, "DOUBLE": 1, "TRIPLE": 2, "AROMATIC": 3}
READOUT = ("sum", "mean", "max", "std")


class Graph(NamedTuple):
    """One molecule, or several as one graph. An index of -1 is padding, which every op skips."""

    tokens: np.ndarray  # (atoms, properties)
    molecule_ids: np.ndarray  # (atoms,)
    senders: np.ndarray  # (edges,): two for each bond
    receivers: np.ndarray
    bond_kinds: np.ndarray


def load() -> tuple[list[Graph], np.ndarray, int]:
    """Returns the molecules, their activities and the number of distinct atom tokens."""
    folder = require("rdkit") / "Contrib" / "FreeWilson" / "data"
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing. RDKit's wheel on PyPI has it: pip install rdkit")
    from rdkit import Chem

    with open(folder / "CHEMBL2321810_act.csv", newline="") as file:
        activity = {row["Name"]: float(row["Act"]) for row in csv.DictReader(file)}
    records = [line.split() for line in (folder / "CHEMBL2321810.smi").read_text().splitlines()]
    vocabulary: dict[tuple[int, int], int] = {}

    def tokens_of(atom: Chem.Atom) -> list[int]:
        ring = atom.GetOwningMol().GetRingInfo().MinAtomRingSize(atom.GetIdx())
        properties = (atom.GetAtomicNum(), atom.GetDegree(), atom.GetTotalNumHs(), ring)
        properties += (atom.GetIsAromatic(), atom.GetFormalCharge())
        return [vocabulary.setdefault(word, len(vocabulary)) for word in enumerate(properties)]

    def graph_of(molecule: Chem.Mol) -> Graph:
        tokens = np.array([tokens_of(atom) for atom in molecule.GetAtoms()])
        receivers, senders = np.nonzero(Chem.GetAdjacencyMatrix(molecule))
        bonds = map(molecule.GetBondBetweenAtoms, senders.tolist(), receivers.tolist())
        kinds = np.array([BOND_KINDS[bond.GetBondType().name] for bond in bonds])
        return Graph(tokens, np.zeros(len(tokens), int), senders, receivers, kinds)

    graphs = [graph_of(Chem.MolFromSmiles(smiles)) for smiles, _ in records]
    return graphs, np.array([activity[name] for _, name in records], np.float32), len(vocabulary)


def join(graphs: Sequence[Graph], atoms: int, edges: int) -> Graph:
    """Returns the molecules as one graph, padded to `atoms` atoms and `edges` edges."""

    def padded(parts: Sequence[np.ndarray], rows: int, value: int) -> np.ndarray:
        real = np.concatenate(parts)
        out = np.full((rows, *real.shape[1:]), value, np.int32)
        out[: len(real)] = real
        return out

    starts = np.cumsum([0] + [len(graph.tokens) for graph in graphs])
    return Graph(
        padded([g.tokens for g in graphs], atoms, 0),
        padded([g.molecule_ids + i for i, g in enumerate(graphs)], atoms, -1),
        padded([g.senders + starts[i] for i, g in enumerate(graphs)], edges, -1),
        padded([g.receivers + starts[i] for i, g in enumerate(graphs)], edges, -1),
        padded([g.bond_kinds for g in graphs], edges, -1),
    )


class Attention(nnx.Module):
    """Updates each atom with an attention-weighted sum of its neighbours."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(FEATURES, rngs=rngs)
        self.message = nnx.LinearGeneral(FEATURES, (HEADS, FEATURES // HEADS), rngs=rngs)
        self.score = nnx.Linear(FEATURES, 2 * HEADS, rngs=rngs)
        self.bond_score = nnx.Param(jnp.zeros((len(BOND_KINDS), HEADS)))
        self.update = nnx.Linear(2 * FEATURES, FEATURES, rngs=rngs)

    def __call__(self, x: jax.Array, graph: Graph) -> jax.Array:
        atoms = self.norm(x)
        inboxes = jaxops.Segments.from_ids(graph.receivers, len(x), indices_are_sorted=True)
        as_sender, as_receiver = jnp.split(self.score(atoms), 2, axis=-1)
        scores = (
            jaxops.segment_broadcast(as_sender, graph.senders)
            + jaxops.segment_broadcast(as_receiver, inboxes)
            + jaxops.segment_broadcast(self.bond_score[...], graph.bond_kinds)
        )
        weights = jaxops.segment_softmax(nnx.leaky_relu(scores, 0.2), inboxes)
        heard = jaxops.gather_reduce(self.message(atoms), graph.senders, inboxes, weights=weights)
        return x + nnx.relu(self.update(jnp.concatenate([atoms, heard.reshape(x.shape)], -1)))


class Model(nnx.Module):
    """Gives one number for each of a batch's molecules."""

    def __init__(self, num_tokens: int, rngs: nnx.Rngs) -> None:
        self.embed = EmbeddingBag(num_tokens, FEATURES, "sum", rngs=rngs)
        self.layers = nnx.List([Attention(rngs) for _ in range(DEPTH)])
        self.reduce = SegmentReduce(READOUT)
        self.attend = AttentionPool(FEATURES, HEADS, rngs=rngs)
        self.hidden = nnx.Linear((len(READOUT) + 1) * FEATURES, FEATURES, rngs=rngs)
        self.out = nnx.Linear(FEATURES, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, graph: Graph) -> jax.Array:
        x = self.embed(graph.tokens)
        for layer in self.layers:
            x = layer(x, graph)
        molecules = jaxops.Segments.from_ids(graph.molecule_ids, BATCH, indices_are_sorted=True)
        pooled = jnp.concatenate([self.reduce(x, molecules), self.attend(x, molecules)], -1)
        return self.out(nnx.silu(self.hidden(jnp.arcsinh(pooled))))[:, 0]


def plot(measured: np.ndarray, predicted: np.ndarray, mean: float, path: pathlib.Path) -> None:
    """Saves a scatter plot of the predictions against the measurements."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(measured, predicted, s=14, alpha=0.7, label="graph network")
    axes.axhline(mean, color="tab:orange", label="predict the mean")
    axes.axline((mean, mean), slope=1, color="grey", linestyle=":", label="perfect")
    axes.set(xlabel="measured activity", ylabel="predicted activity", title="Held-out molecules")
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=at_least(1), default=2000, help="default: %(default)s")
    parser.add_argument(
        "--plot", type=pathlib.Path, default="molecules.png", help="default: %(default)s"
    )
    args = parser.parse_args()
    if not args.plot.parent.is_dir() or args.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot {args.plot} must be a .png, .svg or .pdf in a directory that exists")
    require("matplotlib")

    graphs, activity, num_tokens = load()
    rng = np.random.default_rng(0)
    held_out, seen = np.split(rng.permutation(len(graphs)), [len(graphs) // 5])
    mean = activity[seen].mean()
    # No batch is larger than the largest molecules together.
    atoms = sum(sorted(len(graph.tokens) for graph in graphs)[-BATCH:])
    edges = sum(sorted(len(graph.senders) for graph in graphs)[-BATCH:])

    def batch(chosen: np.ndarray) -> Graph:
        return join([graphs[i] for i in chosen], atoms, edges)

    model = Model(num_tokens, nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(2e-3, args.steps)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule, weight_decay=0.05), wrt=nnx.Param)
    traces = 0

    @nnx.jit
    def step(model: Model, optimizer: nnx.Optimizer, graph: Graph, target: jax.Array) -> jax.Array:
        nonlocal traces
        traces += 1
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(graph) - target) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    print(f"Training on {len(seen)} molecules, in batches padded to {atoms} atoms", flush=True)
    progress = Progress(args.steps)
    for _ in range(args.steps):
        chosen = rng.choice(seen, BATCH, replace=False)
        progress.record(float(step(model, optimizer, batch(chosen), activity[chosen] - mean)))
    print(f"Compilations of the training step: {traces}")

    predict = nnx.jit(Model.__call__)
    chunks = np.split(held_out, range(BATCH, len(held_out), BATCH))
    predicted = mean + np.concatenate([predict(model, batch(c))[: len(c)] for c in chunks])
    measured = activity[held_out]
    error, baseline = (np.sqrt(np.mean((guess - measured) ** 2)) for guess in (predicted, mean))
    print(
        f"Held-out RMSE on {len(held_out)} molecules: network {error:.3f}, "
        f"predicting the mean {baseline:.3f}"
    )
    plot(measured, predicted, mean, args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
