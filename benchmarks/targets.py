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
    "dense": "Dense CPDC",
    "repvgg": "RepVGG's dense block",
    "mobileone": "MobileOne's depthwise block",
    "cpdc3d": "Dense CPDC in 3D",
    "cpdc3d-depthwise": "Depthwise CPDC in 3D",
    "stdc-depthwise": "Depthwise STDC",
    "stdc": "Dense STDC",
    "stdc-norm": "Dense STDC with batch norms",
    "deform": "Deformable",
    "deform-depthwise": "Depthwise deformable",
    "dcnv3": "DCNv3",
    "dcnv3-core": "DCNv3's core",
    "dcnv4": "DCNv4",
    "dcnv4-core": "DCNv4's core",
    "sdnet": "SDNet",
    "sdnet-norm": "SDNet with batch norms",
    "sdnet-a": "SDNet-A",
    "stdnet": "STDNet",
    "pidinet": "PiDiNet",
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
OVER_GRID_SAMPLE = _speedup(STOCK, "grid_sample")
OVER_RUNTIMES = _speedup(STOCK, "the fastest runtime, in any precision")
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
    at_worst: bool = False  # each shape should reach it, and not just their mean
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
    Target("deform", OVER_TORCHVISION, 16, "forward", precision="fp32"),
    Target("deform", OVER_TORCHVISION, 45, precision="fp32"),
    Target("deform", OVER_PLAIN, 0.7, precision="bf16"),
    Target("deform", PEAK, 1, precision="fp32"),
    Target("deform-depthwise", OVER_TORCHVISION, 15),
]
_DEPTHWISE = ("pdc", "dcr", "dcr-radial", "stdc-depthwise")
TARGETS = {
    "cpu": [
        *[replace(target, each_layout=True) for target in _IN_EACH_LAYOUT],
        Target("block", OVER_STOCK, 2),
        Target("block-norm", OVER_BRANCHES, 4.2),
        Target("repvgg", OVER_BRANCHES, 1.4),
        Target("mobileone", OVER_BRANCHES, 4),
        Target("cpdc3d", OVER_BRANCHES, 1.5),
        Target("cpdc3d-depthwise", OVER_BRANCHES, 4),
        Target("dcnv3-core", OVER_GRID_SAMPLE, 7),
        Target("dcnv3", OVER_GRID_SAMPLE, 2.5),
        Target("stdc-depthwise", OVER_STOCK, 8),
        Target("stdc", OVER_STOCK, 2),
        Target("stdc-norm", OVER_STOCK, 2.5),
        Target("dense", OVER_PLAIN, 1.6, precision="fp32"),
        Target("dense", OVER_PLAIN, 1.15, precision="bf16"),
        Target("dense", OVER_PLAIN, 0.9, at_worst=True),
        Target("sdnet", OVER_STOCK, 2.5),
        Target("sdnet-norm", OVER_BRANCHES, 4.5, precision="fp32"),
        Target("sdnet-norm", OVER_BRANCHES, 4, precision="bf16"),
        *[Target(family, SAVED, 60, precision="fp32") for family in ("sdnet", "sdnet-norm")],
        Target("sdnet-a", OVER_BRANCHES, 3.5),
        Target("stdnet", OVER_BRANCHES, 3.5),
        Target("ddnet", OVER_TORCHVISION, 3),
        Target("sdnet", OVER_RUNTIMES, 1.3, "inference"),
        Target("pidinet", OVER_RUNTIMES, 1.5, "inference"),
        Target("stdnet", OVER_RUNTIMES, 1.5, "inference"),
    ],
    "cuda": [
        *[Target(family, OVER_STOCK, 2) for family in (*_DEPTHWISE, "block", "stdc")],
        *[Target(family, BANDWIDTH, 0.7, large_only=True) for family in _DEPTHWISE],
        Target("block-norm", OVER_BRANCHES, 4),
        Target("deform", OVER_TORCHVISION, 3, precision="fp32"),
        Target("deform", OVER_TORCHVISION, 5, precision="bf16"),
        Target("dcnv4-core", BANDWIDTH, 0.7, large_only=True),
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
    def figure(self) -> float:
        return min(self.values) if self.target.at_worst else geometric_mean(self.values)

    @property
    def word(self) -> str:
        if not self.complete:
            return "incomplete"
        aim = self.target.aim
        met = self.figure <= aim if self.target.measure.at_most else self.figure >= aim
        return "met" if met else "missed"


def judge(
    targets: Sequence[Target], cases: Sequence[Case], results: Results, clocks: Sequence[str]
) -> Iterator[Verdict]:
    for target in targets:
        groups: dict[str, list[Result | None]] = defaultdict(list)
        for case in filter(target.covers, cases):
            by_clock = {result.clock: result for result in results.current(case.name)}
            for clock in [target.clock] if target.clock else clocks:
                parts = (case.layout * target.each_layout, case.precision, clock)
                groups[", ".join(filter(None, parts))].append(by_clock.get(clock))
        for variant, group in groups.items():
            values = [target.measure.of(result) for result in group if result]
            complete = all(result and not result.absent for result in group)
            yield Verdict(target, variant, values, complete)
