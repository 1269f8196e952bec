"""The block. Its hidden layer goes from the depthwise stencil to the tensor cores on the chip."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...stencil import Stencil
from ..interface import Maybe
from .depthwise import (
    add_row,
    cut_into_strips,
    down,
    first_row,
    first_sums,
    footprint,
    load_filter,
    locate,
    read_row,
)
from .launches import Gpu, Launch, planned
from .partial_sums import summed
from .pixels import (
    Pixels,
    in_packs,
    interleaved_pixels,
    pixels,
    read_at,
    tile_count,
    tile_side,
    write_at,
)
from .products import arithmetic, gated, multiply_add, on_tensor_cores, rectified, rounded

# On a multiprocessor, at up to 255 registers a thread.
_RESIDENT_WARPS = 8


def block_forward(
    gpu: Gpu,
    stencil: Stencil,
    x: Tensor,
    weight: Tensor,
    hidden_bias: Maybe,
    affine: Maybe,
    pointwise: Tensor,
    shortcut: Maybe,
    bias: Maybe,
    out: Tensor,
) -> None:
    parameters = (weight, hidden_bias, affine, pointwise, shortcut, bias)
    _plan_forward((gpu, stencil), interleaved_pixels(gpu, x), pixels(out), *parameters)


def block_backward(
    gpu: Gpu,
    stencil: Stencil,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    hidden_bias: Maybe,
    affine: Maybe,
    pointwise: Tensor,
    grad_hidden: Tensor,
    grad_pointwise: Maybe,
    grad_bias: Maybe,
) -> None:
    activations = (interleaved_pixels(gpu, x), pixels(grad), pixels(grad_hidden))
    parameters = (weight, hidden_bias, affine, pointwise)
    _plan_backward((gpu, stencil), *activations, *parameters, grad_pointwise, grad_bias)


@planned
def _plan_forward(gpu: Gpu, stencil: Stencil, x: Pixels, out: Pixels, *parameters: Maybe) -> Launch:
    *_, shortcut, _ = parameters
    channels = triton.next_power_of_2(max(x.channels.value, 16))
    element_size = x.data.element_size()
    warps = 4 if channels <= 64 else 8
    # A thread takes as many elements as its registers allow.
    kept = _kept(stencil, parameters)
    light = kept <= 9 and element_size == 2 and shortcut is None and in_packs(x) and in_packs(out)
    elements = 16 if light else 8 if kept <= 17 else 4
    tile_strips = max(min(elements * 32 * warps // channels, 32), 8)
    # The 1x1s stay in shared memory.
    room = 128 * 1024 if gpu.shared_bytes >= 160 * 1024 else 64 * 1024
    fitting = room // (channels * element_size * (1 if shortcut is None else 2))
    tensor_cores = on_tensor_cores(gpu, x.data)
    outputs = tile_side(out.channels.value, min(fitting, 128) if tensor_cores else 16)
    # Each tile of outputs recomputes the hidden layer, which is free only on idle multiprocessors.
    resident = gpu.multiprocessors * _RESIDENT_WARPS // warps
    if tile_count(x, tile_strips) * triton.cdiv(out.channels.value, 32) <= resident:
        outputs = min(outputs, 32)
    output_tiles = triton.cdiv(out.channels.value, outputs)
    strips, tiles = cut_into_strips(stencil, tile_strips, max(resident // output_tiles, 1), x, out)
    return Launch(
        _block_forward,
        tiles * output_tiles,
        strips=strips,
        **_constants(gpu, stencil, x, tile_strips, channels, outputs, warps),
    )


@planned
def _plan_backward(
    gpu: Gpu, stencil: Stencil, x: Pixels, grad: Pixels, grad_hidden: Pixels, *parameters: Maybe
) -> Callable[..., None]:
    tensor_cores = on_tensor_cores(gpu, x.data)
    outputs = tile_side(grad.channels.value, 256 if tensor_cores else 32)
    # Again, registers set the limits.
    kept = _kept(stencil, parameters)
    row_bytes = outputs * x.data.element_size()
    crowded = row_bytes > (512 if kept <= 11 else 256)
    channels = tile_side(x.channels.value, 16 if not tensor_cores else 32 if crowded else 64)
    warps = 4 if kept <= 11 and outputs <= 64 else 8
    tile_strips = 32 if kept <= 9 and (outputs, row_bytes) == (128, 256) else 16
    programs = triton.cdiv(x.channels.value, channels) * triton.cdiv(grad.channels.value, outputs)
    resident = max(gpu.multiprocessors * _RESIDENT_WARPS // warps // programs, 1)
    strips, tiles = cut_into_strips(stencil, tile_strips, resident, x, grad, grad_hidden)
    parts = min(tiles, resident)
    launch = Launch(
        _block_backward,
        programs * parts,
        strips=strips,
        tiles=tiles,
        parts=parts,
        **_constants(gpu, stencil, x, tile_strips, channels, outputs, warps),
    )
    return summed(launch, parts, *parameters[-2:])


def _kept(stencil: Stencil, parameters: Sequence[Maybe]) -> int:
    """The numbers that a thread holds throughout for each of its channels, besides the bias."""
    _, _, affine, *_ = parameters
    return len(stencil.taps) + (0 if affine is None else 2)


def _constants(
    gpu: Gpu, stencil: Stencil, x: Pixels, strips: int, channels: int, outputs: int, warps: int
) -> dict[str, Any]:
    return arithmetic(gpu, x.data) | {
        "stencil": footprint(stencil),
        "STRIPS": strips,
        "CHANNELS": channels,
        "OUTPUTS": outputs,
        "num_warps": warps,
        # The kernels read ahead by themselves, through the L1 cache, which Triton's stages skip.
        "num_stages": 1,
        # Left to choose its own limit, the assembler spills to stay under 128 registers.
        "maxnreg": 255,
    }


@triton.jit
def _run_of(first, COUNT: tl.constexpr):
    """Channels, at most four to a thread: it keeps every tap's weight for each."""
    return tl.max_contiguous(first + tl.arange(0, COUNT), 4)


