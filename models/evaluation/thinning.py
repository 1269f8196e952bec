"""Making an edge map's lines one pixel wide: across their grey levels, and after a threshold."""

from itertools import cycle

import numpy as np

from ..extras import require

ndimage = require("scipy.ndimage", "eval")
_tables = require("skimage.morphology._skeletonize", "eval")

# The settings of Dollár and Zitnick's suppression with which edge detectors are published.
SMOOTHING_RADIUS = 1
ORIENTATION_RADIUS = 4
MARGIN = 1.01  # A pixel stays unless its neighbour is this much stronger.
BORDER = 5  # Over this many pixels from the photo's sides, edges fade out.

# A pixel's neighbours as (down, right), from the lowest bit of an index into the tables.
NEIGHBOURS = ((0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1))


def suppress_non_maxima(levels: np.ndarray) -> np.ndarray:
    """An 8-bit map with only the pixels that are the strongest across their edge."""
    strength = _blur(levels.astype(np.float32) / 255, SMOOTHING_RADIUS)
    angle = _angle_across(_blur(strength, ORIENTATION_RADIUS))
    step = np.stack([np.sin(angle), np.cos(angle)])
    places = np.indices(levels.shape, np.float32)
    is_peak = np.ones(levels.shape, bool)
    for beside in (places + step, places - step):
        is_peak &= MARGIN * strength >= ndimage.map_coordinates(
            strength, beside, order=1, mode="nearest"
        )
    fade = np.outer(*map(_fade, levels.shape))
    return np.rint(255 * strength * is_peak * fade).astype(np.uint8)


def _blur(plane: np.ndarray, radius: int) -> np.ndarray:
    triangle = np.bartlett(2 * radius + 3)[1:-1] / (radius + 1)
    return ndimage.correlate1d(ndimage.correlate1d(plane, triangle, 0), triangle, 1)


def _angle_across(plane: np.ndarray) -> np.ndarray:
    """From the second derivatives. It is not the exact direction, but the published one."""

    def slope(values: np.ndarray, axis: int) -> np.ndarray:
        return np.gradient(values, axis=axis) if values.shape[axis] > 1 else 0 * values

    down = slope(plane, 0)
    # Never a sign of 0, which would turn an exactly level edge by a right angle.
    rise = slope(down, 0) * np.copysign(1, -slope(down, 1))
    return np.arctan2(rise, slope(slope(plane, 1), 1) + 1e-5)


def _fade(length: int) -> np.ndarray:
    from_side = np.minimum(np.arange(length), np.arange(length)[::-1])
    return np.minimum(from_side / BORDER, 1)


def thin(marked: np.ndarray) -> np.ndarray:
    """What `skimage.morphology.thin` gives, by its own tables, many times faster.

    That visits every pixel in every pass. This visits the marked ones once with each table, and
    then only those whose neighbours have changed.
    """
    padded = np.ascontiguousarray(np.pad(marked, 1))
    flat = padded.reshape(-1)
    steps = np.array(NEIGHBOURS) @ (padded.shape[1], 1)
    pixels = np.flatnonzero(padded)
    unseen = pixels  # By the table of the next pass, in their present surroundings.
    tables = cycle((_tables.G123_LUT, _tables.G123P_LUT))
    while len(pixels):
        bits = (flat.take(pixels + step).view(np.uint8) << bit for bit, step in enumerate(steps))
        removed = pixels[next(tables).take(sum(bits))]
        flat[removed] = False
        disturbed = (removed[:, None] + steps).ravel()
        pixels = np.concatenate([unseen, disturbed])
        pixels = np.sort(pixels[flat[pixels]])
        pixels = pixels[np.diff(pixels, prepend=-1) > 0]
        unseen = disturbed
    return padded[1:-1, 1:-1]
