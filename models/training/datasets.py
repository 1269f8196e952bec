"""Finding photos, their masks and their splits, in the layouts that data sets come in."""

import hashlib
import os
import random
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..media.layouts import (
    Parts,
    paired_folders,
    split_folders,
    split_of,
    split_qualifier,
    whole_splits,
)
from ..media.listing import (
    MATLAB_SUFFIX,
    Skipped,
    boundaries_by_stem,
    masks_by_stem,
    name_some,
    photos_by_stem,
)
from ..media.masks import Coding
from .lists import find_lists, listed_splits

UNLISTED = "unlisted"  # What lies in none of the splits of a set that has a training split.


class Pair(NamedTuple):
    image: Path
    mask: Path
    coding: Coding = Coding()


# A video's labelled frames in order. A still is a shot of one frame.
Shot = tuple[Pair, ...]


class Part(NamedTuple):
    """One split of a data set, or all of a set that has none."""

    split: str | None
    source: str  # The folder or list that makes it so.
    shots: list[Shot]


class _Item(NamedTuple):
    """A photo, a mask, or both."""

    image: Path | None
    mask: Path | None
    folders: tuple[Path, Path]  # Of the photos and of the masks.
    outer: Parts  # From the root to those two, and then the split in their names, if any.
    inner: Parts  # From there to the file, and its stem.

    @property
    def place(self) -> Parts:
        return self.outer + self.inner[:-1]


def find_parts(
    root: Path,
    used: Collection[str],
    skipped: Skipped,
    image_set: str | None = None,
    edges: bool = False,
) -> list[Part]:
    """The stills and videos in `root`, by split. Only the `used` splits must be in good order."""
    items = [
        item for folders in paired_folders(root) for item in _items(root, folders, skipped, edges)
    ]
    splits = split_folders({item.place for item in items})
    whole = whole_splits(splits)
    homes = {item: _home(root, item, whole) for item in items}
    by_folder = {item: split_of(item.place, splits) for item in items}
    if "train" not in by_folder.values():
        by_folder = {item: "train" if s == "trainval" else s for item, s in by_folder.items()}
    by_list = _listed(root, homes, image_set)

    groups: dict[tuple[str | None, str], list[_Item]] = {}
    for item in items:
        split = by_folder[item]
        source = _split_folder(item, whole)
        if item in by_list and split in (None, "train"):
            split, source = by_list[item]
        groups.setdefault((split, str(source or homes[item].folder)), []).append(item)
    _check_one_set(root, groups, homes)

    has_training = any(split == "train" and _shots(groups[split, s], homes) for split, s in groups)
    parts = []
    for (split, name), members in groups.items():
        split = split or (UNLISTED if has_training else None)
        if split is None or (split in used and any(item.mask for item in members)):
            _check_paired(members, homes)
        if shots := _shots(members, homes):
            parts.append(Part(split, name, shots))
    if not parts and not edges and any(root.rglob(f"*{MATLAB_SUFFIX}")):
        raise ValueError(f"{root}: found no masks, and MATLAB files are read only with --edges")
    if not parts:
        raise ValueError(f"{root}: found no photos with masks, such as images/ beside masks/")
    return parts


def _items(
    root: Path, folders: tuple[Path, Path], skipped: Skipped, edges: bool
) -> Iterator[_Item]:
    outer = folders[0].parent.relative_to(root).parts
    if split := split_qualifier(folders[0].name):
        outer += (split,)
    # DAVIS may hold each video at two resolutions.
    resolution = "480p" if (folders[0] / "480p").is_dir() else ""
    images = photos_by_stem(folders[0] / resolution, skipped)
    masks = (boundaries_by_stem if edges else masks_by_stem)(folders[1] / resolution, skipped)
    for stem in images | masks:
        yield _Item(images.get(stem), masks.get(stem), folders, outer, tuple(stem.split("/")))


class _Home(NamedTuple):
    """Where an item belongs."""

    folder: Path  # Its data set's.
    data_set: Parts  # The same for all of that set's splits.
    name: Parts  # Its path within the set, as lists give it.
    video: Parts | None


