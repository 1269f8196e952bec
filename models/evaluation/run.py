"""`evaluate`: pairing maps with masks, and scoring them on every core."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..files import StrPath
from ..media import images
from ..media.codings import find_coding
from ..media.layouts import (
    IMAGE_FOLDERS,
    MASK_FOLDERS,
    matching,
    paired_folders,
    split_folders,
    split_of,
    split_qualifier,
)
from ..media.listing import (
    Skipped,
    counting_skipped,
    maps_by_stem,
    masks_by_stem,
    name_some,
    natural_order,
)
from ..media.maps import find_white, read_map
from ..media.masks import Coding, GivenValues, Mask, given_coding, read_mask
from ..media.outputs import check_named_output
from ..memory import naming_memory_faults
from ..notices import counted, notify
from ..threads import each_image
from .reports import write_plot, write_table
from .scores import SCORES, Measures, measures_for, scores


class Case(NamedTuple):
    name: str
    prediction: Path
    mask: Path

    @property
    def shot(self) -> str:
        """The video that this is a frame of. A still is its own."""
        folder = self.name.rpartition("/")[0]
        return f"{folder}/" if folder else self.name


def evaluate(
    predictions: StrPath,
    masks: StrPath,
    *,
    metrics: str | Iterable[str] = tuple(SCORES),
    object_values: GivenValues = None,
    ignore_values: GivenValues = None,
    per_image: StrPath | None = None,
    plot: StrPath | None = None,
    resize: bool = False,
    progress: bool = True,
) -> dict[str, float]:
    """Scores the maps in the folder `predictions` against their namesakes in `masks`.

    Each subfolder is a video, which is averaged first and then counts as one image does. Returns
    `s_measure`, `max_f`, `mean_f`, `adaptive_f`, `weighted_f`, `max_e`, `mean_e`, `mae`, `images`.

    Args:
        metrics: The scores to compute, if not all of them.
        object_values, ignore_values: The masks' values that are the object, and that do not
            count, where the masks do not show it: numbers, ranges as "1-20" or "#rrggbb".
        per_image: A CSV file to write each image's scores to.
        plot: A PNG, SVG or PDF file to draw the precision-recall curve in.
        resize: Resize a map that differs in size from its mask, which is otherwise an error.
    """
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    if not names or not set(names) <= SCORES.keys():
        raise ValueError(f"metrics takes {', '.join(SCORES)}, not {names}")
    needed = measures_for(names) | (set() if plot is None else {"precision", "recall"})
    given = given_coding(object_values, ignore_values)
    with counting_skipped() as skipped:
        cases = pair_up(Path(predictions), Path(masks), skipped)
        for path, suffixes in ((per_image, (".csv",)), (plot, (".png", ".svg", ".pdf"))):
            if path is not None:
                check_named_output(Path(path), suffixes, (f for case in cases for f in case[1:]))
        mean, by_image = _measure_all(cases, given, needed, names, resize, progress)
    if per_image is not None:
        write_table(Path(per_image), by_image)
    if plot is not None:
        write_plot(Path(plot), mean["precision"], mean["recall"])
    return scores(mean, names) | {"images": len(by_image)}


def _measure_all(
    cases: list[Case],
    given: Coding,
    needed: set[str],
    names: list[str],
    resize: bool,
    progress: bool,
) -> tuple[Measures, dict[str, dict[str, float]]]:
    """The mean measures, and each image's scores."""
    from . import metrics  # It needs the extra, and takes a second to import.

    masks = [case.mask for case in cases]
    coding = find_coding(masks, given, progress, blank_allowed=len(masks) == 1)
    white = find_white(case.prediction for case in cases)
    if ours := sum(map(images.is_our_png, masks)):
        notify(f"pdconv predict wrote {ours:,} of the masks; are the folders in the right order?")
    by_image = {}
    faults: list[Exception] = []
    blank = []

    def measure(case: Case) -> Measures | None:
        with naming_memory_faults(case.prediction):
            prediction, mask = _read(case, coding, white, resize)
            blank.append(not prediction.any())
            if mask.ignored is not None and mask.ignored.all():
                return None
            return metrics.measure(prediction, mask, needed)

    def weigh(case: Case) -> int:
        return images.decoded_bytes(case.mask)

    def measured() -> Iterator[tuple[Case, Measures]]:
        for case, result in each_image("scoring", measure, cases, progress, weigh):
            if isinstance(result, Exception):
                faults.append(result)
            elif result is not None:
                by_image[case.name] = scores(result, names)
                yield case, result

    shots = groupby(measured(), key=lambda item: item[0].shot)
    mean = metrics.average(metrics.average(m for _, m in shot) for _, shot in shots)
    if faults:
        raise ExceptionGroup(f"{len(faults)} of {len(cases)} images could not be scored", faults)
    if len(blank) > 1 and all(blank):
        notify("every map is black all over; a 16-bit colour image is read by its upper 8 bits")
    if unscored := len(cases) - len(by_image):
        notify(f"left out {counted(unscored, 'mask')} in which every pixel is ignored")
    return mean, by_image


