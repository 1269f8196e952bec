"""A run's scores on its held-out data."""

from collections.abc import Iterator

import numpy as np

from ..evaluation.edges import score_edges
from ..notices import notify
from .batches import Batches
from .learner import Learner
from .losses import iou, total_loss, without_ignored
from .windows import Windows

Scores = dict[str, float]
EDGE_THRESHOLDS = 9  # The benchmark's 99 would take longer than an epoch.
# The scores by which a run can end worse than it started, and which way is better.
BETTER = {"mae": -1, "iou": 1, "ods": 1}


def validate(learner: Learner, batches: Batches, size: int) -> Scores:
    """The result's mean loss with its MAE and IoU, or ODS and OIS. Of no batches, nothing."""
    if not batches.starts:
        return {}
    if isinstance(batches, Windows):
        return _edge_scores(learner, batches, size)
    scores = []
    weights = []
    for batch in batches.plain(size):
        (_, masks, counts), logits = learner.predict(batch)
        loss = total_loss(learner.recipe.loss, logits, masks, counts)
        logits = without_ignored(logits, counts)
        error = (logits.sigmoid() - masks).abs().mean()
        scores.append([loss.item(), error.item(), 1 - iou(logits, masks).item()])
        weights.append(len(masks))
    return dict(zip(("loss", "mae", "iou"), np.average(scores, 0, weights), strict=True))


def _edge_scores(learner: Learner, photos: Windows, size: int) -> Scores:
    losses = []

    def maps() -> Iterator[np.ndarray]:
        for batch in photos.plain(size):
            (_, labels, counts), logits = learner.predict(batch)
            losses.append(total_loss(learner.recipe.loss, logits, labels, counts).item())
            yield logits[0, 0].sigmoid().cpu().numpy()

    people = map(photos.boundaries, photos.pairs)
    scores = score_edges(maps(), people, thresholds=EDGE_THRESHOLDS)
    return {"loss": float(np.mean(losses))} | scores


def warn_if_worse(start: Scores, end: Scores) -> None:
    compared = [name for name in BETTER if name in start]
    if any(BETTER[name] * (round(end[name], 4) - round(start[name], 4)) < 0 for name in compared):
        moves = [f"{name} went from {start[name]:.4f} to {end[name]:.4f}" for name in compared]
        notify(
            f"the run ended worse than it started: held-out {', and '.join(moves)}. "
            "Keep the starting weights, or try a lower --lr or more data"
        )
