"""From photos to PNG files."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any

import numpy as np

from ..files import atomic_path
from ..media.images import colour_profile, encode_png, read_image
from ..progress import progress_bar
from ..threads import MAX_THREADS, attempt, run_ahead, usable_threads
from .lanes import count_lanes, in_lanes
from .plan import Job
from .predictor import Predictor
from .render import NEED_PHOTO, RENDERERS

Mapped = tuple[tuple[Job, Any], np.ndarray]  # A job, its photo if that is needed, and its map.
Encoded = tuple[Job, dict[str, bytes]]  # A job, and its files by kind of picture.


def predict_photos(predictor: Predictor, jobs: list[Job], progress: bool) -> list[Exception]:
    """Writes each job's pictures, and returns the faults of those that failed."""
    faults: list[Exception] = []
    done = 0
    with (
        progress_bar("predicting", len(jobs), "image", progress) as bar,
        closing(_encoded(predictor, jobs, faults)) as files,
        # The writers mostly wait for the disk.
        closing(run_ahead(lambda f: attempt(_write, f), files, MAX_THREADS, MAX_THREADS)) as writes,
    ):
        for _, writing in writes:
            if fault := writing.result():
                faults.append(fault)
            else:
                done += 1
            bar.update(done + len(faults) - bar.n)
    return faults


def _encoded(
    predictor: Predictor, jobs: list[Job], faults: list[Exception]
) -> Generator[Encoded, None, None]:
    def mapped(readings: Iterable[tuple[Job, np.ndarray | Exception]]) -> Iterator[Mapped]:
        in_clips = predictor.preprocessing.clip_length
        for _, shot in groupby(_tagged(readings, faults), lambda p: in_clips and p[0][0].shot):
            yield from predictor.stream(shot)

    def lane(batch: list[Job]) -> Iterator[Encoded]:
        return map(_encode, mapped((job, _read(job)) for job in batch))

    if (lanes := count_lanes(predictor, len(jobs))) > 1:
        yield from in_lanes(lane, jobs, lanes, predictor.batch_size)
        return
    threads = usable_threads()
    depth = max(threads, predictor.batch_size)
    with closing(run_ahead(_read, jobs, threads, depth)) as readings:
        maps = mapped((job, reading.result()) for job, reading in readings)
        with closing(run_ahead(_encode, maps, threads, depth)) as encodings:
            yield from (encoding.result() for _, encoding in encodings)


def _read(job: Job) -> np.ndarray | Exception:
    return attempt(lambda path: read_image(path, keep_alpha="cutout" in job.outputs), job.source)


def _tagged(
    readings: Iterable[tuple[Job, np.ndarray | Exception]], faults: list[Exception]
) -> Iterator[tuple[tuple[Job, Any], np.ndarray]]:
    for job, photo in readings:
        if isinstance(photo, Exception):
            faults.append(photo)
        else:  # A large photo is let go as soon as it is reduced, unless an output shows it.
            yield (job, photo if NEED_PHOTO & job.outputs.keys() else None), photo


def _encode(result: Mapped) -> Encoded:
    (job, photo), grey = result
    profile = None if photo is None else colour_profile(job.source)
    return job, {
        kind: encode_png(RENDERERS[kind](photo, grey), profile if kind in NEED_PHOTO else None)
        for kind in job.outputs
    }


def _write(encoded: Encoded) -> None:
    job, files = encoded
    job.outputs["map"].parent.mkdir(parents=True, exist_ok=True)
    for kind, path in job.outputs.items():
        with atomic_path(path) as partial:
            partial.write_bytes(files[kind])
