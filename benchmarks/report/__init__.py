"""Writes the summary in docs/benchmarks.md, its chart and its appendix from the saved runs."""

from pathlib import Path

from benchmarks.report import tables
from benchmarks.results import Run

ROOT = Path(__file__).resolve().parents[2]
BEGIN = "<!-- Written by `python -m benchmarks --report`, down to the next marker. -->"
END = "<!-- End of the generated part. -->"
CHART = "images/benchmarks.svg"
APPENDIX = "benchmark-tables.md"
_OPENING = Path(__file__).with_name("opening.md")  # of the appendix: what each suite runs
# The name of each run's file in benchmarks/results/, and the heading of its section.
SECTIONS = {
    "cpu": "CPU",
    "newest-jax": "CPU, newest JAX",
    "devices": "Two CPU devices",
    "gpu": "GPU",
}


def write(root: Path = ROOT) -> list[str]:
    """Rewrites the pages under `root`. Returns the names of the runs that were found."""
    page = root / "docs" / "benchmarks.md"
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} has lost its markers. Restore the lines {BEGIN} and {END}")
    files = {name: root / "benchmarks" / "results" / f"{name}.json" for name in SECTIONS}
    runs = {name: Run.load(file) for name, file in files.items() if file.exists()}

    parts, appendix = [], [_OPENING.read_text(encoding="utf-8").strip()]
    if charted := [runs[name] for name in ("cpu", "gpu") if name in runs]:
        from benchmarks.report import chart  # Only the report needs matplotlib.

        chart.draw(charted, page.parent / CHART)
        parts.append(f"![Speed-up of jaxops over the fastest peer in each cell]({CHART})")
    for name, run in runs.items():
        parts += [f"### {SECTIONS[name]}", *_summary(run)] if run in charted else []
        appendix += _every_cell(name, run, is_summarised=run in charted)
    generated = "\n\n".join([BEGIN, *parts, END])
    page.write_text(before + generated + after, encoding="utf-8")
    (page.parent / APPENDIX).write_text("\n\n".join(appendix) + "\n", encoding="utf-8")
    return list(runs)


def _summary(run: Run) -> list[str]:
    return list(filter(None, [tables.setting(run), tables.summary(run), tables.failures(run)]))


def _every_cell(name: str, run: Run, is_summarised: bool) -> list[str]:
    save = "" if run.checks else f" --save benchmarks/results/{name}.json"
    parts = [f"## {SECTIONS[name]}", f"```sh\n{run.command}{save}\n```"]
    parts += [] if is_summarised else _summary(run)
    if run.checks:
        rows = (f"| {piece} | {outcome} |" for piece, outcome in run.checks.items())
        parts += ["### Checks", "\n".join(["| piece | outcome |", "| --- | --- |", *rows])]
    for suite, results in run.by_suite().items():
        parts += [f"### {tables.TITLES[suite]}", tables.times(results)]
    return parts
