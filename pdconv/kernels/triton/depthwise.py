"""A depthwise stencil in registers, on strips of pixels that are walked from top to bottom.

A strip is one column of a band of an image's rows. A tile takes strips from any bands and images,
so it is full at every width. Each row is read once for each column of the stencil, and added to the
sums of all the output rows that see it.
"""

# Kernels grow tuples, which Triton lets them do but not annotate.
# mypy: disable-error-code="assignment"

from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...stencil import MAX_CACHED, Stencil
from ..interface import KernelError
from .pixels import MAX_PIXELS, Pixels, addresses, read_at, shared_grain, span


class Footprint(NamedTuple):
    """A stencil as constants of a kernel."""

    shifts: Any  # the columns that it reads
    taps: Any  # for each tap, its row from `top` and its index among `shifts`
    count: Any
    top: Any
    height: Any
    width: Any  # how many shifts there are


class Strips(NamedTuple):
    """How a batch is cut. An image has `grains * grain` columns."""

    samples: int
    bands: int
    band_rows: int
    rows: int
    grains: int
    grain: Any


class Site(NamedTuple):
    """Where a tile's strips lie. Each field has an entry for each strip."""

    sample: Any
    row: Any  # the first
    column: Any
    rows: Any  # of its image, or 0 for a strip past the last


@lru_cache(MAX_CACHED)
def footprint(stencil: Stencil) -> Footprint:
    shifts = tuple(sorted({x for _, _, x in stencil.taps}))
    top = stencil.low[1]
    taps: tuple[int, ...] = ()
    for t, y, x in stencil.taps:
        # An image has no other frames, so a tap that reads one is in no row.
        taps += (y - top if t == 0 or stencil.replicate_time else -1, shifts.index(x))
    sizes = (len(stencil.taps), top, stencil.high[1] - top + 1, len(shifts))
    return Footprint(*map(tl.constexpr, (shifts, taps, *sizes)))


def cut_into_strips(
    stencil: Stencil, tile_strips: int, resident_tiles: int, *activations: Pixels
) -> tuple[Strips, int]:
    """The bands that finish soonest if so many tiles run at once, and the tiles that they make."""
    samples, _, rows, columns = activations[0].data.shape
    if samples * columns > MAX_PIXELS:
        raise KernelError(f"a batch has {samples * columns} columns and blocks take {MAX_PIXELS}")
    # A band first loads its weights and its halo.
    lead_in = stencil.high[1] - stencil.low[1] + 2

    def tiles(bands: int) -> int:
        return -(-samples * bands * columns // tile_strips)

    def duration(bands: int) -> int:
        return -(-tiles(bands) // resident_tiles) * (-(-rows // bands) + lead_in)

    most = min(rows, triton.cdiv(8 * resident_tiles * tile_strips, samples * columns))
    bands = min(range(1, most + 1), key=duration)
    grain = shared_grain(columns, *activations)
    sizes = (samples, bands, triton.cdiv(rows, bands), rows, columns // grain)
    return Strips(*sizes, tl.constexpr(grain)), tiles(bands)


@triton.jit
def locate(strips, tile, STRIPS: tl.constexpr):
    strip = tile * STRIPS + tl.arange(0, STRIPS)[:, None]
    columns = strips.grains * strips.grain
    band = strip // columns
    column = strip % columns
    sample = band // strips.bands
    rows = tl.where(sample < strips.samples, strips.rows, 0)
    return Site(sample, band % strips.bands * strips.band_rows, column, rows)


@triton.jit
def first_row(x, strips, site, channel):
    pixel = site.row * strips.grains * strips.grain + site.column
    return addresses(x, site.sample, pixel, channel)


@triton.jit
def down(x, strips, rows):
    """The elements from a pixel to the one so many rows below."""
    return span(x, tl.cast(rows, tl.int64) * strips.grains * strips.grain)


@triton.jit
def load_filter(stencil, weight, bias, affine, x, channel, REAL: tl.constexpr):
    """A row of channels for each tap's weights, for the bias, and for the scale and shift."""
    exists = channel < x.channels
    values = ()
    for k in tl.static_range(stencil.count):
        values += (tl.load(weight + channel * stencil.count + k, exists, 0.0),)
    if bias is None:
        values += (tl.zeros(channel.shape, REAL),)
    else:
        values += (tl.load(bias + channel, exists, 0.0),)
    if affine is not None:
        for i in tl.static_range(2):
            values += (tl.load(affine + i * x.channels + channel, exists, 0.0),)
    return values


@triton.jit
def read_row(stencil, x, strips, site, places, channel, step):
    """The stencil's columns of the `step`-th row that the strips read, and which pixels exist."""
    inside = (site.row + (stencil.top + step)).to(tl.uint32) < site.rows.to(tl.uint32)
    places += down(x, strips, stencil.top + step)
    columns = tl.cast(strips.grains * strips.grain, tl.uint32)
    values = ()
    found = ()
    for i in tl.static_range(stencil.width):
        exists = inside
        if stencil.shifts[i] != 0:
            exists &= (site.column + stencil.shifts[i]).to(tl.uint32) < columns
        values += (read_at(x, places + span(x, stencil.shifts[i]), channel, exists),)
        found += (exists,)
    return values, found


@triton.jit
def add_row(stencil, sums, factors, row, AFFINE: tl.constexpr):
    """Drops the first of the output rows' sums and adds an input row, which completes the next."""
    values, found = row
    inputs = ()
    moved = ()
    for i in tl.static_range(stencil.width):
        value = values[i].to(sums[0].dtype)
        if AFFINE:
            value = value * factors[stencil.count + 1] + factors[stencil.count + 2]
            value = tl.where(found[i], value, 0.0)
        inputs += (value,)
    for j in tl.static_range(1, stencil.height + 1):
        if j < stencil.height:
            total = sums[j]
        else:
            total = tl.broadcast_to(factors[stencil.count], sums[0].shape)
        for k in tl.static_range(stencil.count):
            if stencil.taps[2 * k] == stencil.height - j:
                total += inputs[stencil.taps[2 * k + 1]] * factors[k]
        moved += (total,)
    return moved


@triton.jit
def first_sums(stencil, x, strips, site, places, channel, factors, AFFINE: tl.constexpr):
    """The sums of the strips' first rows, of which the very first is complete."""
    sums = ()
    for _ in tl.static_range(stencil.height):
        sums += (tl.zeros(places.shape, factors[0].dtype),)
    for step in range(stencil.height):
        row = read_row(stencil, x, strips, site, places, channel, step)
        sums = add_row(stencil, sums, factors, row, AFFINE)
    return sums
