"""Which file each input is written to, settled and checked before any work is done."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..media.images import is_our_png
from ..media.listing import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Skipped, find_files, name_some
from ..media.outputs import protect_inputs
from ..media.video import is_our_video


class Job(NamedTuple):
    source: Path
    outputs: dict[str, Path]  # By kind of picture.
    shot: Path  # Shared by the frames of a folder. A file named alone is its own shot.


class _Found(NamedTuple):
    source: Path
    place: Path  # Relative to the output folder, with the source's suffix.
    shot: Path


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def plan(
    inputs: Sequence[Path], output: Path, kinds: Sequence[str], overwrite: bool, skipped: Skipped
) -> list[Job]:
    if not inputs:
        raise ValueError("inputs is empty")
    if output.exists() and not output.is_dir():
        raise ValueError(f"the output must be a folder, and {output} is a file")
    everything = _find(inputs, output, skipped)
    found = list({(os.path.abspath(f.source), f.place): f for f in everything}.values())

    # Namesakes such as a.jpg and a.png keep their suffixes, as a.jpg.png and a.png.png.
    plain = [_spelling(_name(item.place.with_suffix(""), "map", item.source)) for item in found]
    uses = Counter(plain)
    jobs = []
    for (source, place, shot), spelling in zip(found, plain, strict=True):
        stem = output / (place if uses[spelling] > 1 else place.with_suffix(""))
        jobs.append(Job(source, {kind: _name(stem, kind, source) for kind in kinds}, shot))

    _check_distinct(jobs)
    outputs = [path for job in jobs for path in job.outputs.values()]
    protect_inputs(outputs, (job.source for job in jobs))
    foreign = [] if overwrite else [p for p in outputs if os.path.lexists(p) and not _is_ours(p)]
    if foreign:
        raise FileExistsError(
            f"pdconv did not write these files, and replaces them only with --overwrite: "
            f"{name_some(foreign)}"
        )
    return jobs


def _find(inputs: Sequence[Path], output: Path, skipped: Skipped) -> Iterator[_Found]:
    several_folders = len({path.resolve() for path in inputs if path.is_dir()}) > 1
    output = output.resolve()
    for path in inputs:
        if path.is_file():
            yield _Found(path, Path(path.name), path)
        elif path.is_dir():
            files = find_files(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES, skipped)
            top = Path(os.path.basename(os.path.abspath(path)) if several_folders else "")
            ours = set(filter(_is_ours, files))
            # Our own pictures are inputs only in a folder of nothing else, and for a new output.
            if len(ours) < len(files) or (output / top).is_relative_to(path.resolve()):
                for file in ours:
                    skipped.add(file, ours=True)
                files = [file for file in files if file not in ours]
            if not files:
                raise ValueError(f"{path} holds no images or videos")
            yield from (_Found(file, top / file.relative_to(path), file.parent) for file in files)
        else:
            raise FileNotFoundError(f"{path}: no such file or folder")


def _name(stem: Path, kind: str, source: Path) -> Path:
    suffix = ".png" if not is_video(source) else ".mov" if kind == "cutout" else ".mp4"
    return stem.with_name(stem.name + ("" if kind == "map" else f".{kind}") + suffix)


def _spelling(path: str | Path) -> str:
    """Equal for names that some file systems take for the same."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _check_distinct(jobs: list[Job]) -> None:
    writers: dict[str, Job] = {}
    for job in jobs:
        for path in job.outputs.values():
            other = writers.setdefault(_spelling(os.path.realpath(path)), job)
            if other is not job:
                raise ValueError(
                    f"{other.source} and {job.source} would both be written to {path}; "
                    "rename one, or give a folder that holds both"
                )


def _is_ours(path: Path) -> bool:
    return path.is_file() and (is_our_video(path) if is_video(path) else is_our_png(path))
