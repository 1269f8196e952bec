"""The figures of a case, and the JSON file that gathers them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pdconv.models.files import atomic_path

from .sides import BRANCHES, OURS, STOCK

# No case should be slower than this share of best stock's speed, unless by less than the slack.
LEAST_SPEEDUP = 0.9
SLACK_MS = 0.02
# A median this far above the fastest turn suggests that something else was running.
UNSTEADY = 1.5


@dataclass
class Figures:
    name: str
    role: str
    ms: float
    fastest_ms: float  # of its turns
    backend: str = ""
    peak_mib: float | None = None
    saved_mib: float | None = None  # for the backward, per item of the batch
    grey_levels: float | None = None  # in inference, how far its maps are from fp32's


@dataclass
class Result:
    case: str
    clock: str
    sides: list[Figures]
    absent: dict[str, str]  # baselines that did not run, and why
    floor_ms: float | None = None
    copy_gb_s: float | None = None
    gemm_gflop_s: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    source: str = ""  # the digest of the code that was measured
    refused: dict[str, str] = field(default_factory=dict)  # our forms that round too much

    @property
    def ours(self) -> Figures:
        return self.best(OURS)

    def best(self, role: str) -> Figures:
        """Best stock is the fastest of all baselines: the branches, where nothing folds."""
        roles = (STOCK, BRANCHES) if role == STOCK else (role,)
        return min((side for side in self.sides if side.role in roles), key=lambda side: side.ms)

    def speedup(self, role: str = STOCK) -> float:
        return self.best(role).ms / self.ours.ms

    @property
    def too_slow(self) -> bool:
        return self.speedup() < LEAST_SPEEDUP and self.ours.ms - self.best(STOCK).ms > SLACK_MS

    @property
    def unsteady(self) -> bool:
        shown = map(self.best, (OURS, BRANCHES, STOCK))
        return any(side.ms > UNSTEADY * side.fastest_ms for side in shown)

    def __str__(self) -> str:
        stock = self.best(STOCK)
        return (
            f"{self.speedup():6.2f}x  {self.ours.ms:9.3f} ms against {stock.ms:9.3f} "
            f"({stock.name})  {self.case} {self.clock}"
        ).rstrip() + "  UNSTEADY" * self.unsteady


@dataclass
class Results:
    machine: dict[str, str]
    cases: dict[str, list[Result]] = field(default_factory=dict)  # one for each clock
    failures: dict[str, str] = field(default_factory=dict)
    source: str = ""  # the digest of the code in the last run

    def current(self, case: str) -> list[Result]:
        """A case's results, unless they are of other code than the last run's."""
        return [result for result in self.cases.get(case, []) if result.source == self.source]

    @staticmethod
    def load(path: Path) -> "Results":
        stored = json.loads(path.read_text())
        results = Results(stored["machine"], {}, stored["failures"], stored.get("source", ""))
        for name, entries in stored["cases"].items():
            results.cases[name] = [
                Result(**entry | {"sides": [Figures(**side) for side in entry["sides"]]})
                for entry in entries
            ]
        return results

    def save(self, path: Path) -> None:
        with atomic_path(path) as temporary:
            temporary.write_text(json.dumps(asdict(self), indent=1) + "\n")
