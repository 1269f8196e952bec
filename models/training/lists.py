"""The text files in which data sets list their splits, such as ImageSets/2017/train.txt."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ..media.layouts import IMAGE_FOLDERS, Parts, matching, split_named
from ..media.listing import IMAGE_SUFFIXES, name_some, walk
from ..notices import notify

LIST_FOLDERS = ("image[-_]?sets?", "splits?", "lists?")
# DAVIS and PASCAL VOC have lists for several editions or tasks, of which the first here counts.
USUAL_EDITIONS = ("480p", "2016", "2017", "Segmentation")
_SUFFIXES = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
# A line may go on after the photo's path, with that of its mask.
_PHOTO = re.compile(rf"(.*?)({_SUFFIXES})(?=[\s,;\"]|$)", re.IGNORECASE)

Lists = dict[str, list[Path]]  # By split.


def find_lists(folder: Path, edition: str | None) -> Lists:
    """The lists in the ImageSets of `folder`, or else those that lie in `folder` itself."""
    _, subfolders, files = next(walk(folder))
    editions = {
        place: lists
        for name in matching(LIST_FOLDERS, subfolders)
        for place, _, names in walk(folder / name)
        if (lists := _lists_among(place, names))
    }
    if not editions:
        lists = _lists_among(folder, files)
        for name in () if lists else matching(LIST_FOLDERS, subfolders):
            notify(f"{folder / name} is not followed: it has no train.txt, val.txt or test.txt")
        return lists
    by_name = {place.name: lists for place, lists in editions.items()}
    choices = name_some(by_name)
    if edition is not None:
        if edition not in by_name:
            raise ValueError(f"{folder} has no image set {edition!r}: choose from {choices}")
        return by_name[edition]
    training = {name: lists for name, lists in by_name.items() if "train" in lists} or by_name
    if usual := next((name for name in USUAL_EDITIONS if name in training), None):
        return training[usual]
    if len(training) > 1 or len(by_name) < len(editions):
        raise ValueError(f"{folder} lists its splits in several ways ({choices}): give --image-set")
    return next(iter(training.values()))


def _lists_among(folder: Path, names: list[str]) -> Lists:
    """train.txt, or else such names as my_train.txt and train_list.txt."""
    for alone in (True, False):
        lists: Lists = {}
        for path in (folder / name for name in names if name.lower().endswith((".txt", ".lst"))):
            stem = re.sub(r"[-_ ]?(list|ids?|pairs?)$", "", path.stem.lower())
            if split := split_named(stem, alone=alone):
                lists.setdefault(split, []).append(path)
        if lists:
            return lists
    return {}


def listed_splits(lists: Lists, photos: Iterable[Parts], labelled: set[Parts]) -> dict[Parts, str]:
    """The split of each photo that the lists name. A photo is its folders and its stem."""
    index = _Index(photos)
    training = "train" if "train" in lists else "trainval"
    splits: dict[Parts, str] = {}
    sources: dict[Parts, Path] = {}
    # Many sets list their validation data as their test data too.
    for split in (training, "test", "val"):
        for path in lists.get(split, []):
            # A misspelt line would drop a photo from training, or with no training list add one.
            is_strict = split == training or training not in lists
            for photo in _read(path, index, labelled, is_strict, split == training):
                if splits.get(photo) == "train" and split != "train" == training:
                    raise ValueError(f"{sources[photo]} and {path} both list {'/'.join(photo)}")
                splits[photo] = "train" if split == training else split
                sources[photo] = path
    return splits


def _read(
    path: Path, index: "_Index", labelled: set[Parts], is_strict: bool, is_training: bool
) -> list[Parts]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as that") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: save it as that")
    listed = []
    for number, line in enumerate(unicodedata.normalize("NFC", text).splitlines(), 1):
        photo = _PHOTO.match(line)
        name = (photo[1] if photo else line).strip().strip('"').replace("\\", "/")
        parts = _plain(tuple(part for part in name.split("/") if part not in ("", ".")))
        if not parts:
            continue
        places = index.find(parts)
        if len(places) > 1:
            choices = name_some(("/".join(place) for place in places), 3)
            raise ValueError(f"{path}, line {number}: {name!r} could be any of {choices}")
        named = [photo for place in places for photo in index.photos[place]]
        # A video may lack some of its listed frames, or their masks.
        video = [photo for place in index.find(parts[:-1]) for photo in index.photos[place][:1]]
        if is_strict and not (video or labelled.intersection(named) or (named and not is_training)):
            raise ValueError(f"{path}, line {number}: there is no labelled photo or video {name!r}")
        listed += named
    if is_training and not listed:
        raise ValueError(f"{path} names no photo or video")
    return listed


class _Index:
    """Finds photos and folders by how their paths end."""

    def __init__(self, photos: Iterable[Parts]) -> None:
        self.photos: dict[Parts, list[Parts]] = {}  # Those at or under each place.
        for photo in photos:
            for depth in range(len(photo)):
                self.photos.setdefault(photo[: depth + 1], []).append(photo)
        self._endings: dict[Parts, list[Parts]] = {}
        for place in self.photos:
            for start in range(len(place)):
                self._endings.setdefault(place[start:], []).append(place)

    def find(self, parts: Parts) -> list[Parts]:
        for start in range(len(parts)):
            places = self._endings.get(parts[start:], [])
            if 0 < start == len(parts) - 1:  # Not the same frame of another video.
                places = [place for place in places if len(place) == 1]
            if places:
                return [parts[start:]] if parts[start:] in places else places
        return []


def _plain(parts: Parts) -> Parts:
    """Without the folders that only say that a file is a photo."""
    return tuple(part for part in parts[:-1] if not matching(IMAGE_FOLDERS, [part])) + parts[-1:]
