"""The block: a depthwise stencil, a ReLU, a 1x1 and a residual in one pass."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from ..stencil import POINT, Stencil
from .checks import check_activation, check_parameters, checked_output_size, contiguous
from .dense import Neighbours, dense
from .depthwise import depthwise
from .dispatch import stencil_refusal, use_kernels
from .operator import Maybe, Operator, empty, like
from .reference import apply_affine, convolve


def block(
    x: Tensor,
    weight: Tensor,
    hidden_bias: Maybe,
    affine: Maybe,
    pointwise: Tensor,
    shortcut: Maybe,
    bias: Maybe,
    stencil: Stencil,
) -> Tensor:
    """skip + pointwise @ relu(stencil(affine(x)) + hidden_bias) + bias.

    skip is shortcut @ x, or x. `weight` is (C, K), `affine` (2, C), and the two 1x1s (O, C).
    """
    tensors = (x, weight, hidden_bias, affine, pointwise, shortcut, bias)
    if use_kernels("block", x, stencil_refusal(stencil), (pointwise, stencil)):
        return _native(*tensors, stencil.text)
    _check(*tensors, stencil)
    normed = x if affine is None else depthwise(x, affine[0].unsqueeze(1), affine[1], POINT)
    hidden = depthwise(normed, weight, hidden_bias, stencil)
    skip = x if shortcut is None else dense(x, shortcut.unsqueeze(2), None, POINT)
    return dense(hidden, pointwise.unsqueeze(2), bias, POINT, skip, Neighbours(relu_input=True))


def _check(*inputs: Any) -> tuple[int, ...]:
    x, weight, hidden_bias, affine, pointwise, shortcut, bias, stencil = inputs
    check_activation("input", x, ranks=(4,))
    if not stencil.keeps_size:
        raise ValueError(f"a block's stencil must keep the size, unlike {stencil}")
    size, channels = checked_output_size(x, stencil), x.shape[1]
    outputs = channels if shortcut is None else pointwise.shape[0]
    check_parameters(
        x,
        weight=(weight, (channels, len(stencil.taps))),
        hidden_bias=(hidden_bias, (channels,)),
        affine=(affine, (2, channels)),
        pointwise=(pointwise, (outputs, channels)),
        shortcut=(shortcut, (outputs, channels)),
        bias=(bias, (outputs,)),
    )
    return (x.shape[0], outputs, *size)


class Block(Operator):
    name = "block"
    tensors = ("x", "weight", "hidden_bias", "affine", "pointwise", "shortcut", "bias")
    constants = "str stencil"

    def allocate(self, *inputs: Any) -> Sequence[Tensor]:
        return (empty(inputs[0], _check(*inputs[:-1], Stencil.parse(inputs[-1]))),)

    def forward(self, kernels: Any, outputs: Sequence[Tensor], *inputs: Any) -> None:
        x, *parameters, stencil = inputs
        kernels.block_forward(Stencil.parse(stencil), x, *map(contiguous, parameters), *outputs)

    def backward(self, kernels: Any, grads: Sequence[Maybe], *arguments: Any) -> None:
        grad, _, _, x, *parameters, text = arguments
        weight, hidden_bias, affine, pointwise, shortcut, _ = map(contiguous, parameters)
        d_x, d_weight, d_hidden_bias, d_affine, d_pointwise, d_shortcut, d_bias = grads
        stencil, d_hidden, d_skip = Stencil.parse(text), like(x), grad
        kernels.block_backward(
            stencil, grad, x, weight, hidden_bias, affine, pointwise, d_hidden, d_pointwise, d_bias
        )
        if shortcut is not None:
            d_skip = None if d_x is None else like(x)
            matrix = shortcut.unsqueeze(2)
            d_matrix = None if d_shortcut is None else d_shortcut.unsqueeze(2)
            kernels.dense_backward(
                POINT, grad, x, matrix, False, None, None, d_skip, d_matrix, None
            )
        kernels.depthwise_backward(
            stencil, d_hidden, x, weight, affine, d_skip, d_x, d_weight, d_hidden_bias, d_affine
        )

    def reference(self, *inputs: Any) -> Tensor:
        x, weight, hidden_bias, affine, pointwise, shortcut, bias, text = inputs
        wide, stencil = x.to(weight.dtype), Stencil.parse(text)
        normed = apply_affine(wide, affine)
        hidden = convolve(normed, weight.unsqueeze(1), hidden_bias, stencil, x.shape[1]).relu()
        skip = wide if shortcut is None else convolve(wide, shortcut.unsqueeze(2), None, POINT)
        return (skip + convolve(hidden, pointwise.unsqueeze(2), bias, POINT)).to(x.dtype)

    def flops(self, output_shape: Sequence[int], *shapes: Any) -> int:
        x, weight, _, _, pointwise, shortcut = shapes[:6]
        products = 1 if shortcut is None else 2
        return 2 * prod(x) * (weight[1] + products * pointwise[0])


_native = Block().register()
