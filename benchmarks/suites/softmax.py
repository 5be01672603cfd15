"""`segment_softmax` with its backward pass, as in graph attention."""

import functools
import importlib.util
from collections.abc import Iterator

import jax

import jaxops
from benchmarks import limits, plain
from benchmarks.contestants import Contestant, Function, Problem, as_long
from benchmarks.data import Rows, noise, op_name
from benchmarks.harness import Cell, Workload
from benchmarks.machine import jraph, torch_geometric

WORKLOADS = {
    "1 head": Rows(1_000_000, 1, 100_000, "power law"),
    "8 heads": Rows(1_000_000, 8, 100_000, "power law"),
}
OP = op_name("softmax", backward=True)


def workloads(scale: float) -> Iterator[Workload]:
    for name, full in WORKLOADS.items():
        rows = full.sized(scale)
        yield Workload(name, str(rows), [Cell(OP, functools.partial(_contestants, rows))])


def softmax(rows: Rows) -> Function:
    return functools.partial(
        jaxops.segment_softmax, num_segments=rows.segments, indices_are_sorted=True
    )


def plain_softmax(rows: Rows, x: jax.Array, ids: jax.Array) -> jax.Array:
    return plain.softmax(x, ids, rows.segments, not rows.shuffled)


def problem_of(rows: Rows) -> Problem:
    return Problem((rows.x,), noise(rows.x.shape, 2))


def _contestants(rows: Rows) -> list[Contestant]:
    problem = problem_of(rows)
    entries = [
        *problem.ours(softmax(rows), rows.ids, sorted_into=rows.segments),
        problem.in_jax(
            "jraph",
            lambda x, ids: jraph.segment_softmax(x, ids, rows.segments, indices_are_sorted=True),
            rows.ids,
            needs="jraph",
        ),
        problem.in_torch(
            "PyG index",
            lambda x, ids: torch_geometric.utils.softmax(x, ids, num_nodes=rows.segments),
            as_long(rows.ids),
            needs="torch_geometric",
        ),
        problem.in_torch(
            "PyG ptr",
            lambda x, offsets: torch_geometric.utils.softmax(x, ptr=offsets),
            as_long(rows.offsets),
            needs="torch_geometric",
        ),
        *limits.traffic([rows.x, rows.ids, noise(rows.x.shape, 2)], [rows.x.shape] * 2),
    ]
    if not importlib.util.find_spec("jraph"):
        entries.insert(
            1, problem.in_jax("jax.ops", functools.partial(plain_softmax, rows), rows.ids)
        )
    return entries
