"""The dense stencil as an implicit matrix product: pixels by terms, times terms by outputs.

A term is one channel seen through one tap.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...stencil import Stencil
from ..interface import Maybe
from . import products
from .pixels import extent, pixel_tile, pixels, read, real_dtype, tile_count, write
from .products import gated, multiply_add, rectified, tile_side
from .taps import Taps, adjoint_taps, code_of, forward_taps, tapped, weight_index


def dense_forward(
    multiprocessors: int,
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
    taps = forward_taps(stencil.text)
    _apply(multiprocessors, taps, x, weight, out, bias, residual, None, None, relu_input, relu)


def dense_backward(
    multiprocessors: int,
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
    if grad_x is not None:
        taps, transposed = adjoint_taps(stencil.text), weight.transpose(0, 1)
        gates = (relu_out, x if relu_input else None)
        _apply(multiprocessors, taps, grad, transposed, grad_x, None, None, *gates, False, False)
    if grad_weight is None and grad_bias is None:
        return
    fast, source = products.on_tensor_cores(x), pixels(x)
    outputs = tile_side(grad.shape[1], 64 if fast else 32)
    terms, pitch = _term_tiles(source, len(stencil.taps), 128 if fast else 32)
    tile_pixels = 128 // x.element_size() if fast else 16
    term_tiles = 1 if grad_weight is None else triton.cdiv(len(stencil.taps) * pitch, terms)
    programs = term_tiles * triton.cdiv(grad.shape[1], outputs)
    tiles = tile_count(grad, tile_pixels)
    parts = products.split_count(multiprocessors, programs, tiles)
    partials = [products.partial_sums(gradient, parts) for gradient in (grad_weight, grad_bias)]
    products.launch(
        _weight_gradient,
        programs * parts,
        forward_taps(stencil.text),
        source,
        extent(x),
        pixels(grad),
        pixels(relu_out),
        extent(grad),
        *partials,
        tiles,
        parts,
        RELU_INPUT=relu_input,
        TERM_TILES=term_tiles,
        **_tiling(x, tile_pixels, outputs, terms, pitch),
        num_warps=8 if terms * outputs > 4096 or not _in_packs(source) else 4,
    )
    products.add_up(partials[0], grad_weight)
    products.add_up(partials[1], grad_bias)


def _apply(
    multiprocessors: int,
    taps: Taps,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Maybe,
    residual: Maybe,
    input_gate: Maybe,
    output_gate: Maybe,
    relu_input: bool,
    relu: bool,
) -> None:
    fast, source = products.on_tensor_cores(x), pixels(x)
    outputs = tile_side(out.shape[1], 64 if fast else 32)
    most_terms = 16 if not fast else 128 // x.element_size() if _in_packs(source) else 32
    terms, pitch = _term_tiles(source, taps.count.value, most_terms)
    output_tiles = triton.cdiv(out.shape[1], outputs)
    plenty = tile_count(out, 128) * output_tiles >= 2 * multiprocessors
    tile_pixels = 128 if fast and plenty else 64
    weight = products.arranged(weight, x)
    products.launch(
        _convolve,
        tile_count(out, tile_pixels) * output_tiles,
        taps,
        source,
        pixels(input_gate),
        extent(x),
        weight,
        bias,
        pixels(residual),
        pixels(output_gate),
        pixels(out),
        extent(out),
        OUTPUT_STRIDE=weight.stride(0),
        CHANNEL_STRIDE=weight.stride(2),
        RELU_INPUT=relu_input,
        RELU=relu,
        **_tiling(x, tile_pixels, outputs, terms, pitch),
        num_warps=tile_pixels // 16,
    )


def _in_packs(source: Any) -> bool:
    """Whether every tap's loads are wide. Single elements take more registers."""
    return source.interleaved.value and source.grain.value >= 4 and source.channels.value % 4 == 0


def _term_tiles(source: Any, taps: int, most: int) -> tuple[int, int]:
    """The terms in a tile, and those from one tap to the next.

    Taps follow each other without a gap, so no width is padded to a power of two. But in planes a
    tile keeps to one tap where it can, as each thread then tests the borders once.
    """
    channels = source.channels.value
    if source.interleaved.value or channels < 12:
        return tile_side(taps * channels, most), channels
    terms = tile_side(channels, min(most, 64))
    return terms, triton.cdiv(channels, terms) * terms


def _tiling(x: Tensor, tile_pixels: int, outputs: int, terms: int, pitch: int) -> dict[str, Any]:
    return {
        "PIXELS": tile_pixels,
        "OUTPUTS": outputs,
        "TERMS": terms,
        "PITCH": pitch,
        "REAL": real_dtype(x),
        "PRECISION": products.precision(x),
        "num_stages": 3,
    }


