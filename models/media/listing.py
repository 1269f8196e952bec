"""Which files in a folder are images and videos, in what order, and which are passed over."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..notices import counted, notify
from .images import is_our_png

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png"}
    | {".ppm", ".tif", ".tiff", ".webp"}
)
MATLAB_SUFFIX = ".mat"
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm"}
)


class Skipped:
    """The files that a run passes over."""

    def __init__(self) -> None:
        self._kinds: dict[Path, str] = {}

    def add(self, path: Path, *, ours: bool = False) -> None:
        suffix = path.suffix.lower() or "without a suffix"
        self._kinds[path] = f"{suffix} from pdconv predict" if ours else suffix

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def __str__(self) -> str:
        kinds = (f"{count:,} {kind}" for kind, count in Counter(self._kinds.values()).most_common())
        return f"skipped {counted(len(self._kinds), 'file')}: {name_some(kinds)}"


@contextmanager
def counting_skipped() -> Iterator[Skipped]:
    """Ends the run, however it ends, by saying what it passed over."""
    skipped = Skipped()
    try:
        yield skipped
    finally:
        if skipped:
            notify(str(skipped))


def natural_order(name: str) -> tuple[list[int | str], str]:
    """A sort key that puts frame 2 before frame 10."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """`os.walk` in natural order, without hidden files, entering each linked folder once."""

    def fail(error: OSError) -> None:
        raise error

    def visible(names: list[str]) -> list[str]:
        shown = (name for name in names if not name.startswith(".") and name != "__MACOSX")
        return sorted(shown, key=natural_order)

    seen = set()
    for folder, subfolders, files in os.walk(root, onerror=fail, followlinks=True):
        real = os.path.realpath(folder)
        subfolders[:] = [] if real in seen else visible(subfolders)
        if real not in seen:
            seen.add(real)
            yield Path(folder), subfolders, visible(files)


def find_files(root: Path, suffixes: Collection[str], skipped: Skipped) -> list[Path]:
    """The files under `root` with one of `suffixes`, folder by folder."""
    found = []
    for path in (folder / name for folder, _, files in walk(root) for name in files):
        if path.suffix.lower() in suffixes:
            found.append(path)
        else:
            skipped.add(path)
    return found


def photos_by_stem(root: Path, skipped: Skipped) -> dict[str, Path]:
    """The photos under `root` by relative path less suffix. What we wrote there is no photo."""
    photos = {}
    for stem, paths in _namesakes(root, skipped).items():
        if theirs := _without_ours(paths, skipped):
            photos[stem] = _only(theirs)
    return photos


def masks_by_stem(
    root: Path, skipped: Skipped, suffixes: Collection[str] = IMAGE_SUFFIXES
) -> dict[str, Path]:
    """Our maps may serve as masks, but never in place of the set's own."""
    return {
        stem: _lossless(paths if len(paths) == 1 else _without_ours(paths, skipped) or paths)
        for stem, paths in _namesakes(root, skipped, suffixes).items()
    }


def boundaries_by_stem(root: Path, skipped: Skipped) -> dict[str, Path]:
    """The labels of edges under `root`, which are MATLAB files or images."""
    return masks_by_stem(root, skipped, IMAGE_SUFFIXES | {MATLAB_SUFFIX})


def is_matlab(path: Path) -> bool:
    return path.suffix.lower() == MATLAB_SUFFIX


def maps_by_stem(root: Path, skipped: Skipped) -> dict[str, Path]:
    return {stem: _lossless(paths) for stem, paths in _namesakes(root, skipped).items()}


def _namesakes(
    root: Path, skipped: Skipped, suffixes: Collection[str] = IMAGE_SUFFIXES
) -> dict[str, list[Path]]:
    namesakes: dict[str, list[Path]] = {}
    for path in find_files(root, suffixes, skipped):
        # macOS spells accents decomposed, and other systems composed.
        stem = unicodedata.normalize("NFC", path.relative_to(root).with_suffix("").as_posix())
        namesakes.setdefault(stem, []).append(path)
    return namesakes


def _without_ours(paths: list[Path], skipped: Skipped) -> list[Path]:
    ours = list(filter(is_our_png, paths))
    for path in ours:
        skipped.add(path, ours=True)
    return [path for path in paths if path not in ours]


def _lossless(paths: list[Path]) -> Path:
    """Some sets keep each photo beside its mask or map, which is then the PNG.

    A MATLAB file comes before a picture of it, as it keeps each person's boundaries apart.
    """
    pngs = [path for path in paths if path.suffix.lower() == ".png"]
    return _only(list(filter(is_matlab, paths)) or pngs or paths)


def _only(paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise ValueError(f"cannot pair by name, as these share one: {name_some(paths)}")
    return paths[0]


def name_some(names: Iterable[object], most: int = 20) -> str:
    """A list short enough for a one-line error."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
