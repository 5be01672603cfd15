"""Times the CUDA kernels with each tile size changed in turn, beside XLA."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Sequence
from unittest import mock

import jaxops
from benchmarks import harness
from benchmarks.contestants import Contestant, Program
from benchmarks.data import Rows
from benchmarks.suites import gather, pooling
from jaxops._backends.cuda import CUDA, tuning

CHANGES = {
    "threads": (128, 512),
    "lanes": (8, 16),
    "narrow_rows": (8, 32),
    "wide_rows": (4, 16),
    "edges_per_entry": (64, 1024),
}
WORKLOADS = {
    **pooling.WORKLOADS,
    "width 200": pooling.ODD_SHAPES["width 200"],
    "long, unsorted": dataclasses.replace(pooling.WORKLOADS["long"], shuffled=True),
    "gather": gather.GRAPH,
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiles", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sizes", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies rows and segments")
    args = parser.parse_args(argv)
    if problem := CUDA.unavailable_reason():
        parser.error(f"the CUDA kernels cannot run: {problem}.")

    tables = {"as they are": tuning.TILES}
    for field in args.sizes:
        tables |= {f"{field}={n}": tuning.TILES._replace(**{field: n}) for n in CHANGES[field]}
    print(f"{tuning.TILES}. Medians in ms.")
    failed = False
    for name in args.workloads:
        gathers, full = name == "gather", WORKLOADS[name]
        rows = full.sized_as_graph(args.scale) if gathers else full.sized(args.scale)
        for reduce in ("sum", "max"):
            make = functools.partial(_contestant, rows, reduce, gathers)
            contestants = [make("xla", None), *(make(*table) for table in tables.items())]
            entries = harness.measure(harness.prepare([contestants])[0], (1e-3, 1e-3), 0.04)
            times = (f"{e.name} {f'FAILED ({e.error})' if e.error else e.ms}" for e in entries)
            print(f"{name}/{reduce}: {' | '.join(times)}", flush=True)
            failed |= any(entry.error for entry in entries)
    return int(failed)


def _contestant(
    rows: Rows, reduce: str, gathers: bool, name: str, tiles: tuning.Tiles | None
) -> Contestant:
    """XLA, where there are no `tiles`, is also what the others must agree with."""
    options = {"num_segments": rows.segments, "implementation": "native" if tiles else "xla"}
    if gathers:
        op = functools.partial(jaxops.gather_reduce, reduce=reduce, **options)
        contestant = rows.problem(False, rows.nodes).in_jax(name, op, rows.sources, rows.ids)
    else:
        op = functools.partial(getattr(jaxops, f"segment_{reduce}"), **options)
        contestant = rows.problem(False, rows.x).in_jax(name, op, rows.ids)

    def build() -> Program:
        with mock.patch.object(tuning, "TILES", tiles):  # which lowering reads
            return contestant.build()

    return Contestant(name, "variant" if tiles else "peer", build)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
