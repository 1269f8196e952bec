"""One image's measures, from PySODMetrics, and the scores that their averages give."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..extras import require

sod: Any = require("py_sod_metrics", "eval")

BETA_SQUARED = 0.3
# Numbers, and curves over the 256 thresholds. Both are averaged before any maximum is taken.
Measures = dict[str, np.ndarray]


class _StructureMeasure(sod.Smeasure):
    def ssim(self, pred: np.ndarray, gt: np.ndarray) -> float:
        # A centroid in the last row or column leaves quadrants with no pixels, and no weight.
        return super().ssim(pred, gt) if pred.size else 0.0


def measure(prediction: np.ndarray, mask: np.ndarray) -> Measures:
    """For 8-bit arrays. As in the papers, the map is stretched to 0..1 and the mask cut at 128."""
    values, truth = sod.utils.prepare_data(prediction, mask)
    curves = sod.FmeasureV2(
        {
            "f": sod.FmeasureHandler(with_dynamic=True, with_adaptive=True, beta=BETA_SQUARED),
            "precision": sod.PrecisionHandler(with_dynamic=True, with_adaptive=False),
            "recall": sod.RecallHandler(with_dynamic=True, with_adaptive=False),
        }
    )
    results: dict[str, Any] = {}
    for metric in (curves, _StructureMeasure(), sod.WeightedFmeasure(), sod.Emeasure(), sod.MAE()):
        metric.step(values, truth, normalize=False)
        results |= metric.get_results()
    alignment = results["em"]["curve"]
    return {
        "s_measure": results["sm"],
        "adaptive_f": results["f"]["adaptive"],
        "weighted_f": results["wfm"],
        "mae": results["mae"],
        # The E-measure divides by one less than the number of pixels.
        "e": alignment if mask.size > 1 else alignment.clip(max=1),
    } | {name: results[name]["dynamic"] for name in ("f", "precision", "recall")}


def average(many: Iterable[Measures]) -> Measures:
    total: Measures = {}
    count = 0
    for measures in many:
        total = {name: total.get(name, 0) + value for name, value in measures.items()}
        count += 1
    return {name: value / count for name, value in total.items()}


def scores(measures: Measures) -> dict[str, float]:
    named = {
        "s_measure": measures["s_measure"],
        "max_f": measures["f"].max(),
        "mean_f": measures["f"].mean(),
        "adaptive_f": measures["adaptive_f"],
        "weighted_f": measures["weighted_f"],
        "max_e": measures["e"].max(),
        "mean_e": measures["e"].mean(),
        "mae": measures["mae"],
    }
    return {name: float(value) for name, value in named.items()}
