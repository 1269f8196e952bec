"""What the commands share: choosing a device and a network, and preparing its input."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from .factory import create, shipped_weights
from .networks.network import Network, Preprocessing
from .networks.stdnet import to_clips, to_frames
from .storage import SUFFIX, load

StrPath = str | os.PathLike[str]
DEFAULT_NETWORK = "sdnet"


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(p) for p in paths]


def usable_cores() -> int:
    """The cores that a thread started from this one may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or else the GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"there is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    return device


def trained_network(name: str | None = None, weights: StrPath | None = None) -> Network:
    """A network with trained weights: those given, or else those that ship with it."""
    if name is None and weights is not None and weights not in shipped_weights(DEFAULT_NETWORK):
        if not Path(weights).is_file():
            raise FileNotFoundError(f"there is no file of weights {weights}")
        if Path(weights).suffix != SUFFIX:
            raise ValueError(f"{weights} does not record its network: name it with --model")
        return load(weights)
    name = name or DEFAULT_NETWORK
    weights = weights or next(iter(shipped_weights(name)), None)
    if weights is None:
        raise ValueError(
            f"no weights ship with {name}: give --weights a checkpoint from its authors, or "
            f"make one with `pdconv train --model {name} --data DIR -o RUN`"
        )
    return create(name, weights, allow_backbone_only=False)


def frame_logits(
    network: nn.Module, images: Tensor, preprocessing: Preprocessing, clip_length: int | None
) -> Tensor:
    """Logits (N, 1, H, W) for RGB (N, 3, H, W) from 0 to 1. A video network gets them as clips."""
    if preprocessing.bgr:
        images = images.flip(1)
    mean, std = images.new_tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    images = torch.addcmul(-mean / std, images, 1 / std)
    images = images.contiguous(memory_format=torch.channels_last)
    return to_frames(network(to_clips(images, clip_length))) if clip_length else network(images)
