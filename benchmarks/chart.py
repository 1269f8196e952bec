"""The results as one picture."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from pdconv.models.extras import require
from pdconv.models.files import atomic_path

from .cases import ANY
from .report import Row
from .results import Result
from .sides import BRANCHES, STOCK
from .targets import TITLES

SERIES = {
    STOCK: ("over the fastest stock form", "#1f5fbf", -0.2),
    BRANCHES: ("over one convolution per branch", "#93b1dd", 0.2),
}


def _series(result: Result) -> tuple[list[str], str]:
    """The bars that mean something for this kind of case, and a note for its label."""
    if "torchvision" in result.best(STOCK).backend:
        return [STOCK], "\n(over torchvision)"
    if all(side.role != STOCK for side in result.sides):
        return [BRANCHES], "\n(stock cannot fold it)"
    return [STOCK, BRANCHES], ""


def draw(rows: Sequence[Row], machine: dict[str, str], path: Path) -> bool:
    """Bars of geometric means, for steps and for inference. Returns whether there were any."""
    panels: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for case, result in rows:
        if case.mode == "forward" or result.clock == "graph":
            continue
        label = TITLES[case.family] + (", bf16" if case.precision == "bf16" else "")
        if case.layout != ANY:
            panels["Layers, step (forward and backward)"][label].append(result)
        else:
            mode = "step" if case.mode == "step" else case.mode
            panels["Networks"][f"{label}, {mode}"].append(result)
    if not panels:
        return False

    height = 1.7 + 0.38 * max(map(len, panels.values()))
    figure = require("matplotlib.figure", "bench").Figure((11, height), layout="constrained")
    for index, (title, groups) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index)
        labels, longest = [], 1.0
        for row, (label, results) in enumerate(groups.items()):
            roles, note = _series(results[0])
            labels.append(label + note)
            for role in roles:
                _, colour, shift = SERIES[role]
                mean = geometric_mean([result.speedup(role) for result in results])
                level = row + shift * (len(roles) - 1)
                axes.barh(level, mean - 1, 0.38, 1, color=colour)
                weight = "bold" if role == roles[0] else "normal"
                axes.text(max(mean, 1), level, f" {mean:.1f}x", size=9, va="center", weight=weight)
                longest = max(longest, mean)
        axes.set_xscale("log")
        ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick <= 1.4 * longest]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.set_xlim(right=1.6 * longest)
        axes.minorticks_off()
        axes.set_yticks(range(len(labels)), labels, fontsize=9.5)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.tick_params(left=False)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.set_title(title, loc="left", fontsize=11)

    patch = require("matplotlib.patches", "bench").Patch
    handles = [patch(color=colour, label=label) for label, colour, _ in SERIES.values()]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    hardware = machine.get("GPU") or f"{machine['Processor']}, threads: {machine['Threads']}"
    figure.suptitle(f"pdconv's speed-up over stock PyTorch ({hardware})", weight="bold")
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=130)
    return True
