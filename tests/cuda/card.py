"""Checks, times and tests the CUDA kernels on a GPU, most valuable first, until a deadline.

It needs no network, and leaves card.log and card.json. Run again on the same code, it goes on with
the pieces that it has not finished.
"""

import argparse
import concurrent.futures
import contextlib
import hashlib
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import NamedTuple

import jax

from benchmarks.machine import CORES
from benchmarks.results import Run
from benchmarks.suites import WITHOUT_KERNELS

ROOT = pathlib.Path(__file__).parents[2]
SUITES = ("pooling", "gather", "softmax", "dot", "unsorted", "bfloat16", "odd")
SUITES += ("shuffle", "shift", "models")
SUITE_SECONDS = 100  # so that the timings leave a third of half an hour to the long tests
EVERYDAY_SECONDS = 240
TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
# One allocation for each array, so that an overrun lands outside it.
SANITIZED = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
ON, OFF = {"JAXOPS_CUDA": "1"}, {"JAXOPS_CUDA": "0"}
UNFINISHED = "not finished"


class Piece(NamedTuple):
    name: str
    command: list[str]
    variables: dict[str, str] | None = None
    is_gate: bool = False  # if it fails, the rest would say nothing about the kernels
    seconds: float = 420  # after which it is cut short, so that it cannot starve later pieces
    is_timing: bool = False


def phases(rehearse, timings):
    """Lists of pieces that may run side by side. A timing is alone, and saves to `timings`."""
    python = [sys.executable, "-m"]
    launching = [*python, "tests.cuda.launching", "emulator" if rehearse else "card"]
    scale = ["--scale=0.001"] * rehearse
    seconds = ["--seconds=0.001"] * rehearse
    # What every GPU user gets comes first, and needs no kernel of ours.
    everyday = [*python, "benchmarks", "everyday", "--contestants", "ours", "peer", *scale]
    everyday += [*seconds, f"--save={timings}"]
    yield [Piece("time-everyday", everyday, OFF, seconds=EVERYDAY_SECONDS, is_timing=True)]

    build = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-isystem"]
    build += [jax.ffi.include_dir(), "jaxops/csrc/cuda/launcher.cc", "-ldl"]
    yield [Piece("build", [*build, "-o", "jaxops/_backends/cuda/_launcher.so"], is_gate=True)]
    check = [*launching, "jaxops", "--check", *["--rows=300"] * rehearse]
    yield [Piece("check", check, ON, is_gate=True)]
    yield [Piece("short", [*launching, "tests.cuda.seams", "--widths", "8"], is_gate=True)]

    for suite in SUITES:
        command = [*(python if suite in WITHOUT_KERNELS else launching), "benchmarks", suite]
        command += [*scale, *seconds, f"--save={timings}"]
        yield [Piece(f"time-{suite}", command, ON, seconds=SUITE_SECONDS, is_timing=True)]

    side_by_side = []
    for tool in TOOLS:
        # XLA probes the driver with calls that may fail. The launcher checks its own.
        sanitizer = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]
        sanitizer += ["--error-exitcode", "1"]
        if tool != "initcheck":  # which must see what XLA's kernels write
            sanitizer += ["--kernel-name", "kns=jaxops_kernel"]
        fuzz = [*launching, "tests.cuda.fuzz", f"--programs={2 if rehearse else 24}"]
        # Only the check's inputs are large enough for a join of several levels.
        for name, command in [(tool, fuzz), (f"{tool}-large", check)]:
            side_by_side.append(
                Piece(name, command if rehearse else sanitizer + command, SANITIZED)
            )
    for file in sorted(ROOT.glob("tests/**/test_*.py")):
        if re.search(r"\b(emulated|implementation|backend|CUDA)\b", file.read_text()):
            name = str(file.relative_to(ROOT))
            side_by_side.append(
                Piece(name, [*python, "pytest", "-q", "-m", "emulated and not huge", name])
            )
    yield side_by_side

    sweep = ["--workloads=readout", "--sizes=threads"] * rehearse
    yield [Piece("sweep", [*launching, "benchmarks.tiles", *sweep, *scale])]


def run(piece, deadline):
    """Returns how the piece ended, and what it printed."""
    if (left := deadline - time.monotonic()) <= 0:
        return UNFINISHED, ""
    environment = {
        **os.environ,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        **(piece.variables or {}),
    }
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            child = subprocess.Popen(
                piece.command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
            )
        except FileNotFoundError:
            return f"FAILED: {piece.command[0]} is not on the PATH", ""
        try:
            status = child.wait(min(left, piece.seconds))
            outcome = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = UNFINISHED if left < piece.seconds else f"cut short at {piece.seconds} s"
        finally:
            # Its own children would go on holding the GPU, and spoil the times of later pieces.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        log.seek(0)
        output = log.read()
    if summary := re.search(r"^((?:\d+ \w+(?:, )?)+) in [\d.]+s.*\n\Z", output, re.MULTILINE):
        # pytest's own counts show a file with only skips, or with no test for the kernels.
        outcome = f"FAILED: {summary[1]}" if re.search("failed|error", summary[1]) else summary[1]
    return outcome, output


