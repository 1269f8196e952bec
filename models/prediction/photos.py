"""From photos to PNG files."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any

import numpy as np

from ..media.images import colour_profile, read_image, write_png
from ..progress import progress_bar
from ..threads import attempt, run_ahead, usable_threads
from .lanes import count_lanes, in_lanes
from .plan import Job
from .predictor import Predictor
from .render import NEED_PHOTO, RENDERERS

Mapped = tuple[tuple[Job, Any], np.ndarray]  # A job, its photo if that is needed, and its map.


def predict_photos(predictor: Predictor, jobs: list[Job], progress: bool) -> list[Exception]:
    """Writes each job's pictures, and returns the faults of those that failed."""
    faults: list[Exception] = []
    done = 0

    def mapped(readings: Iterable[tuple[Job, np.ndarray | Exception]]) -> Iterator[Mapped]:
        in_clips = predictor.preprocessing.clip_length
        for _, shot in groupby(_tagged(readings, faults), lambda p: in_clips and p[0][0].shot):
            yield from predictor.stream(shot)

    def write(result: Mapped) -> Exception | None:
        return attempt(_write, result)

    def lane(batch: list[Job]) -> Iterator[Exception | None]:
        return map(write, mapped((job, _read(job)) for job in batch))

    def pipeline() -> Generator[Exception | None, None, None]:
        threads = usable_threads()
        depth = max(threads, predictor.batch_size)
        with closing(run_ahead(_read, jobs, threads, depth)) as readings:
            maps = mapped((job, reading.result()) for job, reading in readings)
            with closing(run_ahead(write, maps, threads, depth)) as writings:
                yield from (writing.result() for _, writing in writings)

    lanes = count_lanes(predictor, len(jobs))
    outcomes = in_lanes(lane, jobs, lanes, predictor.batch_size) if lanes > 1 else pipeline()
    with progress_bar("predicting", len(jobs), "image", progress) as bar, closing(outcomes):
        for fault in outcomes:
            if fault:
                faults.append(fault)
            else:
                done += 1
            bar.update(done + len(faults) - bar.n)
    return faults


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


def _write(result: Mapped) -> None:
    (job, photo), grey = result
    profile = None if photo is None else colour_profile(job.source)
    job.outputs["map"].parent.mkdir(parents=True, exist_ok=True)
    for kind, path in job.outputs.items():
        write_png(path, RENDERERS[kind](photo, grey), profile if kind in NEED_PHOTO else None)
