"""The names that data sets give their folders of photos and of masks."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .listing import name_some, walk

# Matched against whole folder names, in order of preference.
IMAGE_FOLDERS = (r"(.*[-_])?images?", "jpegimages", "rgb", "imgs", "frames")
MASK_FOLDERS = ("gt_object_level", r"(.*[-_])?masks?", "annotations", "gt", "ground[-_]?truth")


def paired_folders(root: Path) -> Iterator[tuple[Path, Path]]:
    """Each folder of images under `root` with the folder of masks beside it."""
    for folder, subfolders, _ in walk(root):
        images, masks = matching(IMAGE_FOLDERS, subfolders), matching(MASK_FOLDERS, subfolders)
        if images and masks:
            if len(images + masks) > 2:  # Such as train_images beside test_images.
                raise ValueError(f"{folder} holds several data sets: {name_some(images + masks)}")
            subfolders.clear()
            yield folder / images[0], folder / masks[0]


def matching(patterns: Iterable[str], names: list[str]) -> list[str]:
    """The names that fit the first pattern that any of them fits."""
    fits = ([name for name in names if re.fullmatch(pattern, name.lower())] for pattern in patterns)
    return next(filter(None, fits), [])
