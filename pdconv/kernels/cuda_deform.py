"""Deformable convolution on a GPU.

Where tensor cores can take it, it is fused. Otherwise the samples are stored, as the columns of
PyTorch's matrix products.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .cuda_aggregate import AggregateOnCuda, Sampling, channels_last
from .interface import Maybe, Window

# The samples of so many values are stored at once, or else those of one image.
CHUNK_VALUES = 2**24
_PATH = "CUDA C++ and cuBLAS"


class DeformOnCuda(AggregateOnCuda):
    def fuses(self, x: Tensor, group_channels: int) -> bool:
        """Whether Triton takes an ungrouped layer with so many channels in an offset group."""
        raise NotImplementedError

    def _is_fused(self, x: Tensor, offset: Tensor, weight: Tensor) -> bool:
        channels = x.shape[1]
        group_channels = channels // _window(offset, weight).groups
        return weight.shape[1] == channels and self.fuses(x, group_channels)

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
        matrices = _matrices(weight, x)
        if self._is_fused(x, offset, weight):
            sampling = _sampling(geometry, x, offset, mask, weight)
            return self.fused_deform_forward(*sampling[:5], matrices, bias, out)
        groups, outputs, _ = matrices.shape
        for images, sampling in _chunks(geometry, x, offset, mask, weight):
            columns = _new_columns(sampling, matrices)
            self.sample_forward(*sampling, None, None, weight.shape[1], columns.flatten(1))
            target = out[images].unflatten(1, (groups, outputs)).permute(1, 0, 3, 4, 2)
            result = _multiply(columns.transpose(0, 1), matrices.mT).view(target.shape)
            if bias is None:
                target.copy_(result)
            else:
                torch.add(result, bias.view(groups, 1, 1, 1, outputs), out=target)
        return _PATH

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
        matrices = _matrices(weight, x)
        if self._is_fused(x, offset, weight):
            sampling = _sampling(geometry, x, offset, mask, weight)
            lists = None if grad_x is None else self._lists_by_tap(sampling)
            given = (geometry, sampling.window, channels_last(grad), sampling.x, offset, mask)
            wanted = (grad_x, grad_offset, grad_mask, grad_weight)
            return self.fused_deform_backward(*given, matrices, lists, *wanted)
        run = weight.shape[1]
        sums = None if grad_weight is None else grad_weight.zero_().permute(0, 2, 3, 1)
        for images, sampling in _chunks(geometry, x, offset, mask, weight):
            incoming = channels_last(grad[images]).permute(0, 2, 3, 1)
            incoming = incoming.reshape(-1, *matrices.shape[:2]).transpose(0, 1)
            columns = _new_columns(sampling, matrices)
            grads = [_part(wanted, images) for wanted in (grad_x, grad_offset, grad_mask)]
            if any(wanted is not None for wanted in grads):
                torch.bmm(incoming, matrices, out=columns.transpose(0, 1))
                self._through_samples(sampling, None, run, columns.flatten(1), *grads)
            if sums is not None:
                self.sample_forward(*sampling, None, None, run, columns.flatten(1))
                sums += _multiply(incoming.mT, columns.transpose(0, 1)).view(sums.shape)
        return _PATH


def _window(offset: Tensor, weight: Tensor) -> Window:
    kernel = weight.shape[2:]
    return Window(kernel[0], kernel[1], offset.shape[1] // (2 * kernel.numel()))


def _sampling(
    geometry: Sequence[int], x: Tensor, offset: Tensor, mask: Maybe, weight: Tensor
) -> Sampling:
    return Sampling(geometry, _window(offset, weight), channels_last(x), offset, mask, None)


def _chunks(
    geometry: Sequence[int], x: Tensor, offset: Tensor, mask: Maybe, weight: Tensor
) -> Iterator[tuple[slice, Sampling]]:
    """The fewest runs of images, of about equal length."""
    samples = x.shape[1] * weight.shape[2:].numel() * offset.shape[2:].numel()
    # With a stride, the copy of the input can outweigh the samples.
    runs = -(-len(x) // max(1, CHUNK_VALUES // max(samples, x.shape[1:].numel())))
    for run in range(runs):
        images = slice(len(x) * run // runs, len(x) * (run + 1) // runs)
        yield images, _sampling(geometry, x[images], offset[images], _part(mask, images), weight)


def _part(tensor: Maybe, images: slice) -> Maybe:
    return None if tensor is None else tensor[images]


def _matrices(weight: Tensor, x: Tensor) -> Tensor:
    """(groups, outputs of a group, taps * channels of a group)."""
    matrices = weight.permute(0, 2, 3, 1).to(x.dtype, memory_format=torch.contiguous_format)
    return matrices.reshape(x.shape[1] // weight.shape[1], -1, weight.shape[1:].numel())


def _new_columns(sampling: Sampling, matrices: Tensor) -> Tensor:
    """(pixels, groups, taps * channels of a group)."""
    pixels = sampling.offset.numel() // sampling.offset.shape[1]
    return sampling.x.new_empty(pixels, len(matrices), matrices.shape[2])


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    # With `out`, autocast leaves the product alone.
    return torch.bmm(a, b, out=a.new_empty(*a.shape[:2], b.shape[2]))
