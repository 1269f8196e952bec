"""Batches as a pure function of the seed and the step, which is what makes resuming exact."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..media.images import as_batch, resize
from .datasets import Pair, Shot
from .recipes import SIZE_STEP, Recipe
from .squares import Squares

LUMA = np.array([0.299, 0.587, 0.114])
# Independent streams of random numbers.
ORDER = 0
AUGMENTATION = 1


class Tensors(NamedTuple):
    """A batch's frames, with values from 0 to 1."""

    images: Tensor  # (N * T, 3, H, W)
    masks: Tensor  # (N * T, 1, H, W)
    counts: Tensor | None  # Like the masks: false where a pixel is ignored.


class Batch(NamedTuple):
    """Bytes (N, T, H, W, C) as `Squares` gives them, and an affine map (N, 3, 4) of the colours."""

    pixels: Tensor
    colours: Tensor

    def unpack(self, device: torch.device) -> Tensors:
        pixels = self.pixels.to(device, non_blocking=True)
        count, frames, height, width, channels = pixels.shape
        planes = pixels.view(count * frames, -1, channels).transpose(1, 2)
        planes = planes.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
        colours = self.colours.to(device).repeat_interleave(frames, 0)
        images = torch.baddbmm(colours[..., 3:], colours[..., :3], planes[:, :3]).clamp_(0, 1)
        images = images.unflatten(2, (height, width))
        labels = planes[:, 3:].unflatten(2, (height, width))
        if channels == 4:
            return Tensors(images, labels, None)
        # Resizing has blended the ignored pixels into their neighbours as background.
        masks, shares = labels.split(1, 1)
        counts = shares > 0.5
        return Tensors(images, torch.where(counts, masks / shares, 0).clamp_(max=1), counts)


class Batches(Dataset[Batch]):
    """Item `step` is this rank's part of that step's batch of clips, one frame long or more."""

    def __init__(
        self,
        shots: list[Shot],
        squares: Squares,
        recipe: Recipe,
        clip_length: int,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        if recipe.batch_size % ranks:
            raise ValueError(f"batch_size {recipe.batch_size} does not divide among {ranks} ranks")
        self.squares = squares
        self.recipe = recipe
        self.clip_length = clip_length
        self.slots = range(rank, recipe.batch_size, ranks)
        self.starts = [(shot, at) for shot in shots for at in range(0, len(shot), clip_length)]
        self.pass_steps = math.ceil(len(self.starts) / recipe.batch_size)
        self.epoch_steps = self.pass_steps * len(recipe.scales)
        self._order = (-1, np.arange(0))

    def __len__(self) -> int:
        return self.epoch_steps * self.recipe.epochs

    def __getitem__(self, step: int) -> Batch:
        scale = self.recipe.scales[step // self.pass_steps % len(self.recipe.scales)]
        size = max(round(scale * self.recipe.size_at(step, len(self))), SIZE_STEP)
        return self.augmented(step, size)

    def augmented(self, step: int, size: int) -> Batch:
        recipe = self.recipe
        sweep, position = divmod(step, self.pass_steps)
        if self._order[0] != sweep:
            generator = np.random.default_rng([recipe.seed, ORDER, sweep])
            self._order = (sweep, generator.permutation(len(self.starts)))
        clips = []
        colours = []
        for slot in self.slots:
            generator = np.random.default_rng([recipe.seed, AUGMENTATION, step, slot])
            # A pass's last batch is filled from its first.
            index = self._order[1][(position * recipe.batch_size + slot) % len(self.starts)]
            shot, start = self.starts[index]
            pairs = self._random_clip(shot, start, generator)
            cuts = generator.uniform(0, recipe.crop * self.squares.side, 4).astype(int)
            flip = generator.random() < 0.5 and recipe.flip
            clips.append(self._load(pairs, size, tuple(cuts), flip))
            colours.append(_random_colours(recipe.jitter, generator))
        return Batch(torch.stack(clips), torch.from_numpy(np.stack(colours)).float())

    def plain(self, size: int) -> Iterator[Batch]:
        """Every clip once, in order and unchanged."""
        for first in range(0, len(self.starts), len(self.slots)):
            starts = self.starts[first : first + len(self.slots)]
            clips = [self._load(self._clip(shot, start, 1), size) for shot, start in starts]
            yield Batch(torch.stack(clips), torch.eye(3, 4).repeat(len(clips), 1, 1))

    def _random_clip(self, shot: Shot, start: int, generator: np.random.Generator) -> list[Pair]:
        gaps = self.clip_length - 1
        spacings = [step for step in self.recipe.frame_steps if gaps * step < len(shot)] or [1]
        start += int(generator.integers(self.clip_length))
        return self._clip(shot, start, spacings[generator.integers(len(spacings))])

    def _clip(self, shot: Shot, start: int, spacing: int) -> list[Pair]:
        """A clip that would overrun starts earlier, and repeats the first frame if it must."""
        start = min(start, len(shot) - 1 - (self.clip_length - 1) * spacing)
        return [shot[max(start + frame * spacing, 0)] for frame in range(self.clip_length)]

    def _load(
        self, pairs: list[Pair], size: int, cuts: tuple[int, ...] = (0, 0, 0, 0), flip: bool = False
    ) -> Tensor:
        top, bottom, left, right = cuts
        side = self.squares.side
        frames = {}
        for pair in set(pairs):
            square = self.squares[pair]
            # One item a pixel makes cropping and mirroring a plain copy.
            item = np.uint32 if square.shape[2] == 4 else f"V{square.shape[2]}"
            words = square.view(item)[top : side - bottom, left : side - right]
            window = (words[:, ::-1] if flip else words).copy().view(np.uint8)
            frames[pair] = resize(as_batch(window), size, size)[0].permute(1, 2, 0)
        return torch.stack([frames[pair] for pair in pairs])


def _random_colours(strength: float, generator: np.random.Generator) -> np.ndarray:
    """Saturation, contrast, brightness and white balance as one affine map."""
    saturation, contrast, brightness = 1 + generator.uniform(-strength, strength, 3)
    gains = brightness * (1 + generator.uniform(-strength, strength, (3, 1)) / 4)
    matrix = contrast * (saturation * np.eye(3) + (1 - saturation) * LUMA)
    return gains * np.hstack([matrix, np.full((3, 1), (1 - contrast) / 2)])
