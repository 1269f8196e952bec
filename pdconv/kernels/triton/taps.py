"""A stencil as constants of a kernel, and the pixels that its taps read."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...stencil import MAX_CACHED, Stencil

_EVERY_FRAME, _FIRST_FRAME, _LAST_FRAME = map(tl.constexpr, range(3))


class Table(NamedTuple):
    """A number for each tap, less `low`, packed into words that lie in the instructions."""

    words: Any
    word_count: Any
    per_word: Any
    bits: Any
    mask: Any
    low: Any


class Taps(NamedTuple):
    t: Table
    y: Table
    x: Table
    # The taps after the `regular` ones act on one frame, and borrow a regular tap's weight.
    frames: Table
    weights: Table
    count: Any
    regular: Any
    # Whether any tap can leave the input along the axis.
    along_t: Any
    along_y: Any
    along_x: Any
    keeps_size: Any
    clamp_time: Any


@lru_cache(MAX_CACHED)
def forward_taps(stencil: Stencil) -> Taps:
    taps = [(*tap, _EVERY_FRAME.value, k) for k, tap in enumerate(stencil.taps)]
    return _packed(stencil, taps, stencil.replicate_time)


@lru_cache(MAX_CACHED)
def adjoint_taps(stencil: Stencil) -> Taps:
    """The taps with which an input gathers its gradient from the outputs."""
    taps = [(-t, -y, -x, _EVERY_FRAME.value, k) for k, (t, y, x) in enumerate(stencil.taps)]
    if stencil.replicate_time:
        # The end frames were also read in place of those beyond them.
        for k, (t, y, x) in enumerate(stencil.taps):
            taps += [(later, -y, -x, _FIRST_FRAME.value, k) for later in range(-t)]
            ends = range(1 - t, 1 - stencil.shrink[0])
            taps += [(earlier, -y, -x, _LAST_FRAME.value, k) for earlier in ends]
    return _packed(stencil, taps, False)


def _packed(stencil: Stencil, taps: Sequence[Sequence[int]], clamp_time: bool) -> Taps:
    along = [bool(stencil.shrink[axis]) or any(tap[axis] for tap in taps) for axis in range(3)]
    constants = (len(taps), len(stencil.taps), *along, stencil.keeps_size, clamp_time)
    return Taps._make((*map(_table, zip(*taps, strict=True)), *map(tl.constexpr, constants)))


def _table(numbers: Sequence[int]) -> Table:
    low = min(numbers)
    bits = (max(numbers) - low).bit_length()
    per_word = 31 // max(bits, 1)
    words = tuple(
        sum(number - low << i * bits for i, number in enumerate(numbers[first : first + per_word]))
        for first in range(0, len(numbers), per_word)
    )
    return Table(*map(tl.constexpr, (words, len(words), per_word, bits, 2**bits - 1, low)))


@triton.jit
def look_up(table, tap):
    word = tap * 0 + table.words[0]
    if table.word_count > 1:
        for i in tl.static_range(1, table.word_count):
            word = tl.where(tap >= i * table.per_word, table.words[i], word)
    return (word >> tap % table.per_word * table.bits & table.mask) + table.low


@triton.jit
def weight_index(taps, tap):
    return look_up(taps.weights, tap) if taps.count > taps.regular else tap


@triton.jit
def _within(position, size):
    return position.to(tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def tapped(taps, tap, pixel, inside, size, source_size):
    """The source's pixel at the place of `pixel`, how many pixels past it a tap reads, and whether
    the source has that one. Only the last two depend on the tap."""
    distance = 0
    if taps.along_t or taps.along_y or taps.along_x:
        # Unsigned division takes half the instructions.
        rows = tl.cast(size.rows, tl.uint32)
        columns = tl.cast(size.columns, tl.uint32)
        line = pixel.to(tl.uint32) // columns
        x = (pixel.to(tl.uint32) % columns).to(tl.int32)
        t = (line // rows).to(tl.int32)
        y = (line % rows).to(tl.int32)
        if size.is_image:
            t = tl.zeros_like(x)
            y = line.to(tl.int32)
        if not taps.keeps_size:
            pixel = (t * source_size.rows + y) * source_size.columns + x
        if taps.count > taps.regular:
            frames = look_up(taps.frames, tap)
            end = tl.where(frames == _FIRST_FRAME, 0, size.frames - 1)
            inside = inside & ((frames == _EVERY_FRAME) | (t == end))
        if taps.along_x:
            distance = look_up(taps.x, tap)
            inside = inside & _within(x + distance, source_size.columns)
        if taps.along_y:
            below = look_up(taps.y, tap)
            inside = inside & _within(y + below, source_size.rows)
            distance += below * source_size.columns
        if taps.along_t:
            later = look_up(taps.t, tap)
            if taps.clamp_time:
                later = tl.minimum(tl.maximum(later, -t), source_size.frames - 1 - t)
            else:
                inside = inside & _within(t + later, source_size.frames)
            distance += later * (source_size.rows * source_size.columns)
    return pixel, distance, inside
