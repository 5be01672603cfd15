"""Each op against itself on a tenth of the rows, with both sizes beyond the cache."""

import functools
import itertools
from collections.abc import Iterator

import jax

import jaxops
from benchmarks.contestants import Contestant, Function, Problem
from benchmarks.data import Rows, noise, op_name
from benchmarks.harness import Cell, Workload
from benchmarks.results import Role
from benchmarks.suites import gather, order, pooling, softmax

MESSAGES = Rows(400_000, 64, 40_000, "power law")
GRAPH = Rows(1_000_000, 64, 200_000, "power law")
SCORES = Rows(2_000_000, 8, 200_000, "power law")
RANKED = {
    "order": Rows(5_000_000, 1, 50_000, "power law"),
    "order, one giant": Rows(5_000_000, 1, 50_000, "one giant"),
}
# For each dtype, enough features to take the smaller size beyond the cache. float8 is widened.
FEATURES = {"float32": 64, "bfloat16": 128, "float8_e4m3fn": 64, "int8": 256}
TYPED_ROWS = 150_000
EXPERTS = 16


def workloads(scale: float) -> Iterator[Workload]:
    shape, both = _sizes(MESSAGES.sized(scale), _pool)
    yield Workload("pooling", str(shape), pooling.sum_and_max(both, tolerances=None))
    shape, both = _sizes(GRAPH.sized_as_graph(scale), _gather)
    yield Workload("gather", gather.describe(shape), pooling.sum_and_max(both, tolerances=None))
    shape, both = _sizes(SCORES.sized(scale), _softmax)
    yield Workload("softmax", str(shape), [Cell(softmax.OP, both, tolerances=None)])
    for name, rows in RANKED.items():
        shape, both = _sizes(rows.sized(scale), _order)
        cells = [Cell(op, functools.partial(both, op), tolerances=None) for op in order.OPS]
        yield Workload(name, str(shape), cells)
    for dtype, implementation in itertools.product(FEATURES, ("native", "xla")):
        rows = Rows(TYPED_ROWS, FEATURES[dtype], TYPED_ROWS)
        shape, both = _sizes(rows.sized(scale), functools.partial(_typed, dtype, implementation))
        # The kernels have no dot product of integers.
        ops = [op for op in _OPS if (op, dtype, implementation) != ("gather_dot", "int8", "native")]
        cells = [
            Cell(op_name(op, dtype != "int8"), functools.partial(both, op), tolerances=None)
            for op in ops
        ]
        yield Workload(f"{dtype}, {implementation}", str(shape), cells)


def _sizes(small: Rows, contestant: Function) -> tuple[Rows, Function]:
    """Returns the larger workload, and a function that gives the contestant at both sizes."""
    large = small.times(10)
    sizes = [
        functools.partial(contestant, large, "jaxops", "ours"),
        functools.partial(contestant, small, "a tenth of the rows", "baseline"),
    ]
    return large, lambda *op: [size(*op) for size in sizes]


def _pool(rows: Rows, name: str, role: Role, reduce: str, backward: bool) -> Contestant:
    problem = rows.problem(backward, rows.x)
    return problem.in_jax(name, pooling.pool(rows, reduce), rows.ids, role=role)


def _gather(graph: Rows, name: str, role: Role, reduce: str, backward: bool) -> Contestant:
    function = gather.gather_reduce(graph, reduce)
    problem = graph.problem(backward, graph.nodes)
    return problem.in_jax(name, function, graph.sources, graph.ids, role=role)


def _softmax(rows: Rows, name: str, role: Role) -> Contestant:
    return softmax.problem_of(rows).in_jax(name, softmax.softmax(rows), rows.ids, role=role)


def _order(rows: Rows, name: str, role: Role, op: str) -> Contestant:
    return order.problem_of(rows).in_jax(name, order.ours(rows, op), rows.ids, role=role)


# Each takes rows, a table, sources, ids and options.
_OPS: dict[str, Function] = {
    "segment_sum": lambda x, t, _, ids, **o: jaxops.segment_sum(x, ids, len(t), **o),
    "gather_reduce": lambda _, t, *edges, **o: jaxops.gather_reduce(t, *edges, len(t), **o),
    "gather_dot": lambda _, t, sources, ids, **o: jaxops.gather_dot(t, sources, t, ids, **o),
    "segment_matmul": lambda x, t, sources, _, **o: jaxops.segment_matmul(
        x, jax.numpy.resize(t[:1], (EXPERTS, x.shape[1], 16)), sources % EXPERTS, **o
    ),
}


def _typed(
    dtype: str, implementation: str, rows: Rows, name: str, role: Role, op: str
) -> Contestant:
    function = functools.partial(_OPS[op], implementation=implementation)
    x, table, edges = (
        (4 * rows.x).astype(dtype),
        (4 * rows.nodes).astype(dtype),
        (rows.sources, rows.ids),
    )
    cotangent = noise(jax.eval_shape(function, x, table, *edges).shape, 2).astype(dtype)
    if op in ("segment_sum", "segment_matmul"):
        problem = Problem((x,), None if dtype == "int8" else cotangent)
        return problem.in_jax(name, function, table, *edges, role=role)
    problem = Problem((table,), None if dtype == "int8" else cotangent)
    return problem.in_jax(name, lambda *arrays: function(None, *arrays), *edges, role=role)
