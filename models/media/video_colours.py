"""What a video's numbers mean as colours, and converting between them through FFmpeg."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..extras import require

# Code points of ITU-T H.273.
RGB = 0
BT709 = 1
UNSPECIFIED = 2
BT601 = 6
BT2020 = 9
# The two transfer functions of high dynamic range, PQ and HLG, with the level of white paper.
HDR_WHITES = {16: 0.58, 18: 0.75}


class VideoColours(NamedTuple):
    """A video's tags. Players show an output like its input if it has the same."""

    matrix: int = BT601
    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED

    @classmethod
    def of(cls, frame: Any) -> "VideoColours":
        is_rgb = frame.format.is_rgb or frame.format.has_palette or frame.colorspace == RGB
        return cls(BT709 if is_rgb else frame.colorspace, frame.color_primaries, frame.color_trc)

    def tag(self, target: Any) -> None:
        """Marks a frame or an encoder."""
        target.colorspace = self.matrix
        target.color_primaries = self.primaries
        target.color_trc = self.transfer

    @property
    def is_hdr(self) -> bool:
        return self.transfer in HDR_WHITES

    @property
    def white(self) -> float:
        return HDR_WHITES.get(self.transfer, 1.0)


def converter() -> Callable[..., Any]:
    """Converts one stream's frames. Sharing a frame among threads costs more than it saves."""
    return partial(require("av", "video").video.reformatter.VideoReformatter().reformat, threads=1)


class StandardRange:
    """Turns HDR pixels into those of an ordinary photo, which is all that the networks know."""

    def __init__(self) -> None:
        self._convert = converter()
        self._lock = threading.Lock()  # Threads share it, as its table takes seconds to build.

    def __call__(self, pixels: np.ndarray, colours: VideoColours) -> np.ndarray:
        frame = require("av", "video").VideoFrame.from_ndarray(
            np.ascontiguousarray(pixels), "rgb24"
        )
        primaries = BT2020 if colours.primaries == UNSPECIFIED else colours.primaries
        VideoColours(RGB, primaries, colours.transfer).tag(frame)
        with self._lock:
            frame = self._convert(frame, dst_color_trc=BT709, dst_color_primaries=BT709)
        return np.array(frame.to_ndarray())
