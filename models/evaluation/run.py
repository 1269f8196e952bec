"""`evaluate`: pairing maps with masks, and scoring them on every core."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..files import StrPath
from ..media import images
from ..media.layouts import IMAGE_FOLDERS, MASK_FOLDERS, matching, paired_folders
from ..media.listing import images_by_stem, name_some, natural_order
from ..media.outputs import check_named_output
from ..threads import each_image
from .reports import write_plot, write_table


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
    per_image: StrPath | None = None,
    plot: StrPath | None = None,
    resize: bool = False,
    progress: bool = True,
) -> dict[str, float]:
    """Scores the maps in the folder `predictions` against their namesakes in `masks`.

    Each subfolder is a video, which is averaged first and then counts as one image does. Returns
    `s_measure`, `max_f`, `mean_f`, `adaptive_f`, `weighted_f`, `max_e`, `mean_e`, `mae`, `images`.

    Args:
        per_image: A CSV file to write each image's scores to.
        plot: A PNG, SVG or PDF file to draw the precision-recall curve in.
        resize: Resize a map that differs in size from its mask, which is otherwise an error.
    """
    cases = pair_up(Path(predictions), Path(masks))
    for path, suffixes in ((per_image, (".csv",)), (plot, (".png", ".svg", ".pdf"))):
        if path is not None:
            check_named_output(Path(path), suffixes, (f for case in cases for f in case[1:]))
    from . import metrics  # It needs the extra, and takes a second to import.

    by_image = {}
    faults: list[Exception] = []

    def measure(case: Case) -> metrics.Measures:
        return metrics.measure(*_read(case, resize))

    def measured() -> Iterator[tuple[Case, metrics.Measures]]:
        for case, result in each_image("scoring", measure, cases, progress):
            if isinstance(result, Exception):
                faults.append(result)
            else:
                by_image[case.name] = metrics.scores(result)
                yield case, result

    shots = groupby(measured(), key=lambda item: item[0].shot)
    mean = metrics.average(metrics.average(m for _, m in shot) for _, shot in shots)
    if faults:
        raise ExceptionGroup(f"{len(faults)} of {len(cases)} images could not be scored", faults)
    if per_image is not None:
        write_table(Path(per_image), by_image)
    if plot is not None:
        write_plot(Path(plot), mean["precision"], mean["recall"])
    return metrics.scores(mean) | {"images": len(cases)}


def pair_up(prediction_folder: Path, mask_folder: Path) -> list[Case]:
    """Every mask with its map, a video's frames together."""
    # In a data set's own folder, such as DAVSOD's, photos lie beside the masks.
    folders = [masks for _, masks in paired_folders(mask_folder)] or [mask_folder]
    masks = {
        (folder.relative_to(mask_folder) / stem).as_posix(): path
        for folder in folders
        for stem, path in images_by_stem(folder).items()
    }
    if not masks:
        raise ValueError(f"{mask_folder} holds no masks")
    predictions = images_by_stem(prediction_folder)
    by_name = _by_short_name(predictions, IMAGE_FOLDERS)
    cases, missing = [], []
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


def _read(case: Case, resize: bool) -> tuple[np.ndarray, np.ndarray]:
    prediction, mask = images.read_map(case.prediction), images.read_mask(case.mask)
    if prediction.shape != mask.shape and not resize:
        raise ValueError(
            f"{case.prediction} is {images.size_text(prediction)}, but its mask is "
            f"{images.size_text(mask)}; --resize would stretch it"
        )
    return images.resize(images.as_batch(prediction), *mask.shape)[0, 0].numpy(), mask
