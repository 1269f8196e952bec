"""The pictures that can be made from a photo and its map."""

from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from ..media.images import opacity

TINT = (255, 0, 80)
TINT_OPACITY = 0.6
NEED_PHOTO = frozenset({"overlay", "cutout"})


def render(kind: str, photo: Any, grey: np.ndarray, white: float = 1.0) -> np.ndarray:
    """`white` is the share of the photo's range at which paper would lie: less than 1 in HDR."""
    if kind == "overlay":
        return _overlay(photo, grey, white)
    if kind == "cutout":
        alpha = opacity(photo)
        # A map's greys are doubt, which as opacity would give halos and see-through subjects.
        matte = np.asarray(Image.fromarray(_mask(grey)).filter(ImageFilter.BoxBlur(1)))
        return _with_opacity(
            Image.fromarray(photo), matte if alpha is None else np.minimum(matte, alpha)
        )
    return _mask(grey) if kind == "mask" else grey


def _mask(grey: np.ndarray) -> np.ndarray:
    return (grey > 127) * np.uint8(255)


def _overlay(photo: np.ndarray, grey: np.ndarray, white: float) -> np.ndarray:
    """The photo, tinted where the map is bright."""
    picture = Image.fromarray(photo).convert("RGB")
    strength = Image.fromarray(grey).point(lambda level: round(level * TINT_OPACITY))
    picture.paste(tuple(round(white * level) for level in TINT), mask=strength)
    alpha = opacity(photo)
    return np.asarray(picture) if alpha is None else _with_opacity(picture, alpha)


def _with_opacity(picture: Image.Image, alpha: np.ndarray) -> np.ndarray:
    """RGBA in which what is fully transparent is erased, not only hidden."""
    pixels = np.array(picture.convert("RGBA"))
    pixels[..., 3] = alpha
    pixels.view(np.uint32)[..., 0] *= alpha > 0  # A whole pixel at a time.
    return pixels
