"""Scoring files of edge maps, on every core."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..extras import require
from ..media.boundaries import read_agreement, read_boundaries
from ..media.images import decoded_bytes
from ..media.listing import is_matlab
from ..media.maps import find_white
from ..media.masks import NEAR_WHITE
from ..memory import naming_memory_faults
from ..progress import progress_bar
from ..threads import each_image, usable_threads
from .edges import Counts, count_matches, photo_scores, precision_and_recall, set_scores
from .pairs import Case, raise_faults, read_fitted_map
from .reports import Report

# Photos times thresholds that are worth the seconds in which a process starts.
WORK_PER_PROCESS = 300
MAX_LINE_WIDTH = 10


class _Glance(NamedTuple):
    peak: int
    ground: float
    has_boundaries: bool


def score_edge_files(
    cases: list[Case], thresholds: int, suppression: bool, resize: bool, progress: bool
) -> Report:
    joblib = require("joblib", "eval")
    white = find_white(case.prediction for case in cases)
    _check_files(cases, white, resize, progress)
    # SciPy's matching holds the interpreter's lock, so threads would take turns.
    processes = min(usable_threads(), max(len(cases) * thresholds // WORK_PER_PROCESS, 1))
    tasks = (joblib.delayed(_count)(case, white, resize, thresholds, suppression) for case in cases)
    results = joblib.Parallel(processes, return_as="generator")(tasks)
    by_image = {}
    with progress_bar("scoring", len(cases), "image", progress) as bar, closing(results):
        for case, result in zip(cases, results, strict=True):
            by_image[case.name] = result
            bar.update()
    counts = np.stack(list(by_image.values()))
    total = counts.sum(0)
    precision, recall = precision_and_recall(total[total[:, 1] > 0])  # Where there is a precision.
    return Report(
        set_scores(counts),
        {name: photo_scores(photo) for name, photo in by_image.items()},
        {"precision": precision, "recall": recall},
    )


def _check_files(cases: list[Case], white: int, resize: bool, progress: bool) -> None:
    """Scoring takes minutes, so every fault is found before it starts."""
    work = partial(_glance, white=white, resize=resize)
    read = each_image("checking", work, cases, progress, lambda c: decoded_bytes(c.prediction))
    results = [result for _, result in read]
    raise_faults([result for result in results if isinstance(result, Exception)], cases)
    glances = [result for result in results if isinstance(result, _Glance)]
    if not any(glance.has_boundaries for glance in glances):
        raise ValueError("no label has a boundary")
    if max(glance.peak for glance in glances) <= 1:
        raise ValueError("every map is black all over; edge maps need levels from 0 to 255")
    if min(glance.ground for glance in glances) >= NEAR_WHITE:
        raise ValueError("every map is mostly white; edges must be light on black, so invert them")


def _glance(case: Case, white: int, resize: bool) -> _Glance:
    with naming_memory_faults(case.prediction):
        levels, people = _read(case, white, resize)
        return _Glance(int(levels.max()), float(np.median(levels)), bool(people.any()))


def _count(case: Case, white: int, resize: bool, thresholds: int, suppression: bool) -> Counts:
    with naming_memory_faults(case.prediction):
        return count_matches(*_read(case, white, resize), thresholds, suppression)


def _read(case: Case, white: int, resize: bool) -> tuple[np.ndarray, np.ndarray]:
    people = read_boundaries(case.mask) if is_matlab(case.mask) else _read_drawing(case.mask)[None]
    return read_fitted_map(case, people[0], white, resize), people


def _read_drawing(path: Path) -> np.ndarray:
    """A picture as one person's boundaries, thinned as predictions are, which can then match it."""
    from .thinning import thin  # It needs the extra.

    levels = read_agreement(path)
    drawn = levels > levels.max() // 2
    if np.count_nonzero(levels > levels.max() // 8) > 3 * np.count_nonzero(drawn):
        raise ValueError(
            f"{path}: most of its edges are faint, as in a map or an average of several people's "
            "boundaries; scoring needs one person's drawing, or a .mat file with each person's"
        )
    lines = thin(drawn)
    if np.count_nonzero(drawn) > MAX_LINE_WIDTH * np.count_nonzero(lines):
        raise ValueError(f"{path}: holds filled shapes, and not lines; is it a saliency mask?")
    return lines
