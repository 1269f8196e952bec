"""Casts kernels to 16 bits so that taps which sum to zero still do.

Rounded one by one they would not, and the input's mean would leak into the output. So the running
sums are rounded, to the spacing of the largest tap, and then differenced. Adding an offset whose
last bit is worth that spacing does the rounding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .dispatch import folds_on_kernels
from .operator import Maybe, Operator


def round_keeping_sum(weight: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """`weight` is (out, in, taps). The gradient is that of a plain cast.

    `channels_last` is the layout that the result would best have.
    """
    if weight.dtype == dtype or weight.shape[-1] == 1:
        return weight.to(dtype)
    if weight.dtype == torch.float32 and folds_on_kernels(weight):
        return _native(weight, dtype, channels_last)
    return _reference(weight, dtype)


def _offset_rule(source: torch.dtype, target: torch.dtype) -> tuple[float, float]:
    """The least that the largest tap counts as, and the factor that makes it the offset."""
    limits = torch.finfo(target)
    # The margin leaves room for a largest tap that is rounded up past a power of two.
    return limits.smallest_normal, (1 + limits.eps) * limits.eps / torch.finfo(source).eps


def _reference(weight: Tensor, dtype: torch.dtype) -> Tensor:
    exact, (least, factor) = weight.detach(), _offset_rule(weight.dtype, dtype)
    offset = exact.abs().amax(-1, keepdim=True).clamp_min(least) * factor
    rounded = (exact.cumsum(-1) + offset).diff(prepend=offset)
    return (rounded + (weight - exact) if weight.requires_grad else rounded).to(dtype)


class Round(Operator):
    """For CPUs, where a wide layer's rounding in PyTorch takes longer than its convolution."""

    name = "round"
    tensors = ("weight",)
    constants = "ScalarType dtype, bool channels_last"

    def allocate(self, *inputs: Any) -> Sequence[Tensor]:
        weight, dtype, channels_last = inputs
        fits = weight.is_cpu and weight.dim() == 3 and weight.dtype == torch.float32
        if not fits or dtype not in (torch.float16, torch.bfloat16):
            raise ValueError("round takes fp32 (out, in, taps) on the CPU, and a 16-bit dtype")
        order = (0, 2, 1) if channels_last else (0, 1, 2)
        return (torch.empty_permuted(weight.shape, order, dtype=dtype, device=weight.device),)

    def forward(self, kernels: Any, outputs: Sequence[Tensor], *inputs: Any) -> None:
        weight, dtype, _ = inputs
        kernels.round_forward(weight, *_offset_rule(weight.dtype, dtype), *outputs)

    def backward(self, kernels: Any, grads: Sequence[Maybe], *arguments: Any) -> None:
        for grad in grads:
            if grad is not None:
                grad.copy_(arguments[0])

    def reference(self, *inputs: Any) -> Tensor:
        return _reference(*inputs[:2])

    def flops(self, output_shape: Sequence[int], *shapes: Any) -> int:
        return 0


_native = Round().register()
