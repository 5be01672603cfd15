"""What a run measured, the ratios that follow from it, and its form as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

# A variant is jaxops with another option: shown, never a peer. A baseline is jaxops on other data,
# and takes the place of the peers. Of several limits, the fastest counts.
Role = Literal["ours", "variant", "peer", "baseline", "limit"]
RIVALS: tuple[Role, ...] = ("peer", "baseline")


@dataclasses.dataclass
class Entry:
    """One contestant's result in one cell: a median, or the reason that it has none."""

    name: str
    role: Role
    ms: float | None = None
    samples: int | None = None
    temporary_bytes: int | None = None
    error: str | None = None


@dataclasses.dataclass
class Result:
    """Every contestant's result in one cell."""

    suite: str
    workload: str
    shape: str
    op: str
    entries: list[Entry]

    def fastest(self, *roles: Role, prefixes: tuple[str, ...] = ("",)) -> Entry | None:
        timed = [
            e for e in self.entries if e.ms and e.role in roles and e.name.startswith(prefixes)
        ]
        return min(timed, key=lambda entry: entry.ms or 0, default=None)

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over ours. Below 1 the cell is lost."""
        return ratio(self.fastest(*RIVALS), self.fastest("ours"))

    @property
    def over_limit(self) -> float | None:
        return ratio(self.fastest("ours"), self.fastest("limit"))


@dataclasses.dataclass
class Run:
    """One invocation of the command. `skipped` maps a peer to why it took no part."""

    command: str
    hardware: str
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    results: list[Result] = dataclasses.field(default_factory=list)
    checks: dict[str, str] | None = None  # how each piece of `python -m tests.cuda.card` ended

    def by_suite(self) -> dict[str, list[Result]]:
        suites: dict[str, list[Result]] = {}
        for result in self.results:
            suites.setdefault(result.suite, []).append(result)
        return suites

    def save(self, path: Path) -> None:
        """Writes JSON with one line a cell."""
        fields = dataclasses.asdict(self, dict_factory=_without_none)
        cells = ",\n".join(json.dumps(r, separators=(",", ":")) for r in fields.pop("results"))
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")  # so that a run that is killed leaves a whole file
        draft.write_text(f'{json.dumps(fields)[:-1]}, "results": [\n{cells}\n]}}\n')
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        fields = json.loads(path.read_text())
        results = [
            Result(**r | {"entries": [Entry(**entry) for entry in r["entries"]]})
            for r in fields.pop("results")
        ]
        return cls(**fields, results=results)


def median_of(repeats: Sequence[Result]) -> Result:
    """Gives each contestant of a cell its median run, or a run in which it failed."""
    entries = []
    for runs in zip(*(result.entries for result in repeats), strict=True):
        ordered = sorted(runs, key=lambda entry: entry.ms or 0)
        entries.append(ordered[0] if ordered[0].error else ordered[len(ordered) // 2])
    return dataclasses.replace(repeats[0], entries=entries)


def ratio(numerator: Entry | None, denominator: Entry | None) -> float | None:
    if numerator and denominator and numerator.ms and denominator.ms:
        return numerator.ms / denominator.ms
    return None


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [value for value in ratios if value]
    return statistics.geometric_mean(known) if known else None


def _without_none(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value is not None}
