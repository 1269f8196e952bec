"""The block: a depthwise stencil, a ReLU, a 1x1 and a residual in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..kernels.interface import Kernels, Maybe
from ..stencil import POINT, Stencil
from .call import Call, Incoming, Output, Results, stencil_refusal
from .checks import check_activation, check_parameters, checked_output_size, contiguous
from .dense import Neighbours, dense
from .depthwise import depthwise
from .layouts import like
from .reference import apply_affine, convolve
from .registration import register
from .routing import run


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

    skip is shortcut @ x, or x. `weight` is (C, K), `affine` (2, C), and the two 1x1s (O, C) or
    (O, C, 1, 1).
    """
    return run(Block(x, weight, hidden_bias, affine, pointwise, shortcut, bias, stencil))[0]


def after_depthwise(
    x: Tensor, hidden: Tensor, pointwise: Tensor, shortcut: Maybe, bias: Maybe
) -> Tensor:
    """The rest of a block whose hidden values are in memory."""
    skip = x if shortcut is None else dense(x, _one_tap(shortcut), None, POINT)
    return dense(hidden, _one_tap(pointwise), bias, POINT, skip, Neighbours(relu_input=True))


def _one_tap(product: Tensor) -> Tensor:
    return product.unsqueeze(2) if product.dim() == 2 else product.flatten(2)


def _matrix(product: Tensor) -> Tensor:
    return product.contiguous() if product.dim() == 2 else product.flatten(1).contiguous()


@register
@dataclass(slots=True)
class Block(Call):
    name = "block"
    is_product = True

    x: Tensor
    weight: Tensor
    hidden_bias: Maybe
    affine: Maybe
    pointwise: Tensor
    shortcut: Maybe
    bias: Maybe
    stencil: Stencil

    def tensors(self) -> Sequence[Maybe]:
        return (
            self.x,
            self.weight,
            self.hidden_bias,
            self.affine,
            self.pointwise,
            self.shortcut,
            self.bias,
        )

    def constants(self) -> tuple[Any, ...]:
        return (self.stencil,)

    def check(self) -> Sequence[Output]:
        x = self.x
        check_activation("input", x, ranks=(4,))
        if not self.stencil.keeps_size:
            raise ValueError(f"a block's stencil must keep the size, unlike {self.stencil}")
        size = checked_output_size(x, self.stencil)
        channels = x.shape[1]
        outputs = channels if self.shortcut is None else self.pointwise.shape[0]
        product = (outputs, channels, 1, 1) if self.pointwise.dim() == 4 else (outputs, channels)
        check_parameters(
            x,
            weight=(self.weight, (channels, len(self.stencil.taps))),
            hidden_bias=(self.hidden_bias, (channels,)),
            affine=(self.affine, (2, channels)),
            pointwise=(self.pointwise, product),
            shortcut=(self.shortcut, product),
            bias=(self.bias, (outputs,)),
        )
        return (Output.activation(x, (x.shape[0], outputs, *size)),)

    def refusal(self, kernels: Kernels) -> str | None:
        return stencil_refusal(self.stencil)

    def beats_vendor(self, kernels: Kernels) -> bool:
        return kernels.beats_vendor(self.name, self.x, self.pointwise, self.stencil)

    def _hidden_layer(self) -> tuple[Tensor, Tensor, Maybe, Maybe]:
        weight = self.weight.contiguous()
        return self.x, weight, contiguous(self.hidden_bias), contiguous(self.affine)

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        shortcut = None if self.shortcut is None else _matrix(self.shortcut)
        products = (_matrix(self.pointwise), shortcut, contiguous(self.bias))
        return kernels.block_forward(self.stencil, *self._hidden_layer(), *products, outputs[0])

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        grad_x, grad_weight, grad_hidden_bias, grad_affine = grads[:4]
        grad_pointwise, grad_shortcut, grad_bias = grads[4:]
        x, weight, hidden_bias, affine = self._hidden_layer()
        grad = incoming.grad
        grad_hidden = like(x)
        given = (self.stencil, grad, x, weight, hidden_bias, affine, _matrix(self.pointwise))
        grad_pointwise = None if grad_pointwise is None else _matrix(grad_pointwise)
        first = kernels.block_backward(*given, grad_hidden, grad_pointwise, grad_bias)
        grad_skip: Maybe = grad
        if self.shortcut is not None:
            grad_skip = None if grad_x is None else like(x)
            matrix = _one_tap(self.shortcut).contiguous()
            grad_matrix = None if grad_shortcut is None else _one_tap(grad_shortcut)
            kernels.dense_backward(
                POINT, grad, x, matrix, False, None, None, grad_skip, grad_matrix, None
            )
        wanted = (grad_x, grad_weight, grad_hidden_bias, grad_affine)
        last = kernels.depthwise_backward(
            self.stencil, grad_hidden, x, weight, affine, grad_skip, *wanted
        )
        return f"{first}, then {last}"

    def stock(self) -> Results:
        """Its steps apart, each of which may still run on our kernels."""
        normed = self.x
        if self.affine is not None:
            scale, shift = self.affine.unbind()
            normed = depthwise(normed, scale.unsqueeze(1), shift, POINT)
        hidden = depthwise(normed, self.weight, self.hidden_bias, self.stencil)
        return (after_depthwise(self.x, hidden, self.pointwise, self.shortcut, self.bias),)

    def reference(self, kept: Maybe = None) -> Results:
        x = self.x.to(self.weight.dtype)
        normed = apply_affine(x, self.affine)
        weight = self.weight.unsqueeze(1)
        hidden = convolve(normed, weight, self.hidden_bias, self.stencil, x.shape[1]).relu()
        skip = x if self.shortcut is None else convolve(x, _one_tap(self.shortcut), None, POINT)
        y = skip + convolve(hidden, _one_tap(self.pointwise), self.bias, POINT)
        return (y.to(self.x.dtype),)

    def flops(self, output: Sequence[int]) -> int:
        products = 1 if self.shortcut is None else 2
        return 2 * self.x.numel() * (len(self.stencil.taps) + products * output[1])
