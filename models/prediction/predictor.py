"""A network made ready for inference: pixels in, 8-bit maps of the same size out."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice, product
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import pdconv

from ..media.images import as_batch, flatten, opacity, resize
from ..networks.network import MAX_SIZE, Network, check_choice
from ..notices import notify
from ..registry import finds_edges
from ..runtime import choose_device, frame_logits, is_bf16_cpu

Tag = TypeVar("Tag")
# On a CPU, a pass of this many pixels hides its fixed cost, and a larger one only takes memory.
CPU_BATCH_PIXELS = 4 * 320**2
# A network that runs at the photo's own size sees a large one in tiles of this side. The margin
# covers PiDiNet's field of view, and both are multiples of its stride, so the seams do not show.
TILE = 1280
MARGIN = 192
# A network has learnt objects at one scale. Beyond this factor from it, its maps suffer.
SIZE_TOLERANCE = 1.4
PRECISIONS = ("auto", "fp32", "bf16", "int8")


class Predictor:
    """Folds `network` once, and maps (H, W, 3) RGB or (H, W, 4) RGBA bytes to (H, W) bytes.

    Args:
        size: The side of the network's square input, in place of the one it was trained at.
        controlnet: For PiDiNet, feed BGR from 0 to 1 as ControlNet's soft-edge annotator does.
        batch_size: Images in each pass of an image network with a square input.
        precision: "auto" is "bf16" on a CPU where that is quicker, and else "fp32". "int8" is
            `pdconv.fold`'s.
    """

    def __init__(
        self,
        network: Network,
        device: str | torch.device | None = None,
        *,
        size: int | None = None,
        controlnet: bool = False,
        batch_size: int | None = None,
        precision: str = "auto",
    ) -> None:
        check_choice("precision", precision, PRECISIONS)
        self.device = choose_device(device)
        self.preprocessing = network.preprocessing
        self._min_size = network.min_size
        self._finds_edges = finds_edges(network.name)
        if size is not None:
            if not network.min_size <= size <= MAX_SIZE:
                raise ValueError(f"size must be from {network.min_size} to {MAX_SIZE}, not {size}")
            trained = self.preprocessing.size
            if trained and not 1 / SIZE_TOLERANCE <= size / trained <= SIZE_TOLERANCE:
                notify(
                    f"these weights were trained at size {trained}, and their maps are likely to "
                    f"be worse at {size}. A map has its photo's size without --size too"
                )
            self.preprocessing = replace(self.preprocessing, size=size)
        if controlnet:
            if not self._finds_edges:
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
        self._network = pdconv.fold(network, fused=True, int8=precision == "int8")
        self._in_bf16 = precision == "bf16" or (precision == "auto" and is_bf16_cpu(self.device))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return next(self.stream([(None, image)]))[1]

    def stream(self, frames: Iterable[tuple[Tag, np.ndarray]]) -> Iterator[tuple[Tag, np.ndarray]]:
        """Each frame's map, in order, with the tag that came with it.

        A video network takes the frames as one video, in clips that do not overlap. It fills a
        short last clip on the left with the frames before, or with copies of the first frame.
        """

        def reduced() -> Iterator[tuple[tuple[Tag, tuple[int, ...], np.ndarray | None], Tensor]]:
            for tag, image in frames:
                pixels = self.reduce(image)
                # A copy, as the caller may fill the same array with its next frame.
                yield (tag, image.shape[:2], copy.copy(opacity(image))), pixels

        for (tag, shape, alpha), levels in self.infer(reduced()):
            yield tag, self.enlarge(levels, shape, alpha)

    def reduce(self, image: np.ndarray) -> Tensor:
        """The first of `stream`'s three steps: the network's input, as bytes (1, 3, H, W)."""
        if image.dtype != np.uint8 or image.shape[2:] not in ((3,), (4,)) or not image.size:
            raise ValueError(
                f"image must be (H, W, 3) or (H, W, 4) uint8, not {image.shape} {image.dtype}"
            )
        pixels = as_batch(np.require(flatten(image), requirements=["C", "W"]))
        size = self.preprocessing.size
        return resize(pixels, size, size) if size else pixels

    def infer(self, reduced: Iterable[tuple[Tag, Tensor]]) -> Iterator[tuple[Tag, Tensor]]:
        """The second step: each input's map at the input's size."""
        source = iter(reduced)
        inputs: list[Tensor] = []
        while batch := list(islice(source, self.batch_size)):
            earlier = inputs
            inputs = [pixels for _, pixels in batch]
            if length := self.preprocessing.clip_length:
                inputs = ((earlier or inputs[:1] * length) + inputs)[-length:]
            if self.preprocessing.size:
                maps = self._levels(torch.cat(inputs))[-len(batch) :]
                yield from zip((tag for tag, _ in batch), maps.split(1), strict=True)
            else:
                yield batch[0][0], self._map_in_tiles(inputs[0])

    def enlarge(
        self, levels: Tensor, shape: tuple[int, ...], alpha: np.ndarray | None
    ) -> np.ndarray:
        """The last step: the map as bytes of the photo's shape, given the photo's opacity."""
        grey = _as_bytes(resize(levels, *shape))[0, 0].numpy()
        # What cannot be seen is not salient, but an outline's edge lies on both of its sides.
        return grey if alpha is None or self._finds_edges else np.minimum(grey, alpha)

    @torch.inference_mode()
    def _levels(self, pixels: Tensor) -> Tensor:
        """The maps from 0.5 to 255.5, which `_as_bytes` rounds by cutting off the fraction."""
        height, width = pixels.shape[-2:]
        images = pixels.to(self.device).float().div_(255)
        if min(height, width) < self._min_size:
            lack = [max(self._min_size - side, 0) for side in (width, height)]
            images = F.pad(images, (0, lack[0], 0, lack[1]), mode="replicate")
        preprocessing = self.preprocessing
        with torch.autocast(self.device.type, torch.bfloat16) if self._in_bf16 else nullcontext():
            logits = frame_logits(self._network, images, preprocessing, preprocessing.clip_length)
        maps = logits[..., :height, :width].float().sigmoid()
        if maps.sum().isnan():
            raise FloatingPointError("the network's output is not a number: its weights are faulty")
        return maps.mul_(255).add_(0.5)

    def _map_in_tiles(self, pixels: Tensor) -> Tensor:
        height, width = pixels.shape[-2:]
        if height * width <= TILE**2:
            return self._levels(pixels)
        result = torch.empty((1, 1, height, width), dtype=torch.uint8)
        for (rows, kept_rows), (columns, kept_columns) in product(_tiles(height), _tiles(width)):
            tile = _as_bytes(self._levels(pixels[..., rows, columns]))
            kept = (..., kept_rows, kept_columns)
            result[..., rows, columns][kept] = tile[kept]
        return result


def _tiles(side: int) -> Iterator[tuple[slice, slice]]:
    """Windows along one axis, each with the part of it that lies clear of the cuts."""
    for start in range(0, max(side - 2 * MARGIN, 1), TILE - 2 * MARGIN):
        is_last = start + TILE >= side
        kept = slice(MARGIN if start else 0, None if is_last else TILE - MARGIN)
        yield slice(start, start + TILE), kept


def _as_bytes(values: Tensor) -> Tensor:
    return values.to("cpu", torch.uint8)
