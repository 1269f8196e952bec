"""The depthwise stencil."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from ..stencil import Stencil
from .checks import check_parameters, checked_output_size, contiguous
from .dispatch import stencil_refusal, use_kernels
from .operator import Maybe, Operator, empty
from .reference import convolve_precisely


def depthwise(x: Tensor, weight: Tensor, bias: Maybe, stencil: Stencil) -> Tensor:
    """Filters each channel with its own taps. `weight` is (C, K)."""
    if use_kernels("depthwise", x, stencil_refusal(stencil)):
        return _native(x, weight, bias, stencil.text)
    _check(x, weight, bias, stencil)
    return _reference(x, weight, bias, stencil)


def _check(x: Tensor, weight: Tensor, bias: Maybe, stencil: Stencil) -> tuple[int, ...]:
    size = checked_output_size(x, stencil)
    batch, channels = x.shape[:2]
    check_parameters(x, weight=(weight, (channels, len(stencil.taps))), bias=(bias, (channels,)))
    return (batch, channels, *size)


def _reference(x: Tensor, weight: Tensor, bias: Maybe, stencil: Stencil) -> Tensor:
    return convolve_precisely(x, weight.unsqueeze(1), bias, stencil, weight.shape[0]).to(x.dtype)


class Depthwise(Operator):
    name = "depthwise"
    tensors = ("x", "weight", "bias")
    constants = "str stencil"

    def allocate(self, *inputs: Any) -> Sequence[Tensor]:
        x, weight, bias, stencil = inputs
        return (empty(x, _check(x, weight, bias, Stencil.parse(stencil))),)

    def forward(self, kernels: Any, outputs: Sequence[Tensor], *inputs: Any) -> None:
        x, weight, bias, stencil = inputs
        kernels.depthwise_forward(
            Stencil.parse(stencil), x, weight.contiguous(), contiguous(bias), *outputs
        )

    def backward(self, kernels: Any, grads: Sequence[Maybe], *arguments: Any) -> None:
        grad, _, _, x, weight, _, stencil = arguments
        kernels.depthwise_backward(
            Stencil.parse(stencil), grad, x, weight.contiguous(), None, None, *grads, None
        )

    def reference(self, *inputs: Any) -> Tensor:
        x, weight, bias, stencil = inputs
        return _reference(x, weight, bias, Stencil.parse(stencil))

    def flops(self, output_shape: Sequence[int], *shapes: Any) -> int:
        return 2 * prod(output_shape) * shapes[1][1]


_native = Depthwise().register()
