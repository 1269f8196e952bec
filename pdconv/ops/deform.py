"""Deformable convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Maybe, Window
from ..plan import Size
from .aggregate import Aggregate
from .call import Call, Incoming, Output, Results
from .checks import (
    autocast,
    check_activation,
    check_parameters,
    contiguous,
    widened,
)
from .deform_geometry import Geometry, as_field, check_field, make_geometry
from .deform_onnx import stock
from .deform_reference import reference
from .layouts import layout_of
from .registration import register
from .routing import run


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = (1, 1),
    padding: Size | str = (0, 0),
    dilation: Size = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Deformable convolution, with the arguments and meaning of `torchvision.ops.deform_conv2d`.

    `offset` is (N, 2 * G * kh * kw, Ho, Wo): for each of G offset groups and each tap, dy and then
    dx, in input pixels. `mask`, for DCNv2, is (N, G * kh * kw, Ho, Wo). Sampling is bilinear, and
    the image is surrounded by zeros. The batch dimension may be left out of all three.
    """
    check_activation("input", input, (3, 4))
    check_activation("offset", offset, (input.dim(),))
    check_activation("weight", weight, (4,))
    if input.dim() == 3:
        mask = None if mask is None else mask[None]
        return deform_conv2d(
            input[None], offset[None], weight, bias, stride, padding, dilation, mask
        )[0]
    geometry = make_geometry(weight.shape[2:], stride, padding, dilation)
    x = autocast(input)
    inputs = (
        x,
        as_field(offset, x),
        None if mask is None else as_field(mask, x),
        widened(weight),
        None if bias is None else widened(bias),
    )
    if weight.shape[0] != x.shape[1] or weight.shape[1] != 1:
        return run(Deform(*inputs, geometry))[0]
    kernel = [int(length) for length in weight.shape[2:]]
    window = Window(kernel[0], kernel[1], int(_offset_groups(x, offset, weight)))
    return run(Aggregate(*inputs[:3], None, *inputs[3:], geometry, window))[0]


def _offset_groups(x: Tensor, offset: Tensor, weight: Tensor) -> int:
    if 0 in x.shape[1:] or 0 in weight.shape:
        raise ValueError(
            f"only the batch may be empty, but input has shape {tuple(x.shape)} "
            f"and weight {tuple(weight.shape)}"
        )
    pairs = 2 * weight.shape[2] * weight.shape[3]
    groups = offset.shape[1] // pairs
    if groups == 0 or offset.shape[1] % pairs or x.shape[1] % groups:
        raise ValueError(
            f"offset has {offset.shape[1]} channels, but needs {pairs} for each offset group, "
            f"and the offset groups must divide the input's {x.shape[1]} channels"
        )
    return groups


def _check(
    x: Tensor, offset: Tensor, mask: Maybe, weight: Tensor, bias: Maybe, geometry: Geometry
) -> tuple[int, ...]:
    check_activation("input", x, (4,))
    check_activation("offset", offset, (4,))
    check_activation("weight", weight, (4,))
    batch, channels = x.shape[:2]
    out_channels, group_channels, kernel_height, kernel_width = weight.shape
    if 0 not in (channels, *weight.shape) and (
        channels % group_channels or out_channels % (channels // group_channels)
    ):
        raise ValueError(
            f"weight of shape {tuple(weight.shape)} does not fit an input of {channels} channels: "
            "it must be (out, in / groups, kh, kw), with groups dividing both in and out"
        )
    samples = _offset_groups(x, offset, weight) * kernel_height * kernel_width
    size = geometry.output_size(x.shape[2:], weight.shape[2:])
    for name, field, per_tap in (("offset", offset, 2), ("mask", mask, 1)):
        check_field(name, field, (batch, per_tap * samples, *size), x)
    check_parameters(x, weight=(weight, weight.shape), bias=(bias, (out_channels,)))
    return (batch, out_channels, *size)


@register
@dataclass(slots=True)
class Deform(Call):
    name = "deform"
    activations = (0, 1, 2)

    x: Tensor
    offset: Tensor
    mask: Maybe
    weight: Tensor
    bias: Maybe
    geometry: Geometry

    def tensors(self) -> tuple[Tensor, Tensor, Maybe, Tensor, Maybe]:
        return self.x, self.offset, self.mask, self.weight, self.bias

    def constants(self) -> tuple[Any, ...]:
        return (self.geometry,)

    def check(self) -> Sequence[Output]:
        return (Output.activation(self.x, _check(*self.tensors(), self.geometry)),)

    def _sampled(self, grad_weight: Maybe = None) -> tuple[Tensor, Tensor, Maybe, Tensor]:
        layout = layout_of(self.weight if grad_weight is None else grad_weight)
        weight = self.weight.contiguous(memory_format=layout)
        return self.x, self.offset, self.mask, weight

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        bias = contiguous(self.bias)
        return kernels.deform_forward(self.geometry, *self._sampled(), bias, outputs[0])

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        grad_x, grad_offset, grad_mask, grad_weight, grad_bias = grads
        if grad_bias is not None:
            torch.sum(incoming.grad, (0, 2, 3), dtype=grad_bias.dtype, out=grad_bias)
        wanted = (grad_x, grad_offset, grad_mask, grad_weight)
        if all(grad is None for grad in wanted):
            return ""
        sampled = self._sampled(grad_weight)
        return kernels.deform_backward(self.geometry, incoming.grad, *sampled, *wanted)

    def stock(self) -> Results:
        return (stock(*self.tensors(), self.geometry),)

    def reference(self, kept: Maybe = None) -> Results:
        return (reference(*self.tensors(), self.geometry),)

    def flops(self, output: Sequence[int]) -> int:
        return 2 * prod(output) * prod(self.weight.shape[1:])
