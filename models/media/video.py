"""Reading and writing video a frame at a time, through PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..extras import require
from ..files import atomic_path
from .images import check_pixels
from .outputs import SIGNATURE

# Playlists are left out: they would have FFmpeg open the files and addresses that they name.
READ_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts", "protocol_whitelist": "file"}
USUAL_RATE = Fraction(25)
LENGTH_SLACK_SECONDS = 1
TIME_BASE = Fraction(1, 90_000)
BT601 = 6  # FFmpeg's number for the matrix that it converts RGB with.
LAYOUTS: dict[tuple[int, ...], str] = {(): "gray", (3,): "rgb24", (4,): "rgba"}  # By channels.


class Frame(NamedTuple):
    pixels: np.ndarray  # Upright RGB.
    seconds: Fraction
    aspect: Fraction  # A pixel's width over its height.


class Video:
    """An open video file."""

    def __init__(self, path: Path, container: Any) -> None:
        if not container.streams.video:
            raise ValueError(f"{path}: it has no video track")
        self._path, self._container = path, container
        self._stream = container.streams.video[0]
        if self._stream.codec_context is None:
            raise ValueError(f"{path}: there is no decoder for its video track")
        check_pixels(path, self._stream.width, self._stream.height)
        self.rate: Fraction = self._stream.average_rate or self._stream.guessed_rate or USUAL_RATE
        # A container may record no count, and then its length gives an estimate.
        self.frames: int = self._stream.frames or round((container.duration or 0) / 1e6 * self.rate)

    def __iter__(self) -> Iterator[Frame]:
        aspect = self._stream.sample_aspect_ratio or Fraction(1)
        first = seconds = None
        convert = _converter()
        for frame in self._decode():
            stamp = None if frame.pts is None else frame.pts * frame.time_base
            if seconds is None:
                first, seconds = stamp or 0, Fraction(0)
            elif stamp is not None and stamp - first >= seconds + 2 * TIME_BASE:
                seconds = stamp - first
            else:  # An encoder needs times that rise.
                seconds += 1 / self.rate
            turns = round(frame.rotation / 90)
            pixels = np.ascontiguousarray(
                np.rot90(convert(frame, format="rgb24").to_ndarray(), turns)
            )
            yield Frame(pixels, seconds, 1 / aspect if turns % 2 else aspect)
        if seconds is None:
            raise ValueError(f"{self._path}: the video has no frames")

    def _decode(self) -> Iterator[Any]:
        end = Fraction(0)
        with _naming_faults(self._path):
            for packet in self._container.demux():
                if packet.pts is not None:
                    end = max(end, (packet.pts + (packet.duration or 0)) * packet.time_base)
                if packet.stream is self._stream:
                    if packet.is_corrupt:
                        raise ValueError(f"{self._path}: damaged video (it is cut short)")
                    yield from packet.decode()
        self._check_length(float(end))

    def _check_length(self, seconds: float) -> None:
        """A cut Matroska or WebM file simply ends, and only its recorded length shows the loss."""
        # A track has a duration of its own only where FFmpeg had to guess the file's.
        if "matroska" in self._container.format.name and self._stream.duration is None:
            recorded = (self._container.duration or 0) / 1e6
            if seconds < recorded - LENGTH_SLACK_SECONDS:
                raise ValueError(
                    f"{self._path}: damaged video (it is cut short, at {seconds:.1f} "
                    f"of {recorded:.1f} seconds)"
                )


def _converter() -> Callable[..., Any]:
    """Converts one stream's frames. Sharing a frame among threads costs more than it saves."""
    return partial(require("av", "video").video.reformatter.VideoReformatter().reformat, threads=1)


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    av = require("av", "video")
    try:
        yield
    except av.FFmpegError as error:
        raise ValueError(f"{path}: damaged video, or not one ({error.strerror})") from error


@contextmanager
def open_video(path: Path) -> Iterator[Video]:
    with _open(path) as container:
        yield Video(path, container)


def _open(path: Path) -> Any:
    av = require("av", "video")
    # PyAV 19 reads tags that are not UTF-8 by itself, and refuses the option. It needs Python 3.12.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    with _naming_faults(path):
        # An absolute path cannot be taken for a protocol's name.
        return av.open(str(path.absolute()), container_options=READ_OPTIONS, **lenient)


def is_our_video(path: Path) -> bool:
    try:
        with _open(path) as container:
            return bool(container.metadata.get("comment") == SIGNATURE)
    except ValueError:
        return False


@contextmanager
def write_video(path: Path, rate: Fraction, lossless: bool) -> Iterator[Callable[[Frame], None]]:
    """Yields a function that appends a frame: grey or RGB as H.264, and RGBA as PNG."""
    av = require("av", "video")
    with atomic_path(path) as temporary, av.open(str(temporary), "w") as container:
        container.metadata["comment"] = SIGNATURE
        convert = _converter()

        def append(frame: Frame) -> None:
            if not container.streams:
                _add_stream(container, frame, rate, lossless)
            stream = container.streams[0]
            picture = av.VideoFrame.from_ndarray(frame.pixels, LAYOUTS[frame.pixels.shape[2:]])
            picture = convert(picture, stream.width, stream.height, stream.pix_fmt)
            picture.pts, picture.time_base = round(frame.seconds / TIME_BASE), TIME_BASE
            container.mux(stream.encode(picture))

        yield append
        container.mux(container.streams[0].encode())


def _add_stream(container: Any, first: Frame, rate: Fraction, lossless: bool) -> None:
    height, width = first.pixels.shape[:2]
    if LAYOUTS[first.pixels.shape[2:]] == "rgba":
        options = {"compression_level": "1", "pred": "up"}
        stream = container.add_stream("png", rate, options, pix_fmt="rgba")
    else:
        options = {"crf": "0" if lossless else "15", "preset": "superfast"}
        # 4:2:0 plays everywhere, but needs even sides.
        layout = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        stream = container.add_stream("libx264", rate, options, pix_fmt=layout)
        stream.codec_context.colorspace = BT601
    stream.width, stream.height, stream.thread_type = width, height, "FRAME"
    stream.codec_context.time_base = TIME_BASE
    stream.codec_context.sample_aspect_ratio = first.aspect
