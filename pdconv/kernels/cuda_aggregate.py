"""Deformable aggregation on a GPU, and the steps that deformable convolution shares with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from .cuda_sampling import SamplingKernels
from .interface import Maybe, Window

# How many pixels one thread sums for a depthwise weight's gradient.
_PIXELS_PER_PARTIAL = 64


class Sampling(NamedTuple):
    """The arguments that begin most kernels'. `x` is dense and channels-last."""

    geometry: Sequence[int]
    window: Window
    x: Tensor
    offset: Tensor
    mask: Maybe
    scale: Maybe


class Lists(NamedTuple):
    """The samples that share their four corners, as csrc/cuda/kernels.h describes them."""

    heads: Tensor
    nexts: Tensor
    shares: Tensor

    @staticmethod
    def empty(sampling: Sampling, per_cell: int, dtype: torch.dtype) -> "Lists":
        _, window, x, offset, *_ = sampling
        cells = (x.shape[2] + 1) * (x.shape[3] + 1)
        samples = (len(x), offset.shape[2:].numel() * window.groups * window.taps)
        heads = x.new_full((len(x), window.groups, per_cell, cells), -1, dtype=torch.int32)
        nexts = heads.new_full(samples, -1) if _is_ordered() else heads.new_empty(samples)
        shares = x.new_empty(*samples, 4, dtype=dtype)
        return Lists(heads, nexts, shares)

    def as_arguments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The bindings know no integers but bytes."""
        return self.heads.view(torch.uint8), self.nexts.view(torch.uint8), self.shares


_is_ordered = torch.are_deterministic_algorithms_enabled


class AggregateOnCuda(SamplingKernels):
    def aggregate_forward(
        self,
        geometry: Sequence[int],
        window: Window,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        scale: Maybe,
        weight: Maybe,
        bias: Maybe,
        out: Tensor,
    ) -> str:
        sampling = Sampling(geometry, window, channels_last(x), offset, mask, scale)
        with written_channels_last(out) as result:
            return self.sample_forward(*sampling, _by_tap(weight), bias, 0, result)

    def aggregate_backward(
        self,
        geometry: Sequence[int],
        window: Window,
        grad: Tensor,
        x: Tensor,
        offset: Tensor,
        mask: Maybe,
        scale: Maybe,
        weight: Maybe,
        grad_x: Maybe,
        grad_offset: Maybe,
        grad_mask: Maybe,
        grad_weight: Maybe,
    ) -> str:
        sampling = Sampling(geometry, window, channels_last(x), offset, mask, scale)
        grad = channels_last(grad)
        self._through_samples(sampling, _by_tap(weight), 0, grad, grad_x, grad_offset, grad_mask)
        if grad_weight is not None:
            parts = -(-grad.shape[2:].numel() // _PIXELS_PER_PARTIAL)
            partials = grad_weight.new_empty(len(x), parts, window.taps, x.shape[1])
            self.sample_weight_gradient(*sampling, grad, partials)
            grad_weight.copy_(partials.sum((0, 1)).mT.view(grad_weight.shape))
        return "CUDA C++"

    def _through_samples(
        self,
        sampling: Sampling,
        taps: Maybe,
        run: int,
        grad: Tensor,
        grad_x: Maybe,
        grad_offset: Maybe,
        grad_mask: Maybe,
    ) -> None:
        """From the gradient of what `sample_forward` wrote to those of the input and the fields."""
        values = (taps, run, grad)
        given = (*sampling, *values, grad_offset, grad_mask)
        if grad_x is None:
            if grad_offset is not None or grad_mask is not None:
                self.sample_differentiate(*given, False, None, None, None)
            return
        lists = Lists.empty(
            sampling, 1, torch.promote_types(grad.dtype, torch.float32)
        ).as_arguments()
        self.sample_differentiate(*given, _is_ordered(), *lists)
        with written_channels_last(grad_x) as result:
            place = (sampling.geometry, sampling.window, sampling.offset)
            self.sample_gather(*place, *values, *lists, result)

    def _lists_by_tap(self, sampling: Sampling) -> Lists:
        # What the shares gather is rounded to the input's dtype anyway, for the product.
        lists = Lists.empty(sampling, sampling.window.taps, sampling.x.dtype)
        no_gradients = (None, 0, None, None, None)
        self.sample_differentiate(*sampling, *no_gradients, _is_ordered(), *lists.as_arguments())
        return lists


def _by_tap(weight: Maybe) -> Maybe:
    if weight is None:
        return None
    return weight.flatten(1).mT.clone(memory_format=torch.contiguous_format)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


@contextmanager
def written_channels_last(target: Tensor) -> Iterator[Tensor]:
    """`target` itself if it is channels-last, or else such a tensor, which is then copied to it."""
    if target.is_contiguous(memory_format=torch.channels_last):
        yield target
    else:
        result = torch.empty_like(target, memory_format=torch.channels_last)
        yield result
        target.copy_(result)
