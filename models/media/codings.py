"""Deciding how a set's masks are coded, from all of them together.

One mask cannot tell: a 1 is the object in one set, and noise in the background of another.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..memory import naming_memory_faults
from ..notices import notify
from ..threads import each_image
from .images import decoded_bytes
from .listing import name_some
from .masks import (
    COLOUR,
    NEAR_BLACK,
    NEAR_WHITE,
    Coding,
    Stored,
    apply_coding,
    read_stored,
    value_text,
    values_text,
)

FEW_LEVELS = 4  # A set with no more than these has no soft edges, so even a thin band is a label.
SPECK = 0.005  # The share of a set's marked pixels below which a thin level is noise.
PLATEAU = 0.005  # The share of a soft mask that one level must cover to be a label.
HAZE = 32  # The backgrounds of some soft masks in DUTS reach 24.
SPREAD = 4  # How far compression spreads a level, to either side.
OVERSHOOT = 48  # How far it overshoots one at an edge.
GRADES = 4  # A trimap has one grey. This many are degrees of saliency, as in PASCAL-S.
VOC_VOID = COLOUR | 0xE0E0C0
SHOWN_VALUES = 12


class Survey(NamedTuple):
    """What one mask holds, less its ignored pixels."""

    values: list[int]  # The commonest, for messages.
    counts: dict[int, int]  # Of pixels by level, if there are few levels. Else of the brightest.
    labels: set[int]  # The levels that fill regions, not those of soft edges and noise.
    has_many_levels: bool
    border: float  # The share of the outermost pixels that are marked.
    is_cutout: bool
    is_photo: bool
    has_void: bool


def find_coding(
    masks: Sequence[Path], given: Coding, progress: bool, *, blank_allowed: bool = False
) -> Coding:
    """`given`, completed from the masks. Damaged ones are left for their reader to name.

    Masks without any object were most likely misread, but a lone frame may be `blank_allowed`.
    """
    surveys = _survey_all(masks, given, progress)
    others = [path for path, survey in surveys.items() if not survey.is_cutout]
    if len(others) < len(surveys) / 2:
        given = given._replace(cutouts=True)
        surveys |= _survey_all(others, given, progress=False)
    if not surveys:
        return given
    if not any(max(survey.counts) for survey in surveys.values()):
        if blank_allowed and given == Coding():
            notify(f"{masks[0]} has no object")
            return given
        wanted = f" with the value {values_text(given.objects)}" if given.objects else ""
        raise ValueError(f"no mask has an object{wanted}: {_holding(surveys, list(surveys))}")
    if given.objects:
        return given
    _check_plain(surveys)
    return given._replace(white=_find_white(surveys))


def describe(coding: Coding) -> str:
    if coding.objects:
        text = f"the object is {values_text(coding.objects)}"
    elif coding.cutouts:
        text = "the object is what is opaque"
    else:
        text = f"the object is {'white or coloured' if coding.white == 255 else coding.white}"
    return text + (f", and {values_text(coding.ignored)} is ignored" if coding.ignored else "")


def _survey_all(masks: Sequence[Path], coding: Coding, progress: bool) -> dict[Path, Survey]:
    def survey(path: Path) -> Survey:
        with naming_memory_faults(path):
            return _survey(read_stored(path, coding.cutouts), coding)

    surveys = {}
    for path, result in each_image("reading masks", survey, masks, progress, decoded_bytes):
        if isinstance(result, MemoryError):
            raise result
        if not isinstance(result, Exception):
            surveys[path] = result
    return surveys


def _survey(stored: Stored, coding: Coding) -> Survey:
    if coding.objects:
        levels = apply_coding(stored, coding).levels
    else:
        levels = stored.levels * ~stored.where(coding.ignored) if coding.ignored else stored.levels
    counts = _count(levels)
    peak = max(counts)
    labels = set(counts)
    if labels - {0, 255}:
        inner = _count(_inner(levels))
        labels = {level for level, count in inner.items() if 4 * count >= counts[level]}
    is_soft = sum(level > NEAR_BLACK for level in counts.keys() - labels) >= FEW_LEVELS
    if is_soft:
        labels = _plateaus(levels, counts) | ({255} if NEAR_WHITE <= peak <= 255 else set())
    darkest = min(counts)
    if darkest <= NEAR_BLACK and peak >= NEAR_WHITE:  # A background that is not quite black.
        labels.discard(darkest)
        counts[0] = counts.pop(darkest)

    values = counts if stored.values is levels else _count(stored.values)
    if stored.is_coloured:
        is_photo = len(values) > 256 and not _is_flat(stored)
    else:
        is_photo = is_soft and not stored.is_cutout and 200 <= peak <= 255 and _is_shaded(levels)
    void = VOC_VOID if stored.palette is None else 255
    has_void = stored.is_coloured and len(values) <= 256 and levels[stored.values == void].any()
    border = np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])
    return Survey(
        values=sorted(values, key=lambda value: -values[value])[: SHOWN_VALUES + 1],
        counts=counts if len(counts) <= FEW_LEVELS else {peak: counts[peak]},
        labels=labels - {0},
        has_many_levels=len(counts) > FEW_LEVELS,
        border=float(np.mean(border > peak / 2)),
        is_cutout=stored.is_cutout,
        is_photo=is_photo,
        has_void=bool(has_void),
    )


def _count(array: np.ndarray) -> dict[int, int]:
    if array.dtype == np.uint8:  # Counting is many times as fast as sorting.
        counts = np.bincount(array.ravel())
        values = np.flatnonzero(counts)
        counts = counts[values]
    else:
        values, counts = np.unique(array, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _inner(levels: np.ndarray) -> np.ndarray:
    """The levels of the pixels that equal their four neighbours."""
    middle = levels[1:-1, 1:-1]
    sides = (levels[:-2, 1:-1], levels[2:, 1:-1], levels[1:-1, :-2], levels[1:-1, 2:])
    return middle[np.logical_and.reduce([side == middle for side in sides])]


def _plateaus(levels: np.ndarray, counts: dict[int, int]) -> set[int]:
    """The greys that fill broad areas of a soft mask, give or take the noise of compression."""

    def is_plateau(level: int) -> bool:
        around = [counts.get(level + step, 0) for step in range(-SPREAD, SPREAD + 1)]
        if counts[level] < max(around) or sum(around) < PLATEAU * levels.size:
            return False
        near = (levels >= level - SPREAD) & (levels <= level + SPREAD)
        return bool(4 * _inner(near).sum() >= sum(around))

    least = PLATEAU * levels.size / (2 * SPREAD + 1)
    greys = (v for v in counts if v > HAZE and not NEAR_WHITE - SPREAD <= v <= 255)
    return {level for level in greys if counts[level] >= least and is_plateau(level)}


def _is_shaded(levels: np.ndarray) -> bool:
    """Whether most of what is marked lies in broad areas of grey, as a photo's pixels do."""
    is_grey = (levels > NEAR_BLACK) & (levels < NEAR_WHITE)
    return bool(5 * _inner(is_grey).sum() > 3 * np.count_nonzero(levels > NEAR_BLACK))


