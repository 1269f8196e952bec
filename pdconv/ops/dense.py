"""The dense stencil: a convolution over any list of taps, with its neighbours fused in."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..stencil import POINT, Stencil
from .checks import check_parameters, check_tensor, checked_output_size, contiguous, no_autocast
from .dispatch import folds_on_kernels, kernels_for, lookup, stencil_refusal, use_kernels
from .operator import Maybe, Operator, empty, is_channels_last, layout_of
from .pool import allocate_pooled, max_pool, pooled_shape
from .reference import convolve
from .rounding import round_keeping_sum


class Neighbours(NamedTuple):
    """What is fused around a convolution: pool?(relu?(convolution(relu?(x))) + residual)."""

    relu_input: bool = False
    relu: bool = False
    pool: bool = False
    channels_last: bool = False  # the output's layout, whatever the input's


NONE = Neighbours()
_MANY_WEIGHTS = 24 << 10


def dense(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    stencil: Stencil,
    residual: Maybe = None,
    neighbours: Neighbours = NONE,
) -> Tensor:
    """`weight` is (O, C / groups, K), which tells the groups."""
    relu_input, relu, pool, channels_last = neighbours
    refusal = stencil_refusal(stencil) or _refusal(x, weight, stencil)
    if not use_kernels("dense", x, refusal, (weight, stencil)):
        _check(x, weight, bias, residual, stencil)
        x = x.contiguous(memory_format=layout_of(x, True)) if channels_last else x
        weight = round_keeping_sum(weight, x.dtype, is_channels_last(x))
        bias = None if bias is None else bias.to(x.dtype)
        return _reference(x, weight, bias, residual, stencil, relu_input, relu, pool)
    # The backward reads the ReLU's mask off its output, which the residual would hide.
    adds_later = relu and residual is not None and torch.is_grad_enabled()
    pools = pool and not relu and residual is None and kernels_for(x).general_dense
    flags = (relu_input, relu, pools, channels_last)
    y = _native(x, weight, bias, None if adds_later else residual, stencil.text, *flags)[0]
    if adds_later:
        check_tensor("residual", residual, y.shape, x, x.dtype)
        y = y + residual
    return max_pool(y) if pool and not pools else y


def times_matrix(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows @ matrix, for a small matrix. With many rows, a 1x1 of ours is three times quicker."""
    if rows.numel() >= _MANY_WEIGHTS and folds_on_kernels(rows):
        pixels = rows.view(1, 1, *rows.shape).permute(0, 3, 1, 2)
        flags = Neighbours(channels_last=True)
        y = _native(pixels, matrix.T.unsqueeze(2), None, None, POINT.text, *flags)[0]
        return y.permute(0, 2, 3, 1).view(rows.shape[0], -1)
    with no_autocast(rows):
        return rows.mm(matrix)


def _refusal(x: Tensor, weight: Tensor, stencil: Stencil) -> str | None:
    if stencil.stride == (1, 1) and weight.shape[1] == x.shape[1]:
        return None
    kernels = lookup(x)
    if isinstance(kernels, str) or kernels.general_dense:
        return None
    return f"on {x.device.type}, the dense kernels take neither strides nor groups"


def _groups(x: Tensor, weight: Tensor) -> int:
    """1 if the weight fits no number of groups, which `_check` then reports."""
    inputs = weight.shape[1]
    fits = 0 < inputs < x.shape[1] and x.shape[1] % inputs == 0
    return x.shape[1] // inputs if fits and weight.shape[0] % (x.shape[1] // inputs) == 0 else 1


def _check(
    x: Tensor, weight: Tensor, bias: Maybe, residual: Maybe, stencil: Stencil
) -> tuple[int, ...]:
    shape = (x.shape[0], weight.shape[0], *checked_output_size(x, stencil))
    check_parameters(
        x,
        weight=(weight, (shape[1], x.shape[1] // _groups(x, weight), len(stencil.taps))),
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
) -> Tensor:
    y = convolve(x.relu() if relu_input else x, weight, bias, stencil, _groups(x, weight))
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
        if pool and (relu or residual is not None):
            raise ValueError("dense takes no ReLU or residual before a pool")
        if refusal := _refusal(x, weight, stencil):
            raise ValueError(refusal)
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
