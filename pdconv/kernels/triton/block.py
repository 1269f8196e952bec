"""The block. Its hidden layer goes from the depthwise stencil to the tensor cores on the chip."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...stencil import Stencil
from ..interface import Maybe
from .launches import Gpu, Launch, planned, summed
from .pixels import Pixels, in_packs, interleaved, pixels, read_at, tile_count, tile_side, write_at
from .products import arithmetic, gated, multiply_add, on_tensor_cores, rectified
from .strips import (
    Strips,
    begin,
    cut,
    down,
    first_row,
    footprint,
    load_filter,
    locate,
    read_row,
    slide,
)

# On a multiprocessor, at up to 255 registers a thread.
_RESIDENT_WARPS = 8
# Not a tuple, in which Triton would compile anew for each that is 1 or a multiple of 16.
_SIZES = ["samples", "bands", "band_rows", "rows", "grains"]


def block_forward(gpu: Gpu, stencil: Stencil, x: Tensor, *rest: Any) -> None:
    *parameters, out = rest
    _plan_forward((gpu, stencil), interleaved(gpu, x), pixels(out), *parameters)


def block_backward(gpu: Gpu, stencil: Stencil, grad: Tensor, x: Tensor, *rest: Any) -> None:
    *parameters, grad_hidden, grad_pointwise, grad_bias = rest
    activations = (interleaved(gpu, x), pixels(grad), pixels(grad_hidden))
    _plan_backward((gpu, stencil), *activations, *parameters, grad_pointwise, grad_bias)


@planned
def _plan_forward(gpu: Gpu, stencil: Stencil, x: Pixels, out: Pixels, *parameters: Maybe) -> Launch:
    *_, shortcut, _ = parameters
    channels, size = triton.next_power_of_2(max(x.channels.value, 16)), x.data.element_size()
    warps = 4 if channels <= 64 else 8
    # A thread takes as many elements as its registers allow.
    kept = _kept(stencil, parameters)
    light = kept <= 9 and size == 2 and shortcut is None and in_packs(x) and in_packs(out)
    elements = 16 if light else 8 if kept <= 17 else 4
    tile_strips = max(min(elements * 32 * warps // channels, 32), 8)
    # The 1x1s stay in shared memory.
    room = 128 * 1024 if gpu.shared_bytes >= 160 * 1024 else 64 * 1024
    fitting = room // (channels * size * (1 if shortcut is None else 2))
    fast = on_tensor_cores(gpu, x.data)
    outputs = tile_side(out.channels.value, min(fitting, 128) if fast else 16)
    # Each tile of outputs recomputes the hidden layer, which is free only on idle multiprocessors.
    resident = gpu.multiprocessors * _RESIDENT_WARPS // warps
    most_tiles = tile_count(x, tile_strips)
    while outputs > 32 and 2 * most_tiles * triton.cdiv(out.channels.value, outputs) <= resident:
        outputs //= 2
    output_tiles = triton.cdiv(out.channels.value, outputs)
    strips, tiles = cut(stencil, tile_strips, max(resident // output_tiles, 1), x, out)
    return Launch(
        _forward,
        tiles * output_tiles,
        **strips._asdict(),
        **_constants(gpu, stencil, x, tile_strips, channels, outputs, warps),
    )


@planned
def _plan_backward(
    gpu: Gpu, stencil: Stencil, x: Pixels, grad: Pixels, grad_hidden: Pixels, *parameters: Maybe
) -> Callable[..., None]:
    fast = on_tensor_cores(gpu, x.data)
    outputs = tile_side(grad.channels.value, 256 if fast else 32)
    # Again, registers set the limits.
    kept, row_bytes = _kept(stencil, parameters), outputs * x.data.element_size()
    crowded = row_bytes > (512 if kept <= 11 else 256)
    channels = tile_side(x.channels.value, 16 if not fast else 32 if crowded else 64)
    warps = 4 if kept <= 11 and outputs <= 64 else 8
    tile_strips = 32 if kept <= 9 and (outputs, row_bytes) == (128, 256) else 16
    programs = triton.cdiv(x.channels.value, channels) * triton.cdiv(grad.channels.value, outputs)
    resident = max(gpu.multiprocessors * _RESIDENT_WARPS // warps // programs, 1)
    strips, tiles = cut(stencil, tile_strips, resident, x, grad, grad_hidden)
    parts = min(tiles, resident)
    launch = Launch(
        _backward,
        programs * parts,
        **strips._asdict(),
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
def _matrix(matrix, output, channel, x, out):
    """A tile of a 1x1's weights, outputs by channels, in the activations' dtype."""
    inside = (output[:, None] < out.channels) & (channel < x.channels)
    values = tl.load(matrix + output[:, None] * x.channels + channel, inside, 0.0)
    return values.to(x.data.dtype.element_ty)


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    x,
    out,
    weight,
    hidden_bias,
    affine,
    pointwise,
    shortcut,
    bias,
    stencil,
    samples,
    bands,
    band_rows,
    rows,
    grains,
    grain: tl.constexpr,
    STRIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    strips = Strips(samples, bands, band_rows, rows, grains, grain)
    output_tiles: tl.constexpr = (out.channels + OUTPUTS - 1) // OUTPUTS
    channel = _run_of(0, CHANNELS)[None, :]
    output = _run_of(tl.program_id(0) % output_tiles * OUTPUTS, OUTPUTS)
    factors = load_filter(stencil, weight, hidden_bias, affine, x, channel, REAL)
    matrix = tl.trans(_matrix(pointwise, output, channel, x, out))
    if shortcut is not None:
        skip_matrix = tl.trans(_matrix(shortcut, output, channel, x, out))
    output, start = output[None, :], tl.zeros((STRIPS, OUTPUTS), REAL)
    if bias is not None:
        start += tl.load(bias + output, output < out.channels, 0.0)
    skipped = output if shortcut is None else channel

    site = locate(strips, tl.program_id(0) // output_tiles, STRIPS)
    sources, skips = first_row(x, strips, site, channel), first_row(x, strips, site, skipped)
    targets = first_row(out, strips, site, output)
    sums = begin(stencil, x, strips, site, sources, channel, factors, affine is not None)
    for step in range(band_rows):
        inside = site[1] + step < site[3]
        skip = read_at(x, skips + down(x, strips, step), skipped, inside)
        # The next row is on its way while this one is multiplied.
        row = read_row(stencil, x, strips, site, sources, channel, stencil.height + step)
        hidden = rectified(sums[0], REAL).to(matrix.dtype)
        total = multiply_add(hidden, matrix, start, PRECISION)
        if shortcut is None:
            total += skip.to(REAL)
        else:
            total = multiply_add(skip, skip_matrix, total, PRECISION)
        write_at(out, targets + down(out, strips, step), output, inside, total)
        sums = slide(stencil, sums, factors, row, affine is not None)


@triton.jit(do_not_specialize=[*_SIZES, "tiles", "parts"])
def _backward(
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
    samples,
    bands,
    band_rows,
    rows,
    grains,
    grain: tl.constexpr,
    tiles,
    parts,
    STRIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    strips = Strips(samples, bands, band_rows, rows, grains, grain)
    channel_tiles: tl.constexpr = (x.channels + CHANNELS - 1) // CHANNELS
    output_tiles: tl.constexpr = (grad.channels + OUTPUTS - 1) // OUTPUTS
    channel_tile, rest = tl.program_id(0) % channel_tiles, tl.program_id(0) // channel_tiles
    output_tile, part = rest % output_tiles, rest // output_tiles
    channel = _run_of(channel_tile * CHANNELS, CHANNELS)[None, :]
    output = _run_of(output_tile * OUTPUTS, OUTPUTS)
    factors = load_filter(stencil, weight, hidden_bias, affine, x, channel, REAL)
    matrix = _matrix(pointwise, output, channel, x, grad)

    total, bias_total = tl.zeros((CHANNELS, OUTPUTS), REAL), tl.zeros((STRIPS, OUTPUTS), REAL)
    for tile in range(part, tiles, parts):
        site = locate(strips, tile, STRIPS)
        sources = first_row(x, strips, site, channel)
        grads = first_row(grad, strips, site, output[None, :])
        targets = first_row(grad_hidden, strips, site, channel)
        sums = begin(stencil, x, strips, site, sources, channel, factors, affine is not None)
        incoming = read_at(grad, grads, output[None, :], site[1] < site[3])
        for step in range(band_rows):
            inside, hidden = site[1] + step < site[3], sums[0]
            if pointwise_sums is not None:
                activated = rectified(hidden, REAL).to(incoming.dtype)
                total = multiply_add(tl.trans(activated), incoming, total, PRECISION)
            if bias_sums is not None:
                bias_total += incoming.to(REAL)
            # Not sooner: on Hopper, a fence before that product waits for every load.
            row = read_row(stencil, x, strips, site, sources, channel, stencil.height + step)
            below = site[1] + step + 1 < site[3]
            following = read_at(grad, grads + down(grad, strips, step + 1), output[None, :], below)
            outgoing = multiply_add(incoming, matrix, tl.zeros_like(hidden), PRECISION)
            for i in range(1, output_tiles):
                other = (output + i * OUTPUTS) % (output_tiles * OUTPUTS)
                places = first_row(grad, strips, site, other[None, :]) + down(grad, strips, step)
                more = read_at(grad, places, other[None, :], inside)
                more_matrix = _matrix(pointwise, other, channel, x, grad)
                outgoing = multiply_add(more, more_matrix, outgoing, PRECISION)
            result = gated(outgoing.to(incoming.dtype), hidden, REAL)
            write_at(grad_hidden, targets, channel, inside & (output_tile == 0), result)
            incoming, targets = following, targets + down(grad_hidden, strips, 1)
            sums = slide(stencil, sums, factors, row, affine is not None)

    entry, wanted = part.to(tl.int64) * grad.channels + output, output < grad.channels
    if pointwise_sums is not None:
        entries = entry[:, None] * x.channels + channel
        tl.store(
            pointwise_sums + entries, tl.trans(total), wanted[:, None] & (channel < x.channels)
        )
    if bias_sums is not None:
        tl.store(bias_sums + entry, tl.sum(bias_total, 0), wanted & (channel_tile == 0))
