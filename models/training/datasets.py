"""Finding photos and their masks in the layouts that data sets come in."""

import hashlib
import os
import random
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..media.layouts import paired_folders
from ..media.listing import images_by_stem, name_some


class Pair(NamedTuple):
    image: Path
    mask: Path


# A video's labelled frames in order. A still is a shot of one frame.
Shot = tuple[Pair, ...]


def find_shots(root: Path) -> list[Shot]:
    """Every still and video of the data set in `root`."""
    sets: dict[Path, list[tuple[Path, Path, bool]]] = {}
    for images, masks in paired_folders(root):
        folder = images.parent
        is_video = masks.name.lower() == "gt_object_level" or (
            folder != root and images.name.lower() in ("imgs", "frames")
        )
        sets.setdefault(folder.parent if is_video else folder, []).append((images, masks, is_video))
    if len(sets) > 1:  # One of them is likely a test set.
        raise ValueError(f"{root} holds several data sets; name those to use: {name_some(sets)}")
    shots = [shot for parts in sets.values() for part in parts for shot in _pair_up(*part)]
    if not shots:
        raise ValueError(f"{root}: found no photos with masks, such as images/ beside masks/")
    return shots


def _pair_up(image_folder: Path, mask_folder: Path, is_video: bool) -> list[Shot]:
    root = image_folder.parent
    if (image_folder / "480p").is_dir():  # DAVIS may hold each video at two resolutions.
        image_folder, mask_folder = image_folder / "480p", mask_folder / "480p"
    images, masks = images_by_stem(image_folder), images_by_stem(mask_folder)
    if lone := [path for stem, path in masks.items() if stem not in images]:
        raise ValueError(f"masks without a photo in {image_folder}: {name_some(lone)}")

    stills: list[Shot] = []
    videos: dict[str, list[Pair]] = {}
    unlabelled = []
    for stem, image in images.items():
        video = stem.rpartition("/")[0]
        if video or is_video:
            # Video sets such as VOS label only some of their frames.
            if stem in masks:
                videos.setdefault(video, []).append(Pair(image, masks[stem]))
        elif stem in masks:
            stills.append((Pair(image, masks[stem]),))
        else:
            unlabelled.append(image)
    if unlabelled:
        raise ValueError(f"photos without a mask in {mask_folder}: {name_some(unlabelled)}")
    return stills + [tuple(videos[video]) for video in _for_training(root, list(videos))]


def _for_training(root: Path, videos: list[str]) -> list[str]:
    """DAVIS keeps its test videos beside the rest, and lists those meant for training."""
    listings = (root / "ImageSets" / edition / "train.txt" for edition in ("480p", "2016", "2017"))
    listing = next(filter(Path.is_file, listings), None)
    if listing is None or not videos:
        return videos
    try:
        text = listing.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{listing} is not UTF-8 text: save it as that") from None
    present, listed = {Path(video).name for video in videos}, set()
    for number, line in enumerate(unicodedata.normalize("NFC", text).splitlines(), 1):
        # A video's name, or the paths of one of its frames and of that frame's mask.
        parts = line.strip().replace("\\", "/").rstrip("/").split("/")
        name = parts[-2] if len(parts) > 1 else parts[0]
        if name and name not in present:
            raise ValueError(f"{listing}, line {number}: there is no labelled video {name!r}")
        listed.add(name)
    if not listed & present:
        raise ValueError(f"{listing} names no video")
    return [video for video in videos if Path(video).name in listed]


def hold_out(shots: list[Shot], share: float) -> tuple[list[Shot], list[Shot]]:
    """Training and validation shots. Videos stay whole, and the split ignores the run's seed."""
    held: set[int] = set()
    for videos in (False, True):
        kind = [index for index, shot in enumerate(shots) if (len(shot) > 1) == videos]
        count = min(round(share * len(kind)), max(len(kind) - 1, 0))
        held.update(random.Random(0).sample(kind, count))
    return [s for i, s in enumerate(shots) if i not in held], [shots[i] for i in sorted(held)]


def fingerprint(shots: Iterable[Shot], *, dated: bool = False) -> str:
    """A digest of the files' names and sizes, and with `dated` of when they last changed."""
    digest = hashlib.sha256()
    for shot in shots:
        for path in (path for pair in shot for path in pair):
            status = os.stat(path)
            facts = (len(shot), path.name, status.st_size, status.st_mtime_ns if dated else 0)
            digest.update(ascii(facts).encode())
    return digest.hexdigest()[:16]