def _is_flat(stored: Stored) -> bool:
    """Whether its colours lie in even patches, as painted ones do even in a JPEG."""
    values = stored.values
    coloured = (values[:, 1:] >= COLOUR) & (stored.levels[:, 1:] > 0)
    return bool(5 * (coloured & (values[:, 1:] == values[:, :-1])).sum() >= 2 * coloured.sum())


def _check_plain(surveys: dict[Path, Survey]) -> None:
    photos = [path for path, survey in surveys.items() if survey.is_photo]
    if 2 * len(photos) > len(surveys):
        raise ValueError(
            f"these look like photos, not masks: {name_some(photos, 3)}. A cut-out needs a "
            "transparent ground; if they are masks, give the object's values with --object-values"
        )
    if void := [path for path, survey in surveys.items() if survey.has_void]:
        raise _ambiguous("these masks seem to have an ignore label", surveys, void)
    marked = {path: survey for path, survey in surveys.items() if max(survey.counts)}
    if not any(survey.is_cutout or survey.border < 0.9 for survey in marked.values()):
        raise _ambiguous("no mask has a black background", surveys, list(marked))


def _find_white(surveys: dict[Path, Survey]) -> int:
    """The one level that marks objects. Several are labels whose meaning only the user knows."""
    labels = {path: set(survey.labels) for path, survey in surveys.items()}
    totals: Counter[int] = Counter()
    for survey in surveys.values():
        totals.update(survey.counts)
    del totals[0]
    peak = max(totals)
    is_crisp = len(totals) < FEW_LEVELS and not any(s.has_many_levels for s in surveys.values())
    for path, survey in surveys.items():
        for level in survey.counts.keys() - {0}:
            is_speck = totals[level] < SPECK * totals.total()
            if peak <= NEAR_BLACK or (is_crisp and (level > NEAR_BLACK or not is_speck)):
                labels[path].add(level)
    found = {255 if NEAR_WHITE <= v <= 255 else v for levels in labels.values() for v in levels}

    if found <= {255} and NEAR_WHITE <= peak <= 255:
        return 255
    if len(found) == 1 and peak in found:
        return peak
    is_one_grey = found and min(found) > NEAR_BLACK and max(found) - min(found) <= SPREAD
    if is_one_grey and not is_crisp and peak <= max(found) + OVERSHOOT:
        return min(found)
    if (
        len(found - {255}) >= GRADES
        and min(found) > NEAR_BLACK
        and peak == 255
        and _is_graded(surveys)
    ):
        notify(
            "the masks' greys are read as degrees of saliency, of which those up to 128 score as "
            "background; if they are instance numbers, give --object-values 1-255"
        )
        return 255
    # One example for each level, the least white first.
    examples = {level: path for path, levels in reversed(labels.items()) for level in levels}
    paths = list(dict.fromkeys(examples[level] for level in sorted(examples))) or list(surveys)
    raise _ambiguous("cannot tell which values of the masks are the object", surveys, paths)


def _is_graded(surveys: dict[Path, Survey]) -> bool:
    """Instance numbers are spread evenly, and a mask of grades always has a salient object."""
    marked = [survey for survey in surveys.values() if survey.labels]
    labels = [survey.labels for survey in marked]

    def is_uneven(levels: set[int]) -> bool:
        return bool(np.ptp(np.diff([0, *sorted(levels)])) > 2)

    return (
        any(map(is_uneven, labels))
        and is_uneven(set().union(*labels))
        and all(max(survey.counts) > 128 for survey in marked)
    )


def _ambiguous(cause: str, surveys: dict[Path, Survey], examples: list[Path]) -> ValueError:
    return ValueError(
        f"{cause}: {_holding(surveys, examples)}. Give the object's with --object-values (such "
        "as 255, or 1-254 for instance numbers), and any that do not count with --ignore-values"
    )


def _holding(surveys: dict[Path, Survey], examples: list[Path]) -> str:
    def values(path: Path) -> str:
        commonest = surveys[path].values
        listed = ", ".join(map(value_text, sorted(commonest[:SHOWN_VALUES])))
        return listed + " and more" * (len(commonest) > SHOWN_VALUES)

    return "; ".join(f"{path} holds {values(path)}" for path in examples[:3])
