"""Deformable convolution whose samples go from registers straight into the matrix product."""

from collections.abc import Sequence
from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Maybe, Window
from .launches import Gpu, Launch, planned
from .pixels import Pixels, extent, pixel_tile, pixels, tile_count, tile_side, write
from .products import arithmetic, awaited, multiply_add, on_tensor_cores, rounded
from .samples import group_tile, lattice_of, locate, sampled, weight_tile

# The share of the multiprocessors that large tiles must fill.
_BUSY = 0.7


def fused_deform_forward(
    gpu: Gpu,
    geometry: Sequence[int],
    window: Window,
    x: Tensor,
    offset: Tensor,
    mask: Maybe,
    matrix: Tensor,
    bias: Maybe,
    out: Tensor,
) -> None:
    _plan((gpu, geometry, window), *map(pixels, (x, offset, mask, out)), matrix, bias)


def options(warps: int, all_registers: bool = False) -> dict[str, int]:
    """Arithmetic stands between each load and its product, so there is nothing safe to pipeline.

    Other programs hide the loads' latency instead. The limit on registers leaves room for two or
    three, except for the tiles that would spill without `all_registers`.
    """
    registers = 255 if all_registers else 128 if warps == 8 else 168
    return {"num_warps": warps, "num_stages": 1, "maxnreg": registers}


def line_tile(gpu: Gpu, x: Pixels, count: int, lines: int = 1) -> int:
    """How many of `count` channels a tile takes: so many cache lines of each pixel."""
    widest = 128 * lines // x.data.element_size() if on_tensor_cores(gpu, x.data) else 16
    return tile_side(count, widest)


def sample_tile(gpu: Gpu, x: Pixels, group_channels: int) -> int:
    """A `line_tile` of eight loads at most, since each load of each corner takes registers."""
    return line_tile(gpu, x, min(group_channels, 8 * gcd(group_channels, 8)))


def pixels_in_a_tile(gpu: Gpu, x: Pixels, programs_for_each: int) -> int:
    busy = tile_count(x, 64) * programs_for_each >= _BUSY * gpu.multiprocessors
    return 64 if busy and on_tensor_cores(gpu, x.data) else 16


@planned
def _plan(
    gpu: Gpu,
    geometry: Sequence[int],
    window: Window,
    x: Pixels,
    offset: Pixels,
    mask: Pixels | None,
    out: Pixels,
    matrix: Tensor,
    bias: Maybe,
) -> Launch:
    lattice = lattice_of(geometry, window, x.channels.value)
    # Each tile of outputs takes the samples anew, so it is wide.
    outputs = tile_side(out.channels.value, 256 if on_tensor_cores(gpu, x.data) else 32)
    output_tiles = triton.cdiv(out.channels.value, outputs)
    tile_pixels = pixels_in_a_tile(gpu, out, output_tiles)
    return Launch(
        _sample_and_multiply,
        tile_count(out, tile_pixels) * output_tiles,
        lattice=lattice,
        x_size=extent(x),
        size=extent(out),
        PIXELS=tile_pixels,
        OUTPUTS=outputs,
        CHANNELS=sample_tile(gpu, x, lattice.group_channels.value),
        **arithmetic(gpu, x.data),
        **options(8 if outputs > 64 else 4, all_registers=outputs != 128),
    )


@triton.jit
def _sample_and_multiply(
    x,
    offset,
    mask,
    out,
    matrix,
    bias,
    lattice,
    x_size,
    size,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    output_tiles: tl.constexpr = (out.channels + OUTPUTS - 1) // OUTPUTS
    image, pixel, inside = pixel_tile(size, tl.program_id(0) // output_tiles, PIXELS)
    output = tl.program_id(0) % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    total = tl.zeros((PIXELS, OUTPUTS), REAL)
    for step in range(lattice.groups * lattice.taps):
        group = tl.cast(step, tl.int32) // lattice.taps  # the interpreter's steps are plain ints
        tap = tl.cast(step, tl.int32) % lattice.taps
        row, column, down, right, weight = locate(
            offset, mask, lattice, size, image, pixel, inside, group, tap, REAL
        )
        for first in range(0, lattice.group_channels, CHANNELS):
            channel, exists = group_tile(lattice, group, first, CHANNELS)
            factors = weight_tile(matrix, lattice, output, tap, channel, exists, out.channels)
            values = sampled(
                x, x_size, image, row, column, down, right, weight, channel, inside & exists
            )
            factors = tl.trans(rounded(factors, PRECISION))
            total = awaited(multiply_add(rounded(values, PRECISION), factors, total, PRECISION))
    output = output[None, :]
    if bias is not None:
        total += tl.load(bias + output, output < out.channels, 0.0)
    write(out, image, pixel, output, inside, total)
