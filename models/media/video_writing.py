"""Writing video a frame at a time, through PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from ..extras import require
from ..files import atomic_path
from .outputs import SIGNATURE
from .video import TIME_BASE, Frame
from .video_colours import RGB, VideoColours, converter

LAYOUTS: dict[tuple[int, ...], str] = {(): "gray", (3,): "rgb24", (4,): "rgba"}  # By channels.


@contextmanager
def write_video(path: Path, rate: Fraction, lossless: bool) -> Iterator[Callable[[Frame], None]]:
    """Yields a function that appends a frame: grey or RGB as H.264, and RGBA as PNG."""
    av = require("av", "video")
    with atomic_path(path) as temporary, av.open(str(temporary), "w") as container:
        container.metadata["comment"] = SIGNATURE
        convert = converter()

        def append(frame: Frame) -> None:
            if not container.streams:
                _add_stream(container, frame, rate, lossless)
            stream = container.streams[0]
            picture = av.VideoFrame.from_ndarray(frame.pixels, LAYOUTS[frame.pixels.shape[2:]])
            _stored_colours(frame).tag(picture)
            picture = convert(picture, stream.width, stream.height, stream.pix_fmt)
            picture.pts = round(frame.seconds / TIME_BASE)
            picture.time_base = TIME_BASE
            container.mux(stream.encode(picture))

        yield append
        container.mux(container.streams[0].encode())


def _has_alpha(frame: Frame) -> bool:
    return LAYOUTS[frame.pixels.shape[2:]] == "rgba"


def _stored_colours(frame: Frame) -> VideoColours:
    return frame.colours._replace(matrix=RGB) if _has_alpha(frame) else frame.colours


def _add_stream(container: Any, first: Frame, rate: Fraction, lossless: bool) -> None:
    height, width = first.pixels.shape[:2]
    if _has_alpha(first):
        options = {"compression_level": "1", "pred": "up"}
        stream = container.add_stream("png", rate, options, pix_fmt="rgba")
    else:
        options = {"crf": "0" if lossless else "15", "preset": "superfast"}
        # 4:2:0 plays everywhere, but needs even sides.
        layout = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        stream = container.add_stream("libx264", rate, options, pix_fmt=layout)
    _stored_colours(first).tag(stream.codec_context)
    stream.width = width
    stream.height = height
    stream.thread_type = "FRAME"
    stream.codec_context.time_base = TIME_BASE
    stream.codec_context.sample_aspect_ratio = first.aspect
