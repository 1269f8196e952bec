"""Deformable convolution's gradients. No sample, and no sample's gradient, reaches memory."""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Maybe, Window
from .deform_forward import line_tile, options, pixels_in_a_tile, sample_tile
from .launches import Gpu, Launch, planned
from .partial_sums import summed
from .pixels import Pixels, extent, pixel_tile, pixels, read, tile_count, tile_side, write
from .products import arithmetic, awaited, multiply_add, on_tensor_cores, rounded
from .samples import blended, corners, field_channel, group_tile, lattice_of, locate, weight_tile

# With more, one kernel for the gradients of the weight and the fields spills its registers.
_MOST_JOINT_OUTPUTS = 64


def fused_deform_backward(
    gpu: Gpu,
    geometry: Sequence[int],
    window: Window,
    grad: Tensor,
    x: Tensor,
    offset: Tensor,
    mask: Maybe,
    matrix: Tensor,
    lists: Sequence[Tensor] | None,
    grad_x: Maybe,
    grad_offset: Maybe,
    grad_mask: Maybe,
    grad_weight: Maybe,
) -> None:
    settings = (gpu, geometry, window)
    given = [pixels(tensor) for tensor in (grad, x, offset, mask)]
    if lists is not None:
        _plan_input(settings, given[0], pixels(grad_x), matrix, *lists)
    fields: tuple[object, ...] = (None, None, None)
    if grad_offset is not None or grad_mask is not None:
        fields = (pixels(grad_offset), pixels(grad_mask), matrix)
        # A program of the weight's gradient that has a whole tap has all that the fields need.
        sides = (grad.shape[1], x.shape[1] // window.groups)
        outputs, channels = _weight_tile(gpu, given[1], *sides)
        has_whole_tap = sides[0] <= outputs <= _MOST_JOINT_OUTPUTS and sides[1] <= channels
        if grad_weight is None or not has_whole_tap:
            _plan_fields(settings, *given, *fields)
            fields = (None, None, None)
    if grad_weight is not None:
        _plan_weight(settings, *given, *fields, grad_weight, None)


def _weight_tile(gpu: Gpu, x: Pixels, outputs: int, group_channels: int) -> tuple[int, int]:
    """The outputs and the channels that a program of the weight's gradient takes."""
    widest = 128 if on_tensor_cores(gpu, x.data) else 32
    return tile_side(outputs, widest), sample_tile(gpu, x, group_channels)


@planned
def _plan_input(
    gpu: Gpu, geometry: Sequence[int], window: Window, grad: Pixels, grad_x: Pixels, *_: Tensor
) -> Launch:
    lattice = lattice_of(geometry, window, grad_x.channels.value)
    channels = tile_side(
        lattice.group_channels.value, 128 if on_tensor_cores(gpu, grad.data) else 32
    )
    channel_tiles = window.groups * triton.cdiv(lattice.group_channels.value, channels)
    tile_pixels = pixels_in_a_tile(gpu, grad_x, channel_tiles)
    return Launch(
        _gather_and_multiply,
        tile_count(grad_x, tile_pixels) * channel_tiles,
        lattice=lattice,
        x_size=extent(grad_x),
        size=extent(grad),
        PIXELS=tile_pixels,
        OUTPUTS=line_tile(gpu, grad, grad.channels.value, 2),
        CHANNELS=channels,
        **arithmetic(gpu, grad.data),
        **options(8 if tile_pixels > 16 else 4, all_registers=grad.data.element_size() > 2),
    )


@planned
def _plan_fields(
    gpu: Gpu, geometry: Sequence[int], window: Window, grad: Pixels, x: Pixels, *_: object
) -> Launch:
    lattice = lattice_of(geometry, window, x.channels.value)
    tile_pixels = pixels_in_a_tile(gpu, grad, window.groups * window.taps)
    return Launch(
        _field_gradients,
        tile_count(grad, tile_pixels) * window.groups * window.taps,
        lattice=lattice,
        x_size=extent(x),
        size=extent(grad),
        PIXELS=tile_pixels,
        OUTPUTS=line_tile(gpu, grad, grad.channels.value),
        CHANNELS=sample_tile(gpu, x, lattice.group_channels.value),
        **arithmetic(gpu, x.data),
        **options(4),
    )


@planned
def _plan_weight(
    gpu: Gpu,
    geometry: Sequence[int],
    window: Window,
    grad: Pixels,
    x: Pixels,
    offset: Pixels,
    mask: Pixels | None,
    grad_offset: Pixels | None,
    grad_mask: Pixels | None,
    matrix: Maybe,
    grad_weight: Tensor,
    grad_bias: None,
) -> Callable[..., None]:
    lattice = lattice_of(geometry, window, x.channels.value)
    tensor_cores = on_tensor_cores(gpu, x.data)
    outputs, channels = _weight_tile(gpu, x, grad.channels.value, lattice.group_channels.value)
    channel_tiles = window.groups * triton.cdiv(lattice.group_channels.value, channels)
    programs = window.taps * channel_tiles * triton.cdiv(grad.channels.value, outputs)
    # With the fields, the four corners outlive the sample, and so take fewer pixels.
    tile_pixels = 16 if not tensor_cores else 64 if matrix is None else 32
    tiles = tile_count(grad, tile_pixels)
    # Each part writes a whole partial sum, so there are only enough to fill the GPU twice.
    parts = min(max(2 * gpu.multiprocessors // programs, 1), triton.cdiv(tiles, 2))
    launch = Launch(
        _sampled_weight_gradient,
        programs * parts,
        lattice=lattice,
        x_size=extent(x),
        size=extent(grad),
        tiles=tiles,
        parts=parts,
        TAPS_LAST=grad_weight.is_contiguous(),
        PIXELS=tile_pixels,
        OUTPUTS=outputs,
        CHANNELS=channels,
        **arithmetic(gpu, x.data),
        **options(8 if outputs > 64 else 4, all_registers=outputs <= 64),
    )
    return summed(launch, parts, grad_weight, None)


@triton.jit
def _channel_tile(lattice, index, CHANNELS: tl.constexpr):
    """What is left of `index`, then the group, the channels, and which of those exist."""
    per_group: tl.constexpr = (lattice.group_channels + CHANNELS - 1) // CHANNELS
    group = index // per_group % lattice.groups
    channel, exists = group_tile(lattice, group, index % per_group * CHANNELS, CHANNELS)
    return index // (per_group * lattice.groups), group, channel, exists


@triton.jit
def _moved_on(sample, corner, head, CORNER: tl.constexpr):
    """Where a list has ended, takes up this corner's, unless that is done."""
    takes = (sample < 0) & (corner < CORNER)
    return tl.where(takes, head, sample), tl.where(takes, CORNER, corner)


@triton.jit
def _gathered(
    grad, heads, nexts, shares, lattice, cell_row, image, inside, output, REAL: tl.constexpr
):
    """For each input pixel, the output's gradients at the samples that touch it, by their shares.

    A pixel is another corner to each of four lists, which it walks as one.
    """
    sample = tl.load(heads, inside, -1)
    beside = tl.load(heads - 1, inside, -1)
    above = tl.load(heads - cell_row, inside, -1)
    across = tl.load(heads - cell_row - 1, inside, -1)
    corner = tl.zeros_like(sample)
    total = tl.zeros((sample.shape[0], output.shape[1]), REAL)
    walking = tl.max(tl.maximum(tl.maximum(sample, beside), tl.maximum(above, across))) >= 0
    while walking:
        sample, corner = _moved_on(sample, corner, beside, 1)
        sample, corner = _moved_on(sample, corner, above, 2)
        sample, corner = _moved_on(sample, corner, across, 3)
        found = sample >= 0
        share = tl.load(shares + (sample.to(tl.int64) * 4 + corner), found, 0.0).to(REAL)
        source = sample // (lattice.groups * lattice.taps)
        total += share * read(grad, image, source, output, found).to(REAL)
        sample = tl.load(nexts + sample, found, -1)
        walking = tl.max(tl.where(corner < 3, 0, sample)) >= 0
    return total.to(grad.data.dtype.element_ty)


@triton.jit
def _gather_and_multiply(
    grad,
    grad_x,
    matrix,
    heads,
    nexts,
    shares,
    lattice,
    x_size,
    size,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """The forward's mirror: sampling is linear, so its adjoint may come before the product."""
    tile, group, channel, exists = _channel_tile(lattice, tl.program_id(0), CHANNELS)
    image, pixel, inside = pixel_tile(x_size, tile, PIXELS)
    cell_row = x_size.columns + 1
    cells = (x_size.rows + 1) * cell_row
    heads += (image.to(tl.int64) * lattice.groups + group) * lattice.taps * cells
    heads += pixel + pixel // x_size.columns + cell_row + 1
    earlier = image.to(tl.int64) * size.rows * size.columns * (lattice.groups * lattice.taps)
    nexts += earlier
    shares += 4 * earlier
    total = tl.zeros((PIXELS, CHANNELS), REAL)
    for tap in range(lattice.taps):
        listed = heads + tl.cast(tap, tl.int64) * cells
        for first in range(0, grad.channels, OUTPUTS):
            output = first + tl.arange(0, OUTPUTS)
            sums = _gathered(
                grad, listed, nexts, shares, lattice, cell_row, image, inside, output[None, :], REAL
            )
            factors = weight_tile(matrix, lattice, output, tap, channel, exists, grad.channels)
            sums = rounded(sums, PRECISION)
            total = awaited(multiply_add(sums, rounded(factors, PRECISION), total, PRECISION))
    write(grad_x, image, pixel, channel, inside & exists, total)


@triton.jit
def _field_gradients(
    grad,
    x,
    offset,
    mask,
    grad_offset,
    grad_mask,
    matrix,
    lattice,
    x_size,
    size,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    # Programs that read the same pixels are neighbours, so all but one find them in the cache.
    tap = tl.program_id(0) % lattice.taps
    group = tl.program_id(0) // lattice.taps % lattice.groups
    image, pixel, inside = pixel_tile(
        size, tl.program_id(0) // (lattice.taps * lattice.groups), PIXELS
    )
    row, column, down, right, weight = locate(
        offset, mask, lattice, size, image, pixel, inside, group, tap, REAL
    )
    # For each corner, the sum over channels of the pixel times the gradient of the sample's value.
    dot_a = tl.zeros_like(down)
    dot_b = tl.zeros_like(down)
    dot_c = tl.zeros_like(down)
    dot_d = tl.zeros_like(down)
    for first_channel in range(0, lattice.group_channels, CHANNELS):
        channel, exists = group_tile(lattice, group, first_channel, CHANNELS)
        slopes = tl.zeros((PIXELS, CHANNELS), REAL)
        for first in range(0, grad.channels, OUTPUTS):
            output = first + tl.arange(0, OUTPUTS)
            incoming = rounded(read(grad, image, pixel, output[None, :], inside), PRECISION)
            factors = weight_tile(matrix, lattice, output, tap, channel, exists, grad.channels)
            slopes = awaited(multiply_add(incoming, rounded(factors, PRECISION), slopes, PRECISION))
        a, b, c, d = corners(x, x_size, image, row, column, channel, inside & exists, REAL)
        dot_a += _dot(slopes, a)
        dot_b += _dot(slopes, b)
        dot_c += _dot(slopes, c)
        dot_d += _dot(slopes, d)
    place = (image, pixel, inside, field_channel(lattice, group, tap))
    _write_fields(grad_offset, grad_mask, place, (dot_a, dot_b, dot_c, dot_d), down, right, weight)


@triton.jit
def _dot(slopes, corner):
    return tl.sum(slopes * corner, 1, keep_dims=True)


@triton.jit
def _write_fields(grad_offset, grad_mask, place, dots, down, right, weight):
    image, pixel, inside, channel = place
    dot_a, dot_b, dot_c, dot_d = dots
    upper = dot_a * (1 - right) + dot_b * right
    lower = dot_c * (1 - right) + dot_d * right
    if grad_offset is not None:
        across = (dot_b - dot_a) * (1 - down) + (dot_d - dot_c) * down
        write(grad_offset, image, pixel, 2 * channel, inside, (lower - upper) * weight)
        write(grad_offset, image, pixel, 2 * channel + 1, inside, across * weight)
    if grad_mask is not None:
        write(grad_mask, image, pixel, channel, inside, upper * (1 - down) + lower * down)


@triton.jit
def _sampled_weight_gradient(
    grad,
    x,
    offset,
    mask,
    grad_offset,
    grad_mask,
    matrix,
    weight_sums,
    bias_sums,
    lattice,
    x_size,
    size,
    tiles,
    parts,
    TAPS_LAST: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    output_tiles: tl.constexpr = (grad.channels + OUTPUTS - 1) // OUTPUTS
    tap = tl.program_id(0) % lattice.taps
    rest, group, channel, exists = _channel_tile(
        lattice, tl.program_id(0) // lattice.taps, CHANNELS
    )
    output = rest % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    part = rest // output_tiles
    total = tl.zeros((OUTPUTS, CHANNELS), REAL)
    for tile in range(part, tiles, parts):
        image, pixel, inside = pixel_tile(size, tile, PIXELS)
        row, column, down, right, weight = locate(
            offset, mask, lattice, size, image, pixel, inside, group, tap, REAL
        )
        a, b, c, d = corners(x, x_size, image, row, column, channel, inside & exists, REAL)
        values = rounded(blended(x, a, b, c, d, down, right, weight), PRECISION)
        incoming = rounded(read(grad, image, pixel, output[None, :], inside), PRECISION)
        total = awaited(multiply_add(tl.trans(incoming), values, total, PRECISION))
        if matrix is not None:
            factors = weight_tile(matrix, lattice, output, tap, channel, exists, grad.channels)
            slopes = tl.zeros((PIXELS, CHANNELS), REAL)
            slopes = awaited(multiply_add(incoming, rounded(factors, PRECISION), slopes, PRECISION))
            dots = (_dot(slopes, a), _dot(slopes, b), _dot(slopes, c), _dot(slopes, d))
            sample = (image, pixel, inside, field_channel(lattice, group, tap))
            _write_fields(grad_offset, grad_mask, sample, dots, down, right, weight)
    first = (part.to(tl.int64) * grad.channels + output[:, None]) * (x.channels * lattice.taps)
    place = channel * lattice.taps + tap if TAPS_LAST else tap * x.channels + channel
    tl.store(weight_sums + (first + place), total, exists & (output[:, None] < grad.channels))
