"""Deformable convolution on a GPU: our sampling kernels around PyTorch's matrix products."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .cuda_sampling import SamplingKernels
from .interface import Maybe

# Sampled values in one chunk. This bounds the scratch memory, and keeps the kernels' counts 32-bit.
CHUNK_VALUES = 2**24
# A depthwise chunk stores no samples, so it can be larger.
_DEPTHWISE_CHUNKS = 8
# How many pixels one thread sums for a depthwise weight's gradient.
_PIXELS_PER_PARTIAL = 16


class _Chunk(NamedTuple):
    """A rectangle of some images' output. Its first fields begin every kernel's arguments."""

    geometry: Sequence[int]
    x: Tensor
    offset: Tensor
    mask: Maybe
    weight: Tensor
    place: tuple[slice, ...]

    @property
    def arguments(self) -> tuple[Sequence[int], Tensor, Tensor, Maybe, Tensor]:
        return self.geometry, self.x, self.offset, self.mask, self.weight

    @property
    def pixels(self) -> int:
        return self.offset.numel() // self.offset.shape[1]

    def of(self, tensor: Maybe) -> Maybe:
        return None if tensor is None else tensor[self.place]

    def new_columns(self) -> Tensor:
        """(pixels, groups, taps * channels of a group)."""
        groups = self.x.shape[1] // self.weight.shape[1]
        return self.x.new_empty(self.pixels, groups, self.weight.shape[1:].numel())


class DeformOnCuda(SamplingKernels):
    def deform_forward(
        self,
        geometry: Sequence[int],
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        weight: Tensor,
        bias: Maybe,
        out: Tensor,
    ) -> str:
        taps, matrices = _arranged(weight, x)
        for _, chunks in _batches(geometry, x, offset, mask, weight):
            for chunk in chunks:
                target = out[chunk.place]
                if matrices is None:
                    result = _workspace(target, x.dtype)
                    self.deform_filter(*chunk.arguments, taps, bias, result)
                    target.copy_(result)
                else:
                    self._dense_forward(chunk, matrices, bias, target)
        return _path(matrices)

    def _dense_forward(self, chunk: _Chunk, matrices: Tensor, bias: Maybe, target: Tensor) -> None:
        groups, outputs, _ = matrices.shape
        columns = chunk.new_columns()
        self.deform_columns(*chunk.arguments, columns)
        target = target.unflatten(1, (groups, outputs)).permute(1, 0, 3, 4, 2)
        result = _multiply(columns.transpose(0, 1), matrices.mT).view(target.shape)
        if bias is None:
            target.copy_(result)
        else:
            torch.add(result, bias.view(groups, 1, 1, 1, outputs), out=target)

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
    ) -> str:
        taps, matrices = _arranged(weight, x)
        weight_sums = None if grad_weight is None else grad_weight.zero_().permute(0, 2, 3, 1)
        for images, chunks in _batches(geometry, x, offset, mask, weight):
            sums = None if grad_x is None else _workspace(grad_x[images], weight.dtype).zero_()
            for chunk in chunks:
                grads = (sums, chunk.of(grad_offset), chunk.of(grad_mask))
                incoming = _channels_last(grad[chunk.place])
                if matrices is None:
                    self._depthwise_backward(chunk, incoming, taps, grads, weight_sums)
                else:
                    self._dense_backward(chunk, incoming, matrices, grads, weight_sums)
            if grad_x is not None and sums is not None:
                grad_x[images].copy_(sums)
        return _path(matrices)

    def _dense_backward(
        self, chunk: _Chunk, grad: Tensor, matrices: Tensor, grads: Sequence[Maybe], sums: Maybe
    ) -> None:
        grad = grad.permute(0, 2, 3, 1).reshape(-1, *matrices.shape[:2]).transpose(0, 1)
        columns = chunk.new_columns()
        if any(wanted is not None for wanted in grads):
            torch.bmm(grad, matrices, out=columns.transpose(0, 1))
            self._differentiate(chunk, columns, None, None if sums is None else columns, *grads)
        else:
            self.deform_columns(*chunk.arguments, columns)
        if sums is not None:
            sums += _multiply(grad.mT, columns.transpose(0, 1)).view(sums.shape)

    def _depthwise_backward(
        self, chunk: _Chunk, grad: Tensor, taps: Maybe, grads: Sequence[Maybe], sums: Maybe
    ) -> None:
        self._differentiate(chunk, grad, taps, None, *grads)
        if sums is not None:
            shares = -(-chunk.pixels // _PIXELS_PER_PARTIAL)
            partials = sums.new_empty(shares, sums.shape[1:].numel(), sums.shape[0])
            self.deform_filter_gradient(*chunk.arguments, grad, partials)
            sums += partials.sum(0).mT.view(sums.shape)

    def _differentiate(
        self, chunk: _Chunk, incoming: Tensor, taps: Maybe, columns: Maybe, *grads: Maybe
    ) -> None:
        grad_x, grad_offset, grad_mask = grads
        fields = (grad_offset, grad_mask)
        if grad_x is not None and torch.are_deterministic_algorithms_enabled():
            keys = grad_x.new_empty(chunk.offset.numel() // 2, dtype=torch.int64)
            self.deform_keys(*chunk.arguments, keys.view(torch.uint8))
            keys, order = [tensor.view(torch.uint8) for tensor in keys.sort(stable=True)]
            self.deform_scatter_in_order(*chunk.arguments, incoming, taps, keys, order, grad_x)
            grad_x = None
        if any(wanted is not None for wanted in (columns, grad_x, *fields)):
            wide = grad_x is None or _has_wide_atomics(grad_x.device)
            self.deform_differentiate(
                *chunk.arguments, incoming, taps, wide, columns, grad_x, *fields
            )


def _path(matrices: Maybe) -> str:
    return "CUDA C++" if matrices is None else "CUDA C++ and cuBLAS"


@cache
def _has_wide_atomics(device: torch.device) -> bool:
    """Without them, atomic additions coalesce only if each thread takes one channel."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (9, 0)


