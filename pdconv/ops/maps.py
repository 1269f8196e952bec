"""The decoders' steps that make gates or resize what they gate, each as one call for inference."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.interface import Kernels, Maybe
from ..stencil import POINT, Stencil
from .call import Call, Output, Results
from .checks import check_parameters, check_tensor, checked_output_size, contiguous, needs_gradient
from .dense import Neighbours, dense
from .providers import lookup
from .registration import register
from .routing import run

_SQUARE = Stencil([(0, y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)])
# The kernel goes over the input once for each channel that it squeezes to.
MAX_SQUEEZED = 8


def run_for_inference(call: "_Map") -> Tensor:
    """The call's result. With a gradient due, or for torch.compile to fuse, its steps run apart."""
    kernels = lookup(call.first())
    if (
        torch.compiler.is_dynamo_compiling()
        or isinstance(kernels, str)
        or call.refusal(kernels)
        or needs_gradient(*call.tensors())
    ):
        call.check()
        return call.stock()[0]
    return run(call)[0]


class _Map(Call):
    __slots__ = ()

    def refusal(self, kernels: Kernels) -> str | None:
        dtype = self.first().dtype
        fits = kernels.makes_maps and dtype != torch.float64
        return None if fits else f"there is no {self.name} kernel for {dtype} on this device"

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        if refusal := self.refusal(kernels):  # for a direct caller of the operator
            raise RuntimeError(refusal)
        return self.fill(kernels, outputs[0])

    def fill(self, kernels: Kernels, out: Tensor) -> str:
        raise NotImplementedError

    def reference(self, kept: Maybe = None) -> Results:
        return self.stock()


def _map_shape(x: Tensor) -> tuple[int, ...]:
    size = checked_output_size(x, POINT)
    if len(size) != 2:
        raise ValueError(f"input must have 4 dimensions, but has shape {tuple(x.shape)}")
    return (x.shape[0], 1, *size)


@register
@dataclass(slots=True)
class Gate(_Map):
    name = "gate"

    x: Tensor
    squeeze: Tensor
    bias: Maybe
    score: Tensor

    def tensors(self) -> Sequence[Maybe]:
        return self.x, self.squeeze, self.bias, self.score

    def constants(self) -> tuple[Any, ...]:
        return ()

    def check(self) -> Sequence[Output]:
        shape = _map_shape(self.x)
        squeezed = max(self.squeeze.shape[0], 1)
        check_parameters(
            self.x,
            squeeze=(self.squeeze, (squeezed, self.x.shape[1], 1)),
            bias=(self.bias, (squeezed,)),
            score=(self.score, (1, squeezed, 9)),
        )
        return (Output.activation(self.x, shape),)

    def refusal(self, kernels: Kernels) -> str | None:
        if self.squeeze.shape[0] > MAX_SQUEEZED:
            return f"the kernel squeezes to {MAX_SQUEEZED} channels at most"
        return _Map.refusal(self, kernels)

    def fill(self, kernels: Kernels, out: Tensor) -> str:
        return kernels.gate_forward(
            self.x, self.squeeze.contiguous(), contiguous(self.bias), self.score.contiguous(), out
        )

    def stock(self) -> Results:
        squeezed = dense(self.x, self.squeeze, self.bias, POINT, None, Neighbours(relu_input=True))
        return (dense(squeezed, self.score, None, _SQUARE).sigmoid(),)

    def flops(self, output: Sequence[int]) -> int:
        return 2 * prod(output) * (self.squeeze.numel() + self.score.numel())


@register
@dataclass(slots=True)
class TopDown(_Map):
    """`levels` has the features, the gate and the weight of each, from the finest on."""

    name = "top_down"

    levels: Sequence[Maybe]
    shift: Tensor
    height: int
    width: int

    def tensors(self) -> Sequence[Maybe]:
        return (*self.levels, self.shift)

    def constants(self) -> tuple[Any, ...]:
        return self.height, self.width

    @classmethod
    def of(cls, tensors: Sequence[Any], constants: Sequence[Any]) -> Self:
        return cls(tensors[:-1], tensors[-1], *constants)

    def _levels(self) -> list[Any]:
        return [self.levels[i : i + 3] for i in range(0, len(self.levels), 3)]

    def check(self) -> Sequence[Output]:
        if not self.levels or len(self.levels) % 3 or True in [x is None for x in self.levels]:
            raise ValueError("each of one or more levels needs features, a gate and a weight")
        finest = self.first()
        for x, gate, weight in self._levels():
            _check_gated(x, gate, finest)
            check_parameters(x, weight=(weight, (1, x.shape[1], 1)), shift=(self.shift, (1,)))
        if self.height < 1 or self.width < 1:
            raise ValueError(f"size must be positive, not {(self.height, self.width)}")
        return (Output.activation(finest, (finest.shape[0], 1, self.height, self.width)),)

    def fill(self, kernels: Kernels, out: Tensor) -> str:
        levels = [(x, gate, weight.contiguous()) for x, gate, weight in self._levels()]
        return kernels.top_down_forward(levels, self.shift, out)

    def stock(self) -> Results:
        maps = [dense(x, weight, None, POINT) * gate for x, gate, weight in self._levels()]
        total = maps.pop() + self.shift.to(self.first().dtype)
        for finer in reversed(maps):
            total = finer + _resized(total, finer.shape[2:])
        return (_resized(total, (self.height, self.width)),)

    def flops(self, output: Sequence[int]) -> int:
        return 2 * sum([x.numel() for x, _, _ in self._levels()])


@register
@dataclass(slots=True)
class Join(_Map):
    name = "join"

    finer: Tensor
    coarser: Tensor
    gate: Tensor

    def tensors(self) -> Sequence[Maybe]:
        return self.finer, self.coarser, self.gate

    def constants(self) -> tuple[Any, ...]:
        return ()

    def check(self) -> Sequence[Output]:
        batch, _, *size = _map_shape(self.finer)
        _check_gated(self.coarser, self.gate, self.finer)
        channels = self.finer.shape[1] + self.coarser.shape[1]
        return (Output.activation(self.finer, (batch, channels, *size)),)

    def fill(self, kernels: Kernels, out: Tensor) -> str:
        return kernels.join_forward(self.finer, self.coarser, self.gate, out)

    def stock(self) -> Results:
        resized = _resized(self.coarser * self.gate, self.finer.shape[2:])
        return (torch.cat([self.finer, resized], 1),)


def _check_gated(x: Tensor, gate: Tensor, finest: Tensor) -> None:
    check_tensor("gate", gate, _map_shape(x), x, x.dtype)
    check_tensor("features", x, (finest.shape[0], *x.shape[1:]), finest, finest.dtype)


def _resized(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, size, mode="bilinear").to(x.dtype)  # CUDA's autocast widens it
