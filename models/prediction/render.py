"""The pictures that can be made from a photo and its map."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

TINT, TINT_OPACITY = (255, 0, 80), 0.6


def mask(photo: Any, grey: np.ndarray) -> np.ndarray:
    """White where the map is over a half, and black elsewhere."""
    return (grey > 127) * np.uint8(255)


def overlay(photo: np.ndarray, grey: np.ndarray) -> np.ndarray:
    """The photo, tinted where the map is bright."""
    picture = Image.fromarray(photo).convert("RGB")
    picture.paste(TINT, mask=Image.fromarray(grey).point(lambda level: round(level * TINT_OPACITY)))
    return np.asarray(picture)


def cutout(photo: np.ndarray, grey: np.ndarray) -> np.ndarray:
    """RGBA with the map as opacity. What is fully transparent is erased, not only hidden."""
    alpha = np.minimum(grey, photo[..., 3]) if photo.shape[2] == 4 else grey
    picture = np.array(Image.fromarray(photo).convert("RGBA"))
    picture[..., 3] = alpha
    picture.view(np.uint32)[..., 0] *= alpha > 0  # A whole pixel at a time.
    return picture


RENDERERS: dict[str, Callable[[Any, np.ndarray], np.ndarray]] = {
    "map": lambda photo, grey: grey,
    "mask": mask,
    "overlay": overlay,
    "cutout": cutout,
}
NEED_PHOTO = frozenset({"overlay", "cutout"})
