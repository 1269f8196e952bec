"""One image's measures, from PySODMetrics."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ..extras import require
from ..media.masks import Mask
from .scores import Measures

sod: Any = require("py_sod_metrics", "eval")

BETA_SQUARED = 0.3


class _StructureMeasure(sod.Smeasure):
    def ssim(self, pred: np.ndarray, gt: np.ndarray) -> float:
        # A centroid in the last row or column leaves quadrants with no pixels, and no weight.
        return super().ssim(pred, gt) if pred.size else 0.0


def measure(prediction: np.ndarray, mask: Mask, needed: Collection[str]) -> Measures:
    """The `needed` measures of an 8-bit map.

    As in the papers, the map is stretched to 0..1 and the mask cut at 128.
    """
    if mask.ignored is None:
        values, truth = sod.utils.prepare_data(prediction, mask.levels)
        planes = (values, truth)
    else:
        counted = ~mask.ignored
        values, truth = sod.utils.prepare_data(
            prediction[counted][None], mask.levels[counted][None]
        )
        # Measures of shape need every pixel, and take an ignored one for background found as such.
        planes = (np.zeros(counted.shape), mask.levels > 128)
        planes[0][counted] = values[0]

    def results(metric: Any, *arrays: np.ndarray) -> dict[str, Any]:
        metric.step(*arrays, normalize=False)
        return metric.get_results()

    handlers = {
        "f": sod.FmeasureHandler(with_dynamic=True, with_adaptive=False, beta=BETA_SQUARED),
        "adaptive_f": sod.FmeasureHandler(
            with_dynamic=False, with_adaptive=True, beta=BETA_SQUARED
        ),
        "precision": sod.PrecisionHandler(with_dynamic=True, with_adaptive=False),
        "recall": sod.RecallHandler(with_dynamic=True, with_adaptive=False),
    }
    measures = {}
    if handlers := {name: handler for name, handler in handlers.items() if name in needed}:
        for name, result in results(sod.FmeasureV2(handlers), values, truth).items():
            measures[name] = result["adaptive" if name == "adaptive_f" else "dynamic"]
    if "s_measure" in needed:
        measures["s_measure"] = results(_StructureMeasure(), *planes)["sm"]
    if "weighted_f" in needed:
        measures["weighted_f"] = results(sod.WeightedFmeasure(), *planes)["wfm"]
    if "mae" in needed:
        measures["mae"] = results(sod.MAE(), values, truth)["mae"]
    if "e" in needed:
        alignment = results(sod.Emeasure(), values, truth)["em"]["curve"]
        # The E-measure divides by one less than the number of pixels.
        measures["e"] = alignment if truth.size > 1 else alignment.clip(max=1)
    return measures


def average(many: Iterable[Measures]) -> Measures:
    total: Measures = {}
    count = 0
    for measures in many:
        total = {name: total.get(name, 0) + value for name, value in measures.items()}
        count += 1
    return {name: value / count for name, value in total.items()}
