"""The depthwise stencil."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from torch import Tensor

from ..kernels.interface import Kernels, Maybe
from ..stencil import POINT, Stencil
from .call import Call, Incoming, Output, Results, stencil_refusal
from .checks import check_parameters, checked_output_size, contiguous
from .reference import convolve_precisely, scale_and_shift
from .registration import register
from .rounding import convolve_rounded
from .routing import run


def depthwise(x: Tensor, weight: Tensor, bias: Maybe, stencil: Stencil) -> Tensor:
    """Filters each channel with its own taps. `weight` is (C, K)."""
    return run(Depthwise(x, weight, bias, stencil))[0]


@register
@dataclass(slots=True)
class Depthwise(Call):
    name = "depthwise"

    x: Tensor
    weight: Tensor
    bias: Maybe
    stencil: Stencil

    def tensors(self) -> Sequence[Maybe]:
        return self.x, self.weight, self.bias

    def constants(self) -> tuple[Any, ...]:
        return (self.stencil,)

    def check(self) -> Sequence[Output]:
        size = checked_output_size(self.x, self.stencil)
        batch, channels = self.x.shape[:2]
        taps = len(self.stencil.taps)
        check_parameters(
            self.x, weight=(self.weight, (channels, taps)), bias=(self.bias, (channels,))
        )
        return (Output.activation(self.x, (batch, channels, *size)),)

    def refusal(self, kernels: Kernels) -> str | None:
        return stencil_refusal(self.stencil)

    def beats_vendor(self, kernels: Kernels) -> bool:
        return kernels.beats_vendor(self.name, self.x, self.weight, self.stencil)

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        return kernels.depthwise_forward(
            self.stencil, self.x, self.weight.contiguous(), contiguous(self.bias), outputs[0]
        )

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        grad_x, grad_weight, grad_bias = grads
        given = (self.stencil, incoming.grad, self.x, self.weight.contiguous(), None, None)
        return kernels.depthwise_backward(*given, grad_x, grad_weight, grad_bias, None)

    def stock(self) -> Results:
        if self.stencil.text == POINT.text:
            return (scale_and_shift(self.x, self.weight.squeeze(1), self.bias),)
        weight = self.weight.unsqueeze(1)
        return (convolve_rounded(self.x, weight, self.bias, self.stencil, weight.shape[0]),)

    def reference(self, kept: Maybe = None) -> Results:
        weight = self.weight.unsqueeze(1)
        y = convolve_precisely(self.x, weight, self.bias, self.stencil, weight.shape[0])
        return (y.to(self.x.dtype),)

    def flops(self, output: Sequence[int]) -> int:
        return 2 * prod(output) * len(self.stencil.taps)
