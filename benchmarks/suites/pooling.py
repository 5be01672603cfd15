"""Sum and max over segments: sorted, oddly shaped, unsorted, in bfloat16 and on small inputs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks import limits, plain
from benchmarks.contestants import Contestant, Function, Problem, as_long, to_torch
from benchmarks.data import Rows, op_name
from benchmarks.harness import Cell, Workload
from benchmarks.machine import paddle, torch, torch_scatter

WORKLOADS = {
    "readout": Rows(30_000, 128, 1_024),
    "messages": Rows(1_000_000, 64, 100_000, "power law"),
    "long": Rows(262_144, 128, 256),
    "narrow": Rows(1_000_000, 8, 100_000),
    "scalar": Rows(4_000_000, 1, 100_000),
}
ODD_SHAPES = {
    "width 3": Rows(1_000_000, 3, 50_000),
    "width 80": Rows(160_000, 80, 8_000, "power law"),
    "width 200": Rows(64_000, 200, 2_000),
    "width 512": Rows(50_000, 512, 2_000),
    "giant": Rows(200_000, 64, 1_000, "one giant"),
    "empty": Rows(200_000, 32, 200_000, "mostly empty"),
}
SMALL_INPUTS = {"tiny": Rows(100, 8, 10), "small": Rows(2_000, 32, 64)}


def sorted_ids(scale: float) -> Iterator[Workload]:
    for name, rows in WORKLOADS.items():
        yield _workload(name, rows.sized(scale), functools.partial(_sorted, xla=True))


def odd_shapes(scale: float) -> Iterator[Workload]:
    for name, rows in ODD_SHAPES.items():
        yield _workload(name, rows.sized(scale), _sorted)


def forward_runs(scale: float) -> Iterator[Workload]:
    for features, run in itertools.product((32, 128, 512), (4, 32, 1_000)):
        count = 2**25 // features  # 128 MB, beyond the cache
        rows = Rows(count, features, count // run).sized(scale)
        cells = [
            Cell(reduce, functools.partial(_sorted, rows, reduce, False))
            for reduce in ("sum", "mean", "max")
        ]
        yield Workload(f"width {features}, runs of {run}", str(rows), cells)


def unsorted_ids(scale: float) -> Iterator[Workload]:
    shapes = WORKLOADS | {"width 3": ODD_SHAPES["width 3"], "width 32": Rows(500_000, 32, 50_000)}
    for name in ("readout", "messages", "width 32", "narrow", "width 3", "scalar"):
        rows = dataclasses.replace(shapes[name], shuffled=True)
        yield _workload(name, rows.sized(scale), _unsorted)


def bfloat16(scale: float) -> Iterator[Workload]:
    for name, rows in WORKLOADS.items():
        yield _workload(name, rows.sized(scale, itemsize=2), _halved, tolerances=(1e-2, 1e-2))


def small_inputs(scale: float) -> Iterator[Workload]:
    """These measure the cost of a call, so they ignore the scale."""
    for name, rows in SMALL_INPUTS.items():
        cells = [
            Cell(f"{op}, {'jitted' if jit else 'eager'}", functools.partial(_small, rows, op, jit))
            for op in ("segment_sum", "segment_max", "segment_pool")
            for jit in (False, True)
        ]
        yield Workload(name, str(rows), cells)


def sum_and_max(contestants: Callable[[str, bool], list[Contestant]], **options: Any) -> list[Cell]:
    """Returns the four cells of `contestants(reduce, backward)`."""
    return [
        Cell(op_name(reduce, backward), functools.partial(contestants, reduce, backward), **options)
        for reduce in ("sum", "max")
        for backward in (False, True)
    ]


def pool(rows: Rows, reduce: str) -> Function:
    return lambda x, ids, **options: jaxops.segment_pool(x, ids, reduce, rows.segments, **options)


def jax_ops(rows: Rows, reduce: str) -> Function:
    return lambda x, ids: plain.OPS[reduce](x, ids, rows.segments, not rows.shuffled)


def embedding_bag(reduce: str) -> Function:
    return lambda x, sources, offsets: torch.nn.functional.embedding_bag(
        sources, x, offsets, mode=reduce, include_last_offset=True
    )


def _workload(name: str, rows: Rows, contestants: Function, **options: Any) -> Workload:
    return Workload(name, str(rows), sum_and_max(functools.partial(contestants, rows), **options))


def _sorted(rows: Rows, reduce: str, backward: bool, xla: bool = False) -> list[Contestant]:
    problem = rows.problem(backward, rows.x)

    def each_row() -> Any:
        offsets = to_torch(rows.offsets)
        return torch.arange(rows.rows, dtype=offsets.dtype, device=offsets.device)

    return [
        *problem.ours(pool(rows, reduce), rows.ids, xla=xla, sorted_into=rows.segments),
        *_any_order(problem, rows, reduce),
        problem.in_torch(
            "torch segment_reduce",
            lambda x, offsets: torch.segment_reduce(
                x, reduce, offsets=offsets, unsafe=True, initial=0 if reduce == "mean" else None
            ),
            rows.offsets,
        ),
        problem.in_torch("torch embedding_bag", embedding_bag(reduce), each_row, rows.offsets),
        problem.in_torch(
            "torch_scatter segment_csr",
            lambda x, offsets: torch_scatter.segment_csr(x, offsets, reduce=reduce),
            as_long(rows.offsets),
            needs="torch_scatter",
        ),
        problem.in_paddle(
            "paddle",
            lambda x, ids: getattr(paddle.geometric, f"segment_{reduce}")(x, ids),
            rows.ids,
        ),
    ]


def _unsorted(rows: Rows, reduce: str, backward: bool) -> list[Contestant]:
    problem = rows.problem(backward, rows.x)
    ours = functools.partial(getattr(jaxops, f"segment_{reduce}"), num_segments=rows.segments)
    return [*problem.ours(ours, rows.ids), *_any_order(problem, rows, reduce)]


def _any_order(problem: Problem, rows: Rows, reduce: str) -> list[Contestant]:
    """Returns the peers that need no offsets, and the limit."""

    def scatter_reduce(x: Any, ids: Any) -> Any:
        out = x.new_zeros(rows.segments, rows.features)
        index = ids[:, None].expand_as(x)  # Left unmaterialised, it selects the threaded kernel.
        if reduce == "sum":
            return out.scatter_add_(0, index, x)
        # A -inf start spares the pass that include_self=False makes, and cannot tie with a row.
        return out.fill_(-torch.inf).scatter_reduce_(0, index, x, "amax")

    def index_add(x: Any, ids: Any) -> Any:
        x = x.squeeze(1)  # One column has a much faster kernel as a vector.
        return (
            x.new_zeros(rows.segments, *x.shape[1:]).index_add_(0, ids, x).view(rows.segments, -1)
        )

    entries = [problem.in_jax("jax.ops", jax_ops(rows, reduce), rows.ids)]
    if reduce != "mean":
        entries.append(problem.in_torch("torch scatter_reduce", scatter_reduce, as_long(rows.ids)))
    if reduce == "sum":
        entries.append(problem.in_torch("torch index_add", index_add, as_long(rows.ids)))
    reads, writes = [rows.x, rows.ids], [(rows.segments, rows.features)]
    if problem.cotangent is not None:  # the gradient of a max compares the rows again
        reads += [problem.cotangent, rows.ids, *[rows.x] * (reduce == "max")]
        writes.append(rows.x.shape)
    return entries + limits.traffic(reads, writes)


@functools.lru_cache(maxsize=1)
def _rounded(rows: Rows) -> dict[Any, tuple[jax.Array, ...]]:
    """Returns an input and a cotangent with the same values, and so ties, in both dtypes."""
    half = tuple(array.astype(jnp.bfloat16) for array in (rows.x, rows.nodes))
    return {"ours": half, "baseline": tuple(array.astype(jnp.float32) for array in half)}


def _halved(rows: Rows, reduce: str, backward: bool) -> list[Contestant]:
    return [
        Problem((x,), cotangent if backward else None).in_jax(
            f"jaxops {x.dtype}", pool(rows, reduce), rows.ids, role=role
        )
        for role, (x, cotangent) in _rounded(rows).items()
    ]


def _small(rows: Rows, op: str, jit: bool) -> list[Contestant]:
    problem = Problem((rows.x,))
    ours = functools.partial(getattr(jaxops, op), num_segments=rows.segments)
    theirs = jax_ops(rows, "max" if op == "segment_max" else "sum")
    return [
        problem.in_jax("jaxops", ours, rows.ids, role="ours", jit=jit),
        problem.in_jax("jax.ops", theirs, rows.ids, jit=jit),
    ]
