"""From photos to PNG files."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..media.images import Colours, decoded_bytes, opacity, read_colours, read_image, write_png
from ..media.listing import name_some
from ..memory import naming_memory_faults
from ..progress import progress_bar
from ..threads import attempt, run_ahead, usable_threads
from .batch_threads import count_batch_threads, on_batch_threads
from .plan import Job
from .predictor import Predictor
from .render import NEED_PHOTO, render

# A larger photo is read again for its outputs, so that no batch holds several of them.
KEPT_BYTES = 8 * 2**20


class _Reading(NamedTuple):
    job: Job
    shape: tuple[int, ...]
    pixels: Tensor  # The network's input.
    needs_photo: bool
    photo: np.ndarray | None


Mapped = tuple[_Reading, Tensor]


def predict_photos(predictor: Predictor, jobs: list[Job], progress: bool) -> list[Exception]:
    """Writes each job's pictures, and returns the faults of those that failed."""
    faults: list[Exception] = []
    done = 0

    def read(job: Job) -> _Reading | Exception:
        return attempt(lambda job: _read(predictor, job), job)

    def write(result: Mapped) -> Exception | None:
        return attempt(lambda result: _write(predictor, *result), result)

    def whole_batch(batch: list[Job]) -> Iterator[Exception | None]:
        return map(write, _mapped(predictor, map(read, batch), faults))

    def pipeline() -> Generator[Exception | None, None, None]:
        threads = usable_threads()
        depth = max(threads, predictor.batch_size)
        with closing(run_ahead(read, jobs, threads, depth, _weigh)) as readings:
            maps = _mapped(predictor, (reading.result() for _, reading in readings), faults)
            writings = run_ahead(write, maps, threads, depth, lambda result: _weigh(result[0].job))
            with closing(writings):
                yield from (writing.result() for _, writing in writings)

    if (threads := count_batch_threads(predictor, len(jobs))) > 1:
        outcomes = on_batch_threads(
            whole_batch, jobs, threads, predictor.batch_size, lambda batch: max(map(_weigh, batch))
        )
    else:
        outcomes = pipeline()
    with progress_bar("predicting", len(jobs), "image", progress) as bar, closing(outcomes):
        for fault in outcomes:
            if fault:
                faults.append(fault)
            else:
                done += 1
            bar.update(done + len(faults) - bar.n)
    return faults


def _weigh(job: Job) -> int:
    return decoded_bytes(job.source)


def _read(predictor: Predictor, job: Job) -> _Reading:
    with naming_memory_faults(job.source):
        photo = read_image(job.source)
        needed = bool(NEED_PHOTO & job.outputs.keys()) or opacity(photo) is not None
        kept = photo if needed and photo.nbytes <= KEPT_BYTES else None
        return _Reading(job, photo.shape[:2], predictor.reduce(photo), needed, kept)


def _mapped(
    predictor: Predictor, readings: Iterable[_Reading | Exception], faults: list[Exception]
) -> Iterator[Mapped]:
    batch = _Batch(maxlen=predictor.batch_size)

    def readable() -> Iterator[_Reading]:
        for reading in readings:
            if isinstance(reading, Exception):
                faults.append(reading)
            else:
                batch.append(reading.job.source)
                yield reading

    in_clips = predictor.preprocessing.clip_length
    with naming_memory_faults(batch):
        for _, shot in groupby(readable(), lambda reading: in_clips and reading.job.shot):
            yield from predictor.infer((reading, reading.pixels) for reading in shot)


class _Batch(deque):
    """The files that the network is at work on."""

    def __str__(self) -> str:
        return f"the network's pass over {name_some(self)}"


def _write(predictor: Predictor, reading: _Reading, levels: Tensor) -> None:
    job = reading.job
    with naming_memory_faults(job.source):
        photo = reading.photo
        if reading.needs_photo and photo is None:
            photo = read_image(job.source)
            if photo.shape[:2] != reading.shape:
                raise ValueError(f"{job.source} changed while it was being read")
        grey = predictor.enlarge(levels, reading.shape, None if photo is None else opacity(photo))
        job.outputs["map"].parent.mkdir(parents=True, exist_ok=True)
        for kind, path in job.outputs.items():
            colours = read_colours(job.source) if kind in NEED_PHOTO else Colours()
            write_png(path, render(kind, photo, grey), colours)
