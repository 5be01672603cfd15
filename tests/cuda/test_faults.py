"""The fuzzer and the seams under ASan and UBSan, and proof that the tests catch planted faults."""

import functools
import os
import subprocess
from unittest import mock

import jax.numpy as jnp
import pytest

from jaxops._backends.cuda import trial
from tests.segment import catalogue

from . import emulator, pairs, seams

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("no_card", "quick_compiles")]

PLANT = "import sys, tests.cuda.test_faults as faults; faults.check_with(*sys.argv[1:])"


def a_sum():
    inputs = catalogue.make_inputs(rows=1000, width=24)
    inputs.ids.sort()
    for order in range(3):
        check = functools.partial(catalogue.check, implementation="native")
        emulator.in_order(order, check, ("sum",), inputs)


def seams_at(width, dtype="bfloat16"):
    return functools.partial(seams.check, jnp.dtype(dtype), width)


CHECKS = {
    "sum": a_sum,
    "narrow": seams_at(1),
    "odd": seams_at(33),
    "every op": seams_at(8, "float32"),
    "nan": functools.partial(pairs.check_a_nan_of_either_sign_wins, jnp.float32, False),
    "rounding": functools.partial(pairs.check_a_direct_store_rounds_to_even, jnp.bfloat16),
}


def check_with(old, new, check="sum"):
    """Runs a check on kernels with `old` replaced, without the trial, which would turn them off."""
    machine = emulator.Machine(emulator.Compiler(lambda source: source.replace(old, new)))
    try:
        with emulator.emulating(machine), mock.patch.object(trial, "_trial", lambda device: None):
            CHECKS[check]()
    finally:
        if not any(old in source for source in machine.compiler.sources):
            pytest.fail(f"no kernel holds {old!r}")


@pytest.fixture
def sanitized(python):
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Recording a stack for each allocation would slow XLA's compiler, which runs in that process.
    options = "detect_leaks=0:malloc_context_size=0"
    return functools.partial(python, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS=options)


def test_every_seam_under_sanitizers(sanitized):
    output = sanitized("-m", "tests.cuda.seams")
    assert output.count("agrees") == sum(map(len, seams.WIDTHS.values()))


def test_the_fuzzer_under_sanitizers(sanitized):
    """`FUZZ_PROGRAMS` sets the length of the run."""
    programs = os.environ.get("FUZZ_PROGRAMS", "24")
    assert "cases agree" in sanitized("-m", "tests.cuda.fuzz", f"--programs={programs}")


OVERRUNS = {
    "a write past the table": ("(id) < unsigned(a.segments)", "(id) <= unsigned(a.segments)"),
    "a read past the ids": ("start + i < a.edges ? a.ids[start + i] : -1", "a.ids[start + i]"),
    "a packed load of one row too many": ("kRows > a.edges", "kRows > a.edges + 1", "narrow"),
}
WRONG_VALUES = {
    "no barrier before reading targets": ("__syncthreads();\n  int before", "int before"),
    "no barrier before reading runs": ("__syncthreads();\n  Run in_block", "Run in_block"),
    "no barrier before a softmax's rows": ("__syncthreads();  // other", "// other", "every op"),
    "a negative NaN loses": ("value != value ? ~0u : bits &", "bits &", "nan"),
    "the last odd column is dropped": (": 0, column < a.width}", ": 0, column < 32}", "odd"),
    "rounding truncates": ("+ 0x7fffu + (bits >> 16 & 1)", "", "rounding"),
    "the last empty segment is not filled": ("row < a.table_rows", "row + 1 < a.table_rows", "odd"),
    "a sum is not rescaled to a new peak": ("mine * scale + its", "mine + its", "every op"),
    "counts do not cross lanes": ("if (kCounts) run.count =", "if (0) run.count =", "every op"),
    "padding has a dot product": ("edges[i].real ? sums[i] : 0", "sums[i]", "every op"),
}


@pytest.mark.parametrize("fault", OVERRUNS)
def test_a_planted_overrun_is_caught(fault, sanitized):
    with pytest.raises(
        AssertionError, match=r"AddressSanitizer: (heap-buffer-overflow|unknown-cr)"
    ):
        sanitized("-c", PLANT, *OVERRUNS[fault])


@pytest.mark.parametrize("fault", WRONG_VALUES)
def test_a_planted_wrong_value_is_caught(fault):
    with pytest.raises(AssertionError):
        check_with(*WRONG_VALUES[fault])


def test_a_planted_divergent_shuffle_is_caught(capfd):
    with pytest.raises(Exception, match="cuLaunchKernel failed"):
        check_with("if (lanes < 32) in_warp", "if (first > 0) in_warp")
    assert "lanes wait at different places" in capfd.readouterr().err


@pytest.mark.parametrize("check", CHECKS)
def test_the_checks_pass_with_nothing_planted(check):
    check_with("", "", check)
