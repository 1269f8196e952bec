"""ODS and OIS, the scores of BSDS's benchmark for edge maps."""

from collections.abc import Iterable
from numbers import Integral

import numpy as np

THRESHOLDS = 99
MAX_THRESHOLDS = 255  # Maps have 8 bits.
TOLERANCE = 0.0075  # Of the photo's diagonal.
STEPS_BETWEEN_THRESHOLDS = 100

# (..., thresholds, 4): predicted pixels that are right, and all; marked pixels found, and all.
Counts = np.ndarray


def score_edges(
    maps: Iterable[np.ndarray],
    boundaries: Iterable[np.ndarray],
    *,
    thresholds: int = THRESHOLDS,
    suppression: bool = True,
) -> dict[str, float]:
    """The `ods` and `ois` of edge maps in memory, computed in this thread.

    Args:
        maps: (H, W) arrays of bytes, or of floats from 0 to 1.
        boundaries: For each map, (people, H, W) or (H, W) booleans: lines one pixel wide.
        thresholds: How many to try. Fewer are quicker, and give slightly lower scores.
        suppression: Keep only the maxima across each edge. Turn it off for maps that are thin.
    """
    check_thresholds(thresholds)
    counts = [
        count_matches(_as_bytes(np.asarray(levels)), np.asarray(people), thresholds, suppression)
        for levels, people in zip(maps, boundaries, strict=True)
    ]
    if not counts:
        raise ValueError("there are no maps to score")
    return set_scores(np.stack(counts))


def check_thresholds(thresholds: int) -> None:
    if not isinstance(thresholds, Integral) or not 1 <= thresholds <= MAX_THRESHOLDS:
        raise ValueError(f"thresholds must be from 1 to {MAX_THRESHOLDS}, not {thresholds!r}")


def _as_bytes(levels: np.ndarray) -> np.ndarray:
    if levels.dtype == np.uint8:
        return levels
    if not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError("an edge map must hold bytes, or numbers from 0 to 1; are these logits?")
    return np.rint(levels * 255.0).astype(np.uint8)


def count_matches(
    levels: np.ndarray, people: np.ndarray, thresholds: int, suppression: bool
) -> Counts:
    """One photo's counts at evenly spaced thresholds, from its 8-bit map."""
    from .matching import match  # These need the extra.
    from .thinning import suppress_non_maxima, thin

    if levels.ndim != 2 or levels.shape not in (people.shape, people.shape[1:]):
        raise ValueError(f"a map of shape {levels.shape} does not fit boundaries of {people.shape}")
    people = people.reshape(-1, *levels.shape)
    if suppression:
        levels = suppress_non_maxima(levels)
    # Thresholds with no pixel's level between them give the same edges.
    present = np.flatnonzero(np.bincount(levels.ravel()))
    places, repeats = np.unique(
        np.searchsorted(present / 255, _spaced(thresholds)), return_inverse=True
    )
    lines = [np.flatnonzero(thin(levels >= least)) for least in np.append(present, 256)[places]]
    pixels = np.flatnonzero(np.bincount(np.concatenate(lines)))
    chosen = np.stack([np.isin(pixels, line, kind="table") for line in lines])
    points = np.column_stack(np.unravel_index(pixels, levels.shape))
    matches = match(points, chosen, people, TOLERANCE * np.hypot(*levels.shape))
    marked = np.full(len(lines), np.count_nonzero(people))
    counts = [np.count_nonzero(matches, 1), chosen.sum(1), matches.sum(1, np.int64), marked]
    return np.column_stack(counts)[repeats]


def _spaced(thresholds: int) -> np.ndarray:
    return np.arange(1, thresholds + 1) / (thresholds + 1)


def set_scores(counts: Counts) -> dict[str, float]:
    """From the counts of every photo."""
    thresholds = counts.shape[1]
    between = np.arange((thresholds - 1) * STEPS_BETWEEN_THRESHOLDS + 1) / STEPS_BETWEEN_THRESHOLDS
    curves = precision_and_recall(counts.sum(0))
    ods = _f_measure(*(np.interp(between, range(thresholds), curve) for curve in curves)).max()
    at_their_best = np.stack([photo[_best(photo)] for photo in counts])
    ois = _f_measure(*precision_and_recall(at_their_best.sum(0)))
    return {"ods": float(ods), "ois": float(ois)}


def photo_scores(counts: Counts) -> dict[str, float]:
    """One photo's, at the threshold that suits it best."""
    best = _best(counts)
    precision, recall = precision_and_recall(counts[best])
    return {
        "f": float(_f_measure(precision, recall)),
        "precision": float(precision),
        "recall": float(recall),
        "threshold": float(_spaced(len(counts))[best]),
    }


def _best(counts: Counts) -> int:
    """Of equals the highest, so that a photo without boundaries adds the fewest wrong pixels."""
    return len(counts) - 1 - int(_f_measure(*precision_and_recall(counts))[::-1].argmax())


def precision_and_recall(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    right, predicted, found, marked = np.moveaxis(counts, -1, 0)
    return right / np.maximum(predicted, 1), found / np.maximum(marked, 1)


def _f_measure(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    return 2 * precision * recall / np.maximum(precision + recall, np.finfo(float).tiny)
