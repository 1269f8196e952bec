"""Predicted maps as 8-bit grey levels, whichever program saved them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..threads import attempt
from .images import decode, header, is_deep, opacity
from .masks import is_drawn


def find_white(paths: Iterable[Path]) -> int:
    """The level that stands for 1 in a set's 16-bit maps, which may use only some of the bits."""
    peak = 0
    for path in paths:
        if peak < 2**15 and (image := header(path)) and is_deep(image):
            found = attempt(lambda deep: int(np.asarray(decode(deep)).max()), path)
            peak = max(peak, 0 if isinstance(found, Exception) else found)
    return 1 if peak <= 1 else 2 ** min(max(peak.bit_length(), 8), 16) - 1


def read_map(path: Path, white: int) -> np.ndarray:
    """(H, W) grey levels. Of a cut-out, they are its opacity."""
    image = decode(path)
    if is_deep(image):
        return np.rint(np.asarray(image).clip(0, white) * (255 / white)).astype(np.uint8)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        pixels = np.array(image)
        if (alpha := opacity(pixels)) is not None:
            return np.minimum(pixels[..., 1], alpha) if is_drawn(pixels) else alpha
    return np.array(image.convert("L"))
