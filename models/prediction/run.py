"""`predict`: from files to files, with decoding and writing beside the network."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..extras import require
from ..media.images import read_image, write_png
from ..media.outputs import protect_inputs
from ..media.video import Frame, open_video, write_video
from ..progress import progress_bar, run_ahead, run_now
from ..runtime import StrPath, as_paths, trained_network, usable_cores
from .plan import Job, is_video, plan
from .predictor import Predictor
from .render import NEED_PHOTO, RENDERERS

MAX_THREADS = 8
FILE_FAULTS = (OSError, ValueError)
Mapped = tuple[tuple[Job, Any], np.ndarray]  # A job, its photo if that is needed, and its map.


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
    `ExceptionGroup` names each failure. The network may run on other threads, which a
    `pdconv.backend` block does not reach; a `Predictor` runs on its caller's.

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
    """Decoders, encoders and kernels all free the interpreter, so threads overlap them."""

    def __init__(self, predictor: Predictor, progress: bool) -> None:
        self.predictor, self.progress = predictor, progress
        self.faults: list[Exception] = []
        self.threads = min(usable_cores(), MAX_THREADS)
        self.depth = max(self.threads, predictor.batch_size)

    def do_photos(self, jobs: list[Job]) -> None:
        with (
            progress_bar("predicting", len(jobs), "image", self.progress and bool(jobs)) as bar,
            ThreadPoolExecutor(MAX_THREADS) as writers,  # They mostly wait for the disk.
            closing(self._map_photos(jobs)) as maps,
        ):
            written = 0
            for _, writing in run_ahead(writers, _write, maps, 2 * self.depth):
                written += self._succeeded(writing)
                bar.update(written + len(self.faults) - bar.n)

    def _map_photos(self, jobs: list[Job]) -> Generator[Mapped, None, None]:
        predictor, cores = self.predictor, torch.get_num_threads()
        lanes, size = min(cores, self.threads), predictor.batch_size
        batches = [jobs[first : first + size] for first in range(0, len(jobs), size)]
        independent = predictor.preprocessing.size and not predictor.preprocessing.clip_length
        if predictor.device.type == "cpu" and independent and 1 < lanes <= len(batches):
            # Each core takes its own batches. A decoder that shared a core with one
            # multi-threaded network would hold up all of that network's threads.
            def map_batch(batch: list[Job]) -> list[Mapped]:
                return list(self._map(run_now(_read, batch)))

            with _threads_per_operation(cores // lanes), ThreadPoolExecutor(lanes) as pool:
                for _, task in run_ahead(pool, map_batch, batches, 2 * lanes):
                    yield from task.result()
        else:
            with ThreadPoolExecutor(self.threads) as pool:
                yield from self._map(run_ahead(pool, _read, jobs, self.depth))

    def _map(self, readings: Iterable[tuple[Job, Future[np.ndarray]]]) -> Iterator[Mapped]:
        photos = ((job, task.result()) for job, task in readings if self._succeeded(task))
        # A large photo is let go as soon as it is reduced, unless an output shows it.
        tagged = (((job, p if NEED_PHOTO & job.outputs.keys() else None), p) for job, p in photos)
        in_clips = self.predictor.preprocessing.clip_length
        for _, shot in groupby(tagged, key=lambda item: in_clips and item[0][0].shot):
            yield from self.predictor.stream(shot)

    def _succeeded(self, task: Future[Any]) -> bool:
        try:
            task.result()
        except FILE_FAULTS as fault:
            self._note(fault)
            return False
        return True

    def _note(self, fault: Exception) -> None:
        # Its frames, and its cause's, would keep the file's pixels in memory until the end.
        fault.__cause__ = fault.__context__ = None
        self.faults.append(fault.with_traceback(None))

    def do_video(self, job: Job) -> None:
        try:
            with ExitStack() as stack:
                self._convert_video(job, stack)
        except FILE_FAULTS as fault:
            self._note(fault)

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


@contextmanager
def _threads_per_operation(threads: int) -> Iterator[None]:
    """Threads that start meanwhile take up this setting too."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _read(job: Job) -> np.ndarray:
    return read_image(job.source, keep_alpha="cutout" in job.outputs)


def _write(result: Mapped) -> None:
    (job, photo), grey = result
    job.outputs["map"].parent.mkdir(parents=True, exist_ok=True)
    for kind, path in job.outputs.items():
        write_png(path, RENDERERS[kind](photo, grey))