@triton.jit
def _terms(taps, first, CHANNELS: tl.constexpr, TERMS: tl.constexpr, PITCH: tl.constexpr):
    """A tile's codes and its row of channels. Past the last tap, the channels do not exist."""
    if PITCH % TERMS == 0:
        code = code_of(taps, first // PITCH)
        channel = tl.multiple_of(first % PITCH, TERMS) + tl.arange(0, TERMS)[None, :]
        exists = channel < CHANNELS
    else:
        term = first + tl.arange(0, TERMS)[None, :]
        code, channel = code_of(taps, term // PITCH), term % PITCH
        exists = term < taps.count * PITCH
    return code, channel, exists


@triton.jit
def _convolve(
    taps,
    x,
    input_gate,
    x_size,
    weight,
    bias,
    residual,
    output_gate,
    out,
    size,
    OUTPUT_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    RELU_INPUT: tl.constexpr,
    RELU: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TERMS: tl.constexpr,
    PITCH: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    output_tiles: tl.constexpr = (out.channels + OUTPUTS - 1) // OUTPUTS
    sample, pixel, inside = pixel_tile(size, tl.program_id(0) // output_tiles, PIXELS)
    output = tl.program_id(0) % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    weight += output[:, None].to(tl.int64) * OUTPUT_STRIDE
    steps = (taps.count * PITCH + TERMS - 1) // TERMS
    if taps.count > taps.regular:
        frame = pixel // (size.rows * size.columns)
        at_an_end = (tl.min(frame) == 0) | (tl.max(frame) >= size.frames - 1)
        steps = tl.where(at_an_end, steps, (taps.regular * PITCH + TERMS - 1) // TERMS)

    total = tl.zeros((PIXELS, OUTPUTS), REAL)
    for step in range(steps):
        code, channel, exists = _terms(taps, step * TERMS, x.channels, TERMS, PITCH)
        source, found = tapped(taps, code, pixel, inside, size, x_size)
        values = read(x, sample, source, channel, found & exists)
        if RELU_INPUT:
            values = rectified(values, REAL)
        if input_gate is not None:
            values = gated(values, read(input_gate, sample, source, channel, found & exists), REAL)
        places = weight + (weight_index(code) * x.channels + channel * CHANNEL_STRIDE)
        factors = tl.load(places, exists & (output[:, None] < out.channels), 0.0)
        total = multiply_add(values, tl.trans(factors.to(values.dtype)), total, PRECISION)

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


@triton.jit(do_not_specialize=["tiles", "parts"])
def _weight_gradient(
    taps,
    x,
    x_size,
    grad,
    gate,
    size,
    weight_sums,
    bias_sums,
    tiles,
    parts,
    RELU_INPUT: tl.constexpr,
    TERM_TILES: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TERMS: tl.constexpr,
    PITCH: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    # Programs that read the same pixels are neighbours, so all but one find them in the cache.
    output_tiles: tl.constexpr = (grad.channels + OUTPUTS - 1) // OUTPUTS
    term_tile, rest = tl.program_id(0) % TERM_TILES, tl.program_id(0) // TERM_TILES
    output, part = rest % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS), rest // output_tiles
    code, channel, exists = _terms(taps, term_tile * TERMS, x.channels, TERMS, PITCH)

    total, bias_total = tl.zeros((OUTPUTS, TERMS), REAL), tl.zeros((PIXELS, OUTPUTS), REAL)
    for tile in range(part, tiles, parts):
        sample, pixel, inside = pixel_tile(size, tile, PIXELS)
        incoming = read(grad, sample, pixel, output[None, :], inside)
        if gate is not None:
            incoming = gated(incoming, read(gate, sample, pixel, output[None, :], inside), REAL)
        if bias_sums is not None:
            bias_total += incoming.to(REAL)
        if weight_sums is not None:
            source, found = tapped(taps, code, pixel, inside, size, x_size)
            values = read(x, sample, source, channel, found & exists)
            if RELU_INPUT:
                values = rectified(values, REAL)
            total = multiply_add(tl.trans(incoming), values, total, PRECISION)

    row, wanted = part.to(tl.int64) * grad.channels + output, output < grad.channels
    if weight_sums is not None:
        places = (row[:, None] * x.channels + channel) * taps.count + weight_index(code)
        tl.store(weight_sums + places, total, wanted[:, None] & exists)
    if bias_sums is not None:
        tl.store(bias_sums + row, tl.sum(bias_total, 0), wanted & (term_tile == 0))
