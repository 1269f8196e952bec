"""The batch statistics of depthwise branches whose outputs are never stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..constant import Constant
from ..kernels.interface import Kernels, Maybe
from ..stencil import MAX_BRANCHES, MAX_CACHED, POINT, Stencil
from ..tracing import at_compile_time
from .call import Call, Incoming, Output, Results, stencil_refusal
from .checks import check_parameters, checked_output_size, contiguous, no_autocast, real_dtype
from .depthwise import Depthwise
from .reference import apply_affine
from .registration import register
from .rounding import convolve_rounded
from .routing import pays, run


def moments(x: Tensor, weight: Tensor, affine: Maybe, stencil: Stencil) -> tuple[Tensor, Tensor]:
    """The mean and biased variance, (2, B, C), of the branches in `weight` (B, C, K), and x.

    Use the returned x from here on: its gradient then joins ours with no pass of its own.
    """
    statistics, x = run(Moments(x, weight, affine, stencil))
    return statistics, x


def moments_pay(x: Tensor, stencil: Stencil) -> bool:
    """Whether `moments` and one stencil beat a convolution and a batch norm for each branch."""
    shape = (stencil.branches, x.shape[1], len(stencil.taps))
    return pays(Moments(x, torch.empty(shape, dtype=real_dtype(x), device=x.device), None, stencil))


@at_compile_time
@lru_cache(MAX_CACHED)
def _branches(text: str) -> tuple[tuple[Constant, Stencil], ...]:
    """For each branch, the matrix that picks its taps, and the stencil of those."""
    stencil = Stencil.parse(text)
    taps = range(len(stencil.taps))
    parts = [stencil.of_branch(branch) for branch in range(stencil.branches)]
    return tuple((Constant([[k == j for j in own] for k in taps]), part) for own, part in parts)


@register
@dataclass(slots=True)
class Moments(Call):
    name = "moments"
    passes_input = True
    per_sample = False
    raced_by_caller = True
    trial_values = (range(-1, 3), 2)  # with a mean to find

    x: Tensor
    weight: Tensor
    affine: Maybe
    stencil: Stencil

    def tensors(self) -> Sequence[Maybe]:
        return self.x, self.weight, self.affine

    def constants(self) -> tuple[Any, ...]:
        return (self.stencil,)

    def check(self) -> Sequence[Output]:
        checked_output_size(self.x, self.stencil)
        shape = (self.stencil.branches, self.x.shape[1], len(self.stencil.taps))
        check_parameters(self.x, weight=(self.weight, shape), affine=(self.affine, (2, shape[1])))
        return (Output((2, *shape[:2]), self.weight.dtype),)

    def refusal(self, kernels: Kernels) -> str | None:
        if self.stencil.branches > MAX_BRANCHES:
            return f"there are {self.stencil.branches} branches and the kernels take {MAX_BRANCHES}"
        return stencil_refusal(self.stencil)

    def _operands(self) -> tuple[Tensor, Tensor, Maybe]:
        return self.x, self.weight.contiguous(), contiguous(self.affine)

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        return kernels.moments_forward(self.stencil, *self._operands(), outputs[0])

    def kept(self) -> int | None:
        return 0

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        grad, carry, statistics = incoming
        assert statistics is not None
        grad_x, grad_weight, grad_affine = grads
        given = (self.stencil, grad.contiguous(), statistics.contiguous(), *self._operands(), carry)
        return kernels.moments_backward(*given, grad_x, grad_weight, grad_affine)

    def _branch_outputs(self, x: Tensor) -> list[Tensor]:
        x = apply_affine(x, self.affine)
        outputs = []
        with no_autocast(x):
            for kernel, (picker, part) in zip(
                self.weight, _branches(self.stencil.text), strict=True
            ):
                own = (kernel.unsqueeze(2) * picker.like(kernel)).sum(1)  # no TF32 rounds it
                outputs.append(convolve_rounded(x, own.unsqueeze(1), None, part, x.shape[1]))
        return outputs

    def _in_pytorch(self, x: Tensor) -> Results:
        rows = []
        for z in self._branch_outputs(x):
            z = z.to(self.weight.dtype)
            # An empty batch gives zeros, so that it adds nothing when ranks pool their statistics.
            axes = [0, *range(2, z.dim())]
            count = max(z.numel() // z.shape[1], 1)
            mean = z.sum(axes, keepdim=True) / count
            rows.append(torch.stack((mean.flatten(), (z - mean).square().sum(axes) / count)))
        return torch.stack(rows, 1), self.x

    def stock(self) -> Results:
        return self._in_pytorch(self.x)

    def reference(self, kept: Maybe = None) -> Results:
        return self._in_pytorch(self.x.to(self.weight.dtype))

    def _count(self) -> int:
        return self.x.shape[0] * prod(self.stencil.output_size(self.x.shape[2:]))

    def trial_grads(self, grads: list[Tensor]) -> list[Tensor]:
        return [grads[0] * self._count(), grads[1]]

    def contestant(self, ours: Callable[[Call], Results] | None) -> Results:
        """The whole normalised layer, since stock PyTorch has no step that only does this."""
        if ours is not None:
            statistics, x = ours(self)
            return ours(Depthwise(x, self.weight.sum(0), statistics.sum((0, 1)), self.stencil))
        is_norm_alone = self.stencil.text == POINT.text
        outputs = [self.x] if is_norm_alone else self._branch_outputs(self.x)
        if self._count() == 1:  # which only a synchronised norm takes
            return (sum(outputs[1:], outputs[0] * 1),)
        gains = self.weight[..., 0].contiguous()
        normed = [
            F.batch_norm(z, None, None, gain, gain, training=True)
            for z, gain in zip(outputs, gains, strict=True)
        ]
        return (sum(normed[1:], normed[0]),)

    def flops(self, output: Sequence[int]) -> int:
        taps = sum(reader.bit_count() for reader in self.stencil.readers)
        return 2 * self.x.shape[1] * self._count() * taps
