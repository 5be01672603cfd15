"""The command: chooses cells and contestants, runs them, prints and saves what it measures."""

import argparse
import os
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jaxops
from benchmarks import harness, machine, report
from benchmarks.contestants import Contestant
from benchmarks.report import tables
from benchmarks.results import RIVALS, Result, Run, median_of
from benchmarks.suites import SUITES, WITHOUT_KERNELS

_VARIABLES = ("GLIBC_TUNABLES", "JAX_NUM_CPU_DEVICES", "JAXOPS_CUDA", "XLA_FLAGS")


def main(argv: Sequence[str]) -> int:
    """Returns 1 if a contestant failed or gave a wrong result, after running all the others."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.report:
        if list(argv) != ["--report"]:
            parser.error("--report takes no other arguments. Run with --save first.")
        print(f"Wrote the report from: {', '.join(report.write()) or 'no saved runs'}")
        return 0
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"no suite is named {unknown[0]!r}. Choose from {', '.join(SUITES)}.")
    suites = list(dict.fromkeys(args.suites or SUITES))
    needs_kernels = machine.on_cpu() and not WITHOUT_KERNELS.issuperset(suites)
    if needs_kernels and "native" not in jaxops.available_implementations():
        parser.error(
            f"the jaxops in {Path(jaxops.__file__).parent} has no native kernels. "
            "Build them with `pip install -e .`, or choose only the suites of the vision ops."
        )

    start = time.perf_counter()
    run = Run(_command(args, parser), machine.hardware())
    print(f"{run.hardware}. Medians in ms; speed-up is the fastest peer's time over jaxops's.")
    repeats: dict[tuple[str, ...], list[Result]] = {}
    repeated = [suite for suite in suites if suite in (args.repeat or suites)]
    for suite in suites + repeated * (args.runs - 1):
        for result in _results(suite, args, run.skipped):
            print(_describe(result), flush=True)
            repeats.setdefault((suite, result.workload, result.op), []).append(result)
            run.results = list(map(median_of, repeats.values()))
            run.versions = machine.versions()
            if args.save:
                run.save(args.save)
    if not run.results:
        parser.error("--cells and --contestants leave nothing to run in these suites.")
    print("", tables.summary(run), "", tables.setting(run), sep="\n")
    print(f"{len(run.results)} cells in {time.perf_counter() - start:.0f} s.")
    return int(any(entry.error for result in run.results for entry in result.entries))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Times jaxops beside its peers, on CPU or GPU."
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    add(
        "--cells",
        nargs="+",
        metavar="TEXT",
        help="only cells whose 'suite/workload/op;' contains one of these: "
        "messages/max, backward, or 'sum;' for forward sums alone",
    )
    add(
        "--contestants",
        nargs="+",
        metavar="TEXT",
        help="only contestants with one of these roles (ours, variant, peer, limit), "
        "or with one of these in their name (jax.ops, torch, embedding_bag)",
    )
    add("--scale", type=_positive, default=1.0, help="multiplies rows, segments and batches")
    add(
        "--seconds",
        type=_positive,
        default=0.15 if machine.on_cpu() else 0.04,
        help="to spend timing each contestant in each cell (default: %(default)s)",
    )
    add("--runs", type=int, default=1, help="how often to run it all; times are the runs' medians")
    add("--repeat", nargs="+", choices=SUITES, metavar="SUITE", help="limits --runs to these")
    add("--save", type=Path, metavar="FILE", help="write the run as JSON, again after every cell")
    add(
        "--report",
        action="store_true",
        help="run nothing; write the manual's benchmark tables and chart from benchmarks/results/"
        f"{{{','.join(report.SECTIONS)}}}.json",
    )
    return parser


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _command(args: argparse.Namespace, parser: argparse.ArgumentParser) -> str:
    """Returns the command that repeats this run, with the variables that affect its times."""
    words = [*parser.prog.split(), *args.suites]
    for option in ("cells", "contestants", "scale", "seconds", "runs", "repeat"):
        if (value := getattr(args, option)) != parser.get_default(option):
            words += [f"--{option}", *(value if isinstance(value, list) else [str(value)])]
    variables = filter(os.environ.get, _VARIABLES)
    return " ".join([*(f"{v}={shlex.quote(os.environ[v])}" for v in variables), shlex.join(words)])


def _results(suite: str, args: argparse.Namespace, skipped: dict[str, str]) -> Iterator[Result]:
    def chosen(contestant: Contestant) -> bool:
        role = "ours" if contestant.role == "baseline" else contestant.role
        if not any(text == role or text in contestant.name for text in args.contestants or [""]):
            return False
        if contestant.needs and (reason := machine.why_unusable(contestant.needs)):
            skipped[contestant.needs] = reason
            return False
        return True

    def run(workload: harness.Workload) -> Iterator[Result]:
        cells = [
            cell
            for cell in workload.cells
            if any(text in f"{suite}/{workload.name}/{cell.op};" for text in args.cells or [""])
        ]
        prepared = harness.prepare([list(filter(chosen, cell.contestants())) for cell in cells])
        for cell, lanes in zip(cells, prepared, strict=True):
            if entries := harness.measure(lanes, cell.tolerances, cell.effort * args.seconds):
                yield Result(suite, workload.name, workload.shape, cell.op, entries)
            machine.release_memory()

    for workload in SUITES[suite](args.scale):
        yield from run(workload)


def _describe(result: Result) -> str:
    """Returns a line of ratios, then a line with every contestant."""
    ours, rival, limit = (result.fastest(*roles) for roles in (["ours"], RIVALS, ["limit"]))
    line = f"{result.suite}/{result.workload}/{result.op}:"
    if ours:
        line += f" {tables.number(ours.ms)} ms"
    if ours and ours.temporary_bytes:
        line += f", {tables.megabytes(ours)} MB of temporaries"
    if rival and result.speedup and result.suite in tables.SCALING:
        line += f", {tables.number(1 / result.speedup)} times {rival.name}"
    elif rival and result.speedup:
        line += f", speed-up {tables.number(result.speedup)} over {rival.name}"
        line += " (LOST)" if result.speedup < 1 else ""
    if limit and result.over_limit:
        line += f", {tables.number(result.over_limit)} times {limit.name}"
    times = (
        f"{entry.name} {f'FAILED ({entry.error})' if entry.error else tables.number(entry.ms)}"
        for entry in result.entries
    )
    return f"{line}\n    {' | '.join(times)}"
