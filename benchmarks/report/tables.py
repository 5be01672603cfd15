"""A run as Markdown tables."""

from collections.abc import Callable, Iterable, Sequence

from benchmarks.results import RIVALS, Entry, Result, Role, Run, geometric_mean, ratio

SCALING = {"scaling", "partitioning"}  # The suites that are not races.
TITLES = {
    "everyday": "Everyday calls",
    "pooling": "Pooling",
    "odd": "Pooling, odd shapes",
    "runs": "Forward pooling, beyond the cache",
    "unsorted": "Unsorted ids",
    "bfloat16": "bfloat16 against float32",
    "gather": "gather_reduce",
    "softmax": "Softmax",
    "dot": "gather_dot",
    "transformer": "A graph transformer layer",
    "matmul": "segment_matmul",
    "order": "Top 10 and median",
    "models": "GraphSAGE and GAT steps",
    "messages": "Any function of an edge",
    "sequences": "Packed sequences",
    "embedding": "An embedding update",
    "devices": "Sharded over devices",
    "lattice": "A partitioned lattice against plain sharding",
    "partitioning": "partition_graph, on ten times the edges",
    "shuffle": "Channel shuffle",
    "shift": "Temporal shift",
    "onnx": "Shuffle and shift in onnxruntime",
    "packed": "Temporal shift with ids",
    "pixel": "Pixel shuffle",
    "blocks": "Shuffle and shift inside blocks",
    "small": "Small inputs",
    "calls": "Kinds of call",
    "sweep": "Seeded sweep of calls",
    "scaling": "Ten times the rows",
}
_PLAIN_JAX = ("jax.ops", "jnp", "jraph", "lax")


def number(value: float | None) -> str:
    """Returns three significant digits, without an exponent."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 or not value else f"{value:#.3g}"


def megabytes(entry: Entry | None) -> str:
    if entry is None or entry.temporary_bytes is None:
        return ""
    return f"{entry.temporary_bytes / 1e6:,.2f}"


def setting(run: Run) -> str:
    text = f"{run.hardware}. {', '.join(' '.join(pair) for pair in run.versions.items())}."
    if run.skipped:
        text += f" Skipped: {', '.join(f'{name} ({why})' for name, why in run.skipped.items())}."
    return text


def summary(run: Run) -> str:
    """Returns a row of geometric means for each suite."""
    rows = []
    for suite, results in run.by_suite().items():
        if suite not in SCALING:
            speedups = [result.speedup for result in results if result.speedup]
            over_jax = (ratio(_plain_jax(r), r.fastest("ours")) for r in results)
            xla_over_jax = (ratio(_plain_jax(r), _without_kernels(r)) for r in results)
            lost = sum(speedup < 1 for speedup in speedups)
            rows.append(
                {
                    "suite": TITLES[suite],
                    "speed-up": _speedup(geometric_mean(speedups)),
                    "worst cell": _speedup(min(speedups, default=None)),
                    "cells lost": f"{lost} of {len(speedups)}" if speedups else "",
                    "over plain JAX": number(geometric_mean(over_jax)),
                    "same, without kernels": number(geometric_mean(xla_over_jax)),
                    "time / limit": number(geometric_mean(r.over_limit for r in results)),
                }
            )
    return table(rows)


def times(results: Sequence[Result]) -> str:
    """Returns a row for each cell of one suite."""
    columns: Callable[[Result], dict[str, str]] = _growth if results[0].suite in SCALING else _race
    rows, last = [], None
    for result in results:
        workload = f"{result.workload}: {result.shape}" if result.workload != last else ""
        rows.append({"workload": workload, "op": result.op} | columns(result))
        last = result.workload
    return table(rows)


def failures(run: Run) -> str:
    return "\n".join(
        f"- {entry.name} failed in {r.suite}, {r.workload}, {r.op}: `{entry.error}`"
        for r in run.results
        for entry in r.entries
        if entry.error
    )


def _race(result: Result) -> dict[str, str]:
    rival, limit = result.fastest(*RIVALS), result.fastest("limit")
    plain = _plain_jax(result)
    shows_memory = result.suite in ("transformer", "models", "messages", "embedding")
    return {
        "jaxops": _time(result, "ours"),
        "fastest peer": f"{number(rival.ms)} {rival.name}" if rival else "",
        "speed-up": _speedup(result.speedup),
        "plain JAX": number(plain.ms) if plain else "",
        **{e.name: _time(result, "variant") for e in result.entries if e.role == "variant"},
        "limit": f"{number(limit.ms)} {limit.name.split()[0]}" if limit else "",
        "time / limit": number(result.over_limit),
        "temporaries, MB": megabytes(result.fastest("ours")) if shows_memory else "",
        "plain JAX's": megabytes(plain) if shows_memory else "",
    }


def _growth(result: Result) -> dict[str, str]:
    large, small = result.fastest("ours"), result.fastest("baseline")
    return {
        "time": _time(result, "ours"),
        "at a tenth": _time(result, "baseline"),
        "growth": number(ratio(large, small)),
        "temporaries, MB": megabytes(large),
        "at a tenth, MB": megabytes(small),
    }


def _plain_jax(result: Result) -> Entry | None:
    return result.fastest("peer", prefixes=_PLAIN_JAX)


def _without_kernels(result: Result) -> Entry | None:
    return result.fastest("variant", prefixes=("jaxops xla",))


def _time(result: Result, role: Role) -> str:
    entries = (entry for entry in result.entries if entry.role == role)
    return next(("failed" if entry.error else number(entry.ms) for entry in entries), "")


def _speedup(value: float | None) -> str:
    return f"**{number(value)} ▼**" if value and value < 1 else number(value)


def table(rows: Iterable[dict[str, str]]) -> str:
    """Leaves out the columns that are empty throughout."""
    rows = list(rows)
    names = dict.fromkeys(name for row in rows for name in row)
    header = [name for name in names if any(row.get(name) for row in rows)]
    body = ([row.get(name, "") for name in header] for row in rows)
    lines = [header, ["---"] * len(header), *body] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
