"""Activations as the kernels address them: for each sample, a matrix of pixels by channels."""

from functools import lru_cache
from itertools import pairwise
from math import gcd, prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...stencil import MAX_CACHED
from ..interface import KernelError
from .launches import Gpu, Launch, planned

# Pixel numbers are 32-bit, with room for a tile's overhang. Addresses are 64-bit.
MAX_PIXELS = 2**31 - 2**16


class Pixels(NamedTuple):
    """Triton widens a load only if it knows the alignment. So strides come divided by the constant
    `grain`, and the kernel multiplies them back."""

    data: Tensor
    sample_stride: int
    outer_stride: Any  # of the pixels if `interleaved`, else of the channels; the other is 1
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
    is_image: Any


def pixels(x: Tensor | None) -> Any:
    """Copies only a view whose pixels are unevenly spaced, or in which nothing is adjacent."""
    if x is None:
        return None
    layout = _layout(x.shape, x.stride(), x.element_size())
    if layout is None:
        return pixels(_empty_interleaved(x).copy_(x))
    return Pixels(x, *layout)


@lru_cache(MAX_CACHED)
def _layout(
    shape: torch.Size, strides: tuple[int, ...], element_size: int
) -> tuple[Any, ...] | None:
    samples = shape[0]
    channels = shape[1]
    count = prod(shape[2:])
    if count > MAX_PIXELS:
        raise KernelError(f"a sample has {count} pixels and the GPU kernels take {MAX_PIXELS}")
    axes = [axis for axis in zip(shape[2:], strides[2:], strict=True) if axis[0] > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(axes)):
        return None
    pixel_stride = axes[-1][1] if axes else 0
    interleaved = strides[1] == 1 and channels > 1
    if not interleaved and axes and pixel_stride != 1:
        return None
    sample_stride = strides[0] * (samples > 1)
    outer_stride = pixel_stride if interleaved else strides[1] * (channels > 1)
    if interleaved:
        grain = gcd(sample_stride, outer_stride, 8)
    else:
        grain = _plane_grain(element_size, sample_stride, outer_stride, count)
    constants = map(tl.constexpr, (grain, interleaved, channels))
    # A constant makes a neighbour's address part of the load instruction.
    outer_stride = tl.constexpr(outer_stride // grain) if interleaved else outer_stride // grain
    return sample_stride // grain, outer_stride, *constants


def _plane_grain(element_size: int, *counts: int) -> int:
    """It varies with the image's size and each value is a kernel, so there are only three: the
    elements in a load of 128 bits, those in one of 64 bits, and 1."""
    grain = gcd(*counts, 16 // element_size)
    return grain if grain * element_size >= 8 else 1


def shared_grain(count: int, *activations: Pixels) -> int:
    """A divisor of `count`, a number of pixels, that lets these be read in wide loads."""
    # Only planes are read along their pixels; elsewhere a grain would just compile more kernels.
    grains = [x.grain.value for x in activations if not x.interleaved.value]
    return _plane_grain(activations[0].data.element_size(), count, max(grains, default=1))


def interleaved_pixels(gpu: Gpu, x: Tensor) -> Pixels:
    """`pixels` for a stencil's input, whose planes are transposed first.

    In a plane, a tap to the side is never aligned, so every tap would load single elements.
    """
    source = pixels(x)
    if source.interleaved.value or x.shape[1] < 4:
        return source
    copy = pixels(_empty_interleaved(x))
    _plan_transpose((gpu,), source, copy)
    return copy


def _empty_interleaved(x: Tensor) -> Tensor:
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.empty_like(x, memory_format=layout)


def in_packs(x: Pixels) -> bool:
    """Whether neighbouring channels load together. Single elements take more registers."""
    return x.interleaved.value and gcd(x.grain.value, x.channels.value) >= 4


def extent(*activations: Pixels | None) -> Extent:
    """The size that these share."""
    present = [x for x in activations if x is not None]
    size = present[0].data.shape[2:]
    grain = shared_grain(prod(size), *present)
    frames, rows, columns = (1, *size)[-3:]
    constants = map(tl.constexpr, (grain, frames == 1))
    return Extent(frames, rows, columns, prod(size) // grain, *constants)


def tile_count(x: Pixels, tile_pixels: int) -> int:
    return len(x.data) * triton.cdiv(prod(x.data.shape[2:]), tile_pixels)


def tile_side(count: int, largest: int) -> int:
    return max(16, min(triton.next_power_of_2(count), largest))


@planned
def _plan_transpose(gpu: Gpu, x: Pixels, out: Pixels) -> Launch:
    channels = tile_side(x.channels.value, 64)
    programs = tile_count(x, 64) * triton.cdiv(x.channels.value, channels)
    return Launch(_transpose, programs, size=extent(x), PIXELS=64, CHANNELS=channels)


@triton.jit
def _transpose(x, out, size, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    tiles: tl.constexpr = (x.channels + CHANNELS - 1) // CHANNELS
    sample, pixel, inside = pixel_tile(size, tl.program_id(0) // tiles, PIXELS)
    channel = tl.program_id(0) % tiles * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    write(out, sample, pixel, channel, inside, read(x, sample, pixel, channel, inside))


@triton.jit
def pixel_tile(size, index, PIXELS: tl.constexpr):
    """The sample of a tile, a column of its pixels' numbers, and which of those exist."""
    count = size.grains * size.grain
    tiles = (count + PIXELS - 1) // PIXELS
    pixel = (index % tiles) * PIXELS + tl.arange(0, PIXELS)[:, None]
    return index // tiles, pixel, pixel < count


@triton.jit
def span(x, pixel_count):
    """The elements from one pixel to another so many later."""
    count = tl.cast(pixel_count, tl.int64)
    return count * x.outer_stride * x.grain if x.interleaved else count


@triton.jit
def addresses(x, sample, pixel, channel):
    start = sample.to(tl.int64) * x.sample_stride * x.grain
    if not x.interleaved:
        channel = channel.to(tl.int64) * x.outer_stride * x.grain
    return x.data + (start + span(x, pixel) + channel)


@triton.jit
def read_at(x, places, channel, inside):
    return tl.load(places, inside & (channel < x.channels), 0.0)


@triton.jit
def write_at(x, places, channel, inside, values):
    tl.store(places, values.to(x.data.dtype.element_ty), inside & (channel < x.channels))


@triton.jit
def read(x, sample, pixel, channel, inside):
    return read_at(x, addresses(x, sample, pixel, channel), channel, inside)


@triton.jit
def write(x, sample, pixel, channel, inside, values):
    write_at(x, addresses(x, sample, pixel, channel), channel, inside, values)
