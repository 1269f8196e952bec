"""From a video file to video files."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import count

import numpy as np

from ..media.video import Frame, Video, open_video, write_video
from ..progress import progress_bar
from ..threads import run_ahead
from .lanes import count_lanes, in_lanes
from .plan import Job
from .predictor import Predictor
from .render import RENDERERS


def predict_video(predictor: Predictor, job: Job, progress: bool) -> None:
    with ExitStack() as stack:
        video = stack.enter_context(open_video(job.source))
        job.outputs["map"].parent.mkdir(parents=True, exist_ok=True)
        appenders = {
            kind: stack.enter_context(write_video(path, video.rate, lossless=kind == "mask"))
            for kind, path in job.outputs.items()
        }

        def append(pictures: dict[str, Frame]) -> None:
            for kind, picture in pictures.items():
                appenders[kind](picture)

        def render(frames: Iterable[Frame]) -> Iterator[dict[str, Frame]]:
            for frame, grey in predictor.stream((frame, frame.pixels) for frame in frames):
                yield {kind: _rendered(kind, frame, grey) for kind in job.outputs}

        bar = progress_bar(job.source.name, video.frames or None, "frame", progress)
        stack.enter_context(bar)
        # Every thread stops before its file closes, and one writer keeps the frames in order.
        size = predictor.batch_size
        if (lanes := count_lanes(predictor, video.frames)) > 1:
            rendered: Iterator = stack.enter_context(closing(in_lanes(render, video, lanes, size)))
        else:
            rendered = render(stack.enter_context(closing(_read_ahead(video, size))))
        for _, writing in stack.enter_context(closing(run_ahead(append, rendered, 1, size))):
            writing.result()
            bar.update()


def _rendered(kind: str, frame: Frame, grey: np.ndarray) -> Frame:
    return frame._replace(pixels=RENDERERS[kind](frame.pixels, grey))


def _read_ahead(video: Video, depth: int) -> Generator[Frame, None, None]:
    source = iter(video)
    with closing(run_ahead(lambda _: next(source, None), count(), 1, depth)) as readings:
        for _, reading in readings:
            if (frame := reading.result()) is None:
                return
            yield frame
