"""`python -m jaxops`, and what an installation does about CUDA when nobody asks for it."""

import re
from unittest import mock

import pytest

from jaxops import __main__ as command

from . import emulator
from .emulator import Compiler, Machine

pytestmark = pytest.mark.slow

UNASKED = """
import jax, jaxops, numpy as np
from jaxops._backends.cuda import library, trial
jax.config.update("jax_num_cpu_devices", 2)  # raises once a back end has started
total = jax.jit(lambda x: jaxops.segment_sum(x, [0, 0, 1])).trace(np.ones(3, np.float32))
print("jaxops_launch" in total.lower(lowering_platforms=("cuda",)).as_text())
print(trial._missing.cache_info().currsize, library._load.cache_info().currsize)
"""


def test_nothing_is_loaded_or_tried_unless_asked(python):
    assert python("-c", UNASKED, JAXOPS_CUDA="").split() == ["False", "0", "0"]


@pytest.mark.emulated
def test_the_switch_registers_the_handler_for_stored_executables(python):
    script = (
        "from jaxops._backends.cuda import library; print(library.register.cache_info().currsize)"
    )
    assert python("-c", script, JAXOPS_CUDA="1") == "1\n"


def test_the_report_says_why_a_back_end_does_not_work(python):
    output = python("-m", "jaxops", JAX_PLATFORMS="cpu")
    assert re.match(r"jaxops .*, jax \d", output)
    assert re.search("cuda kernels: not available: .*(no NVIDIA GPU|no CUDA launcher)", output)
    assert "xla: available" in output


def test_too_few_rows(capsys):
    with pytest.raises(SystemExit):
        command.main(["--check", "--rows=0"])
    assert "--rows=0 is too few" in capsys.readouterr().err


@pytest.mark.emulated
@pytest.mark.usefixtures("no_card", "quick_compiles")
@pytest.mark.parametrize(
    "old, new, status, line",
    [
        ("", "", 0, r"gather_reduce +unsorted +same +native +[\d.]+ ms +xla +[\d.]+ ms"),
        ("? sums[i] : 0", "? -sums[i] : 0", 1, "gather_reduce +sorted +DIFFERENT"),
        ("own + other", "own - other", 1, "not available: .* differs from XLA's"),
    ],
    ids=["sound", "a wrong gradient", "a wrong trial"],
)
def test_check(old, new, status, line, capsys):
    machine = Machine(Compiler(lambda source: source.replace(old, new)))
    backends = [backend for backend in command.BACKENDS if backend.platform != "cpu"]
    with emulator.emulating(machine), mock.patch.object(command, "BACKENDS", backends):
        assert command.main(["--check", "--rows=300"]) == status
    assert re.search(line, capsys.readouterr().out)


def test_check_fails_where_the_kernels_are_asked_for_and_cannot_run(python):
    with pytest.raises(AssertionError, match="JAXOPS_CUDA=1 asks for the CUDA kernels, which can"):
        python("-m", "jaxops", "--check", "--rows=10", JAXOPS_CUDA="1", JAX_PLATFORMS="cpu")
