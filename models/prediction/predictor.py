"""A network made ready for inference: pixels in, 8-bit maps of the same size out."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, product
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import pdconv

from ..media.images import as_batch, resize
from ..networks.network import MAX_SIZE, Network
from ..runtime import choose_device, frame_logits

Tag = TypeVar("Tag")
# On a CPU, a pass of this many pixels hides its fixed cost, and a larger one only takes memory.
CPU_BATCH_PIXELS = 4 * 320**2
# A network that runs at the photo's own size sees a large one in tiles of this side. The margin
# covers PiDiNet's field of view, and both are multiples of its stride, so the seams do not show.
TILE, MARGIN = 1280, 192


class Predictor:
    """Folds `network` once, and maps (H, W, 3) RGB bytes to (H, W) bytes.

    Args:
        size: The side of the network's square input, in place of the one it was trained at.
        controlnet: For PiDiNet, feed BGR from 0 to 1 as ControlNet's soft-edge annotator does.
        batch_size: Images in each pass of an image network with a square input.
    """

    def __init__(
        self,
        network: Network,
        device: str | torch.device | None = None,
        *,
        size: int | None = None,
        controlnet: bool = False,
        batch_size: int | None = None,
    ) -> None:
        self.device = choose_device(device)
        self.preprocessing = network.preprocessing
        self._min_size = network.min_size
        if size is not None:
            if not network.min_size <= size <= MAX_SIZE:
                raise ValueError(f"size must be from {network.min_size} to {MAX_SIZE}, not {size}")
            self.preprocessing = replace(self.preprocessing, size=size)
        if controlnet:
            if not network.name.startswith("pidinet"):
                raise ValueError(f"ControlNet's preprocessing is for PiDiNet, not {network.name}")
            self.preprocessing = replace(
                self.preprocessing, mean=(0, 0, 0), std=(1, 1, 1), bgr=True
            )
        if self.preprocessing.clip_length and not self.preprocessing.size:
            raise ValueError("a video network needs a size")
        if bool(self.preprocessing.clip_length) != network.takes_clips:
            raise ValueError(
                f"{network.name} cannot have a clip_length of {self.preprocessing.clip_length}"
            )
        if batch_size is None:
            fitting = round(CPU_BATCH_PIXELS / (self.preprocessing.size or TILE) ** 2)
            batch_size = min(max(fitting, 1), 8) if self.device.type == "cpu" else 16
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self.batch_size = self.preprocessing.clip_length or (
            batch_size if self.preprocessing.size else 1
        )
        network = copy.deepcopy(network).to(self.device, torch.float32).eval()
        self._network = pdconv.fold(network, fused=True)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return next(self.stream([(None, image)]))[1]

    def stream(self, frames: Iterable[tuple[Tag, np.ndarray]]) -> Iterator[tuple[Tag, np.ndarray]]:
        """Each frame's map, in order, with the tag that came with it.

        A video network takes the frames as one video, in clips that do not overlap. It fills a
        short last clip on the left with the frames before, or with copies of the first frame.
        """
        reduced = ((tag, image.shape[:2], self._reduce(image)) for tag, image in frames)
        inputs: list[Tensor] = []
        while batch := list(islice(reduced, self.batch_size)):
            earlier, inputs = inputs, [pixels for _, _, pixels in batch]
            if length := self.preprocessing.clip_length:
                inputs = ((earlier or inputs[:1] * length) + inputs)[-length:]
            if self.preprocessing.size:
                maps = self._levels(torch.cat(inputs))[-len(batch) :]
                for (tag, shape, _), values in zip(batch, maps.split(1), strict=True):
                    yield tag, _as_bytes(resize(values, *shape))
            else:
                yield batch[0][0], self._map_in_tiles(inputs[0])

    def _reduce(self, image: np.ndarray) -> Tensor:
        if image.dtype != np.uint8 or image.shape[2:] not in ((3,), (4,)) or not image.size:
            raise ValueError(f"image must be (H, W, 3) uint8, not {image.shape} {image.dtype}")
        pixels, size = as_batch(np.require(image, requirements=["C", "W"])), self.preprocessing.size
        return (resize(pixels, size, size) if size else pixels)[:, :3]

    @torch.inference_mode()
    def _levels(self, pixels: Tensor) -> Tensor:
        """The maps from 0.5 to 255.5, which `_as_bytes` rounds by cutting off the fraction."""
        height, width = pixels.shape[-2:]
        images = pixels.to(self.device).float().div_(255)
        if min(height, width) < self._min_size:
            lack = [max(self._min_size - side, 0) for side in (width, height)]
            images = F.pad(images, (0, lack[0], 0, lack[1]), mode="replicate")
        preprocessing = self.preprocessing
        logits = frame_logits(self._network, images, preprocessing, preprocessing.clip_length)
        maps = logits[..., :height, :width].float().sigmoid()
        if maps.sum().isnan():
            raise FloatingPointError("the network's output is not a number: its weights are faulty")
        return maps.mul_(255).add_(0.5)

    def _map_in_tiles(self, pixels: Tensor) -> np.ndarray:
        height, width = pixels.shape[-2:]
        if height * width <= TILE**2:
            return _as_bytes(self._levels(pixels))
        result = np.empty((height, width), np.uint8)
        for (rows, kept_rows), (columns, kept_columns) in product(_tiles(height), _tiles(width)):
            tile = _as_bytes(self._levels(pixels[..., rows, columns]))
            result[rows, columns][kept_rows, kept_columns] = tile[kept_rows, kept_columns]
        return result


def _tiles(side: int) -> Iterator[tuple[slice, slice]]:
    """Windows along one axis, each with the part of it that lies clear of the cuts."""
    for start in range(0, max(side - 2 * MARGIN, 1), TILE - 2 * MARGIN):
        is_last = start + TILE >= side
        kept = slice(MARGIN if start else 0, None if is_last else TILE - MARGIN)
        yield slice(start, start + TILE), kept


def _as_bytes(values: Tensor) -> np.ndarray:
    return values[0, 0].to("cpu", torch.uint8).numpy()
