"""What every network has."""

from collections.abc import Collection
from dataclasses import dataclass
from math import isfinite
from typing import Any

from torch import Tensor, fx, nn

MAX_SIZE = 4096
MAX_CLIP_LENGTH = 1024


@dataclass(frozen=True)
class Preprocessing:
    """How photos become a network's input: resized, scaled to 0..1, ordered, then normalised."""

    size: int | None = None  # the side of the square input, or None for the photo's own size
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    bgr: bool = False
    clip_length: int | None = None  # frames in a clip, for the video networks

    def __post_init__(self) -> None:
        for name, most in (("size", MAX_SIZE), ("clip_length", MAX_CLIP_LENGTH)):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 1 <= value <= most):
                raise ValueError(f"{name} must be None or from 1 to {most}, not {value!r}")
        for name in ("mean", "std"):
            values = tuple(map(float, getattr(self, name)))
            if len(values) != 3 or not all(map(isfinite, values)):
                raise ValueError(f"{name} must be three finite numbers, not {values}")
            object.__setattr__(self, name, values)
        if min(self.std) <= 0:
            raise ValueError(f"std must be positive, not {self.std}")
        check_choice("bgr", self.bgr, (False, True))


class Network(nn.Module):
    """Maps normalised (N, 3, H, W) images, or (N, 3, T, H, W) clips, to one channel of logits.

    `create` sets `name`, `options` and `preprocessing`. `backbone` maps images to a list of
    features, the finest first.
    """

    name: str
    options: dict[str, Any]
    preprocessing: Preprocessing
    backbone: Any
    min_size = 16
    takes_clips = False

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, self.min_size, self.takes_clips)
        return self.logits(x)

    def logits(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def with_side_maps(self, x: Tensor) -> Tensor:
        """The logits, and after them a channel of logits from each stage, the finest first."""
        raise ValueError(f"{self.name} has no side maps: only PiDiNet does")


def check_input(x: Tensor, min_size: int, clips: bool = False) -> None:
    if isinstance(x, fx.Proxy):
        return
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"input must be a normalised floating-point tensor, not {found}")
    if x.dim() != 4 + clips or x.shape[1] != 3 or (clips and x.shape[2] < 1):
        expected = "(N, 3, T, H, W) with T > 0" if clips else "(N, 3, H, W)"
        raise ValueError(f"input must have shape {expected}, but has {tuple(x.shape)}")
    if x.shape[-2] < min_size or x.shape[-1] < min_size:
        raise ValueError(
            f"input must be at least {min_size} pixels a side, but is {x.shape[-2]}x{x.shape[-1]}"
        )


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {tuple(choices)}, not {value!r}")
