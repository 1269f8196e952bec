"""`predict`: from files to files, with decoding and writing beside the network."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ..extras import require
from ..media.images import read_image, write_png
from ..media.outputs import protect_inputs
from ..media.video import Frame, open_video, write_video
from ..progress import progress_bar, run_ahead
from ..runtime import StrPath, as_paths, trained_network
from .plan import Job, is_video, plan
from .predictor import Predictor
from .render import NEED_PHOTO, RENDERERS

MAX_THREADS = 8
FILE_FAULTS = (OSError, ValueError)


def predict(
    inputs: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    model: str | None = None,
    weights: StrPath | None = None,
    mask: bool = False,
    overlay: bool = False,
    cutout: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **predictor_options: Any,
) -> list[Path]:
    """Writes a map for each photo and video of `inputs` into the folder `output`.

    Returns the files written. If some inputs fail, the rest are done, and then an
    `ExceptionGroup` names each failure.

    Args:
        model: The network's name. By default the one in `weights`, or else SDNet.
        weights: A weights file. By default those that ship with the network.
        mask, overlay, cutout: Further pictures to write beside each map.
        overwrite: Replace files in `output` that pdconv did not write. Never an input.
        predictor_options: `device`, `size`, `controlnet` and `batch_size`, as for `Predictor`.
    """
    wanted = {"map": True, "mask": mask, "overlay": overlay, "cutout": cutout}
    jobs = plan(as_paths(inputs), Path(output), [k for k in wanted if wanted[k]], overwrite)
    protect_inputs((p for job in jobs for p in job.outputs.values()), as_paths(weights or []))
    photos = [job for job in jobs if not is_video(job.source)]
    videos = [job for job in jobs if is_video(job.source)]
    if videos:
        require("av", "video")
    predictor = Predictor(trained_network(model, weights), **predictor_options)
    Path(output).mkdir(parents=True, exist_ok=True)

    run = _Run(predictor, progress)
    run.do_photos(photos)
    for job in videos:
        run.do_video(job)
    if run.faults:
        raise ExceptionGroup(f"{len(run.faults)} of {len(jobs)} inputs failed", run.faults)
    return [path for job in jobs for path in job.outputs.values()]


class _Run:
    """Threads decode and encode, which frees the interpreter; the caller's runs the network."""

    def __init__(self, predictor: Predictor, progress: bool) -> None:
        self.predictor, self.progress = predictor, progress
        self.faults: list[Exception] = []
        self.threads = min(os.cpu_count() or 1, MAX_THREADS)
        self.depth = max(self.threads, predictor.batch_size)

    def do_photos(self, jobs: list[Job]) -> None:
        with (
            ThreadPoolExecutor(self.threads) as pool,
            progress_bar("predicting", len(jobs), "image", self.progress and bool(jobs)) as bar,
        ):

            def decoded() -> Iterator[tuple[tuple[Job, Any], np.ndarray]]:
                for job, reading in run_ahead(pool, _read_photo, jobs, self.depth):
                    try:
                        photo = reading.result()
                    except FILE_FAULTS as fault:
                        self.faults.append(fault)
                        bar.update()
                    else:
                        yield (job, photo if NEED_PHOTO & job.outputs.keys() else None), photo

            in_clips = self.predictor.preprocessing.clip_length
            shots = groupby(decoded(), key=lambda item: in_clips and item[0][0].shot)
            maps = (result for _, shot in shots for result in self.predictor.stream(shot))
            for _, writing in run_ahead(pool, _write_pictures, maps, self.depth):
                try:
                    writing.result()
                except FILE_FAULTS as fault:
                    self.faults.append(fault)
                bar.update()

    def do_video(self, job: Job) -> None:
        try:
            with ExitStack() as stack:
                self._convert_video(job, stack)
        except FILE_FAULTS as fault:
            self.faults.append(fault)

    def _convert_video(self, job: Job, stack: ExitStack) -> None:
        video = stack.enter_context(open_video(job.source))
        job.outputs["map"].parent.mkdir(parents=True, exist_ok=True)
        appenders = {
            kind: stack.enter_context(write_video(path, video.rate, lossless=kind == "mask"))
            for kind, path in job.outputs.items()
        }

        def append(result: tuple[Frame, np.ndarray]) -> None:
            frame, grey = result
            for kind, appender in appenders.items():
                appender(frame._replace(pixels=RENDERERS[kind](frame.pixels, grey)))

        bar = progress_bar(job.source.name, video.frames or None, "frame", self.progress)
        stack.enter_context(bar)
        # One thread each keeps the frames in order. Both stop before their files close.
        reader, writer = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
        source = iter(video)
        readings = run_ahead(reader, lambda _: next(source, None), count(), self.depth)
        stack.enter_context(closing(readings))
        frames = takewhile(bool, (reading.result() for _, reading in readings))
        maps = self.predictor.stream((frame, frame.pixels) for frame in frames if frame)
        for _, writing in run_ahead(writer, append, maps, self.depth):
            writing.result()
            bar.update()


def _read_photo(job: Job) -> np.ndarray:
    return read_image(job.source, keep_alpha="cutout" in job.outputs)


def _write_pictures(result: tuple[tuple[Job, Any], np.ndarray]) -> None:
    (job, photo), grey = result
    job.outputs["map"].parent.mkdir(parents=True, exist_ok=True)
    for kind, path in job.outputs.items():
        write_png(path, RENDERERS[kind](photo, grey))
