"""What pdconv aims for, and whether the results reach it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import Any, NamedTuple

from .cases import Case
from .results import Result, Results
from .sides import BRANCHES, PLAIN, STOCK

TITLES = {
    "pdc": "Depthwise PDC",
    "dcr": "Depthwise DCR",
    "dcr-radial": "Depthwise DCR with radial",
    "block": "Block",
    "block-norm": "Block with batch norms",
    "stdc-depthwise": "Depthwise STDC",
    "stdc": "Dense STDC",
    "stdc-norm": "Dense STDC with batch norms",
    "deform": "Deformable",
    "deform-depthwise": "Depthwise deformable",
    "sdnet": "SDNet",
    "sdnet-norm": "SDNet with batch norms",
    "sdnet-a": "SDNet-A",
    "stdnet": "STDNet",
    "ddnet": "DDNet",
}


class Measure(NamedTuple):
    label: str
    of: Callable[[Any], float]
    at_most: bool = False


def _speedup(role: str, label: str | None = None) -> Measure:
    return Measure(f"speed over {label or role}", lambda result: result.speedup(role))


OVER_STOCK, OVER_BRANCHES, OVER_PLAIN = map(_speedup, (STOCK, BRANCHES, PLAIN))
OVER_TORCHVISION = _speedup(STOCK, "torchvision")
SAVED = Measure("MiB saved per image", lambda result: result.ours.saved_mib, at_most=True)
PEAK = Measure(
    "peak memory over torchvision",
    lambda result: result.ours.peak_mib / result.best(STOCK).peak_mib,
    at_most=True,
)
BANDWIDTH = Measure("share of copy bandwidth", lambda result: result.floor_ms / result.ours.ms)
FRAME_RATE = Measure("frames a second (aim: an H100's)", lambda result: 1e3 / result.ours.ms)


@dataclass(frozen=True)
class Target:
    """The geometric mean of `measure` over a family's shapes should reach `aim`."""

    family: str
    measure: Measure
    aim: float
    mode: str = "step"
    each_layout: bool = False
    large_only: bool = False
    precision: str | None = None
    clock: str | None = None

    def covers(self, case: Case) -> bool:
        return (
            (case.family, case.mode) == (self.family, self.mode)
            and self.precision in (None, case.precision)
            and not (self.large_only and case.untuned)
        )


_IN_EACH_LAYOUT = [
    Target("dcr", OVER_STOCK, 2),
    Target("dcr-radial", OVER_STOCK, 4),
    Target("deform", OVER_TORCHVISION, 7, "forward"),
    Target("deform", OVER_TORCHVISION, 15),
    Target("deform", OVER_PLAIN, 0.5),
    Target("deform", PEAK, 1),
    Target("deform-depthwise", OVER_TORCHVISION, 15),
]
_DEPTHWISE = ("pdc", "dcr", "dcr-radial", "stdc-depthwise")
TARGETS = {
    "cpu": [
        *[replace(target, each_layout=True) for target in _IN_EACH_LAYOUT],
        Target("block", OVER_STOCK, 1.6),
        Target("block-norm", OVER_BRANCHES, 3),
        Target("stdc-depthwise", OVER_STOCK, 4),
        Target("stdc", OVER_STOCK, 1.2),
        Target("stdc-norm", OVER_BRANCHES, 1.4),
        Target("sdnet", OVER_STOCK, 2),
        Target("sdnet", OVER_BRANCHES, 5),
        Target("sdnet", SAVED, 75),
        Target("sdnet-norm", SAVED, 100),
        Target("sdnet-a", OVER_BRANCHES, 3.5),
        Target("stdnet", OVER_BRANCHES, 3),
        Target("ddnet", OVER_TORCHVISION, 3),
        Target("sdnet", OVER_STOCK, 1.3, "inference"),
        Target("stdnet", OVER_STOCK, 1.6, "inference"),
    ],
    "cuda": [
        *[Target(family, OVER_STOCK, 2) for family in (*_DEPTHWISE, "block", "stdc")],
        *[Target(family, BANDWIDTH, 0.7, large_only=True) for family in _DEPTHWISE],
        Target("block-norm", OVER_BRANCHES, 4),
        Target("deform", OVER_TORCHVISION, 3, precision="fp32"),
        Target("deform", OVER_TORCHVISION, 5, precision="bf16"),
        *[Target(family, OVER_STOCK, 2) for family in ("sdnet", "stdnet")],
        *[Target(family, OVER_BRANCHES, 5) for family in ("sdnet", "stdnet")],
        Target("sdnet", OVER_STOCK, 1.5, "inference", clock="graph"),
        Target("sdnet", FRAME_RATE, 2500, "inference", clock="graph"),
    ],
}


class Verdict(NamedTuple):
    target: Target
    variant: str
    values: list[float]
    complete: bool  # every case of the target ran, with every baseline

    @property
    def mean(self) -> float:
        return geometric_mean(self.values)

    @property
    def word(self) -> str:
        if not self.complete:
            return "incomplete"
        mean, aim = self.mean, self.target.aim
        return "met" if (mean <= aim if self.target.measure.at_most else mean >= aim) else "missed"


def judge(
    targets: Sequence[Target], cases: Sequence[Case], results: Results, clocks: Sequence[str]
) -> Iterator[Verdict]:
    for target in targets:
        groups: dict[str, list[Result | None]] = defaultdict(list)
        for case in filter(target.covers, cases):
            by_clock = {result.clock: result for result in results.cases.get(case.name, [])}
            for clock in [target.clock] if target.clock else clocks:
                parts = (case.layout * target.each_layout, case.precision, clock)
                groups[", ".join(filter(None, parts))].append(by_clock.get(clock))
        for variant, group in groups.items():
            values = [target.measure.of(result) for result in group if result]
            complete = all(result and not result.absent for result in group)
            yield Verdict(target, variant, values, complete)
