"""A photo and its labels as one array of bytes."""

from collections.abc import Callable

import numpy as np

from ..media.boundaries import read_agreement
from ..media.images import as_batch, decoded_bytes, flatten, read_image, resize, size_text
from ..media.masks import Mask, read_mask
from ..memory import naming_memory_faults
from ..threads import each_image
from .datasets import Pair

Reader = Callable[[Pair], np.ndarray]


def read_pair(pair: Pair) -> tuple[np.ndarray, Mask]:
    image = read_image(pair.image)
    mask = read_mask(pair.mask, pair.coding)
    height, width = image.shape[:2]
    mask_height, mask_width = mask.levels.shape
    # A mask may be stored at another scale, but not turned or cropped.
    if abs(height * mask_width - width * mask_height) > 0.05 * height * mask_width:
        raise _misfit(pair, image, mask.levels)
    return image, mask


def read_square(side: int, pair: Pair) -> np.ndarray:
    """(side, side, 4): red, green, blue and the mask.

    If the masks have ignored values, a fifth byte is the share of the pixel that counts.
    """
    image, mask = read_pair(pair)
    with naming_memory_faults(pair.image):
        planes = [flatten(image), mask.levels]
        if mask.ignored is not None:
            planes.append(~mask.ignored * np.uint8(255))
        squares = [resize(as_batch(plane), side, side) for plane in planes]
        return np.dstack([square[0].permute(1, 2, 0).numpy() for square in squares])


def read_outlined(pair: Pair) -> np.ndarray:
    """(H, W, 4): red, green, blue and the share of the people who marked an edge there."""
    image = read_image(pair.image)
    agreement = read_agreement(pair.mask)
    if agreement.shape != image.shape[:2]:  # Lines one pixel wide do not survive resizing.
        raise _misfit(pair, image, agreement)
    with naming_memory_faults(pair.image):
        return np.dstack([flatten(image), agreement])


def _misfit(pair: Pair, image: np.ndarray, labels: np.ndarray) -> ValueError:
    return ValueError(f"{pair.mask} is {size_text(labels)}, but its photo is {size_text(image)}")


def find_damaged(
    read: Callable[[Pair], object], pairs: list[Pair], progress: bool
) -> dict[int, str]:
    """What is wrong with each pair that cannot be read, by its index."""
    faults = {}
    for index, (_, result) in enumerate(each_image("checking", read, pairs, progress, weigh)):
        if isinstance(result, MemoryError):  # The file is sound, and must not be left out.
            raise result
        if isinstance(result, Exception):
            faults[index] = str(result)
    return faults


def weigh(pair: Pair) -> int:
    return decoded_bytes(pair.image)