@triton.jit
def _matrix(matrix, output, channel, x, out, PRECISION: tl.constexpr):
    """A tile of a 1x1's weights, outputs by channels, rounded for the products."""
    inside = (output[:, None] < out.channels) & (channel < x.channels)
    values = tl.load(matrix + output[:, None] * x.channels + channel, inside, 0.0)
    return rounded(values.to(x.data.dtype.element_ty), PRECISION)


@triton.jit
def _block_forward(
    x,
    out,
    weight,
    hidden_bias,
    affine,
    pointwise,
    shortcut,
    bias,
    stencil,
    strips,
    STRIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    output_tiles: tl.constexpr = (out.channels + OUTPUTS - 1) // OUTPUTS
    channel = _run_of(0, CHANNELS)[None, :]
    output = _run_of(tl.program_id(0) % output_tiles * OUTPUTS, OUTPUTS)
    factors = load_filter(stencil, weight, hidden_bias, affine, x, channel, REAL)
    matrix = tl.trans(_matrix(pointwise, output, channel, x, out, PRECISION))
    if shortcut is not None:
        skip_matrix = tl.trans(_matrix(shortcut, output, channel, x, out, PRECISION))
    output = output[None, :]
    start = tl.zeros((STRIPS, OUTPUTS), REAL)
    if bias is not None:
        start += tl.load(bias + output, output < out.channels, 0.0)
    skipped = output if shortcut is None else channel

    site = locate(strips, tl.program_id(0) // output_tiles, STRIPS)
    sources = first_row(x, strips, site, channel)
    skips = first_row(x, strips, site, skipped)
    targets = first_row(out, strips, site, output)
    sums = first_sums(stencil, x, strips, site, sources, channel, factors, affine is not None)
    for step in range(strips.band_rows):
        inside = site.row + step < site.rows
        skip = read_at(x, skips + down(x, strips, step), skipped, inside)
        # The next row is on its way while this one is multiplied.
        row = read_row(stencil, x, strips, site, sources, channel, stencil.height + step)
        hidden = rounded(rectified(sums[0], REAL).to(matrix.dtype), PRECISION)
        total = multiply_add(hidden, matrix, start, PRECISION)
        if shortcut is None:
            total += skip.to(REAL)
        else:
            total = multiply_add(rounded(skip, PRECISION), skip_matrix, total, PRECISION)
        write_at(out, targets + down(out, strips, step), output, inside, total)
        sums = add_row(stencil, sums, factors, row, affine is not None)


@triton.jit
def _block_backward(
    x,
    grad,
    grad_hidden,
    weight,
    hidden_bias,
    affine,
    pointwise,
    pointwise_sums,
    bias_sums,
    stencil,
    strips,
    tiles,
    parts,
    STRIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    channel_tiles: tl.constexpr = (x.channels + CHANNELS - 1) // CHANNELS
    output_tiles: tl.constexpr = (grad.channels + OUTPUTS - 1) // OUTPUTS
    channel_tile = tl.program_id(0) % channel_tiles
    rest = tl.program_id(0) // channel_tiles
    output_tile = rest % output_tiles
    part = rest // output_tiles
    channel = _run_of(channel_tile * CHANNELS, CHANNELS)[None, :]
    output = _run_of(output_tile * OUTPUTS, OUTPUTS)
    factors = load_filter(stencil, weight, hidden_bias, affine, x, channel, REAL)
    matrix = _matrix(pointwise, output, channel, x, grad, PRECISION)

    total = tl.zeros((CHANNELS, OUTPUTS), REAL)
    bias_total = tl.zeros((STRIPS, OUTPUTS), REAL)
    for tile in range(part, tiles, parts):
        site = locate(strips, tile, STRIPS)
        sources = first_row(x, strips, site, channel)
        grads = first_row(grad, strips, site, output[None, :])
        targets = first_row(grad_hidden, strips, site, channel)
        sums = first_sums(stencil, x, strips, site, sources, channel, factors, affine is not None)
        incoming = read_at(grad, grads, output[None, :], site.row < site.rows)
        for step in range(strips.band_rows):
            inside = site.row + step < site.rows
            hidden = sums[0]
            operand = rounded(incoming, PRECISION)
            if pointwise_sums is not None:
                activated = rounded(rectified(hidden, REAL).to(incoming.dtype), PRECISION)
                total = multiply_add(tl.trans(activated), operand, total, PRECISION)
            if bias_sums is not None:
                bias_total += incoming.to(REAL)
            # Not sooner: on Hopper, a fence before that product waits for every load.
            row = read_row(stencil, x, strips, site, sources, channel, stencil.height + step)
            below = site.row + step + 1 < site.rows
            following = read_at(grad, grads + down(grad, strips, step + 1), output[None, :], below)
            outgoing = multiply_add(operand, matrix, tl.zeros_like(hidden), PRECISION)
            for i in range(1, output_tiles):
                other = (output + i * OUTPUTS) % (output_tiles * OUTPUTS)
                places = first_row(grad, strips, site, other[None, :]) + down(grad, strips, step)
                more = rounded(read_at(grad, places, other[None, :], inside), PRECISION)
                more_matrix = _matrix(pointwise, other, channel, x, grad, PRECISION)
                outgoing = multiply_add(more, more_matrix, outgoing, PRECISION)
            result = gated(outgoing.to(incoming.dtype), hidden, REAL)
            write_at(grad_hidden, targets, channel, inside & (output_tile == 0), result)
            incoming = following
            targets = targets + down(grad_hidden, strips, 1)
            sums = add_row(stencil, sums, factors, row, affine is not None)

    entry = part.to(tl.int64) * grad.channels + output
    wanted = output < grad.channels
    if pointwise_sums is not None:
        entries = entry[:, None] * x.channels + channel
        tl.store(
            pointwise_sums + entries, tl.trans(total), wanted[:, None] & (channel < x.channels)
        )
    if bias_sums is not None:
        tl.store(bias_sums + entry, tl.sum(bias_total, 0), wanted & (channel_tile == 0))
