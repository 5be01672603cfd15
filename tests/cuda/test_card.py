"""The command for a GPU machine, as far as it goes without one."""

import os
import sys
import time

import pytest

from benchmarks import tiles
from benchmarks.report import tables
from benchmarks.results import Run
from benchmarks.suites import SUITES
from tests.conftest import QUICK_COMPILES

from . import card, emulator
from .card import Piece


def script(name, code="pass", **options):
    return Piece(name, [sys.executable, "-Sc", code], **options)


@pytest.fixture
def outcomes(tmp_path, monkeypatch):
    """Runs the command on these phases, and returns its status and what it recorded."""

    def run(phases, *arguments):
        monkeypatch.setattr(card, "phases", lambda rehearse, timings: phases)
        status = card.main([f"--out={tmp_path}", *arguments])
        assert sorted(file.name for file in tmp_path.iterdir()) == ["card.json", "card.log"]
        return status, Run.load(tmp_path / "card.json").checks

    return run


def test_the_pieces_cover_the_tests_and_come_in_order_of_value(capsys):
    assert card.main(["--list"]) == 0
    names = [line.split(":")[0] for line in capsys.readouterr().out.splitlines()]
    files = {f"tests/{folder}/test_values.py" for folder in ("cuda", "segment/ops")}
    assert files <= set(names) and set(card.SUITES) <= set(SUITES)
    assert names[:5] == ["time-everyday", "build", "check", "short", "time-pooling"]
    assert names.index("time-models") < names.index("memcheck") < min(map(names.index, files))


def test_a_failed_piece_is_reported_and_the_rest_go_on(outcomes, tmp_path):
    last = script("last", "import os; print(os.environ['WORD'])", variables={"WORD": "spoken"})
    phases = [[script("bad", "raise SystemExit(3)"), Piece("absent", ["no-such-tool"])], [last]]
    reasons = {"bad": "FAILED with status 3", "absent": "FAILED: no-such-tool is not on the PATH"}
    assert outcomes(phases) == (1, reasons | {"last": "passed"})
    assert (tmp_path / "card.log").read_text().endswith("\nspoken\n")


def test_nothing_runs_after_a_failed_gate(outcomes):
    phases = [[script("check", "raise SystemExit(1)", is_gate=True)], [script("time")]]
    assert outcomes(phases) == (1, {"check": "FAILED with status 1", "time": card.UNFINISHED})


def test_a_second_command_goes_on_where_the_deadline_stopped_the_first(outcomes):
    phases = [[script("first")], [Piece("second", ["sleep", "60"])], [script("third")]]
    left = dict.fromkeys(["second", "third"], card.UNFINISHED)
    assert outcomes(phases, "--minutes=0.03") == (0, {"first": "passed"} | left)
    phases = [[script("first", "raise SystemExit(1)")], [script("second")], [script("third")]]
    assert outcomes(phases) == (0, dict.fromkeys(["first", *left], "passed"))
    assert outcomes(phases, "fir")[1]["first"] == "FAILED with status 1"


def test_a_timing_that_is_cut_short_with_no_cell_fails(outcomes):
    hung = Piece("time", ["sleep", "60"], seconds=0.1, is_timing=True)
    status, checks = outcomes([[hung]])
    assert status == 1 and "no cell" in checks["time"]


@pytest.mark.parametrize("counts", ["2 skipped, 7 deselected", "1 failed, 3 passed"])
def test_a_test_file_is_recorded_with_its_counts(counts, outcomes):
    status, checks = outcomes([[script("file", f"print('{counts} in 61.50s (0:01:01)')")]])
    assert status == ("failed" in counts) and checks["file"].endswith(counts)


def test_a_piece_that_is_stopped_leaves_no_process_behind(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    piece = Piece("slow", ["sh", "-c", f"(sleep 20; echo alive) >{pipe} & wait"], seconds=0.5)
    assert card.run(piece, time.monotonic() + 60)[0] == "cut short at 0.5 s"
    os.set_blocking(reader, True)
    with open(reader) as log:
        assert log.read() == ""  # which ends once no process has it open


@pytest.fixture
def built(monkeypatch):
    """Starts after the build, which would overwrite the launcher that this process has loaded."""
    phases = card.phases
    monkeypatch.setattr(card, "phases", lambda *options: list(phases(*options))[2:])
    # Not in this process's own environment, from which XLA might still read its flags.
    run = card.run

    def run_quickly(piece, deadline):
        return run(piece._replace(variables=QUICK_COMPILES | (piece.variables or {})), deadline)

    monkeypatch.setattr(card, "run", run_quickly)


@pytest.mark.emulated
def test_it_does_not_pass_off_the_emulator_as_a_card(no_card, built, tmp_path, capsys):
    assert card.main([f"--out={tmp_path}"]) == 1
    assert "no NVIDIA GPU" in capsys.readouterr().out
    assert not Run.load(tmp_path / "card.json").results


@pytest.mark.emulated
def test_a_run_that_xla_took_fails(no_card, python, quick_compiles):
    with pytest.raises(AssertionError, match="launched no CUDA kernel"):
        arguments = "benchmarks", "softmax", "--scale=0.001", "--contestants=ours"
        python("-m", "tests.cuda.launching", "emulator", *arguments, JAXOPS_CUDA="0")


@pytest.mark.emulated
def test_a_rehearsal_gives_the_tables(no_card, built, tmp_path):
    assert card.main(["time-softmax", "--rehearse", f"--out={tmp_path}"]) == 0
    run = Run.load(tmp_path / "card.json")
    assert [run.checks[name] for name in ("check", "short", "time-softmax")] == ["passed"] * 3
    assert "not a GPU" in tables.setting(run) and "Softmax" in tables.summary(run)


@pytest.mark.emulated
def test_the_sweep_compiles_each_table(no_card, capsys):
    with emulator.emulating(machine := emulator.Machine()):
        assert tiles.main(["--workloads=readout", "--sizes=threads", "--scale=0.002"]) == 0
    assert "threads=512" in capsys.readouterr().out
    assert any("kThreads = 512" in source for source in machine.compiler.sources)
