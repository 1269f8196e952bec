"""Samples for edges: windows onto photos that keep their own shape, turned and zoomed."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image

from ..media.boundaries import read_boundaries
from ..media.images import header
from ..media.listing import is_matlab
from .batches import Batch, Batches, Sample, Start
from .datasets import Pair, Shot
from .examples import Reader
from .recipes import SIZE_STEP, Recipe

# Of a larger photo only this much is validated on, which bounds the memory.
MAX_PLAIN_SIDE = 1280
GROUND = (124, 116, 104)  # Beyond a photo's border: the mean colour, which normalises to zero.


class Windows(Batches):
    """`read` gives outlined photos. A pass takes as many windows of each as would cover it."""

    def __init__(
        self, shots: list[Shot], read: Reader, recipe: Recipe, rank: int = 0, ranks: int = 1
    ) -> None:
        self.pairs = [pair for shot in shots for pair in shot]
        starts = [
            Start((pair,), 0)
            for pair in self.pairs
            for _ in range(max(_area(pair) // recipe.size**2, 1))
        ]
        super().__init__(starts, read, recipe, rank, ranks)

    def random_sample(self, start: Start, size: int, generator: np.random.Generator) -> Sample:
        recipe = self.recipe
        outlined = self.read(start.shot[0])
        angle = math.radians(generator.uniform(-recipe.turn, recipe.turn))
        pitch = recipe.size / size * (1 + recipe.zoom) ** generator.uniform(-1, 1)
        mirror = -1 if generator.random() < 0.5 and recipe.flip else 1
        # From the window's pixels to the photo's, as x and y.
        axes = pitch * np.array(
            [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
        )
        axes[:, 0] *= mirror
        middle = np.array(outlined.shape[1::-1]) / 2
        reach = np.abs(axes).sum(1) * size / 2
        centre = middle + np.maximum(middle - reach, 0) * generator.uniform(-1, 1, 2)
        # Whole pixels, so that a window that is neither turned nor zoomed stays sharp.
        corner = np.round(centre - axes.sum(1) * size / 2)
        return self._sample(*_warp(outlined, axes, corner, size))

    def plain(self, size: int) -> Iterator[Batch]:
        """Each photo alone, at its own size."""
        for pair in self.pairs:
            outlined = self.read(pair)
            inside = _plain_part(np.ones(outlined.shape[:2], bool))
            outlined = _plain_part(outlined)
            yield Batch.of([self._sample(outlined[..., :3], outlined[..., 3], inside)])

    def boundaries(self, pair: Pair) -> np.ndarray:
        """Each person's, (people, H, W), in the photo as `plain` gives it.

        A picture does not keep people apart, so its edges stand for one person's.
        """
        if is_matlab(pair.mask):
            return np.stack([_plain_part(drawing) for drawing in read_boundaries(pair.mask)])
        from ..evaluation.thinning import thin  # It needs the extra.

        return thin(_is_edge(_plain_part(self.read(pair)[..., 3]), Recipe.agreement))[None]

    def _sample(self, colours: np.ndarray, agreement: np.ndarray, inside: np.ndarray) -> Sample:
        labels = agreement
        counts = inside
        if self.recipe.agreement:
            is_edge = _is_edge(agreement, self.recipe.agreement)
            labels = is_edge * np.uint8(255)
            counts = inside & (is_edge | (agreement == 0))
        return Sample(torch.from_numpy(np.dstack([colours, labels, counts * np.uint8(255)]))[None])


def _is_edge(agreement: np.ndarray, least_share: float) -> np.ndarray:
    return agreement >= max(round(255 * least_share), 1)


def _plain_part(plane: np.ndarray) -> np.ndarray:
    """Cut or padded to a size that the networks take."""
    part = plane[:MAX_PLAIN_SIDE, :MAX_PLAIN_SIDE]
    lack = [(0, max(SIZE_STEP - side, 0)) for side in part.shape[:2]]
    return np.pad(part, lack + [(0, 0)] * (part.ndim - 2))


def _area(pair: Pair) -> int:
    photo = header(pair.image)
    return photo.width * photo.height if photo else 0


def _warp(
    outlined: np.ndarray, axes: np.ndarray, corner: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The window's colours, its agreement, and which of its pixels lie in the photo."""
    # Only the part under the window is copied, with a rim for the interpolation.
    low = np.maximum(corner + np.minimum(axes, 0).sum(1) * size - 3, 0).astype(int)
    high = (corner + np.maximum(axes, 0).sum(1) * size + 4).astype(int)
    part = outlined[low[1] : high[1], low[0] : high[0]]
    coefficients = np.column_stack([axes, corner - low]).ravel().tolist()

    def warped(plane: np.ndarray, how: Image.Resampling, fill: tuple[int, ...]) -> np.ndarray:
        picture = Image.fromarray(plane).transform(
            (size, size), Image.Transform.AFFINE, coefficients, how, fillcolor=fill
        )
        return np.asarray(picture)

    colours = warped(part[..., :3], Image.Resampling.BICUBIC, GROUND)
    # Blending would fade lines that are one pixel wide, and sampling sparsely would break them.
    if abs(np.linalg.det(axes)) > 1:
        agreement = _carried(part[..., 3], axes, corner - low, size)
    else:
        agreement = warped(part[..., 3], Image.Resampling.NEAREST, (0,))
    inside = warped(np.ones(part.shape[:2], np.uint8), Image.Resampling.NEAREST, (0,))
    return colours, agreement, inside > 0


def _carried(agreement: np.ndarray, axes: np.ndarray, corner: np.ndarray, size: int) -> np.ndarray:
    """Each marked pixel put in its place in the window."""
    marked = np.argwhere(agreement)
    places = np.floor((marked[:, ::-1] + 0.5 - corner) @ np.linalg.inv(axes).T).astype(int)
    shown = ((places >= 0) & (places < size)).all(1)
    window = np.zeros((size, size), np.uint8)
    np.maximum.at(window, tuple(places[shown].T[::-1]), agreement[tuple(marked[shown].T)])
    return window
