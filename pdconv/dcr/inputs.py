"""Readies a user's input for the operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.checks import autocast, autocasting, check_activation
from ..ops.layouts import layout_of
from ..plan import Plan


def prepared_input(
    input: Tensor, rank: int, channels: int, weight: Tensor, any_precision: bool = False
) -> Tensor:
    """Checks a user's input against its layer. Returns it batched and, under autocast, cast."""
    # The usual case, told quickly. The operators check all that the kernels rely on.
    if (
        type(input) is Tensor
        and input.dim() == rank
        and input.dtype is weight.dtype
        and input.size(1) == channels
        and input.device == weight.device
    ):
        return autocast(input)
    check_activation("input", input, (rank - 1, rank))
    x = input if input.dim() == rank else input.unsqueeze(0)
    if x.shape[1] != channels:
        raise ValueError(f"input must have {channels} channels, but has shape {tuple(input.shape)}")
    if x.device != weight.device:
        raise ValueError(f"input is on {x.device} but the weight is on {weight.device}")
    if x.dtype != weight.dtype:
        mixable = any_precision or autocasting(x)
        if not mixable or torch.float64 in (x.dtype, weight.dtype):
            raise TypeError(f"input is {x.dtype} but the weight is {weight.dtype}")
    return autocast(x)


def ranked_like(y: Tensor, input: Tensor) -> Tensor:
    """Drops the batch that `prepared_input` may have added."""
    return y if y.dim() == input.dim() else y.squeeze(0)


def pad_first(x: Tensor, plan: Plan) -> Tensor:
    if not plan.pads_first:
        return x
    sides = [margin for margin in plan.padding[::-1][: x.dim() - 2] for _ in range(2)]
    padded = F.pad(x, sides, mode=plan.padding_mode)
    return padded.contiguous(memory_format=layout_of(x))
