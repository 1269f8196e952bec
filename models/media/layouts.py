"""The names that data sets give their folders of photos and of masks."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .listing import walk

# Matched against whole folder names, in order of preference.
IMAGE_FOLDERS = (r"(.*[-_])?images?", "jpegimages", "rgb", "imgs", "frames")
MASK_FOLDERS = ("gt_object_level", r"(.*[-_])?masks?", "annotations", "gt", "ground[-_]?truth")


def paired_folders(root: Path) -> Iterator[tuple[Path, Path]]:
    """Each folder of images under `root` with the folder of masks beside it."""
    for folder, subfolders, _ in walk(root):
        images, masks = (first_match(names, subfolders) for names in (IMAGE_FOLDERS, MASK_FOLDERS))
        if images and masks:
            subfolders.clear()
            yield folder / images, folder / masks


def first_match(patterns: Iterable[str], names: list[str]) -> str | None:
    found = (name for pattern in patterns for name in names if re.fullmatch(pattern, name.lower()))
    return next(found, None)
