"""Pairing maps with their masks, by name and in size."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..media import images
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
    MATLAB_SUFFIX,
    Skipped,
    boundaries_by_stem,
    find_files,
    maps_by_stem,
    masks_by_stem,
    name_some,
    natural_order,
)
from ..media.maps import read_map


class Case(NamedTuple):
    name: str
    prediction: Path
    mask: Path

    @property
    def shot(self) -> str:
        """The video that this is a frame of. A still is its own."""
        folder = self.name.rpartition("/")[0]
        return f"{folder}/" if folder else self.name


def pair_up(
    prediction_folder: Path, mask_folder: Path, skipped: Skipped, edges: bool
) -> list[Case]:
    """Every mask, or label of `edges`, with its map. A video's frames are together."""
    by_stem = boundaries_by_stem if edges else masks_by_stem
    noun = "labels" if edges else "masks"
    # In a data set's own folder, such as DAVSOD's, photos lie beside the masks.
    folders = [masks for _, masks in paired_folders(mask_folder)] or [mask_folder]
    masks = {
        (folder.relative_to(mask_folder) / stem).as_posix(): path
        for folder in folders
        for stem, path in by_stem(folder, skipped).items()
    }
    if not masks:
        has_boundaries = find_files(mask_folder, [MATLAB_SUFFIX], Skipped())
        hint = ", but .mat files: give --edges to score edge maps" if has_boundaries else ""
        raise ValueError(f"{mask_folder} holds no {noun}{hint}")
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
            f"{len(missing)} of {len(masks)} {noun} have no prediction in {prediction_folder}: "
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


def read_fitted_map(case: Case, truth: np.ndarray, white: int, resize: bool) -> np.ndarray:
    """The case's map at the size of `truth`, which is (H, W)."""
    prediction = read_map(case.prediction, white)
    if prediction.shape != truth.shape and not resize:
        raise ValueError(
            f"{case.prediction} is {images.size_text(prediction)}, but its mask is "
            f"{images.size_text(truth)}; --resize would stretch it"
        )
    return images.resize(images.as_batch(prediction), *truth.shape)[0, 0].numpy()


def raise_faults(faults: list[Exception], cases: list[Case]) -> None:
    if faults:
        raise ExceptionGroup(f"{len(faults)} of {len(cases)} images could not be scored", faults)
