"""Deformable convolution."""

from collections.abc import Sequence
from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor

from ..plan import Size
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
from .deform_reference import exporting_to_onnx, onnx_node, reference
from .dispatch import use_kernels
from .operator import Maybe, Operator, empty, layout_of


class DeformKernels(Protocol):
    """What a device must compute, under the conventions of `Kernels`, with two differences.

    `offset` and `mask` have x's dtype or the parameters'. `weight` is (O, C / groups, kh, kw) and
    dense in either layout, and its gradient has the same layout.
    """

    def deform_forward(
        self,
        geometry: Sequence[int],
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        bias: Maybe,
        out: Tensor,
    ) -> None: ...

    def deform_backward(
        self,
        geometry: Sequence[int],
        grad: Tensor,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        grad_x: Maybe,
        grad_offset: Maybe,
        grad_mask: Maybe,
        grad_weight: Maybe,
    ) -> None: ...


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
    if use_kernels("deform", x):
        return _native(*inputs, list(geometry))
    _check(*inputs, geometry)
    return (onnx_node if exporting_to_onnx() else reference)(*inputs, geometry)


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


def _dense(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=layout_of(weight))


class Deform(Operator):
    name = "deform"
    tensors = ("x", "offset", "mask", "weight", "bias")
    constants = "int[] geometry"

    def allocate(self, *inputs: Any) -> Sequence[Tensor]:
        x, offset, mask, weight, bias, geometry = inputs
        if min(geometry[:4]) < 1 or min(geometry) < 0:
            raise ValueError(f"{Geometry(*geometry)} has a step below 1 or a padding below 0")
        return (empty(x, _check(x, offset, mask, weight, bias, Geometry(*geometry))),)

    def forward(self, kernels: DeformKernels, outputs: Sequence[Tensor], *inputs: Any) -> None:
        x, offset, mask, weight, bias, geometry = inputs
        kernels.deform_forward(
            geometry, x, offset, mask, _dense(weight), contiguous(bias), *outputs
        )

    def backward(self, kernels: DeformKernels, grads: Sequence[Maybe], *arguments: Any) -> None:
        grad, _, _, x, offset, mask, weight, _, geometry = arguments
        *sampled, grad_bias = grads
        if any(wanted is not None for wanted in sampled):
            kernels.deform_backward(geometry, grad, x, offset, mask, _dense(weight), *sampled)
        if grad_bias is not None:
            torch.sum(grad, (0, 2, 3), dtype=grad_bias.dtype, out=grad_bias)

    def reference(self, *inputs: Any) -> Tensor:
        x, offset, mask, weight, bias, geometry = inputs
        return reference(x, offset, mask, weight, bias, Geometry(*geometry))

    def flops(self, output_shape: Sequence[int], *shapes: Any) -> int:
        return 2 * prod(output_shape) * prod(shapes[3][1:])


_native = Deform().register()
