"""Which files in a folder are images and videos, and in what order."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
    | {".webp"}
)
VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"})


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


def find_files(root: Path, suffixes: Collection[str]) -> list[Path]:
    """The files under `root` with one of `suffixes`, folder by folder."""
    paths = (folder / name for folder, _, files in walk(root) for name in files)
    return [path for path in paths if path.suffix.lower() in suffixes]


def images_by_stem(root: Path) -> dict[str, Path]:
    """The images under `root` by relative path less suffix. Of namesakes, the PNG counts."""
    namesakes: dict[str, list[Path]] = {}
    for path in find_files(root, IMAGE_SUFFIXES):
        # macOS spells accents decomposed, and other systems composed.
        stem = unicodedata.normalize("NFC", path.relative_to(root).with_suffix("").as_posix())
        namesakes.setdefault(stem, []).append(path)
    images = {}
    for stem, paths in namesakes.items():
        chosen = [path for path in paths if path.suffix.lower() == ".png"] or paths
        if len(chosen) > 1:
            raise ValueError(f"cannot pair by name, as these share one: {name_some(chosen)}")
        images[stem] = chosen[0]
    return images


def name_some(names: Iterable[object], most: int = 20) -> str:
    """A list short enough for a one-line error."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
