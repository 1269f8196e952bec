"""The dense stencil as an implicit matrix product: pixels by terms, times terms by outputs.

A term is one channel seen through one tap. Taps follow each other without a gap, so no width is
padded to a power of two.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from ...stencil import Stencil
from ..interface import Maybe
from .launches import Gpu, Launch, planned
from .partial_sums import summed
from .pixels import (
    Pixels,
    addresses,
    extent,
    in_packs,
    interleaved_pixels,
    pixel_tile,
    pixels,
    read,
    read_at,
    span,
    tile_count,
    tile_side,
    write,
)
from .products import (
    arithmetic,
    arranged,
    awaited,
    gated,
    multiply_add,
    on_tensor_cores,
    rectified,
    rounded,
)
from .taps import Taps, adjoint_taps, forward_taps, tapped, weight_index

# Left to choose its own limit, the assembler spills to fit one program more.
_PIPELINE = {"num_stages": 3, "maxnreg": 255}
# The share of the multiprocessors that large tiles must fill.
_BUSY = 0.7


def dense_forward(
    gpu: Gpu,
    stencil: Stencil,
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    residual: Maybe,
    relu_input: bool,
    relu: bool,
    out: Tensor,
    winners: None,
) -> None:
    activations = (_source(gpu, stencil, x), None, pixels(residual), None, pixels(out))
    settings = (gpu, stencil, forward_taps, relu_input, relu)
    _plan_convolution(settings, *activations, arranged(gpu, weight, x), bias)


def dense_backward(
    gpu: Gpu,
    stencil: Stencil,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    relu_input: bool,
    relu_out: Maybe,
    winners: None,
    grad_x: Maybe,
    grad_weight: Maybe,
    grad_bias: Maybe,
) -> None:
    if grad_x is None:
        incoming = (pixels(grad), pixels(relu_out))
    else:
        incoming = (_source(gpu, stencil, grad), _source(gpu, stencil, relu_out))
        outgoing = (None, pixels(x) if relu_input else None, pixels(grad_x))
        transposed = arranged(gpu, weight.transpose(0, 1), x)
        settings = (gpu, stencil, adjoint_taps, False, False)
        _plan_convolution(settings, *incoming, *outgoing, transposed, None)
    if grad_weight is not None or grad_bias is not None:
        source = _source(gpu, stencil, x)
        _plan_weight_gradient((gpu, stencil, relu_input), source, *incoming, grad_weight, grad_bias)


def _source(gpu: Gpu, stencil: Stencil, x: Maybe) -> Pixels | None:
    return pixels(x) if x is None or len(stencil.taps) == 1 else interleaved_pixels(gpu, x)


@planned
def _plan_convolution(
    gpu: Gpu,
    stencil: Stencil,
    taps_of: Callable[[Stencil], Taps],
    relu_input: bool,
    relu: bool,
    x: Pixels,
    input_gate: Pixels | None,
    residual: Pixels | None,
    output_gate: Pixels | None,
    out: Pixels,
    weight: Tensor,
    bias: Maybe,
) -> Launch:
    taps = taps_of(stencil)
    tensor_cores = on_tensor_cores(gpu, x.data)
    outputs = tile_side(out.channels.value, 64 if tensor_cores else 32)
    output_tiles = triton.cdiv(out.channels.value, outputs)
    tile_pixels = 64
    terms = 32 if tensor_cores else 16
    if tensor_cores and _loads_wide(stencil, x):
        # A program's steps wait for each other. With multiprocessors to spare, it takes fewer.
        # Sizes in between would each be one more kernel to compile.
        busy = tile_count(out, 128) * output_tiles >= _BUSY * gpu.multiprocessors
        tile_pixels = 128 if busy else 16
        terms = (128 if busy else 256) // x.data.element_size()
    return Launch(
        _convolve,
        tile_count(out, tile_pixels) * output_tiles,
        taps=taps,
        x_size=extent(x),
        size=extent(out, residual, output_gate, *[x] * stencil.keeps_size),
        OUTPUT_STRIDE=weight.stride(0),
        CHANNEL_STRIDE=weight.stride(2),
        RELU_INPUT=relu_input,
        RELU=relu,
        PIXELS=tile_pixels,
        OUTPUTS=outputs,
        TERMS=tile_side(taps.count.value * x.channels.value, terms),
        **arithmetic(gpu, x.data),
        num_warps=4,
        **_PIPELINE,
    )


@planned
def _plan_weight_gradient(
    gpu: Gpu,
    stencil: Stencil,
    relu_input: bool,
    x: Pixels,
    grad: Pixels,
    gate: Pixels | None,
    grad_weight: Maybe,
    grad_bias: Maybe,
) -> Callable[..., None]:
    tensor_cores = on_tensor_cores(gpu, x.data)
    all_terms = len(stencil.taps) * x.channels.value
    outputs = tile_side(grad.channels.value, 64 if tensor_cores else 32)
    terms = tile_side(all_terms, 128 if tensor_cores else 32)
    tile_pixels = 128 // x.data.element_size() if tensor_cores else 16
    if stencil.replicate_time and outputs * terms == 64 * 128:
        tile_pixels = min(tile_pixels, 32)  # With the clamped frames, Triton 3.6 would spill.
    term_tiles = 1 if grad_weight is None else triton.cdiv(all_terms, terms)
    programs = term_tiles * triton.cdiv(grad.channels.value, outputs)
    tiles = tile_count(grad, tile_pixels)
    # A multiprocessor holds two programs. Each writes a whole partial sum, so it takes two tiles.
    tiles_per_part = max(triton.cdiv(tiles, max(2 * gpu.multiprocessors // programs, 1)), 2)
    parts = triton.cdiv(tiles, tiles_per_part)
    accumulators = outputs * (terms + (0 if grad_bias is None else tile_pixels))
    launch = Launch(
        _weight_gradient,
        programs * parts,
        taps=forward_taps(stencil),
        x_size=extent(x),
        size=extent(grad, gate, *[x] * stencil.keeps_size),
        tiles=tiles,
        parts=parts,
        RELU_INPUT=relu_input,
        TERM_TILES=term_tiles,
        PIXELS=tile_pixels,
        OUTPUTS=outputs,
        TERMS=terms,
        **arithmetic(gpu, x.data),
        num_warps=4 if _loads_wide(stencil, x) and accumulators <= 64 * 128 else 8,
        **_PIPELINE,
    )
    return summed(launch, parts, grad_weight, grad_bias)


def _loads_wide(stencil: Stencil, x: Pixels) -> bool:
    is_pointwise = len(stencil.taps) == 1 and stencil.keeps_size
    return in_packs(x) or (is_pointwise and not x.interleaved.value and x.grain.value >= 4)


@triton.jit
def _terms(taps, first, CHANNELS: tl.constexpr, TERMS: tl.constexpr):
    """A tile's rows of taps and of channels, and which of its terms exist."""
    term = first + tl.arange(0, TERMS)[None, :]
    if taps.count == 1:
        return tl.zeros((1, 1), tl.int32), term, term < CHANNELS
    else:
        return term // CHANNELS, term % CHANNELS, term < taps.count * CHANNELS


