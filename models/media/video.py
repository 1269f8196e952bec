"""Reading video a frame at a time, through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..extras import require
from .limits import MAX_PIXELS, too_large
from .outputs import SIGNATURE
from .video_colours import VideoColours, converter

# Playlists are left out: they would have FFmpeg open the files and addresses that they name.
READ_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts", "protocol_whitelist": "file"}
USUAL_RATE = Fraction(25)
LENGTH_SLACK_SECONDS = 1
TIME_BASE = Fraction(1, 90_000)
# FFmpeg's own decoders for these formats leave out the transparency that WebM keeps beside them.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class Frame(NamedTuple):
    pixels: np.ndarray  # Upright RGB, or RGBA if the video has transparency.
    seconds: Fraction
    aspect: Fraction  # A pixel's width over its height.
    colours: VideoColours


class Orientation(NamedTuple):
    """One of the eight ways to show a stored frame: a transposition, then the signs of x and y."""

    transposes: bool = False
    x: int = 1
    y: int = 1

    @classmethod
    def of(cls, frame: Any) -> "Orientation":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        # A stored pixel (x, y) is shown at (a x + c y, b x + d y).
        (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
        transposes = abs(b) > abs(a)
        return cls(transposes, *(-1 if v < 0 else 1 for v in ((c, b) if transposes else (a, d))))

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.transposes else pixels
        return np.ascontiguousarray(pixels[:: self.y, :: self.x])


class Video:
    """An open video file."""

    def __init__(self, path: Path, container: Any) -> None:
        if not container.streams.video:
            raise ValueError(f"{path}: it has no video track")
        self._path = path
        self._container = container
        self._stream = container.streams.video[0]
        if self._stream.codec_context is None:
            raise ValueError(f"{path}: there is no decoder for its video track")
        if self._stream.width * self._stream.height > MAX_PIXELS:
            raise too_large(path)
        self.frame_bytes: int = max(4 * self._stream.width * self._stream.height, 1)
        self.rate: Fraction = self._stream.average_rate or self._stream.guessed_rate or USUAL_RATE
        # A container may record no count, and then its length gives an estimate.
        self.frames: int = self._stream.frames or round((container.duration or 0) / 1e6 * self.rate)

    def __iter__(self) -> Iterator[Frame]:
        aspect = self._stream.sample_aspect_ratio or Fraction(1)
        first = Fraction(0)
        seconds = None
        convert = converter()
        for frame in self._decode():
            stamp = None if frame.pts is None else frame.pts * self._stream.time_base
            if seconds is None:
                first = stamp or first
                seconds = Fraction(0)
                # Only once: a frame whose side data was read waits for the garbage collector.
                orientation = Orientation.of(frame)
                aspect = 1 / aspect if orientation.transposes else aspect
            elif stamp is not None and stamp - first >= seconds + 2 * TIME_BASE:
                seconds = stamp - first
            else:  # An encoder needs times that rise.
                seconds += 1 / self.rate
            has_alpha = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
            pixels = convert(frame, format="rgba" if has_alpha else "rgb24").to_ndarray()
            yield Frame(orientation.upright(pixels), seconds, aspect, VideoColours.of(frame))
        if seconds is None:
            raise ValueError(f"{self._path}: the video has no frames")

    def _decoder(self) -> Any:
        tags = {key.lower(): value for key, value in self._stream.metadata.items()}
        name = ALPHA_DECODERS.get(self._stream.codec_context.name)
        if name and tags.get("alpha_mode") == "1":
            return require("av", "video").CodecContext.create(name, "r")
        return self._stream

    def _decode(self) -> Iterator[Any]:
        end = Fraction(0)
        with _naming_faults(self._path):
            decoder = self._decoder()
            for packet in self._container.demux():
                if packet.pts is not None:
                    end = max(end, (packet.pts + (packet.duration or 0)) * packet.time_base)
                if packet.stream is self._stream:
                    if packet.is_corrupt:
                        raise ValueError(f"{self._path}: damaged video (it is cut short)")
                    yield from decoder.decode(packet)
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


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    av = require("av", "video")
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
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
