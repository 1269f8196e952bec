"""The two dense layouts, and empty tensors in them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    strides = x.stride()
    return strides[1] == 1 and (strides[-1] > 1 or strides[-2] > 1 or strides[2] > 1)


def layout_of(x: Tensor, channels_last: bool = False) -> torch.memory_format:
    rank = x.dim()
    if rank < 4 or not (channels_last or is_channels_last(x)):
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def densely(x: Tensor) -> Tensor:
    """x, copied only if it is dense in neither layout."""
    return x if x.is_contiguous() else x.contiguous(memory_format=layout_of(x))


def empty(x: Tensor, shape: Sequence[int]) -> Tensor:
    """An uninitialised tensor with x's dtype, device and layout."""
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout_of(x))


def like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=layout_of(x))
