"""Reading one ground-truth mask, given how its set is coded."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..memory import naming_memory_faults
from .images import decode, is_deep, opacity

# Compression leaves black and white within these levels.
NEAR_BLACK = 15
NEAR_WHITE = 240
# A mask whose channels differ by this much somewhere marks its objects by colour.
COLOUR_SPREAD = 64
# A colour's value is this plus 0xRRGGBB, which keeps it apart from grey levels and indices.
COLOUR = 1 << 24

Values = tuple[tuple[int, int], ...]  # Ranges that include both of their ends.
GivenValues = int | str | Iterable[int | str] | None


class Coding(NamedTuple):
    """How a set's masks mark the object. By default, they are white on black."""

    objects: Values = ()  # If there are none, a pixel's level is its share of the object.
    ignored: Values = ()
    white: int = 255  # The level of a pixel that is all object.
    cutouts: bool = False  # The object is whatever is opaque, in every mask that has an opacity.


class Mask(NamedTuple):
    levels: np.ndarray  # (H, W) bytes, 255 on the object. Soft edges stay soft.
    ignored: np.ndarray | None  # (H, W) booleans, where the coding has ignored values.


class Stored(NamedTuple):
    """A mask file's content."""

    values: np.ndarray  # What a coding names: grey levels, palette indices or colours.
    levels: np.ndarray  # How bright it is. Every colour is 255, and so is white in 16 bits.
    palette: np.ndarray | None = None  # Each index's colour, where the values are indices.
    is_coloured: bool = False
    is_cutout: bool = False

    def where(self, values: Values) -> np.ndarray:
        found = _within(self.values, values)
        if self.palette is not None:
            found |= _within(self.palette, [v for v in values if v[0] >= COLOUR])[self.values]
        return found


def given_coding(object_values: GivenValues, ignore_values: GivenValues) -> Coding:
    """From the flags, whose items are numbers, ranges such as "1-20" or colours as "#rrggbb"."""
    return Coding(_parse("object_values", object_values), _parse("ignore_values", ignore_values))


def _parse(name: str, given: GivenValues) -> Values:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    ranges = set()
    for text in " ".join(str(item) for item in items if item is not None).replace(",", " ").split():
        numbers = re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7}))?", text)
        if numbers and int(numbers[1]) <= int(numbers[2] or numbers[1]):
            ranges.add((int(numbers[1]), int(numbers[2] or numbers[1])))
        elif re.fullmatch(r"#[0-9a-fA-F]{6}", text):
            value = int(_colour_values(np.array([list(bytes.fromhex(text[1:]))]))[0])
            ranges.add((value, value))
        else:
            raise ValueError(
                f"{name} takes numbers, ranges such as 1-20 and colours such as '#800000', "
                f"not {text!r}"
            )
    return tuple(sorted(ranges))


def value_text(value: int) -> str:
    """As the flags take it."""
    return f"'#{value - COLOUR:06x}'" if value >= COLOUR else str(value)


def values_text(values: Values) -> str:
    return " ".join("-".join(map(value_text, sorted({*ends}))) for ends in values)


def read_mask(path: Path, coding: Coding) -> Mask:
    with naming_memory_faults(path):
        return apply_coding(read_stored(path, coding.cutouts), coding)


def apply_coding(stored: Stored, coding: Coding) -> Mask:
    levels = stored.levels
    if coding.objects:
        levels = stored.where(coding.objects) * np.uint8(255)
    elif coding.white != 255 or levels.dtype != np.uint8:
        levels = np.rint(levels.clip(0, coding.white) * (255 / coding.white)).astype(np.uint8)
    if not coding.ignored:
        return Mask(levels, None)
    ignored = stored.where(coding.ignored)
    return Mask(levels * ~ignored, ignored)


def read_stored(path: Path, cutouts: bool) -> Stored:
    image = decode(path)
    if is_deep(image):
        values = np.asarray(image).astype(np.int32).clip(0)
        fills_16_bits = NEAR_WHITE << 8 <= values.max() < 1 << 16
        # Rounded up, so that a small label beside 65535 does not vanish.
        return Stored(values, (values + 256) // 257 if fills_16_bits else values)
    if image.mode in ("1", "L") and not image.has_transparency_data:
        grey = np.array(image.convert("L"))
        return Stored(grey, grey)

    pixels = np.array(image.convert("RGBA"))
    red, green, blue, alpha = np.moveaxis(pixels, -1, 0)
    grey = np.maximum(np.maximum(red, green), blue)
    palette = _label_palette(image)
    is_transparent = opacity(pixels) is not None
    if palette is None and (
        (cutouts and image.has_transparency_data) or (is_transparent and not is_drawn(pixels))
    ):
        return Stored(alpha, alpha, is_cutout=True)
    levels = np.minimum(grey, alpha)
    if palette is None and (grey - np.minimum(np.minimum(red, green), blue)).max() < COLOUR_SPREAD:
        return Stored(levels, levels)
    values = _colour_values(pixels) if palette is None else np.array(image)
    return Stored(values, (levels >= COLOUR_SPREAD) * np.uint8(255), palette, is_coloured=True)


def is_drawn(pixels: np.ndarray) -> bool:
    """Whether what shows of this RGBA picture is itself white on black, as no cut-out is."""
    shown = pixels[pixels[..., 3] == 255, :3]
    black = np.count_nonzero(shown.max(1) <= NEAR_BLACK)
    white = np.count_nonzero(shown.min(1) >= NEAR_WHITE)
    is_grey = np.ptp(shown, axis=1).max(initial=0) <= NEAR_BLACK
    return bool(is_grey and black + white > 0.7 * len(shown) and black > 0.2 * len(shown) and white)


def _label_palette(image: Image.Image) -> np.ndarray | None:
    """The colours of a palette whose indices are labels, as in PASCAL VOC and DAVIS 2017."""
    if image.mode != "P":
        return None
    swatch = image.crop((0, 0, 256, 1))
    swatch.frombytes(bytes(range(256)))
    colours = np.array(swatch.convert("RGBA"))[0]
    is_grey = np.ptp(colours[:, :3], axis=1) < COLOUR_SPREAD // 2
    used = np.flatnonzero(image.histogram())
    is_white_on_black = is_grey[used].all() and colours[used, :3].max() >= NEAR_WHITE
    starts_empty = not colours[0, :3].any() or not colours[0, 3]
    labels = colours[used[used > 0]]
    # Colours that are dark or partly transparent are those of a cut-out with a palette.
    are_clear = (labels[:, 3] == 255).all() and (labels[:, :3].max(1) >= COLOUR_SPREAD).all()
    if starts_empty and are_clear and not (is_grey.all() or is_white_on_black):
        return _colour_values(colours)
    return None


def _colour_values(pixels: np.ndarray) -> np.ndarray:
    """A grey's value is its level."""
    red, green, blue = (pixels[..., channel].astype(np.int32) for channel in range(3))
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def _within(array: np.ndarray, values: Iterable[tuple[int, int]]) -> np.ndarray:
    found = np.zeros(array.shape, bool)
    for low, high in values:
        found |= (array >= low) & (array <= high)
    return found
