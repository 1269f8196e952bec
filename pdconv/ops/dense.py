"""The dense stencil: a convolution over any list of taps, with its neighbours fused in."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..stencil import Stencil
from .checks import check_parameters, check_tensor, checked_output_size, contiguous
from .dispatch import kernels_for, stencil_refusal, use_kernels
from .operator import Maybe, Operator, empty, layout_of
from .pool import allocate_pooled, max_pool, pooled_shape
from .reference import convolve, round_keeping_sum


class Neighbours(NamedTuple):
    """What is fused around a convolution: pool?(relu?(convolution(relu?(x))) + residual)."""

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
    groups: int = 1,
    residual: Maybe = None,
    fused: Neighbours = NONE,
) -> Tensor:
    """`weight` is (O, C / groups, K)."""
    relu_input, relu, pool, channels_last = fused
    refusal = stencil_refusal(stencil)
    if groups != 1:
        refusal = f"groups={groups} is neither dense nor depthwise"
    elif stencil.stride != (1, 1):
        refusal = f"the dense kernels take stride 1, not {stencil.stride}"
    # Past CDCM's reach, a tile's halo costs as a full window would.
    taps = len(stencil.taps) if stencil.span < 25 else stencil.span**2
    if not use_kernels("dense", x, refusal, (weight.shape[0], taps)):
        _check(x, weight, bias, residual, stencil, groups)
        x = x.contiguous(memory_format=layout_of(x, True)) if channels_last else x
        weight = round_keeping_sum(weight, x.dtype)
        bias = None if bias is None else bias.to(x.dtype)
        return _reference(x, weight, bias, residual, stencil, relu_input, relu, pool, groups)
    # The backward reads the ReLU's mask off its output, which the residual would hide.
    adds_later = relu and residual is not None and torch.is_grad_enabled()
    pools = pool and not relu and residual is None and kernels_for(x).fuses_pool
    flags = (relu_input, relu, pools, channels_last)
    y = _native(x, weight, bias, None if adds_later else residual, stencil.text, *flags)[0]
    if adds_later:
        check_tensor("residual", residual, y.shape, x, x.dtype)
        y = y + residual
    return max_pool(y) if pool and not pools else y


def _check(
    x: Tensor, weight: Tensor, bias: Maybe, residual: Maybe, stencil: Stencil, groups: int = 1
) -> tuple[int, ...]:
    shape = (x.shape[0], weight.shape[0], *checked_output_size(x, stencil))
    check_parameters(
        x,
        weight=(weight, (shape[1], x.shape[1] // groups, len(stencil.taps))),
        bias=(bias, shape[1:2]),
    )
    check_tensor("residual", residual, shape, x, x.dtype)
    return shape


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    residual: Maybe,
    stencil: Stencil,
    relu_input: bool,
    relu: bool,
    pool: bool,
    groups: int = 1,
) -> Tensor:
    y = convolve(x.relu() if relu_input else x, weight, bias, stencil, groups)
    y = y.relu_() if relu else y
    y = y if residual is None else y + residual
    if pool:
        pooled_shape(y.shape)
        return F.max_pool2d(y, 2)
    return y


class Dense(Operator):
    name = "dense"
    tensors = ("x", "weight", "bias", "residual")
    constants = "str stencil, bool relu_input, bool relu, bool pool, bool channels_last"
    output_count = 2  # the result, and the pool's winners or nothing
    added = "residual"

    def allocate(self, *inputs: Any) -> Sequence[Tensor]:
        x, weight, bias, residual, text, _, relu, pool, channels_last = inputs
        stencil = Stencil.parse(text)
        shape = _check(x, weight, bias, residual, stencil)
        if stencil.stride != (1, 1) or (pool and (relu or residual is not None)):
            raise ValueError("dense takes no stride, and no ReLU or residual before a pool")
        layout = layout_of(x, channels_last)
        if pool:
            return allocate_pooled(x, shape, layout)
        return empty(x, shape, layout=layout), x.new_empty(0, dtype=torch.uint8)

    def forward(self, kernels: Any, outputs: Sequence[Tensor], *inputs: Any) -> None:
        x, weight, bias, residual, stencil, relu_input, relu, pool, _ = inputs
        kernels.dense_forward(
            Stencil.parse(stencil),
            x,
            weight.contiguous(),
            contiguous(bias),
            residual,
            relu_input,
            relu,
            outputs[0],
            outputs[1] if pool else None,
        )

    def keep(self, outputs: Sequence[Tensor], *inputs: Any) -> Maybe:
        residual, _, _, relu, pool, _ = inputs[3:]
        if relu and residual is not None:
            raise ValueError("dense cannot be differentiated with both a ReLU and a residual")
        return outputs[0] if relu else outputs[1] if pool else None

    def backward(self, kernels: Any, grads: Sequence[Maybe], *arguments: Any) -> None:
        grad, kept, _, x, weight, _, _, stencil, relu_input, relu, pool, _ = arguments
        kernels.dense_backward(
            Stencil.parse(stencil),
            grad,
            x,
            weight.contiguous(),
            relu_input,
            kept if relu else None,
            kept if pool else None,
            *grads[:3],
        )

    def reference(self, *inputs: Any) -> Tensor:
        x, weight, bias, residual, stencil, *flags, _ = inputs
        y = _reference(x.to(weight.dtype), weight, bias, residual, Stencil.parse(stencil), *flags)
        return y.to(x.dtype)

    def flops(self, output_shape: Sequence[int], *shapes: Any) -> int:
        x, weight, stencil = shapes[0], shapes[1], Stencil.parse(shapes[4])
        return 2 * x[0] * prod(stencil.output_size(x[2:])) * prod(weight)


_native = Dense().register()
