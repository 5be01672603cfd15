"""Checks that the contestants of a cell agree, then times them in turn."""

import contextlib
import dataclasses
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.contestants import Contestant, Program
from benchmarks.machine import CORES, on_cpu
from benchmarks.results import RIVALS, Entry
from jaxops._backends.cpu.library import take_scratch_peak

ROUNDS = 5
_FEWEST_SAMPLES = 3
_OUTCLASSED = 2.5  # A peer or limit this many times slower than the best one is not timed again.
_LONG_CALL = 0.05  # Seconds beyond which cold caches and sleeping threads no longer matter.
_GPU_BATCH = 0.005  # Seconds of calls to queue before each wait, to spread its latency.
_BLOCK = 1 << 16


@dataclasses.dataclass(frozen=True)
class Cell:
    """One operation on one workload.

    Attributes:
        op: What is computed, such as "max + backward".
        contestants: Makes the data, when first asked, and returns who competes on it.
        tolerances: For the value and for the gradients, relative to the largest magnitude nearby.
            `None` where the contestants work on different data.
        effort: Multiplies the seconds for which it is timed, where a few percent matter.
    """

    op: str
    contestants: Callable[[], list[Contestant]]
    tolerances: tuple[float, float] | None = (1e-3, 1e-3)
    effort: float = 1


@dataclasses.dataclass(frozen=True)
class Workload:
    """Cells that share their data."""

    name: str
    shape: str
    cells: list[Cell]


@dataclasses.dataclass
class Lane:
    """A contestant while it is being measured. It has a program until it fails."""

    entry: Entry
    program: Program | None = None
    first_call: float = 0.0
    samples: list[float] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Records a failure in the cell, so that the run goes on."""
        try:
            yield
        except Exception as error:
            self.entry.error = f"{type(error).__name__}: {error}".splitlines()[0][:160]
            self.program = None


def prepare(contestants: Sequence[Sequence[Contestant]]) -> list[list[Lane]]:
    """Builds the contestants of several cells, and compiles them all at once on every core."""

    def build(contestant: Contestant) -> Lane:
        lane = Lane(Entry(contestant.name, contestant.role))
        with lane.guard():
            lane.program = contestant.build()
        return lane

    def compile_lane(lane: Lane) -> None:
        with lane.guard():
            if lane.program:
                lane.entry.temporary_bytes = lane.program.compile()

    cells = [[build(contestant) for contestant in cell] for cell in contestants]
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(compile_lane, [lane for cell in cells for lane in cell]))
    return cells


def measure(
    lanes: Sequence[Lane], tolerances: tuple[float, float] | None, seconds: float
) -> list[Entry]:
    """Returns each contestant's median, from about `seconds` of calls and at least three.

    One that fails, or whose result differs from the first peer's, gets an error and no time.
    """
    _check(lanes, tolerances)
    for _ in range(ROUNDS):
        # In a fixed order, each contestant would always inherit the same one's caches and pages.
        for lane in random.sample(lanes, len(lanes)):
            if lane.program and _needs_more(lane, lanes, seconds):
                with lane.guard():
                    lane.samples += _turn(lane.program, lane.first_call, seconds / ROUNDS)
    for lane in lanes:
        if lane.program:
            lane.entry.ms = float(f"{statistics.median(lane.samples) * 1e3:.4g}")
            lane.entry.samples = len(lane.samples)
    return [lane.entry for lane in lanes]


def _check(lanes: Sequence[Lane], tolerances: tuple[float, float] | None) -> None:
    """Calls every contestant once, peers first, and compares each with the first that ran."""
    reference: tuple[str, list[np.ndarray]] | None = None
    for lane in sorted(lanes, key=lambda lane: lane.entry.role not in RIVALS):
        if not (program := lane.program):
            continue
        with lane.guard():
            take_scratch_peak()
            start = time.perf_counter()
            program.wait(outputs := program.call())
            lane.first_call = time.perf_counter() - start
            if lane.entry.temporary_bytes is not None:
                lane.entry.temporary_bytes += take_scratch_peak()
            if tolerances is None or lane.entry.role == "limit":
                continue
            # Moving whole results off a GPU would take most of the run.
            thin = [not on_cpu() and math.prod(out.shape) > 1 << 22 for out in outputs]
            arrays = [
                program.to_numpy(out[::7] if skip else out)
                for out, skip in zip(outputs, thin, strict=True)
            ]
            name, expected = reference = reference or (lane.entry.name, arrays)
            for i, (a, b) in enumerate(zip(arrays, expected, strict=True)):
                if not _agree(a, b, tolerances[i > 0]):
                    raise ValueError(f"its {'gradient' if i else 'value'} differs from {name}'s")


def _agree(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    for start in range(0, actual.size, _BLOCK):
        a, b = (
            x[start : start + _BLOCK].astype(np.float32, copy=False) for x in (actual, expected)
        )
        if not np.array_equal(a, b):
            # The maximum of an empty segment is 0 in some libraries and infinite in others.
            a, b = (np.where(np.isinf(x), 0, x) for x in (a, b))
            if not np.abs(a - b).max() <= tolerance * np.abs(b).max():
                return False
    return True


def _needs_more(lane: Lane, lanes: Sequence[Lane], seconds: float) -> bool:
    if not lane.samples:
        return True
    # One short turn could have been bad luck.
    if lane.entry.role in ("peer", "limit") and sum(lane.samples) > 1.5 * seconds / ROUNDS:
        alike = [o for o in lanes if o.entry.role == lane.entry.role and o.program and o.samples]
        if min(lane.samples) > _OUTCLASSED * min(statistics.median(o.samples) for o in alike):
            return False
    return len(lane.samples) < _FEWEST_SAMPLES or sum(lane.samples) < 2 * seconds


def _turn(program: Program, first_call: float, seconds: float) -> list[float]:
    """Returns the times of one contestant's consecutive calls."""
    calls = 1
    if on_cpu():
        _wait_until_idle()
        if first_call < _LONG_CALL:
            _time(program, 1)
    elif (single := _time(program, 1)) > _GPU_BATCH:
        return [single]
    else:
        calls = min(math.ceil(_GPU_BATCH / single), 50)
    deadline = time.perf_counter() + seconds
    samples = [_time(program, calls)]
    while time.perf_counter() + samples[-1] * calls < deadline:
        samples.append(_time(program, calls))
    return samples


def _time(program: Program, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        program.call()
    outputs = program.call()  # Held, so that freeing it is not timed.
    program.wait(outputs)
    return (time.perf_counter() - start) / calls


def _wait_until_idle() -> None:
    """Outlasts the last contestant's worker threads, which spin for up to 200 ms after a call."""
    pause = 0.005
    for _ in range(60):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 5:
            return
