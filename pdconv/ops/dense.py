"""The dense stencil: a convolution over any list of taps, with its neighbours in one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.interface import Kernels, Maybe
from ..stencil import Stencil
from .call import Call, Incoming, Output, Results, stencil_refusal
from .checks import check_parameters, check_tensor, checked_output_size, contiguous, needs_gradient
from .layouts import layout_of
from .pool import max_pool, pooled
from .providers import lookup
from .registration import register
from .rounding import convolve_rounded
from .routing import run


class Neighbours(NamedTuple):
    """What runs around a convolution: pool?(relu?(convolution(relu?(x))) + residual)."""

    relu_input: bool = False
    relu: bool = False
    pool: bool = False
    channels_last: bool = False  # the output's layout, whatever the input's


NONE = Neighbours()


def dense(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    stencil: Stencil,
    residual: Maybe = None,
    neighbours: Neighbours = NONE,
    narrow: bool = False,
) -> Tensor:
    """`weight` is (O, C / groups, K), which tells the groups.

    With `narrow`, the factors are rounded where that is quicker and no gradient is due.
    """
    relu_input, relu, pool, channels_last = neighbours
    # The backward reads the ReLU's mask off its output, which the residual would hide.
    later = residual if relu and torch.is_grad_enabled() else None
    pools = pool and not relu and residual is None and _can_pool(x)
    added = residual if later is None else None
    rounds = narrow and _has_narrow_products(x) and not needs_gradient(x, weight, bias, residual)
    kind = NarrowDense if rounds else Dense
    y = run(kind(x, weight, bias, added, stencil, relu_input, relu, pools, channels_last))[0]
    if later is not None:
        check_tensor("residual", later, y.shape, x, x.dtype)
        y = y + later
    return max_pool(y) if pool and not pools else y


def _has_narrow_products(x: Tensor) -> bool:
    kernels = lookup(x)
    return not isinstance(kernels, str) and (kernels.multiplies_bf16 or kernels.multiplies_int8)


def _can_pool(x: Tensor) -> bool:
    kernels = lookup(x)
    return not isinstance(kernels, str) and kernels.general_dense


@register
@dataclass(slots=True)
class Dense(Call):
    name = "dense"
    activations = (0, 3)
    is_product = True

    x: Tensor
    weight: Tensor
    bias: Maybe
    residual: Maybe
    stencil: Stencil
    relu_input: bool
    relu: bool
    pool: bool
    channels_last: bool

    def tensors(self) -> Sequence[Maybe]:
        return self.x, self.weight, self.bias, self.residual

    def constants(self) -> tuple[Any, ...]:
        return self.stencil, self.relu_input, self.relu, self.pool, self.channels_last

    def _groups(self) -> int:
        """1 if the weight fits no number of groups, which `check` then reports."""
        channels = self.x.shape[1]
        outputs, inputs = self.weight.shape[:2]
        fits = 0 < inputs < channels and channels % inputs == 0
        return channels // inputs if fits and outputs % (channels // inputs) == 0 else 1

    def check(self) -> Sequence[Output]:
        x = self.x
        shape = (x.shape[0], self.weight.shape[0], *checked_output_size(x, self.stencil))
        check_parameters(
            x,
            weight=(self.weight, (shape[1], x.shape[1] // self._groups(), len(self.stencil.taps))),
            bias=(self.bias, shape[1:2]),
        )
        check_tensor("residual", self.residual, shape, x, x.dtype)
        if self.pool and (self.relu or self.residual is not None):
            raise ValueError("dense takes no ReLU or residual before a pool")
        output = Output.activation(x, shape, self.channels_last)
        return pooled(output) if self.pool else (output,)

    def refusal(self, kernels: Kernels) -> str | None:
        plain = self.stencil.stride == (1, 1) and self._groups() == 1 and not self.pool
        if plain or kernels.general_dense:
            return stencil_refusal(self.stencil)
        return f"on {self.x.device.type}, the dense kernels take neither strides nor groups"

    def beats_vendor(self, kernels: Kernels) -> bool:
        operator = "pooled dense" if self.pool else self.name
        return kernels.beats_vendor(operator, self.x, self.weight, self.stencil)

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        return kernels.dense_forward(
            self.stencil,
            self.x,
            self.weight.contiguous(),
            contiguous(self.bias),
            self.residual,
            self.relu_input,
            self.relu,
            outputs[0],
            outputs[1] if self.pool else None,
        )

    def kept(self) -> int | None:
        if self.relu and self.residual is not None:
            raise ValueError("dense cannot be differentiated with both a ReLU and a residual")
        return 0 if self.relu else 1 if self.pool else None

    def saved(self) -> Sequence[Maybe]:
        return self.x, self.weight, self.bias, None

    def added(self) -> int | None:
        return 3

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        grad_x, grad_weight, grad_bias, grad_residual = grads
        if grad_residual is not None:  # only a direct caller of the operator asks for a copy
            grad_residual.copy_(incoming.grad)
        return kernels.dense_backward(
            self.stencil,
            incoming.grad,
            self.x,
            self.weight.contiguous(),
            self.relu_input,
            incoming.kept if self.relu else None,
            incoming.kept if self.pool else None,
            grad_x,
            grad_weight,
            grad_bias,
        )

    def _in_pytorch(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=layout_of(x, True)) if self.channels_last else x
        x = x.relu() if self.relu_input else x
        y = convolve_rounded(x, self.weight, self.bias, self.stencil, self._groups())
        y = y.relu_() if self.relu else y
        y = y if self.residual is None else y + self.residual
        return F.max_pool2d(y, 2) if self.pool else y

    def stock(self) -> Results:
        return (self._in_pytorch(self.x),)

    def reference(self, kept: Maybe = None) -> Results:
        return (self._in_pytorch(self.x.to(self.weight.dtype)).to(self.x.dtype),)

    def flops(self, output: Sequence[int]) -> int:
        pixels = self.x.shape[0] * prod(self.stencil.output_size(self.x.shape[2:]))
        return 2 * pixels * self.weight.numel()


@register
@dataclass(slots=True)
class NarrowDense(Dense):
    """For inference, so a pool keeps no winners."""

    name = "narrow_dense"

    def check(self) -> Sequence[Output]:
        return Dense.check(self)[:1]

    def beats_vendor(self, kernels: Kernels) -> bool:
        return kernels.beats_vendor(Dense.name, self.x, self.weight, self.stencil)

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        tensors = (self.x, self.weight.contiguous(), contiguous(self.bias), self.residual)
        neighbours = (self.relu_input, self.relu, self.pool)
        return kernels.narrow_dense_forward(self.stencil, *tensors, *neighbours, outputs[0])

    def kept(self) -> int | None:
        raise RuntimeError(f"{self.name} is for inference, and cannot be differentiated")
