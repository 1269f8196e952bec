"""Samples for salient objects: clips of one frame or more, cropped from squashed squares."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..media.images import as_batch, resize
from .batches import Batch, Batches, Sample, Start
from .datasets import Pair, Shot
from .examples import Reader
from .recipes import SIZE_STEP, Recipe


class Crop(NamedTuple):
    """A frame, and the pixels that are cut from each edge of its square."""

    pair: Pair
    cuts: tuple[int, ...] = (0, 0, 0, 0)  # top, bottom, left, right
    flip: bool = False


class Clips(Batches):
    """`read` gives squares, and `teacher` the features of the same squares."""

    def __init__(
        self,
        shots: list[Shot],
        read: Reader,
        recipe: Recipe,
        clip_length: int = 1,
        teacher: Reader | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self.clip_length = clip_length
        self.teacher = teacher
        starts = [Start(shot, at) for shot in shots for at in range(0, len(shot), clip_length)]
        super().__init__(starts, read, recipe, rank, ranks)

    def one_pass(self, starts: list[Start]) -> list[Start]:
        stills = [index for index, start in enumerate(starts) if len(start.shot) == 1]
        most = math.ceil(self.recipe.stills_per_clip * (len(starts) - len(stills)))
        if self.clip_length == 1 or not most:
            return starts
        surplus = set(stills[most:])
        return [start for index, start in enumerate(starts) if index not in surplus]

    def random_sample(self, start: Start, size: int, generator: np.random.Generator) -> Sample:
        recipe = self.recipe
        shot, frame = start
        gaps = self.clip_length - 1
        spacings = [step for step in recipe.frame_steps if gaps * step < len(shot)] or [1]
        frame += int(generator.integers(self.clip_length))
        pairs = self._clip(shot, frame, spacings[generator.integers(len(spacings))])
        deepest = recipe.crop * recipe.stored_size
        first = generator.uniform(0, deepest, 4)
        flip = generator.random() < 0.5 and recipe.flip
        pans = recipe.pan and gaps and len(shot) == 1
        last = generator.uniform(0, deepest, 4) if pans else first
        path = np.linspace(first, last, len(pairs)).astype(int).tolist()
        crops = [Crop(pair, tuple(cuts), flip) for pair, cuts in zip(pairs, path, strict=True)]
        return Sample(self._pixels(crops, size), self._features(crops, size))

    def plain(self, size: int) -> Iterator[Batch]:
        starts = self.one_pass(self.starts)
        for first in range(0, len(starts), len(self.slots)):
            clips = [self._clip(*start, 1) for start in starts[first : first + len(self.slots)]]
            yield Batch.of([Sample(self._pixels(list(map(Crop, clip)), size)) for clip in clips])

    def _clip(self, shot: Shot, frame: int, spacing: int) -> list[Pair]:
        """A clip that would overrun starts earlier, and repeats the first frame if it must."""
        frame = min(frame, len(shot) - 1 - (self.clip_length - 1) * spacing)
        return [shot[max(frame + index * spacing, 0)] for index in range(self.clip_length)]

    def _pixels(self, crops: list[Crop], size: int) -> Tensor:
        squares = {pair: self.read(pair) for pair in {crop.pair for crop in crops}}
        frames = {crop: _cut(squares[crop.pair], crop, size) for crop in set(crops)}
        return torch.stack([frames[crop] for crop in crops])

    def _features(self, crops: list[Crop], size: int) -> Tensor | None:
        """The teacher's features of the same crops, at the networks' coarsest stride."""
        if self.teacher is None:
            return None
        whole = torch.from_numpy(np.stack([self.teacher(crop.pair) for crop in crops])).float()
        cuts = torch.tensor([crop.cuts for crop in crops]) / self.recipe.stored_size
        top, bottom, left, right = cuts.T
        placing = torch.zeros(len(crops), 2, 3)
        placing[:, 0, 0] = (1 - left - right) * (-1 if crops[0].flip else 1)
        placing[:, 0, 2] = left - right
        placing[:, 1, 1] = 1 - top - bottom
        placing[:, 1, 2] = top - bottom
        side = size // SIZE_STEP
        grid = F.affine_grid(placing, [len(crops), 1, side, side], align_corners=False)
        return F.grid_sample(whole, grid, padding_mode="border", align_corners=False)


def _cut(square: np.ndarray, crop: Crop, size: int) -> Tensor:
    top, bottom, left, right = crop.cuts
    side = len(square)
    # One item a pixel makes cropping and mirroring a plain copy.
    item = np.uint32 if square.shape[2] == 4 else f"V{square.shape[2]}"
    words = square.view(item)[top : side - bottom, left : side - right]
    window = (words[:, ::-1] if crop.flip else words).copy().view(np.uint8)
    return resize(as_batch(window), size, size)[0].permute(1, 2, 0)
