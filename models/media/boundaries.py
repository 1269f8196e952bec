"""The edges that people marked in a photo, from BSDS's MATLAB files or from a picture of them."""

from pathlib import Path

import numpy as np

from ..extras import require
from ..memory import is_out_of_memory, naming_memory_faults
from .images import decode, is_deep, opacity
from .listing import is_matlab
from .masks import COLOUR_SPREAD, NEAR_BLACK


def read_boundaries(path: Path) -> np.ndarray:
    """(people, H, W) booleans from a `.mat` file in the form of BSDS500's."""
    loadmat = require("scipy.io", "eval").loadmat
    with open(path, "rb") as file, naming_memory_faults(path):
        try:
            content = loadmat(file, variable_names=["groundTruth"], simplify_cells=True)
        except NotImplementedError:
            raise ValueError(f"{path}: MATLAB's v7.3 format is not read; save with -v7") from None
        except Exception as error:  # SciPy's reader raises many kinds.
            if is_out_of_memory(error):
                raise
            raise ValueError(f"{path}: damaged, or not a MATLAB file ({error})") from error
    people = content.get("groundTruth")
    drawings = [
        np.asarray(person.get("Boundaries") if isinstance(person, dict) else None)
        for person in (people if isinstance(people, list) else [people])
    ]
    if not drawings or any(d.ndim != 2 or d.dtype.kind not in "buif" for d in drawings):
        raise ValueError(f"{path}: holds no groundTruth{{i}}.Boundaries, as BSDS500's files do")
    if len({drawing.shape for drawing in drawings}) > 1:
        raise ValueError(f"{path}: its people's boundaries differ in size")
    return np.stack(drawings) > 0


def read_agreement(path: Path) -> np.ndarray:
    """(H, W) bytes: the share of people who marked each pixel, where 255 is all of them."""
    with naming_memory_faults(path):
        share = read_boundaries(path).mean(0) if is_matlab(path) else _drawn_share(path)
        return np.rint(share * 255).astype(np.uint8)


def _drawn_share(path: Path) -> np.ndarray:
    """Edges are thin, so what most pixels hold is the ground: black, white, a colour or nothing."""
    levels = _read_levels(path)
    peak = int(levels.max())
    if 1 < peak <= NEAR_BLACK:
        raise ValueError(
            f"{path}: its values end at {peak}, so they may be classes or counts of people; "
            "save edges as 0 and 1, or as shares of 255"
        )
    white = 1 if peak <= 1 else 255 if peak <= 255 else 65535
    ground = np.quantile(levels, 0.5, axis=(0, 1), method="lower")
    contrast = np.abs(levels - ground).max(2)
    if np.ptp(levels, axis=2).max() >= COLOUR_SPREAD:
        return contrast >= COLOUR_SPREAD
    return contrast / max(ground.max(), white - ground.min())


def _read_levels(path: Path) -> np.ndarray:
    """(H, W, channels) signed integers. Of lines on a transparent ground, their opacity."""
    image = decode(path)
    if is_deep(image):
        return np.asarray(image).astype(np.int32).clip(0, 65535)[..., None]
    if image.mode in ("1", "L") and not image.has_transparency_data:
        return np.asarray(image.convert("L"), np.int16)[..., None]
    pixels = np.asarray(image.convert("RGBA"), np.int16)
    alpha = opacity(pixels)
    return pixels[..., 3:] if alpha is not None and not np.median(alpha) else pixels[..., :3]
