"""Builds, tests, sanitizes and times the CUDA kernels on a GPU, from a checkout with no network.

Each piece is stopped before 10 minutes, and leaves its output in a file of its name.
"""

import argparse
import contextlib
import os
import pathlib
import shlex
import signal
import subprocess
import sys
import time

import jax

ROOT = pathlib.Path(__file__).parents[2]
LIMIT = 570  # seconds
TEST_PIECES, WORKERS = 4, 4
SUITES = ("pooling", "odd", "unsorted", "bfloat16", "gather", "softmax", "models")
# One allocation for each array, so that an overrun lands outside it.
SANITIZED = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
SETTINGS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
ON = {"JAXOPS_CUDA": "1"}


def pieces(out):
    """Maps each name to a command and its environment variables."""
    python = sys.executable
    build = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-isystem"]
    build += [jax.ffi.include_dir(), "jaxops/csrc/cuda/launcher.cc", "-ldl"]
    pytest = [python, "-m", "pytest", "-q", f"-n{WORKERS}", "-m", "emulated"]
    found = {
        "build": ([*build, "-o", "jaxops/_backends/cuda/_launcher.so"], {}),
        "check": ([python, "-m", "jaxops", "--check"], ON),
    }
    files = sorted(str(f.relative_to(ROOT)) for f in ROOT.glob("tests/**/test_*.py"))
    for i in range(TEST_PIECES):
        found[f"tests-{i + 1}"] = [*pytest, *files[i::TEST_PIECES]], {}
    for tool in ("memcheck", "racecheck", "synccheck", "initcheck"):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        # XLA probes the driver with calls that may fail. The launcher checks its own.
        sanitizer += ["--report-api-errors", "no"]
        if tool != "initcheck":  # which must see what XLA's kernels write
            sanitizer += ["--kernel-name", "kns=jaxops_kernel"]
        found[tool] = [*sanitizer, python, "-m", "tests.cuda.fuzz", "--programs=24"], SANITIZED
    for suite in SUITES:
        save = ["--save", str(out / f"{suite}.json")]
        found[f"time-{suite}"] = [python, "-m", "benchmarks", suite, *save], ON
    found["sweep"] = [python, "-m", "benchmarks.tiles"], {}
    return found


def run(name, command, variables, out):
    """Returns how the piece ended."""
    environment = {**os.environ, **SETTINGS, **variables}
    with open(out / f"{name}.txt", "w") as log:
        try:
            child = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
            )
        except FileNotFoundError:
            return f"FAILED: {command[0]} is not on the PATH"
    try:
        status = child.wait(LIMIT)
    except subprocess.TimeoutExpired:
        return f"FAILED: stopped after {LIMIT} s"
    finally:
        # Its own children would go on holding the GPU, and spoil the times of later pieces.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    return f"FAILED with status {status}" if status else "passed"


def has_gpu():
    """Asks another process, so that this one holds none of the card's memory."""
    command = [sys.executable, "-c", "import jax; jax.devices('cuda')"]
    return not subprocess.run(
        command, env={**os.environ, **SETTINGS}, capture_output=True
    ).returncode


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.cuda.card", description=__doc__)
    parser.add_argument("pieces", nargs="*", help="names, or how they begin (default: all)")
    parser.add_argument("--out", type=pathlib.Path, default=ROOT / "build/card")
    parser.add_argument("--list", action="store_true", help="print the commands, and run nothing")
    args = parser.parse_args(argv)
    known = pieces(out := args.out.resolve())
    for word in args.pieces:
        if not any(name.startswith(word) for name in known):
            parser.error(f"no piece is named {word!r}. Choose from {', '.join(known)}.")
    chosen = [name for name in known if name.startswith(tuple(args.pieces or [""]))]
    if args.list:
        for name in chosen:
            print(f"{name}: {shlex.join(known[name][0])}")
        return 0
    if chosen != ["build"] and not has_gpu():
        parser.error("JAX finds no NVIDIA GPU. Without one, run `pytest -m emulated`.")
    if "build" not in chosen and not any(ROOT.glob("jaxops/_backends/cuda/_launcher.so")):
        chosen.insert(0, "build")

    out.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for name in chosen:
        start = time.perf_counter()
        outcomes.append(run(name, *known[name], out))
        print(f"{name}: {outcomes[-1]} ({time.perf_counter() - start:.0f} s)")
        tail = (out / f"{name}.txt").read_text().splitlines()[-12:]
        print("".join(f"    {line}\n" for line in tail), end="", flush=True)
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
