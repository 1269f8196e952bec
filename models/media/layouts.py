"""The names that data sets give their folders: of photos, of masks and of splits."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from .listing import name_some, walk

# Matched against whole folder names, less any word for a split, in order of preference.
IMAGE_FOLDERS = (r"(.*[-_])?images?", "jpegimages", "rgb", "imgs", "frames", "img?")
MASK_FOLDERS = (
    *("gt_object_level", r"(.*[-_])?masks?", "segmentationclass", "annotations", "gt"),
    "ground[-_]?truth",
)

# From the least to the most withheld. "trainval" is the union of the first two.
SPLITS = ("train", "val", "test")
_WORDS = {
    "train": "train|training|tr",
    "val": "val|valid|validate|validation|vd|dev",
    "test": "test|testing|te|ts|eval|evaluation|hold[-_]?out|test[-_]?(?:dev|challenge)",
    "trainval": "train[-_]?val",
}
_SPLIT_WORDS = {
    split: rf"(?:{_WORDS[split]})(?:[-_ ]?(?:data|set|split|\d+))*"
    for split in ("trainval", "test", "val", "train")
}

Parts = tuple[str, ...]


def paired_folders(root: Path) -> Iterator[tuple[Path, Path]]:
    """Each folder of images under `root` with the folder of masks beside it."""
    for folder, subfolders, _ in walk(root):
        by_split: dict[str | None, list[str]] = {}
        for name in subfolders:
            by_split.setdefault(split_qualifier(name), []).append(name)
        pairs = [pair for names in by_split.values() if (pair := _pair(folder, names))]
        pairs = pairs or list(filter(None, [_pair(folder, subfolders)]))
        if pairs:
            subfolders[:] = [name for name in subfolders if split_named(name)]
            yield from pairs


def _pair(folder: Path, names: list[str]) -> tuple[Path, Path] | None:
    images = matching(IMAGE_FOLDERS, names)
    masks = matching(MASK_FOLDERS, names)
    if not (images and masks):
        return None
    if len(images + masks) > 2:
        raise ValueError(f"{folder} holds several data sets: {name_some(images + masks)}")
    return folder / images[0], folder / masks[0]


def matching(patterns: Iterable[str], names: list[str]) -> list[str]:
    """The names that fit the first pattern that any of them fits."""
    bare = {name: _qualified(name)[1] for name in names}
    fits = ([name for name in names if re.fullmatch(pattern, bare[name])] for pattern in patterns)
    return next(filter(None, fits), [])


def split_qualifier(name: str) -> str | None:
    """The split in the name of a folder such as train_images, masks_val or DUTS-TE-Mask."""
    return _qualified(name)[0]


def _qualified(name: str) -> tuple[str | None, str]:
    for split, word in _SPLIT_WORDS.items():
        rest, found = re.subn(rf"(?<![^-_ ]){word}[-_ ]|[-_ ]{word}$", "", name.lower(), count=1)
        if found:
            return split, rest
    return None, name.lower()


def split_named(name: str, *, alone: bool = False) -> str | None:
    """The split that a name such as val2017, "Test Set" or, unless `alone`, DUTS-TR stands for."""
    prefix = "" if alone else r"(.*[-_ ])?"
    fits = (s for s, word in _SPLIT_WORDS.items() if re.fullmatch(prefix + word, name.lower()))
    return next(fits, None)


def split_folders(folders: Iterable[Parts]) -> dict[Parts, str]:
    """Those of `folders` and their parents that are splits, and which split each is.

    A name alone does not tell, as DAVIS has a video called "train". Its neighbours do.
    """
    children: dict[Parts, set[str]] = {}
    for parts in folders:
        for depth, name in enumerate(parts):
            children.setdefault(parts[:depth], set()).add(name)
    splits: dict[Parts, str] = {}
    for parent, names in children.items():
        named = {name: split for name in names if (split := split_named(name))}
        withholds = any(split_named(name, alone=True) in SPLITS[1:] for name in names)
        are_several = len(set(named.values())) > 1 and 2 * len(named) >= len(names)
        if withholds or are_several or len(named) == len(names):
            splits |= {(*parent, name): split for name, split in named.items()}
    return splits


def split_of(parts: Parts, splits: dict[Parts, str]) -> str | None:
    """The split that a folder lies in. Of several, the most withheld counts."""
    found = {splits.get(parts[: depth + 1]) for depth in range(len(parts))}
    return next((split for split in (*SPLITS[::-1], "trainval") if split in found), None)


def whole_splits(splits: dict[Parts, str]) -> set[Parts]:
    """The folders that hold a whole split. Others, such as train_1 beside train_2, are videos."""
    namesakes = Counter((parts[:-1], split) for parts, split in splits.items())
    return {parts for parts, split in splits.items() if namesakes[parts[:-1], split] == 1}
