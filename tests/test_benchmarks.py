"""The benchmark command at a tiny scale. Nothing here depends on how long a call takes."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from benchmarks import cli, costs, estimate, everyday, harness, report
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
        problem.in_jax("wrong gradient", lambda x: x + lax.stop_gradient(x)),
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


def test_the_tpu_count_follows_trips_and_the_cheapest_branch():
    def program(table, ids):
        def step(table, _):
            return table.at[ids[:, 0]].add(1.0), None  # 5 indices

        table = lax.scan(lambda table, _: lax.scan(step, table, length=3), table, length=2)[0]
        return lax.cond(ids[0, 0] > 0, lambda: table[ids].sum(), lambda: table[ids[0]].sum())

    table, ids = jnp.ones((9, 2)), jnp.ones((5, 7), np.int32)
    assert costs.tpu_indices(program, table, ids) == 2 * 3 * 5 + 7
    assert costs.tpu_indices(lambda table, ids: table[ids, ids], table, ids) == 5 * 7
    with pytest.raises(ValueError, match="no fixed number of trips"):
        costs.tpu_indices(lambda i: lax.fori_loop(0, i[0, 0], lambda _, j: j[j[:, 0]], i), ids)


def test_the_bytes_of_a_collective_count_once_for_each_trip():
    def program(x):
        return lax.fori_loop(0, 5, lambda _, x: x * x.sum(0, keepdims=True), x)

    all_reduce = 2 * 7 / 8 * 100 * 4
    assert costs.bytes_sent(program, jnp.ones((16, 100))) == 5 * all_reduce


def test_the_estimate_command_prints_and_writes_ratios(tmp_path, capsys, monkeypatch):
    def call(op, ours, plain):
        def forms(count):
            return lambda x, ids: x[ids[:count]].sum() if count else x.sum()

        arrays = jnp.ones(8), jnp.ones(8, np.int32)
        return everyday.Call("rows", "8", op, lambda: arrays, forms(ours), forms(plain))

    calls = [call("more", 8, 2), call("same", 3, 3), call("none", 2, 0), call("unasked", 1, 1)]
    monkeypatch.setattr(everyday, "calls", lambda: calls)
    path = tmp_path / "table.md"
    assert estimate.main(["--reports", "tpu", "--cells", "e;", f"--markdown={path}"]) == 0
    assert "geometric mean 2.00, worst ∞ (rows/none)" in capsys.readouterr().out
    assert path.read_text(encoding="utf-8").splitlines()[2:] == [
        "| rows: more | 4.00 |",
        "| rows: same | 1.00 |",
        "| rows: none | ∞ |",
        "| **geometric mean** | 2.00 |",
        "| **worst** | ∞ |",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [*everyday.calls(most_values=2**18), everyday.edge_function(8, 100, 10)],
    ids=lambda call: call.name,
)
def test_an_everyday_call_gives_what_its_plain_form_gives(call):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        arguments = jax.jit(call.arguments)()
        ours, plain = (jax.jit(call.program(f))(*arguments) for f in (call.ours, call.plain))
    assert len(ours) == 1 + call.gradients
    for actual, expected in zip(ours, plain, strict=True):
        assert actual.dtype == expected.dtype
        tolerance = 1e-2 if actual.dtype == jnp.bfloat16 else 1e-4
        actual, expected = (np.asarray(a, np.float32) for a in (actual, expected))
        largest = expected[np.isfinite(expected)].max()
        np.testing.assert_allclose(actual, expected, atol=tolerance * largest, equal_nan=False)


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
    assert "## Method" in page
    assert "## GPU" not in page
    cells = (root / "docs" / report.APPENDIX).read_text(encoding="utf-8")
    assert "An abacus. JAX 0. Skipped: paddle (not installed)." in cells
    assert "| Pooling | 2.00 | **0.500 ▼** | 1 of 2 | 2.25 | 9.00 | 8.00 |" in cells
    assert "broken failed in pooling, rows, sum: `no kernel`" in cells
    assert "| max | 16.0 | 8.00 fast | **0.500 ▼** | 9.00 | 1.00 | 0.500 read | 32.0 |" in cells
    assert "the command --save benchmarks/results/newest-jax.json" in cells


def test_report_draws_the_chart(root):
    pytest.importorskip("matplotlib")
    save_made_up_run(root, "cpu")
    report.write(root)
    assert "2.00x" in (root / "docs" / report.CHART).read_text(encoding="utf-8")
    assert "| Pooling | 2.00 |" in (root / "docs" / "benchmarks.md").read_text(encoding="utf-8")
