"""Compares everyday calls with plain JAX on devices that this machine lacks. Nothing is run."""

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks import compilers, costs, everyday
from benchmarks.report import tables


class Report(NamedTuple):
    title: str  # of the ratio
    measure: Callable[..., tuple[float, ...]]  # the figure that is compared, then any others
    units: tuple[str, ...]
    is_speed: bool = False  # whether the ratio is plain JAX's figure over ours

    def ratio(self, ours: float, plain: float) -> float:
        above, below = (plain, ours) if self.is_speed else (ours, plain)
        return above / below if below else math.inf if above else 1.0


def _h100(*program: Any) -> tuple[float, ...]:
    estimate = costs.on_h100(*program)
    return estimate.microseconds, estimate.launches, estimate.temporaries / 1e6


REPORTS = {
    "h100": Report("estimated speed on an H100", _h100, ("µs", "launches", "MB held"), True),
    "tpu": Report("indices on a TPU", lambda *p: (costs.tpu_indices(*p),), ("indices",)),
    "bytes": Report(
        f"bytes sent on {costs.DEVICES} devices", lambda *p: (costs.bytes_sent(*p) / 1e6,), ("MB",)
    ),
}


def main(argv: Sequence[str]) -> int:
    """Returns 1 if a cell could not be measured, after measuring all the others."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate", description=__doc__)
    add = parser.add_argument
    add("--reports", nargs="+", choices=REPORTS, default=list(REPORTS), help="default: all")
    add(
        "--cells",
        nargs="+",
        metavar="TEXT",
        default=[""],
        help="only cells whose 'workload/op;' contains one of these: packed, backward, '/sum;'",
    )
    add("--list", action="store_true", help="print the cells, and compile nothing")
    add("--markdown", type=Path, metavar="FILE", help="write the ratios as a table")
    args = parser.parse_args(argv)

    def chosen(report: str) -> list[everyday.Call]:
        calls = [*everyday.calls(), *[everyday.edge_function()] * (report == "bytes")]
        return [call for call in calls if any(text in f"{call.name};" for text in args.cells)]

    if not any(map(chosen, args.reports)):
        parser.error("--cells leaves nothing to measure. --list alone shows their names.")
    if args.list:
        print(*(f"{call.name}: {call.shape}" for call in chosen("bytes")), sep="\n")
        return 0
    if "h100" in args.reports:
        try:
            compilers.h100()
        except ImportError as error:
            parser.error(f"{error}, or choose --reports tpu bytes.")

    found = {name: _ratios(REPORTS[name], chosen(name)) for name in args.reports}
    if args.markdown:
        args.markdown.write_text(markdown(found) + "\n", encoding="utf-8")
    return int(any(len(ratios) < len(chosen(name)) for name, ratios in found.items()))


def _ratios(report: Report, calls: Sequence[everyday.Call]) -> dict[str, float]:
    """Measures and prints each cell. One that fails is left out of the result."""
    print(f"\n{report.title}, over plain JAX's (jaxops | plain JAX)")
    ratios = {}
    for call in calls:
        types = jax.eval_shape(call.arguments)
        try:
            ours, plain = (report.measure(call.program(f), *types) for f in (call.ours, call.plain))
        except Exception as error:
            print(f"{call.name:42} FAILED {type(error).__name__}: {error}", flush=True)
            continue
        ratios[call.name] = report.ratio(ours[0], plain[0])
        figures = zip(map(_figure, ours), map(_figure, plain), report.units, strict=True)
        details = ", ".join(f"{a} | {b} {unit}" for a, b, unit in figures)
        print(f"{call.name:42} {_ratio(ratios[call.name]):>6}   {details}", flush=True)
    if ratios:
        worst = _worst(report, ratios)
        print(f"geometric mean {_mean(ratios)}, worst {_ratio(ratios[worst])} ({worst})")
    return ratios


def markdown(found: dict[str, dict[str, float]]) -> str:
    """Returns a table with a row for each cell, and a column of ratios for each report."""
    rows: dict[str, dict[str, str]] = {cell: {} for ratios in found.values() for cell in ratios}
    rows |= {"**geometric mean**": {}, "**worst**": {}}
    for name, ratios in found.items():
        if ratios:
            column = {cell: _ratio(ratio) for cell, ratio in ratios.items()}
            column["**worst**"] = column[_worst(REPORTS[name], ratios)]
            column["**geometric mean**"] = _mean(ratios)
            for cell, text in column.items():
                rows[cell][REPORTS[name].title] = text
    return tables.table(
        {"jaxops over plain JAX": cell.replace("/", ": "), **row} for cell, row in rows.items()
    )


def _worst(report: Report, ratios: dict[str, float]) -> str:
    return (min if report.is_speed else max)(ratios, key=ratios.__getitem__)


def _mean(ratios: dict[str, float]) -> str:
    """Leaves out the cells in which only one of the two forms costs nothing."""
    finite = [ratio for ratio in ratios.values() if 0 < ratio < math.inf]
    return _ratio(statistics.geometric_mean(finite)) if finite else ""


def _ratio(ratio: float) -> str:
    return "∞" if ratio == math.inf else f"{ratio:.2f}"


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else tables.number(value)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # or JAX would look for the devices
    jax.config.update("jax_num_cpu_devices", costs.DEVICES)
    sys.exit(main(sys.argv[1:]))
