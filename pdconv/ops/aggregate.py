"""Deformable aggregation: each channel's output is a weighted sum of its own samples.

It is the core of DCNv3 and DCNv4, and with a weight it is depthwise deformable convolution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Maybe, Window
from .call import Call, Incoming, Output, Results
from .checks import check_activation, check_parameters, contiguous, real_dtype
from .deform_geometry import MAX_SIDE, Geometry, check_field
from .deform_onnx import stock
from .deform_reference import reference
from .registration import register


def packed_channels(samples: int) -> int:
    """DCNv4 pads its offsets and masks to a multiple of 8."""
    return -(-3 * samples // 8) * 8


@register
@dataclass(slots=True)
class Aggregate(Call):
    """`Kernels.aggregate_forward` describes the tensors. A packed window has no `mask`."""

    name = "aggregate"
    activations = (0, 1, 2)

    x: Tensor
    offset: Tensor
    mask: Maybe
    # A tensor, so that a trial makes up a value with which sums are exact.
    scale: Maybe
    weight: Maybe
    bias: Maybe
    geometry: Geometry
    window: Window

    def tensors(self) -> tuple[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe]:
        return self.x, self.offset, self.mask, self.scale, self.weight, self.bias

    def constants(self) -> tuple[Any, ...]:
        return self.geometry, self.window

    def check(self) -> Sequence[Output]:
        x = self.x
        window = self.window
        check_activation("input", x, (4,))
        check_window(window, x.shape[1])
        if 0 in x.shape[1:]:
            raise ValueError(f"only the batch may be empty, but input has shape {tuple(x.shape)}")
        if window.packed and self.mask is not None:
            raise ValueError("packed offsets hold the mask, so there must be no other")
        if self.weight is None and self.bias is not None:
            raise ValueError("a bias needs a weight")
        if self.weight is not None and (window.columns_first or window.skips_centre):
            raise ValueError("a weight needs all of its taps, in its own order")
        if self.scale is not None and self.scale.requires_grad:
            raise ValueError("the offsets' scale has no gradient")
        batch, channels = x.shape[:2]
        size = self.geometry.output_size(x.shape[2:], window[:2])
        samples = window.groups * window.taps
        offsets = packed_channels(samples) if window.packed else 2 * samples
        check_field("offset", self.offset, (batch, offsets, *size), x)
        check_field("mask", self.mask, (batch, samples, *size), x)
        weight = (self.weight, (channels, 1, *window[:2]))
        check_parameters(x, scale=(self.scale, (1,)), weight=weight, bias=(self.bias, (channels,)))
        return (Output.activation(x, (batch, channels, *size)),)

    def _unpacked(self, offset: Maybe, mask: Maybe) -> Maybe:
        """The mask, or its gradient, as the kernels take it."""
        return (
            offset[:, 2 * self.window.taps :] if self.window.packed and offset is not None else mask
        )

    def _sampled(self) -> tuple[Tensor, Tensor, Maybe, Maybe, Maybe]:
        mask = self._unpacked(self.offset, self.mask)
        return self.x, self.offset, mask, self.scale, contiguous(self.weight)

    def forward(self, kernels: Kernels, outputs: Sequence[Tensor]) -> str:
        last = (contiguous(self.bias), outputs[0])
        return kernels.aggregate_forward(self.geometry, self.window, *self._sampled(), *last)

    def backward(self, kernels: Kernels, incoming: Incoming, grads: Sequence[Maybe]) -> str:
        grad_x, grad_offset, grad_mask, _, grad_weight, grad_bias = grads
        if grad_bias is not None:
            torch.sum(incoming.grad, (0, 2, 3), dtype=grad_bias.dtype, out=grad_bias)
        if self.window.packed and grad_offset is not None:
            grad_offset[:, 3 * self.window.groups * self.window.taps :].zero_()
        wanted = (grad_x, grad_offset, self._unpacked(grad_offset, grad_mask), grad_weight)
        if all(grad is None for grad in wanted):
            return ""
        given = (self.geometry, self.window, incoming.grad, *self._sampled(), *wanted)
        return kernels.aggregate_backward(*given)

    def stock(self) -> Results:
        return (stock(*self._as_convolution(), self.geometry),)

    def reference(self, kept: Maybe = None) -> Results:
        return (reference(*self._as_convolution(), self.geometry),)

    def _as_convolution(self) -> tuple[Tensor, Tensor, Maybe, Tensor, Maybe]:
        """The tensors of the depthwise deformable convolution that gives the same result."""
        x, offset, mask, scale, weight, bias = self.tensors()
        window = self.window
        real = real_dtype(x)
        if weight is None:
            weight = x.new_ones(int(x.shape[1]), 1, *window[:2], dtype=real)
        if scale is None and not any(window[3:]):
            return x, offset, mask, weight, bias
        pairs, masks, steps = _sources(window, self.geometry)
        mask = offset if window.packed else mask
        mask = None if mask is None else _picked(mask, masks)
        moved = _picked(offset.to(real), pairs)
        if scale is not None:
            moved = scale * moved + (scale - 1) * moved.new_tensor(steps)[:, None, None]
        if window.skips_centre:  # it samples far away, as zero times a pixel may be NaN
            moved = moved.masked_fill(_is_absent(pairs, x), 2 * MAX_SIDE)
        return x, moved, mask, weight, bias

    def flops(self, output: Sequence[int]) -> int:
        return 2 * prod(output) * self.window.taps


def check_window(window: Window, channels: int) -> None:
    if window.groups < 1 or channels % window.groups:
        raise ValueError(f"{channels} channels do not divide into {window.groups} groups")
    if window.skips_centre and not (window.kernel_height % 2 and window.kernel_width % 2):
        raise ValueError(f"a kernel of size {window[:2]} has no centre to remove")
    if min(window[:2]) < 1 or window.taps < 1:
        raise ValueError(f"a kernel of size {window[:2]} leaves no tap")


def _sources(window: Window, geometry: Geometry) -> tuple[list[int], list[int], list[int]]:
    """The channel that holds each of `deform_conv2d`'s offsets, and each of its masks, or -1.

    Last comes each offset's tap's distance from the centre.
    """
    height, width = window[:2]
    taps = window.taps
    pairs: list[int] = []
    masks: list[int] = []
    steps: list[int] = []
    for group in range(window.groups):
        first_pair = group * taps * (3 if window.packed else 2)
        first_mask = first_pair + 2 * taps if window.packed else group * taps
        for place in range(height * width):
            row = place // width
            column = place % width
            steps.append(geometry.dilation_y * row - geometry.dilation_y * (height - 1) // 2)
            steps.append(geometry.dilation_x * column - geometry.dilation_x * (width - 1) // 2)
            tap = column * height + row if window.columns_first else place
            if window.skips_centre and 2 * tap == taps:
                pairs += [-1, -1]
                masks.append(-1)
                continue
            if window.skips_centre and 2 * tap > taps:
                tap -= 1
            pair = first_pair + 2 * tap
            pairs += [pair + 1, pair] if window.columns_first else [pair, pair + 1]
            masks.append(first_mask + tap)
    return pairs, masks, steps


def _picked(field: Tensor, channels: list[int]) -> Tensor:
    """Those channels, and zeros for -1."""
    index = torch.tensor([max(channel, 0) for channel in channels], device=field.device)
    picked = field.index_select(1, index)
    return picked.masked_fill(_is_absent(channels, field), 0) if -1 in channels else picked


def _is_absent(channels: list[int], like: Tensor) -> Tensor:
    return torch.tensor([channel < 0 for channel in channels], device=like.device)[:, None, None]
