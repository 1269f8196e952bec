"""A 2x2 max-pool that marks each winner with a byte, where PyTorch's takes eight."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import check_activation
from .dispatch import use_kernels
from .operator import Maybe, Operator, empty, layout_of


def max_pool(x: Tensor) -> Tensor:
    if use_kernels("pool", x):
        return _native(x)[0]
    pooled_shape(x.shape)
    return F.max_pool2d(x, 2)


def pooled_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) != 4 or shape[2] < 2 or shape[3] < 2:
        raise ValueError(f"input must be images of at least 2x2 to pool, but is {tuple(shape)}")
    return (shape[0], shape[1], shape[2] // 2, shape[3] // 2)


def allocate_pooled(
    x: Tensor, shape: Sequence[int], layout: torch.memory_format
) -> tuple[Tensor, Tensor]:
    """The output and its winners, for images of the given shape."""
    shape = pooled_shape(shape)
    return empty(x, shape, layout=layout), empty(x, shape, torch.uint8, layout)


class Pool(Operator):
    name = "pool"
    tensors = ("x",)
    output_count = 2

    def allocate(self, *inputs: Any) -> Sequence[Tensor]:
        check_activation("input", inputs[0], ranks=(4,))
        return allocate_pooled(inputs[0], inputs[0].shape, layout_of(inputs[0]))

    def forward(self, kernels: Any, outputs: Sequence[Tensor], *inputs: Any) -> None:
        kernels.pool_forward(*inputs, *outputs)

    def keep(self, outputs: Sequence[Tensor], *inputs: Any) -> Maybe:
        return outputs[1]

    def backward(self, kernels: Any, grads: Sequence[Maybe], *arguments: Any) -> None:
        grad, winners, *_ = arguments
        kernels.pool_backward(grad, winners, *grads)

    def reference(self, *inputs: Any) -> Tensor:
        return F.max_pool2d(inputs[0], 2)

    def flops(self, output_shape: Sequence[int], *shapes: Any) -> int:
        return 0


_native = Pool().register()