class Record:
    """The two files. It takes up an earlier command's only for the same code and kind of card."""

    def __init__(self, folder, rehearse):
        self.log, self.json, self.lock = folder / "card.log", folder / "card.json", threading.Lock()
        sources = [*ROOT.glob("jaxops/**/*"), *ROOT.glob("benchmarks/**/*")]
        key = [f.read_bytes() for f in sorted(sources) if f.suffix in (".py", ".cuh", ".cc")]
        key.append(subprocess.getoutput("nvidia-smi --query-gpu=name --format=csv").encode())
        digest = hashlib.sha256(b"".join(key)).hexdigest()[:12]
        command = f"python -m tests.cuda.card{' --rehearse' * rehearse}  # source and card {digest}"
        self.run, self.rehearse = Run(command, "Nothing was timed", checks={}), rehearse
        if self.json.exists() and (earlier := Run.load(self.json)).command == command:
            self.run = earlier
        else:
            folder.mkdir(parents=True, exist_ok=True)
            self.log.write_text("")

    def add(self, piece, outcome, output, seconds, timings):
        timed = Run.load(timings) if piece.is_timing and timings.exists() else None
        if timed:
            timings.unlink()
            self._add_times(timed)
        if piece.is_timing and outcome.startswith("cut short"):  # so it has no exit status
            entries = [
                entry for result in (timed.results if timed else []) for entry in result.entries
            ]
            if not entries or any(entry.error for entry in entries):
                outcome = f"FAILED: {outcome}, with an error or no cell"
        heading = f"{piece.name}: {outcome} ({seconds:.0f} s)"
        with self.lock, open(self.log, "a") as log:
            log.write(f"\n== {heading}\n{shlex.join(piece.command)}\n{output}")
            tail = output.splitlines()[-12:] if _failed(outcome) else []
            print(heading, *tail, sep="\n    ", flush=True)
            self.run.checks[piece.name] = outcome
            self.run.save(self.json)

    def _add_times(self, timed):
        self.run.hardware = "The emulator, not a GPU" if self.rehearse else timed.hardware
        self.run.versions |= timed.versions
        self.run.skipped |= timed.skipped
        cells = {(r.suite, r.workload, r.op): r for r in self.run.results + timed.results}
        self.run.results = list(cells.values())


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.cuda.card", description=__doc__)
    add = parser.add_argument
    add("pieces", nargs="*", help="names, or how they begin, to run even if they have finished")
    add("--minutes", type=float, default=9, help="for the whole command (default: %(default)s)")
    add("--out", type=pathlib.Path, help="the folder of the two files (default: in build/)")
    add("--rehearse", action="store_true", help="use the emulator and tiny inputs, with no GPU")
    add("--list", action="store_true", help="print the commands, and run nothing")
    args = parser.parse_args(argv)
    out = (args.out or ROOT / "build" / ("rehearsal" if args.rehearse else "card")).resolve()
    deadline, timings = time.monotonic() + 60 * args.minutes, out / "timings.json"
    plan = list(phases(args.rehearse, timings))
    pieces = [piece for phase in plan for piece in phase]
    for word in args.pieces:
        if not any(piece.name.startswith(word) for piece in pieces):
            parser.error(f"no piece is named {word!r}. --list shows their names.")
    if args.list:
        print(*(f"{piece.name}: {shlex.join(piece.command)}" for piece in pieces), sep="\n")
        return 0

    record = Record(out, args.rehearse)
    outcomes = record.run.checks
    outcomes |= {piece.name: outcomes.get(piece.name, UNFINISHED) for piece in pieces}

    def is_due(piece):
        if piece.name in ("build", "check"):  # this may be another machine
            return True
        if piece.is_gate:
            return outcomes[piece.name] != "passed"
        if args.pieces:
            return piece.name.startswith(tuple(args.pieces))
        return outcomes[piece.name] == UNFINISHED

    def attempt(piece):
        # A timing that the deadline might stop waits for the next command.
        if (start := time.monotonic()) + (piece.seconds if piece.is_timing else 0) < deadline:
            record.add(piece, *run(piece, deadline), time.monotonic() - start, timings)

    for phase in plan:
        with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
            list(pool.map(attempt, filter(is_due, phase)))
        if any(piece.is_gate and outcomes[piece.name] != "passed" for piece in phase):
            print(f"Stopped, since {phase[0].name} did not pass. See {record.log}.")
            return 1
    failed = [name for name, outcome in outcomes.items() if _failed(outcome)]
    left = list(outcomes.values()).count(UNFINISHED)
    print(f"Failed: {', '.join(failed) or 'none'}. Left for another run: {left} pieces.")
    return int(bool(failed))


def _failed(outcome):
    return outcome.startswith("FAILED")


if __name__ == "__main__":
    sys.exit(main())
