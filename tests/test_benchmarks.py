"""The benchmark command at a tiny scale. Nothing here depends on how long a call takes."""

import shutil

import jax.numpy as jnp
import pytest
from jax.lax import stop_gradient

import jaxops
from benchmarks import cli, harness, report
from benchmarks.contestants import Problem
from benchmarks.results import Entry, Result, Run

TINY = ["--scale", "0.001", "--seconds", "0.001", "--contestants", "ours", "jnp", "jax"]


def test_command_times_the_chosen_cells_and_saves_them(tmp_path, capsys):
    path = tmp_path / "run.json"
    assert cli.main(["shuffle", "--cells", "464x7x7/NHWC", *TINY, "--save", str(path)]) == 0
    run = Run.load(path)
    assert [result.op for result in run.results] == ["NHWC", "NHWC + backward"]
    for result in run.results:
        assert {entry.role for entry in result.entries} == {"ours", "peer", "limit"}
        assert all(entry.samples for entry in result.entries)
    assert "shuffle/464x7x7/NHWC + backward:" in capsys.readouterr().out
    assert "--scale 0.001" in run.command


def test_repeated_suites_keep_each_contestants_median(tmp_path, monkeypatch):
    times = {"shuffle": iter([9.0, 1.0, 2.0]), "shift": iter([5.0])}

    def results(suite, *_):
        yield Result(suite, "rows", "9 x 9", "sum", [Entry("jaxops", "ours", next(times[suite]))])

    monkeypatch.setattr(cli, "_results", results)
    path = tmp_path / "run.json"
    cli.main(["shuffle", "shift", "--runs", "3", "--repeat", "shuffle", "--save", str(path)])
    assert [result.entries[0].ms for result in Run.load(path).results] == [2, 5]


def test_segment_suites_need_the_native_kernels_on_cpu(monkeypatch, capsys):
    monkeypatch.setattr(cli.machine, "on_cpu", lambda: True)
    monkeypatch.setattr(jaxops, "available_implementations", lambda: ("xla",))
    with pytest.raises(SystemExit):
        cli.main(["pooling", *TINY])
    assert "has no native kernels" in capsys.readouterr().err


def test_wrong_and_failing_contestants_get_an_error_and_no_time():
    problem = Problem((jnp.arange(8.0),), cotangent=jnp.ones(8))
    contestants = [
        problem.in_jax("wrong value", lambda x: 2 * x + 1, role="ours"),
        problem.in_jax("reference", lambda x: 2 * x),
        problem.in_jax("wrong gradient", lambda x: x + stop_gradient(x)),
        problem.in_jax("nan", lambda x: 2 * x.at[3].set(jnp.nan)),
        problem.in_jax("broken", lambda x: 1 / 0),
        problem.in_jax("right", lambda x: x + x),
    ]
    entries = harness.measure(harness.prepare([contestants])[0], (1e-3, 1e-3), seconds=0.001)
    assert {entry.name: entry.error for entry in entries if entry.ms is None} == {
        "wrong value": "ValueError: its value differs from reference's",
        "wrong gradient": "ValueError: its gradient differs from reference's",
        "nan": "ValueError: its value differs from reference's",
        "broken": "ZeroDivisionError: division by zero",
    }


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(report.ROOT / "docs" / "benchmarks.md", tmp_path / "docs")
    return tmp_path


def save_made_up_run(root, name):
    others = [
        Entry("jaxops xla", "variant", 1.0),
        Entry("jax.ops", "peer", 9.0),
        Entry("fast", "peer", 8.0),
        Entry("broken", "peer", error="no kernel"),
        Entry("read a", "limit", 0.5),
    ]
    results = [
        Result("pooling", "rows", "9 x 9", op, [Entry("jaxops", "ours", ms), *others])
        for op, ms in [("sum", 1.0), ("max", 16.0)]
    ]
    run = Run("the command", "An abacus", {"JAX": "0"}, {"paddle": "not installed"}, results)
    run.save(root / "benchmarks" / "results" / f"{name}.json")


def test_report_gives_ratios_marks_losses_and_keeps_the_prose(root):
    save_made_up_run(root, "newest-jax")
    assert report.write(root) == ["newest-jax"]
    page = (root / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert "An abacus. JAX 0. Skipped: paddle (not installed)." in page
    assert "| Pooling | 2.00 | **0.500 ▼** | 1 of 2 | 2.25 | 9.00 | 8.00 |" in page
    assert "broken failed in pooling, rows, sum: `no kernel`" in page
    assert "## Method" in page
    assert "## GPU" not in page
    cells = (root / "docs" / report.APPENDIX).read_text(encoding="utf-8")
    assert "| max | 16.0 | 8.00 fast | **0.500 ▼** | 9.00 | 1.00 | 0.500 read | 32.0 |" in cells
    assert "the command --save benchmarks/results/newest-jax.json" in cells


def test_report_draws_the_chart(root):
    pytest.importorskip("matplotlib")
    save_made_up_run(root, "cpu")
    report.write(root)
    assert "2.00x" in (root / "docs" / report.CHART).read_text(encoding="utf-8")
