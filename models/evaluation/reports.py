"""What `evaluate` found, and the files of it that it writes on request."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..extras import require
from ..files import atomic_path
from .scores import Measures

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Report(NamedTuple):
    scores: dict[str, float]
    by_image: dict[str, dict[str, float]]
    curves: Measures  # With "precision" and "recall", if a plot was asked for.


def write_table(path: Path, scores_by_image: dict[str, dict[str, float]]) -> None:
    with (
        atomic_path(path) as partial,
        open(partial, "w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(["image", *next(iter(scores_by_image.values()))])
        for name, scores in scores_by_image.items():
            # A spreadsheet would run such a name as a formula.
            text = f"'{name}" if name.startswith(FORMULA_STARTS) else name
            table.writerow([text, *scores.values()])


def write_plot(path: Path, precision: np.ndarray, recall: np.ndarray) -> None:
    figure = require("matplotlib.figure", "eval").Figure(figsize=(5, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1))
    axes.plot(recall, precision)
    axes.grid(alpha=0.3)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=150)
