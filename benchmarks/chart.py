"""The results as one picture."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from pdconv.models.extras import require
from pdconv.models.files import atomic_path

from .cases import ANY, Case
from .report import Row
from .results import Result
from .sides import BRANCHES, PLAIN, STOCK
from .targets import TITLES

TICKS = (0.5, 1, 2, 5, 10, 20, 50, 100)
SERIES = {
    STOCK: ("over the fastest stock form or runtime", "#1f5fbf", -0.2),
    PLAIN: ("over the nn.Conv2d that it replaces", "#d98a1f", 0),
    BRANCHES: ("over one convolution per branch", "#93b1dd", 0.2),
}


def _series(case: Case, result: Result) -> tuple[list[str], str]:
    """The bars that mean something for this kind of case, and a note for its label."""
    if case.mode == "inference":  # Nobody deploys the branches, and each side picks its precision.
        return [STOCK], f"\n({result.ours.name} over {result.best(STOCK).name})"
    if "torchvision" in result.best(STOCK).backend:
        return [STOCK], "\n(over torchvision)"
    if case.family.startswith("dcnv"):
        return [STOCK], "\n(over grid_sample)"
    if case.beside_plain:
        return [PLAIN], ""
    if all(side.role != STOCK for side in result.sides):
        return [BRANCHES], "\n(stock cannot fold it)"
    return [STOCK, BRANCHES], ""


def draw(rows: Sequence[Row], machine: dict[str, str], path: Path) -> bool:
    """Bars of geometric means, for steps and for inference. Returns whether there were any."""
    panels: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for case, result in rows:
        if case.mode == "forward" or result.clock == "graph":
            continue
        if result.absent and case.mode != "inference":  # a bar would flatter us
            continue
        label = TITLES[case.family] + (", bf16" if case.precision == "bf16" else "")
        if case.layout != ANY:
            panels["Layers, step (forward and backward)"][label].append((case, result))
        else:
            panels["Networks"][f"{label}, {case.mode}"].append((case, result))
    if not panels:
        return False

    height = 1.7 + 0.38 * max(map(len, panels.values()))
    figure = require("matplotlib.figure", "bench").Figure((12, height), layout="constrained")
    for index, (title, groups) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index)
        labels = []
        shortest = 1.0
        longest = 1.0
        for row, (label, group) in enumerate(groups.items()):
            roles, note = _series(*group[0])
            labels.append(label + note)
            for role in roles:
                _, colour, shift = SERIES[role]
                mean = geometric_mean([result.speedup(role) for _, result in group])
                level = row + shift * (len(roles) - 1)
                axes.barh(level, mean - 1, 0.38, 1, color=colour)
                weight = "bold" if role == roles[0] else "normal"
                text = f" {mean:.2f}x" if mean < 2 else f" {mean:.1f}x"
                axes.text(max(mean, 1), level, text, size=9, va="center", weight=weight)
                shortest = min(shortest, mean)
                longest = max(longest, mean)
        axes.set_xscale("log")
        ticks = [tick for tick in TICKS if 0.7 * shortest <= tick <= 1.4 * longest]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.set_xlim(0.9 * shortest, 1.6 * longest)
        axes.minorticks_off()
        axes.set_yticks(range(len(labels)), labels, fontsize=9.5)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.tick_params(left=False)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.set_title(title, loc="left", fontsize=11)

    patch = require("matplotlib.patches", "bench").Patch
    handles = [patch(color=colour, label=label) for label, colour, _ in SERIES.values()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    hardware = machine.get("GPU") or f"{machine['Processor']}, threads: {machine['Threads']}"
    figure.suptitle(f"pdconv's speed over its peers ({hardware})", weight="bold")
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=130)
    return True