@triton.jit
def _gather(x, sample, pixel, distance, channel, found):
    return read_at(x, addresses(x, sample, pixel, channel) + span(x, distance), channel, found)


@triton.jit
def _convolve(
    x,
    input_gate,
    residual,
    output_gate,
    out,
    weight,
    bias,
    taps,
    x_size,
    size,
    OUTPUT_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    RELU_INPUT: tl.constexpr,
    RELU: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TERMS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    output_tiles: tl.constexpr = (out.channels + OUTPUTS - 1) // OUTPUTS
    sample, pixel, inside = pixel_tile(size, tl.program_id(0) // output_tiles, PIXELS)
    output = tl.program_id(0) % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    weight += output[:, None].to(tl.int64) * OUTPUT_STRIDE
    steps = (taps.count * x.channels + TERMS - 1) // TERMS
    if taps.count > taps.regular:
        frame = pixel // (size.rows * size.columns)
        at_an_end = (tl.min(frame) == 0) | (tl.max(frame) >= size.frames - 1)
        steps = tl.where(at_an_end, steps, (taps.regular * x.channels + TERMS - 1) // TERMS)

    total = tl.zeros((PIXELS, OUTPUTS), REAL)
    for first in range(0, steps * TERMS, TERMS):
        tap, channel, exists = _terms(taps, first, x.channels, TERMS)
        source, distance, found = tapped(taps, tap, pixel, inside, size, x_size)
        values = _gather(x, sample, source, distance, channel, found & exists)
        if RELU_INPUT:
            values = rectified(values, REAL)
        if input_gate is not None:
            gate = _gather(input_gate, sample, source, distance, channel, found & exists)
            values = gated(values, gate, REAL)
        places = weight + (weight_index(taps, tap) * x.channels + channel * CHANNEL_STRIDE)
        factors = tl.load(places, exists & (output[:, None] < out.channels), 0.0)
        if taps.regular == 1:  # the others come rounded
            factors = rounded(factors.to(values.dtype), PRECISION)
        total = multiply_add(rounded(values, PRECISION), tl.trans(factors), total, PRECISION)
        if RELU_INPUT or input_gate is not None or PRECISION == "tf32":
            total = awaited(total)

    output = output[None, :]
    if bias is not None:
        total += tl.load(bias + output, output < out.channels, 0.0)
    if RELU:
        total = rectified(total, REAL)
    if residual is not None:
        total += read(residual, sample, pixel, output, inside).to(REAL)
    if output_gate is not None:
        total = gated(total, read(output_gate, sample, pixel, output, inside), REAL)
    write(out, sample, pixel, output, inside, total)


@triton.jit
def _weight_gradient(
    x,
    grad,
    gate,
    weight_sums,
    bias_sums,
    taps,
    x_size,
    size,
    tiles,
    parts,
    RELU_INPUT: tl.constexpr,
    TERM_TILES: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TERMS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    # Programs that read the same pixels are neighbours, so all but one find them in the cache.
    output_tiles: tl.constexpr = (grad.channels + OUTPUTS - 1) // OUTPUTS
    term_tile = tl.program_id(0) % TERM_TILES
    rest = tl.program_id(0) // TERM_TILES
    output = rest % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    part = rest // output_tiles
    tap, channel, exists = _terms(taps, term_tile * TERMS, x.channels, TERMS)

    total = tl.zeros((OUTPUTS, TERMS), REAL)
    bias_total = tl.zeros((PIXELS, OUTPUTS), REAL)
    for tile in range(part, tiles, parts):
        sample, pixel, inside = pixel_tile(size, tile, PIXELS)
        incoming = read(grad, sample, pixel, output[None, :], inside)
        if gate is not None:
            incoming = gated(incoming, read(gate, sample, pixel, output[None, :], inside), REAL)
        if bias_sums is not None:
            bias_total += incoming.to(REAL)
        if weight_sums is not None:
            source, distance, found = tapped(taps, tap, pixel, inside, size, x_size)
            values = _gather(x, sample, source, distance, channel, found & exists)
            if RELU_INPUT:
                values = rectified(values, REAL)
            incoming = tl.trans(rounded(incoming, PRECISION))
            total = multiply_add(incoming, rounded(values, PRECISION), total, PRECISION)
            if RELU_INPUT or gate is not None or bias_sums is not None or PRECISION == "tf32":
                total = awaited(total)

    row = part.to(tl.int64) * grad.channels + output
    wanted = output < grad.channels
    if weight_sums is not None:
        places = (row[:, None] * x.channels + channel) * taps.count + tap
        tl.store(weight_sums + places, total, wanted[:, None] & exists)
    if bias_sums is not None:
        tl.store(bias_sums + row, tl.sum(bias_total, 0), wanted & (term_tile == 0))
