"""Deformable convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Maybe
from ..plan import Size
from .call import Call, Incoming, Output, Results
from .checks import (
    autocast,
    check_activation,
    check_parameters,
    check_tensor,
    contiguous,
    real_dtype,
    widened,
)
from .deform_geometry import Geometry, make_geometry
from .deform_onnx import exporting_deform_conv, onnx_node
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
        _field(offset, x),
        None if mask is None else _field(mask, x),
        widened(weight),
        None if bias is None else widened(bias),
    )
    return run(Deform(*inputs, geometry))[0]


def _field(field: Tensor, x: Tensor) -> Tensor:
    """An offset or mask in a dtype that goes with x. Integers are left for `_check` to refuse."""
    keep = field.dtype == x.dtype or not field.is_floating_point()
    return field if keep else field.to(real_dtype(x))


def _check(
    x: Tensor, offset: Tensor, mask: Maybe, weight: Tensor, bias: Maybe, geometry: Geometry
) -> tuple[int, ...]:
    for name, tensor in (("input", x), ("offset", offset), ("mask", mask), ("weight", weight)):
        if tensor is not None:
            check_activation(name, tensor, (4,))
    if 0 in x.shape[1:] or 0 in weight.shape:
        raise ValueError(
            f"only the batch may be empty, but input has shape {tuple(x.shape)} "
            f"and weight {tuple(weight.shape)}"
        )
    batch, channels = x.shape[:2]
    out_channels, group_channels, kernel_height, kernel_width = weight.shape
    if channels % group_channels or out_channels % (channels // group_channels):
        raise ValueError(
            f"weight of shape {tuple(weight.shape)} does not fit an input of {channels} channels: "
            "it must be (out, in / groups, kh, kw), with groups dividing both in and out"
        )
    taps = kernel_height * kernel_width
    offset_groups = offset.shape[1] // (2 * taps)
    if offset_groups == 0 or offset.shape[1] % (2 * taps) or channels % offset_groups:
        raise ValueError(
            f"offset has {offset.shape[1]} channels, but needs {2 * taps} for each offset group, "
            f"and the offset groups must divide the input's {channels} channels"
        )
    size = geometry.output_size(x.shape[2:], weight.shape[2:])
    for name, field, per_tap in (("offset", offset, 2), ("mask", mask, 1)):
        dtype = x.dtype if field is not None and field.dtype == x.dtype else real_dtype(x)
        check_tensor(name, field, (batch, per_tap * offset_groups * taps, *size), x, dtype)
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
        if min(self.geometry[:4]) < 1 or min(self.geometry) < 0:
            raise ValueError(f"{self.geometry} has a step below 1 or a padding below 0")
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
        compute = onnx_node if exporting_deform_conv() else reference
        return (compute(*self.tensors(), self.geometry),)

    def reference(self, kept: Maybe = None) -> Results:
        return (reference(*self.tensors(), self.geometry),)

    def flops(self, output: Sequence[int]) -> int:
        return 2 * prod(output) * prod(self.weight.shape[1:])
