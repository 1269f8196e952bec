"""A 2x2 max-pool that marks each winner with a byte, where PyTorch's takes eight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.interface import Kernels, Maybe
from .call import Call, Incoming, Output, Results
from .checks import check_activation
from .registration import register
from .routing import run


def max_pool(x: Tensor) -> Tensor:
    return run(Pool(x))[0]


def pooled_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) != 4 or shape[2] < 2 or shape[3] < 2:
        raise ValueError(f"input must be images of at least 2x2 to pool, but is {tuple(shape)}")
    return (shape[0], shape[1], shape[2] // 2, shape[3] // 2)


def pooled(images: Output) -> Sequence[Output]:
    """The pool's result and its winners."""
    halved = pooled_shape(images.shape)
    return Output(halved, images.dtype, images.layout), Output(halved, torch.uint8, images.layout)


@register
@dataclass(slots=True)
class Pool(Call):
    name = "pool"

    x: Tensor

    def tensors(self) -> Sequence[Maybe]:
        return (self.x,)

    def constants(self) -> tuple[Any, ...]:
        return ()

    def check(self) -> Sequence[Output]:
        check_activation("input", self.x)
        return pooled(Output.activation(self.x, self.x.shape))

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        out, winners = outputs
        return kernels.pool_forward(self.x, out, winners)

    def kept(self) -> int | None:
        return 1

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        (grad_x,) = grads
        assert incoming.kept is not None and grad_x is not None
        return kernels.pool_backward(incoming.grad, incoming.kept, grad_x)

    def stock(self) -> Results:
        return (F.max_pool2d(self.x, 2),)

    def reference(self, kept: Maybe = None) -> Results:
        return self.stock()
