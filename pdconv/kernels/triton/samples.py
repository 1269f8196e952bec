"""Deformable samples in Triton. The maths is that of csrc/deform.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..interface import Window
from .launches import INTERPRETED
from .pixels import addresses, read, read_at, span

_INTERPRETED = tl.constexpr(INTERPRETED)
_FAR = tl.constexpr(2.0**30)


class Lattice(NamedTuple):
    """Where the taps lie before their offsets move them."""

    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    top: int
    left: int
    kernel_width: Any
    taps: Any
    groups: Any  # of channels that share their offsets
    group_channels: Any


def lattice_of(geometry: Sequence[int], window: Window, channels: int) -> Lattice:
    constants = (window.kernel_width, window.taps, window.groups, channels // window.groups)
    return Lattice._make([*geometry[:6], *map(tl.constexpr, constants)])


@triton.jit
def field_channel(lattice, group, tap):
    """The mask's channel. The offsets are at twice that, and one further."""
    return tl.zeros((1, 1), tl.int32) + (group * lattice.taps + tap)


@triton.jit
def _split(offset):
    """The floor and the rest. NaN leaves NaN, and lands far away like an infinity."""
    bounded = tl.where(tl.abs(offset) < _FAR, offset, _FAR)
    whole = tl.floor(bounded)
    return whole.to(tl.int32), tl.where(offset == offset, bounded - whole, offset)


@triton.jit
def locate(offset, mask, lattice, size, image, pixel, inside, group, tap, REAL: tl.constexpr):
    """For a column of pixels, each sample's first corner, its distances from it, and its mask."""
    channel = field_channel(lattice, group, tap)
    y, down = _split(read(offset, image, pixel, 2 * channel, inside).to(REAL))
    x, right = _split(read(offset, image, pixel, 2 * channel + 1, inside).to(REAL))
    y += pixel // size.columns * lattice.stride_y - lattice.top
    x += pixel % size.columns * lattice.stride_x - lattice.left
    y += tap // lattice.kernel_width * lattice.dilation_y
    x += tap % lattice.kernel_width * lattice.dilation_x
    if mask is None:
        weight = tl.full(down.shape, 1, REAL)
    else:
        weight = read(mask, image, pixel, channel, inside).to(REAL)
    return y, x, down, right, weight


@triton.jit
def corners(source, size, image, y, x, channel, wanted, REAL: tl.constexpr):
    """The four tiles of pixels by channels, in reading order. Those outside the image are zero."""
    upper = wanted & (y >= 0) & (y < size.rows)
    lower = wanted & (y >= -1) & (y < size.rows - 1)
    left = (x >= 0) & (x < size.columns)
    right = (x >= -1) & (x < size.columns - 1)
    above = addresses(source, image, y * size.columns + x, channel)
    below = above + span(source, size.columns)
    return (
        read_at(source, above, channel, upper & left).to(REAL),
        read_at(source, above + span(source, 1), channel, upper & right).to(REAL),
        read_at(source, below, channel, lower & left).to(REAL),
        read_at(source, below + span(source, 1), channel, lower & right).to(REAL),
    )


@triton.jit
def _finished(values):
    """A copy that Triton cannot see through, and which the assembler removes.

    Before Hopper, Triton would otherwise blend the corners in the product's layout, and spill.
    """
    if not _INTERPRETED and values.dtype == tl.float32:
        values = tl.inline_asm_elementwise(
            "mov.f32 $0, $1;", "=f,f", [values], tl.float32, is_pure=False, pack=1
        )
    return values


@triton.jit
def sampled(source, size, image, y, x, down, right, weight, channel, wanted):
    """The masked samples, in the source's dtype."""
    a, b, c, d = corners(source, size, image, y, x, channel, wanted, down.dtype)
    return blended(source, a, b, c, d, down, right, weight)


@triton.jit
def blended(source, a, b, c, d, down, right, weight):
    """`sampled`, from the corners."""
    upper = (1 - down) * weight
    lower = down * weight
    values = a * (upper * (1 - right)) + b * (upper * right)
    values = values + c * (lower * (1 - right)) + d * (lower * right)
    return _finished(values).to(source.data.dtype.element_ty)


@triton.jit
def group_tile(lattice, group, first, CHANNELS: tl.constexpr):
    """A row of a group's channels, and which of them exist."""
    within = first + tl.arange(0, CHANNELS)[None, :]
    return group * lattice.group_channels + within, within < lattice.group_channels


@triton.jit
def weight_tile(weight, lattice, output, tap, channel, exists, OUTPUT_COUNT: tl.constexpr):
    """Outputs by channels, from a weight of (output, tap, channel)."""
    row = output[:, None].to(tl.int64) * lattice.taps + tap
    places = weight + (row * (lattice.groups * lattice.group_channels) + channel)
    return tl.load(places, exists & (output[:, None] < OUTPUT_COUNT), 0.0)
