"""Activations as the kernels address them: for each sample, a matrix of pixels by channels."""

from math import gcd, prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Pixel numbers are 32-bit, with room for a tile's overhang. Addresses are 64-bit.
MAX_PIXELS = 2**31 - 2**16


class Pixels(NamedTuple):
    """Triton widens a load only if it knows the alignment, and by itself it notices only multiples
    of 16. So strides come divided by the constant `grain`, and the kernel multiplies them back."""

    data: Tensor
    sample_stride: int
    outer_stride: int  # of the pixels if `interleaved`, else of the channels; the other is 1
    grain: Any
    interleaved: Any
    channels: Any


class Extent(NamedTuple):
    """A sample's size. The pixel count is `grains * grain`."""

    frames: int
    rows: int
    columns: int
    grains: int
    grain: Any


def pixels(x: Tensor | None) -> Pixels | None:
    """Copies only a view whose pixels are unevenly spaced, or in which nothing is adjacent."""
    if x is None:
        return None
    matrices = x.flatten(2)
    samples, channels, count = matrices.shape
    interleaved = matrices.stride(1) == 1 and channels > 1
    if not interleaved and matrices.stride(2) != 1 and count > 1:
        matrices = matrices.contiguous()
    sample_stride = matrices.stride(0) if samples > 1 else 0
    outer_stride = matrices.stride(2) if interleaved else matrices.stride(1) * (channels > 1)
    grain = gcd(sample_stride, outer_stride, 8)
    constants = map(tl.constexpr, (grain, interleaved, channels))
    return Pixels(matrices, sample_stride // grain, outer_stride // grain, *constants)


def extent(x: Tensor) -> Extent:
    count = prod(x.shape[2:])
    if count > MAX_PIXELS:
        raise ValueError(f"a sample has {count} pixels and the GPU kernels take {MAX_PIXELS}")
    # Only planes are read along their pixels; elsewhere a grain would just compile more kernels.
    grain = 1 if x.stride(1) == 1 else gcd(count, 8)
    frames = x.shape[2] if x.dim() == 5 else 1
    return Extent(frames, x.shape[-2], x.shape[-1], count // grain, tl.constexpr(grain))


def tile_count(x: Tensor, tile_pixels: int) -> int:
    return x.shape[0] * -(-prod(x.shape[2:]) // tile_pixels)


def real_dtype(x: Tensor) -> tl.dtype:
    return tl.float64 if x.dtype == torch.float64 else tl.float32


@triton.jit
def pixel_tile(size, index, PIXELS: tl.constexpr):
    """The sample of a tile, a column of its pixels' numbers, and which of those exist."""
    count = size.grains * size.grain
    tiles = (count + PIXELS - 1) // PIXELS
    pixel = (index % tiles) * PIXELS + tl.arange(0, PIXELS)[:, None]
    return index // tiles, pixel, pixel < count


@triton.jit
def addresses(x, sample, pixel, channel):
    start = sample.to(tl.int64) * x.sample_stride
    if x.interleaved:
        offsets = (start + pixel.to(tl.int64) * x.outer_stride) * x.grain + channel
    else:
        offsets = (start + channel.to(tl.int64) * x.outer_stride) * x.grain + pixel
    return x.data + offsets


@triton.jit
def read_beside(x, centres, pixel_count, inside):
    """Reads so many pixels past some addresses."""
    if x.interleaved:
        centres += tl.cast(pixel_count, tl.int64) * x.outer_stride * x.grain
    else:
        centres += pixel_count
    return tl.load(centres, inside, 0.0)


@triton.jit
def read(x, sample, pixel, channel, inside):
    return tl.load(addresses(x, sample, pixel, channel), inside & (channel < x.channels), 0.0)


@triton.jit
def write(x, sample, pixel, channel, inside, values):
    values = values.to(x.data.dtype.element_ty)
    tl.store(addresses(x, sample, pixel, channel), values, inside & (channel < x.channels))
