"""From a video file to video files."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import count

import numpy as np
from torch import Tensor

from .. import memory
from ..media.images import as_batch, flatten, opacity
from ..media.video import Frame, Video, open_video
from ..media.video_colours import StandardRange, VideoColours
from ..media.video_writing import write_video
from ..progress import progress_bar
from ..threads import run_ahead
from .batch_threads import count_batch_threads, on_batch_threads
from .plan import Job
from .predictor import Predictor
from .render import NEED_PHOTO, render


def predict_video(predictor: Predictor, job: Job, progress: bool) -> None:
    with memory.naming_memory_faults(job.source), ExitStack() as stack:
        video = stack.enter_context(open_video(job.source))
        job.outputs["map"].parent.mkdir(parents=True, exist_ok=True)
        appenders = {
            kind: stack.enter_context(write_video(path, video.rate, lossless=kind == "mask"))
            for kind, path in job.outputs.items()
        }
        standard_range = StandardRange()

        def reduce(frame: Frame) -> Tensor:
            pixels = predictor.reduce(frame.pixels)
            if not frame.colours.is_hdr:
                return pixels
            return as_batch(standard_range(pixels[0].permute(1, 2, 0).numpy(), frame.colours))

        def pictures(frames: Iterable[Frame]) -> Iterator[dict[str, Frame]]:
            for frame, levels in predictor.infer((frame, reduce(frame)) for frame in frames):
                grey = predictor.enlarge(levels, frame.pixels.shape[:2], opacity(frame.pixels))
                yield {kind: _rendered(kind, frame, grey) for kind in job.outputs}

        def append(pictures: dict[str, Frame]) -> None:
            for kind, picture in pictures.items():
                appenders[kind](picture)

        bar = progress_bar(job.source.name, video.frames or None, "frame", progress)
        stack.enter_context(bar)
        # Every thread stops before its file closes, and one writer keeps the frames in order.
        size = predictor.batch_size
        weight = video.frame_bytes
        if (threads := count_batch_threads(predictor, video.frames)) > 1:
            size = min(max(memory.QUEUE_BYTES // (weight * (threads + 1)), 1), size)
            results = on_batch_threads(pictures, video, threads, size, lambda _: size * weight)
            rendered: Iterator = stack.enter_context(closing(results))
        else:
            rendered = pictures(stack.enter_context(closing(_read_ahead(video, size))))
        writings = run_ahead(append, rendered, 1, size, lambda _: weight)
        for _, writing in stack.enter_context(closing(writings)):
            writing.result()
            bar.update()


def _rendered(kind: str, frame: Frame, grey: np.ndarray) -> Frame:
    pixels = render(kind, frame.pixels, grey, frame.colours.white)
    if kind == "overlay" and pixels.shape[2] == 4:  # H.264 has no transparency.
        pixels = render(kind, flatten(frame.pixels), grey, frame.colours.white)
    colours = frame.colours if kind in NEED_PHOTO else VideoColours()
    return frame._replace(pixels=pixels, colours=colours)


def _read_ahead(video: Video, depth: int) -> Generator[Frame, None, None]:
    source = iter(video)
    readings = run_ahead(
        lambda _: next(source, None), count(), 1, depth, lambda _: video.frame_bytes
    )
    with closing(readings):
        for _, reading in readings:
            if (frame := reading.result()) is None:
                return
            yield frame
