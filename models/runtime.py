"""Running a network as the commands do: on which device, and with what input."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdconv.diagnostics import cpu_multiplies_bf16

from .networks.network import Preprocessing
from .networks.stdnet import to_clips, to_frames


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or else the GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"there is no device {name}: give cpu, cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"there is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    return device


def is_bf16_cpu(device: torch.device) -> bool:
    """Whether it is a CPU on which bf16 is quicker, both in our kernels and in PyTorch's."""
    in_pytorch = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return device.type == "cpu" and in_pytorch and cpu_multiplies_bf16()


def normalised(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """A network's input, for RGB (N, 3, H, W) from 0 to 1."""
    if preprocessing.bgr:
        images = images.flip(1)
    mean, std = images.new_tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    images = torch.addcmul(-mean / std, images, 1 / std)
    return images.contiguous(memory_format=torch.channels_last)


def frame_logits(
    network: Callable[[Tensor], Tensor],
    images: Tensor,
    preprocessing: Preprocessing,
    clip_length: int | None,
) -> Tensor:
    """Logits (N, 1, H, W) for RGB (N, 3, H, W) from 0 to 1. A video network gets them as clips."""
    images = normalised(images, preprocessing)
    return to_frames(network(to_clips(images, clip_length))) if clip_length else network(images)