def _is_depthwise(weight: Tensor, x: Tensor) -> bool:
    return weight.shape[:2] == (x.shape[1], 1)


def _arranged(weight: Tensor, x: Tensor) -> tuple[Maybe, Maybe]:
    """Either a depthwise weight as (taps, channels), or a matrix for each group's columns."""
    if _is_depthwise(weight, x):
        return weight.flatten(1).mT.clone(memory_format=torch.contiguous_format), None
    matrices = weight.permute(0, 2, 3, 1).to(x.dtype, memory_format=torch.contiguous_format)
    return None, matrices.reshape(x.shape[1] // weight.shape[1], -1, weight.shape[1:].numel())


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    # With `out`, autocast leaves the product alone.
    return torch.bmm(a, b, out=a.new_empty(*a.shape[:2], b.shape[2]))


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _workspace(target: Tensor, dtype: torch.dtype) -> Tensor:
    """`target` itself if it is channels-last and of this dtype, or else such a tensor."""
    if target.dtype == dtype and target.is_contiguous(memory_format=torch.channels_last):
        return target
    return torch.empty_like(target, dtype=dtype, memory_format=torch.channels_last)


def _batches(
    geometry: Sequence[int], x: Tensor, offset: Tensor, mask: Maybe, weight: Tensor
) -> Iterator[tuple[slice, list[_Chunk]]]:
    """Runs of images with their chunks: several images in one chunk, or one image in several."""
    batch, _, height, width = offset.shape
    values = CHUNK_VALUES * (_DEPTHWISE_CHUNKS if _is_depthwise(weight, x) else 1)
    pixels = max(1, values // (x.shape[1] * weight.shape[2:].numel()))
    # With a stride, the copy of the input can outweigh the samples.
    together = max(1, min(pixels // (height * width), values // x.shape[1:].numel()))
    stride_y, stride_x, dilation_y, dilation_x, top, left = geometry[:6]
    for images in _runs(batch, together):
        inputs = _channels_last(x[images])
        chunks = []
        for rows, columns in product(_runs(height, max(1, pixels // width)), _runs(width, pixels)):
            corner = (top - rows.start * stride_y, left - columns.start * stride_x)
            moved = (stride_y, stride_x, dilation_y, dilation_x, *corner)
            place = (images, slice(None), rows, columns)
            masks = None if mask is None else mask[place]
            chunks.append(_Chunk(moved, inputs, offset[place], masks, weight, place))
        yield images, chunks


def _runs(count: int, longest: int) -> list[slice]:
    """The fewest runs of about equal length."""
    runs = -(-count // longest)
    return [slice(count * i // runs, count * (i + 1) // runs) for i in range(runs)]
