"""The batch statistics of depthwise branches whose outputs are never stored."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..stencil import MAX_BRANCHES, Stencil
from .checks import check_parameters, checked_output_size, contiguous
from .dispatch import stencil_refusal, use_kernels
from .operator import Maybe, Operator
from .reference import apply_affine, convolve_precisely


def moments(x: Tensor, weight: Tensor, affine: Maybe, stencil: Stencil) -> tuple[Tensor, Tensor]:
    """The mean and biased variance, (2, B, C), of the branches in `weight` (B, C, K), and x.

    Use the returned x from here on: its gradient then joins ours with no pass of its own.
    """
    refusal = stencil_refusal(stencil)
    if weight.shape[0] > MAX_BRANCHES:
        refusal = f"there are {weight.shape[0]} branches and the kernels take {MAX_BRANCHES}"
    if use_kernels("moments", x, refusal):
        return _native(x, weight, affine, stencil.text)
    _check(x, weight, affine, stencil)
    return _reference(x, weight, affine, stencil), x


def _check(x: Tensor, weight: Tensor, affine: Maybe, stencil: Stencil) -> tuple[int, ...]:
    checked_output_size(x, stencil)
    branches, channels = stencil.branches, x.shape[1]
    check_parameters(
        x, weight=(weight, (branches, channels, len(stencil.taps))), affine=(affine, (2, channels))
    )
    return (2, branches, channels)


def _reference(x: Tensor, weight: Tensor, affine: Maybe, stencil: Stencil) -> Tensor:
    x = apply_affine(x.to(weight.dtype), affine)
    results = []
    for branch, kernel in enumerate(weight):
        used = kernel.new_tensor([(reader >> branch) & 1 for reader in stencil.readers])
        z = convolve_precisely(x, (kernel * used).unsqueeze(1), None, stencil, x.shape[1])
        # An empty batch gives zeros, so that it adds nothing when ranks pool their statistics.
        axes = [0, *range(2, z.dim())]
        count = max(z.numel() // z.shape[1], 1)
        mean = z.sum(axes, keepdim=True) / count
        results.append(torch.stack((mean.flatten(), (z - mean).square().sum(axes) / count)))
    return torch.stack(results, 1)


class Moments(Operator):
    name = "moments"
    tensors = ("x", "weight", "affine")
    constants = "str stencil"
    passes_input = True

    def allocate(self, *inputs: Any) -> Sequence[Tensor]:
        x, weight, affine, stencil = inputs
        return (weight.new_empty(_check(x, weight, affine, Stencil.parse(stencil))),)

    def forward(self, kernels: Any, outputs: Sequence[Tensor], *inputs: Any) -> None:
        x, weight, affine, stencil = inputs
        kernels.moments_forward(
            Stencil.parse(stencil), x, weight.contiguous(), contiguous(affine), *outputs
        )

    def keep(self, outputs: Sequence[Tensor], *inputs: Any) -> Maybe:
        return outputs[0]

    def backward(self, kernels: Any, grads: Sequence[Maybe], *arguments: Any) -> None:
        grad, result, carry, x, weight, affine, stencil = arguments
        kernels.moments_backward(
            Stencil.parse(stencil),
            grad.contiguous(),
            result.contiguous(),
            x,
            weight.contiguous(),
            contiguous(affine),
            carry,
            *grads,
        )

    def reference(self, *inputs: Any) -> Tensor:
        x, weight, affine, stencil = inputs
        return _reference(x, weight, affine, Stencil.parse(stencil))

    def flops(self, output_shape: Sequence[int], *shapes: Any) -> int:
        x, stencil = shapes[0], Stencil.parse(shapes[-1])
        taps = sum(reader.bit_count() for reader in stencil.readers)
        return 2 * prod((*x[:2], *stencil.output_size(x[2:]))) * taps


_native = Moments().register()
