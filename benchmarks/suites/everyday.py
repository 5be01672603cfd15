"""The calls of `benchmarks.everyday`, timed: what `python -m benchmarks.estimate` predicts."""

import functools
import math
from collections.abc import Iterator

from benchmarks import everyday
from benchmarks.contestants import Contestant, Problem
from benchmarks.data import op_name
from benchmarks.harness import Cell, Workload
from benchmarks.machine import on_cpu

_CPU_VALUES = 2**24  # On a CPU plain JAX holds a row for each edge, several times over.
# Half precision, and a GPU's products in TF32, round differently in each form.
_TOLERANCES = (1e-2, 1e-2)


def workloads(scale: float) -> Iterator[Workload]:
    """Each call is a workload of its own, so that only one call's arrays are held at a time."""
    for call in everyday.calls(scale, _CPU_VALUES if on_cpu() else math.inf):
        op = op_name(call.op, call.gradients > 0)
        cell = Cell(op, functools.partial(_contestants, call), _TOLERANCES)
        yield Workload(call.workload, call.shape, [cell])


def _contestants(call: everyday.Call) -> list[Contestant]:
    problem = Problem(call.arguments())
    return [
        *problem.ours(call.program(call.ours), xla=True),
        problem.in_jax("jnp", call.program(call.plain)),
    ]
