"""The scores that `evaluate` reports, and the measure that each comes from."""

from collections.abc import Callable, Iterable

import numpy as np

# Numbers, and curves over the 256 thresholds. Both are averaged before any maximum is taken.
Measures = dict[str, np.ndarray]

SCORES: dict[str, tuple[str, Callable[[np.ndarray], float]]] = {
    "s_measure": ("s_measure", np.mean),
    "max_f": ("f", np.max),
    "mean_f": ("f", np.mean),
    "adaptive_f": ("adaptive_f", np.mean),
    "weighted_f": ("weighted_f", np.mean),
    "max_e": ("e", np.max),
    "mean_e": ("e", np.mean),
    "mae": ("mae", np.mean),
}


def measures_for(names: Iterable[str]) -> set[str]:
    return {SCORES[name][0] for name in names}


def scores(measures: Measures, names: Iterable[str]) -> dict[str, float]:
    return {name: float(SCORES[name][1](measures[SCORES[name][0]])) for name in names}