def pair_up(prediction_folder: Path, mask_folder: Path, skipped: Skipped) -> list[Case]:
    """Every mask with its map, a video's frames together."""
    # In a data set's own folder, such as DAVSOD's, photos lie beside the masks.
    folders = [masks for _, masks in paired_folders(mask_folder)] or [mask_folder]
    masks = {
        (folder.relative_to(mask_folder) / stem).as_posix(): path
        for folder in folders
        for stem, path in masks_by_stem(folder, skipped).items()
    }
    if not masks:
        raise ValueError(f"{mask_folder} holds no masks")
    _check_one_split(mask_folder, masks)
    predictions = maps_by_stem(prediction_folder, skipped)
    by_name = _by_short_name(predictions, IMAGE_FOLDERS)
    cases = []
    missing = []
    for name, (stem, mask) in _by_short_name(masks, MASK_FOLDERS).items():
        if prediction := by_name[name][1] if name in by_name else predictions.get(stem):
            cases.append(Case(name, prediction, mask))
        else:
            missing.append(stem)
    if missing:
        raise ValueError(
            f"{len(missing)} of {len(masks)} masks have no prediction in {prediction_folder}: "
            f"{name_some(missing, most=100)}"
        )
    return sorted(cases, key=lambda case: natural_order(case.shot))


def _check_one_split(folder: Path, stems: Iterable[str]) -> None:
    """Splits would be taken for videos, and the training data would count in the scores."""

    def bare(name: str) -> str:
        return (split_qualifier(name) or name) if matching(MASK_FOLDERS, [name]) else name

    folders = {stem.rpartition("/")[0] for stem in stems}
    places = {tuple(map(bare, filter(None, name.split("/")))) for name in folders}
    splits = split_folders(places)
    if len({split_of(place, splits) for place in places}) > 1:
        names = name_some(sorted("/".join(parts) for parts in splits))
        raise ValueError(f"{folder} holds several splits ({names}): give the folders of one")


def _by_short_name(files: dict[str, Path], roles: tuple[str, ...]) -> dict[str, tuple[str, Path]]:
    """Keyed without folders that only say what a file is: dog/Imgs/1 and dog/GT/1 are dog/1."""
    named: dict[str, tuple[str, Path]] = {}
    for stem, path in files.items():
        *folders, last = stem.split("/")
        name = "/".join([*(part for part in folders if not matching(roles, [part])), last])
        if name in named:
            raise ValueError(f"cannot pair by name, as these share one: {named[name][1]}, {path}")
        named[name] = (stem, path)
    return named


def _read(case: Case, coding: Coding, white: int, resize: bool) -> tuple[np.ndarray, Mask]:
    prediction = read_map(case.prediction, white)
    mask = read_mask(case.mask, coding)
    if prediction.shape != mask.levels.shape and not resize:
        raise ValueError(
            f"{case.prediction} is {images.size_text(prediction)}, but its mask is "
            f"{images.size_text(mask.levels)}; --resize would stretch it"
        )
    return images.resize(images.as_batch(prediction), *mask.levels.shape)[0, 0].numpy(), mask