def _home(root: Path, item: _Item, whole: set[Parts]) -> _Home:
    images, masks = item.folders
    is_split = [item.place[: depth + 1] in whole for depth in range(len(item.place))]
    is_video_folder = masks.name.lower() == "gt_object_level" or (
        images.parent != root
        and images.name.lower() in ("imgs", "frames")
        and item.outer not in whole
    )
    depth = max(len(item.outer) - is_video_folder, 0)
    data_set = [
        name for name, split in zip(item.outer[:depth], is_split, strict=False) if not split
    ]
    is_frame = is_video_folder or not all(is_split[len(item.outer) :])
    return _Home(
        images.parent.parent if is_video_folder and item.outer else images.parent,
        tuple(data_set),
        item.outer[depth:] + item.inner,
        item.place if is_frame else None,
    )


def _split_folder(item: _Item, whole: set[Parts]) -> Path | None:
    """The folder of photos that holds the item's split, where the set's own folder holds more."""
    for depth in reversed(range(len(item.inner))):
        if item.outer + item.inner[:depth] in whole:
            return item.folders[0].joinpath(*item.inner[:depth])
    return None


def _listed(
    root: Path, homes: dict[_Item, _Home], image_set: str | None
) -> dict[_Item, tuple[str, Path]]:
    """The split of each item whose set has lists, and the list or folder that says so."""
    found = {}
    remaining = dict(homes)
    folders = {f for home in homes.values() for f in (home.folder, *home.folder.parents)}
    for folder in sorted((f for f in folders if f.is_relative_to(root)), reverse=True):
        if not (lists := find_lists(folder, image_set)):
            continue
        names = {
            item: remaining.pop(item).folder.relative_to(folder).parts + home.name
            for item, home in list(remaining.items())
            if home.folder.is_relative_to(folder)
        }
        if not names:
            continue
        labelled = {name for item, name in names.items() if item.mask}
        splits = listed_splits(lists, dict.fromkeys(names.values()), labelled)
        sources = {"train": lists.get("trainval")} | lists
        for item, name in names.items():
            if split := splits.get(name, UNLISTED if sources["train"] else None):
                found[item] = (split, (sources.get(split) or [folder])[0])
    return found


def _check_one_set(
    root: Path, groups: dict[tuple[str | None, str], list[_Item]], homes: dict[_Item, _Home]
) -> None:
    """Whatever lies beside a training set without a split's name is likely a test set."""
    sets = {
        (split, homes[item].data_set): source
        for (split, source), items in groups.items()
        for item in items
        if split in (None, "train") and item.mask
    }
    if len({data_set for _, data_set in sets}) > 1:
        names = name_some(dict.fromkeys(sets.values()))
        raise ValueError(f"{root} holds several data sets; name those to use: {names}")


def _check_paired(items: list[_Item], homes: dict[_Item, _Home]) -> None:
    if lone := [item for item in items if not item.image]:
        masks = name_some(item.mask for item in lone)
        raise ValueError(f"masks without a photo in {lone[0].folders[0]}: {masks}")
    # Video sets such as VOS label only some of their frames.
    if lone := [item for item in items if not item.mask and homes[item].video is None]:
        images = name_some(item.image for item in lone)
        raise ValueError(f"photos without a mask in {lone[0].folders[1]}: {images}")


def _shots(items: list[_Item], homes: dict[_Item, _Home]) -> list[Shot]:
    stills: list[Shot] = []
    videos: dict[Parts, list[Pair]] = {}
    for item in items:
        if item.image and item.mask:
            pair = Pair(item.image, item.mask)
            if (video := homes[item].video) is None:
                stills.append((pair,))
            else:
                videos.setdefault(video, []).append(pair)
    return stills + [tuple(frames) for frames in videos.values()]


def hold_out(shots: list[Shot], share: float) -> tuple[list[Shot], list[Shot]]:
    """Training and validation shots. Videos stay whole, and the split ignores the run's seed."""
    held: set[int] = set()
    for videos in (False, True):
        kind = [index for index, shot in enumerate(shots) if (len(shot) > 1) == videos]
        count = min(round(share * len(kind)), max(len(kind) - 1, 0))
        held.update(random.Random(0).sample(kind, count))
    return [s for i, s in enumerate(shots) if i not in held], [shots[i] for i in sorted(held)]


def fingerprint(shots: Iterable[Shot], *, exact: bool = False) -> str:
    """A digest of the files' names and sizes. An `exact` one also covers dates and codings."""
    digest = hashlib.sha256()
    for shot in shots:
        for pair in shot:
            for path in (pair.image, pair.mask):
                status = os.stat(path)
                version = (status.st_mtime_ns, pair.coding) if exact else 0
                digest.update(ascii((len(shot), path.name, status.st_size, version)).encode())
    return digest.hexdigest()[:16]
