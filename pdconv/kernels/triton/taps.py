"""A stencil as constants of a kernel, and the pixels that its taps read."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...stencil import Stencil

_EVERY_FRAME, _FIRST_FRAME, _LAST_FRAME = map(tl.constexpr, range(3))


class Taps(NamedTuple):
    """Each code packs a tap's offsets from the `low` ones, its frames, and its weight's index."""

    codes: Any
    count: Any
    regular: Any  # how many taps come before those for the first or last frame
    low_t: Any
    low_y: Any
    low_x: Any
    # Whether any tap can leave the input along the axis.
    along_t: Any
    along_y: Any
    along_x: Any
    clamp_time: Any


@cache
def forward_taps(text: str) -> Taps:
    stencil = Stencil.parse(text)
    taps = [(*tap, _EVERY_FRAME.value, k) for k, tap in enumerate(stencil.taps)]
    return _packed(stencil, taps, stencil.replicate_time)


@cache
def adjoint_taps(text: str) -> Taps:
    """The taps with which an input gathers its gradient from the outputs."""
    stencil = Stencil.parse(text)
    taps = [(-t, -y, -x, _EVERY_FRAME.value, k) for k, (t, y, x) in enumerate(stencil.taps)]
    if stencil.replicate_time:
        # The end frames were also read in place of those beyond them.
        for k, (t, y, x) in enumerate(stencil.taps):
            taps += [(later, -y, -x, _FIRST_FRAME.value, k) for later in range(-t)]
            ends = range(1 - t, 1 - stencil.shrink[0])
            taps += [(earlier, -y, -x, _LAST_FRAME.value, k) for earlier in ends]
    return _packed(stencil, taps, False)


def _packed(stencil: Stencil, taps: Sequence[Sequence[int]], clamp_time: bool) -> Taps:
    low = [min(tap[axis] for tap in taps) for axis in range(3)]
    along = [bool(stencil.shrink[axis]) or any(tap[axis] for tap in taps) for axis in range(3)]
    codes = tuple(
        (x - low[2]) | (y - low[1]) << 7 | (t - low[0]) << 14 | frames << 21 | k << 23
        for t, y, x, frames, k in taps
    )
    return Taps(*map(tl.constexpr, (codes, len(taps), len(stencil.taps), *low, *along, clamp_time)))


@triton.jit
def code_of(taps, index):
    """Looks up one tap or a row of them. The table is in the instructions, not in memory."""
    code = index * 0 + taps.codes[0]
    for k in tl.static_range(1, taps.count):
        code = tl.where(index == k, taps.codes[k], code)
    return code


@triton.jit
def weight_index(code):
    return code >> 23


@triton.jit
def image_step(taps, code, size):
    """How many pixels away a tap reads, in an image whose size the stencil keeps."""
    return ((code >> 7 & 127) + taps.low_y) * size.columns + (code & 127) + taps.low_x


@triton.jit
def tapped(taps, code, pixel, inside, size, source_size):
    """The pixels of the source that a tap shows to `pixel`, and which of them exist."""
    if taps.along_t or taps.along_y or taps.along_x:
        line = pixel // size.columns
        t, y, x = line // size.rows, line % size.rows, pixel % size.columns
        if taps.count > taps.regular:
            frames = code >> 21 & 3
            end = tl.where(frames == _FIRST_FRAME, 0, size.frames - 1)
            inside = inside & ((frames == _EVERY_FRAME) | (t == end))
        if taps.along_t:
            t = t + ((code >> 14 & 127) + taps.low_t)
            if taps.clamp_time:
                t = tl.minimum(tl.maximum(t, 0), source_size.frames - 1)
            else:
                inside = inside & (t >= 0) & (t < source_size.frames)
        if taps.along_y:
            y = y + ((code >> 7 & 127) + taps.low_y)
            inside = inside & (y >= 0) & (y < source_size.rows)
        if taps.along_x:
            x = x + ((code & 127) + taps.low_x)
            inside = inside & (x >= 0) & (x < source_size.columns)
        pixel = (t * source_size.rows + y) * source_size.columns + x
    return pixel, inside
