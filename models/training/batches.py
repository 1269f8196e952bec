"""Batches as a pure function of the seed and the step, which is what makes resuming exact."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .datasets import Shot
from .examples import Reader
from .recipes import SIZE_STEP, Recipe

LUMA = np.array([0.299, 0.587, 0.114])
# Independent streams of random numbers.
ORDER = 0
AUGMENTATION = 1


class Tensors(NamedTuple):
    """A batch's frames, with values from 0 to 1."""

    images: Tensor  # (N * T, 3, H, W)
    masks: Tensor  # (N * T, 1, H, W)
    counts: Tensor | None  # Like the masks: false where a pixel is ignored.


class Sample(NamedTuple):
    """One clip. Its bytes are red, green, blue, the mask and perhaps the share that counts."""

    pixels: Tensor  # (T, H, W, 4 or 5)
    features: Tensor | None = None  # The teacher's, (T, C, h, w).


class Batch(NamedTuple):
    """`Sample`s stacked, with an affine map (N, 3, 4) of the colours."""

    pixels: Tensor
    colours: Tensor
    features: Tensor | None = None

    @staticmethod
    def of(samples: list[Sample], colours: Tensor | None = None) -> "Batch":
        features = [sample.features for sample in samples if sample.features is not None]
        return Batch(
            torch.stack([sample.pixels for sample in samples]),
            torch.eye(3, 4).repeat(len(samples), 1, 1) if colours is None else colours,
            torch.cat(features) if features else None,
        )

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


class Start(NamedTuple):
    """One of the samples of a pass over the data."""

    shot: Shot
    frame: int


class Batches(Dataset[Batch]):
    """Item `step` is this rank's part of that step's batch. A subclass cuts out the samples."""

    clip_length = 1

    def __init__(
        self, starts: list[Start], read: Reader, recipe: Recipe, rank: int, ranks: int
    ) -> None:
        if recipe.batch_size % ranks:
            raise ValueError(f"batch_size {recipe.batch_size} does not divide among {ranks} ranks")
        self.starts = starts
        self.read = read
        self.recipe = recipe
        self.slots = range(rank, recipe.batch_size, ranks)
        self.pass_steps = math.ceil(len(self.one_pass(starts)) / recipe.batch_size)
        self.epoch_steps = self.pass_steps * len(recipe.scales)
        self._order: tuple[int, list[Start]] = (-1, [])

    def one_pass(self, starts: list[Start]) -> list[Start]:
        """Those of `starts` that a pass in that order takes."""
        return starts

    def random_sample(self, start: Start, size: int, generator: np.random.Generator) -> Sample:
        raise NotImplementedError

    def plain(self, size: int) -> Iterator[Batch]:
        """The data once, in order and unchanged."""
        raise NotImplementedError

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
            shuffled = [self.starts[index] for index in generator.permutation(len(self.starts))]
            self._order = (sweep, self.one_pass(shuffled))
        order = self._order[1]
        samples = []
        colours = []
        for slot in self.slots:
            generator = np.random.default_rng([recipe.seed, AUGMENTATION, step, slot])
            # A pass's last batch is filled from its first.
            start = order[(position * recipe.batch_size + slot) % len(order)]
            samples.append(self.random_sample(start, size, generator))
            colours.append(_random_colours(recipe.jitter, generator))
        return Batch.of(samples, torch.from_numpy(np.stack(colours)).float())


def _random_colours(strength: float, generator: np.random.Generator) -> np.ndarray:
    """Saturation, contrast, brightness and white balance as one affine map."""
    saturation, contrast, brightness = 1 + generator.uniform(-strength, strength, 3)
    gains = brightness * (1 + generator.uniform(-strength, strength, (3, 1)) / 4)
    matrix = contrast * (saturation * np.eye(3) + (1 - saturation) * LUMA)
    return gains * np.hstack([matrix, np.full((3, 1), (1 - contrast) / 2)])
