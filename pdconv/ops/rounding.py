"""Casts kernels to 16 bits so that taps which sum to zero still do.

Rounded one by one they would not, and the input's mean would leak into the output. So the running
sums are rounded, to the spacing of the largest tap, and then differenced. Adding an offset whose
last bit is worth that spacing does the rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Maybe
from ..stencil import Stencil
from .call import Call, Incoming, Output, Results
from .layouts import is_channels_last
from .reference import convolve
from .registration import register
from .routing import run


def round_keeping_sum(weight: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """`weight` is (out, in, taps). The gradient is that of a plain cast.

    `channels_last` is the layout that the result would best have.
    """
    if weight.dtype == dtype or weight.shape[-1] == 1:
        return weight.to(dtype)
    return run(Round(weight, dtype, channels_last))[0].squeeze(3)


def convolve_rounded(
    x: Tensor, weight: Tensor, bias: Maybe, stencil: Stencil, groups: int
) -> Tensor:
    """PyTorch's convolution in x's dtype, with `weight` (out, in / groups, taps) rounded to it."""
    weight = round_keeping_sum(weight, x.dtype, is_channels_last(x))
    return convolve(x, weight, None if bias is None else bias.to(x.dtype), stencil, groups)


@register
@dataclass(slots=True)
class Round(Call):
    """The result is (out, in, taps, 1), a shape that has a channels-last layout."""

    name = "round"
    activations = ()
    on_weights = True
    trial_values = (range(-4096, 4097), 4096)  # which need rounding, and have exact sums

    weight: Tensor
    dtype: torch.dtype
    channels_last: bool

    def tensors(self) -> Sequence[Maybe]:
        return (self.weight,)

    def constants(self) -> tuple[Any, ...]:
        return self.dtype, self.channels_last

    def check(self) -> Sequence[Output]:
        if self.weight.dim() != 3:
            raise ValueError(f"weight must be (out, in, taps), not {tuple(self.weight.shape)}")
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return (Output((*self.weight.shape, 1), self.dtype, layout),)

    def refusal(self, kernels: Kernels) -> str | None:
        fits = self.weight.dtype == torch.float32 and self.dtype in (torch.float16, torch.bfloat16)
        return None if fits else "the kernels round only from fp32 to 16 bits"

    def _offset_rule(self) -> tuple[float, float]:
        """The least that the largest tap counts as, and the factor that makes it the offset."""
        limits = torch.finfo(self.dtype)
        # The margin leaves room for a largest tap that is rounded up past a power of two.
        factor = (1 + limits.eps) * limits.eps / torch.finfo(self.weight.dtype).eps
        return limits.smallest_normal, factor

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        return kernels.round_forward(self.weight, *self._offset_rule(), outputs[0].squeeze(3))

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        for grad in grads:
            if grad is not None:
                grad.copy_(incoming.grad.squeeze(3))
        return "a cast"

    def stock(self) -> Results:
        weight = self.weight
        exact = weight.detach()
        least, factor = self._offset_rule()
        offset = exact.abs().amax(-1, keepdim=True).clamp_min(least) * factor
        rounded = (exact.cumsum(-1) + offset).diff(prepend=offset)
        rounded = rounded + (weight - exact) if weight.requires_grad else rounded
        return (rounded.to(self.dtype).unsqueeze(3),)

    def reference(self, kept: Maybe = None) -> Results:
        return self.stock()
