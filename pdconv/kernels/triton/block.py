"""The block. Its hidden layer goes from the depthwise stencil to the tensor cores in registers."""

import triton
import triton.language as tl
from torch import Tensor

from ...stencil import Stencil
from ..interface import Maybe
from . import products
from .pixels import (
    addresses,
    extent,
    pixel_tile,
    pixels,
    read,
    read_beside,
    real_dtype,
    tile_count,
    write,
)
from .products import gated, multiply_add, rectified, tile_side
from .taps import code_of, forward_taps, image_step, tapped


def block_forward(
    multiprocessors: int,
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
    fast = products.on_tensor_cores(x)
    outputs = tile_side(out.shape[1], 256 if fast else 32)
    tile_pixels = 64 if fast else 32
    # Each tile of outputs recomputes the hidden layer, which is free only on idle multiprocessors.
    while outputs > 64 and tile_count(x, 64) * triton.cdiv(out.shape[1], outputs) < multiprocessors:
        outputs //= 2
    products.launch(
        _forward,
        tile_count(x, tile_pixels) * triton.cdiv(out.shape[1], outputs),
        forward_taps(stencil.text),
        pixels(x),
        extent(x),
        weight,
        hidden_bias,
        affine,
        pointwise,
        shortcut,
        bias,
        pixels(out),
        PIXELS=tile_pixels,
        CHANNELS=tile_side(x.shape[1], 32 if fast else 16),
        OUTPUTS=outputs,
        REAL=real_dtype(x),
        PRECISION=products.precision(x),
        **_resources(x, outputs),
    )


def block_backward(
    multiprocessors: int,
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
    fast = products.on_tensor_cores(x)
    outputs = tile_side(grad.shape[1], 256 if fast else 32)
    channels = tile_side(x.shape[1], 32 if fast else 16)
    resources = _resources(x, outputs)
    # Each thread loads at least 128 bits of a tile of channels.
    tile_pixels = max(16 * resources["num_warps"] // x.element_size(), 32)
    programs = triton.cdiv(x.shape[1], channels) * triton.cdiv(grad.shape[1], outputs)
    tiles = tile_count(x, tile_pixels)
    parts = products.split_count(multiprocessors, programs, tiles)
    partials = [products.partial_sums(gradient, parts) for gradient in (grad_pointwise, grad_bias)]
    products.launch(
        _backward,
        programs * parts,
        forward_taps(stencil.text),
        pixels(x),
        extent(x),
        weight,
        hidden_bias,
        affine,
        pointwise,
        pixels(grad),
        pixels(grad_hidden),
        *partials,
        tiles,
        parts,
        PIXELS=tile_pixels,
        CHANNELS=channels,
        OUTPUTS=outputs,
        REAL=real_dtype(x),
        PRECISION=products.precision(x),
        **resources,
    )
    products.add_up(partials[0], grad_pointwise)
    products.add_up(partials[1], grad_bias)


def _resources(x: Tensor, outputs: int) -> dict[str, int]:
    # The loads feed arithmetic, not the product, so pipelining them gains nothing. Left to choose
    # its own limit, the assembler spills to stay under 128 registers.
    warps = 4 if outputs <= 64 and x.stride(1) == 1 else 8
    return {"num_warps": warps, "num_stages": 1, "maxnreg": 255}


@triton.jit
def _hidden(
    taps, x, size, weight, bias, affine, sample, pixel, inside, channel, REAL: tl.constexpr
):
    """The hidden layer before its ReLU. The taps overlap, so most loads hit the L1 cache."""
    exists, centres = channel < x.channels, addresses(x, sample, pixel, channel)
    if affine is not None:
        scale = tl.load(affine + channel, exists, 0.0)
        shift = tl.load(affine + x.channels + channel, exists, 0.0)
    total = tl.zeros((pixel.shape[0], channel.shape[1]), REAL)
    # Channels past the last borrow its weights, which spares a mask; their 1x1 weights are zero.
    weight += tl.minimum(channel, x.channels - 1) * taps.count
    if taps.count < 32:
        borders = tl.zeros_like(pixel)  # bit k says whether tap k is inside the image
        for k in tl.static_range(taps.count):
            borders |= tapped(taps, taps.codes[k], pixel, inside, size, size)[1].to(tl.int32) << k
        borders = tl.where(exists, borders, 0)
    # With all taps unrolled, their loads would crowd every other program off the multiprocessor.
    for first in range(0, taps.count, 3):
        for i in tl.static_range(3):
            if i == 0 or taps.count % 3 == 0 or first + i < taps.count:
                code = code_of(taps, first + i)
                if taps.count < 32:
                    found = borders & (1 << first + i) != 0
                else:
                    found = tapped(taps, code, pixel, inside, size, size)[1] & exists
                values = read_beside(x, centres, image_step(taps, code, size), found).to(REAL)
                if affine is not None:
                    values = tl.where(found, values * scale + shift, 0.0)
                total += values * tl.load(weight + first + i)
    if bias is not None:
        total += tl.load(bias + channel, exists, 0.0)
    return total


@triton.jit
def _matrix(matrix, output, channel, x, out):
    """A tile of a 1x1's weights, outputs by channels, in the activations' dtype."""
    inside = (output[:, None] < out.channels) & (channel < x.channels)
    values = tl.load(matrix + output[:, None] * x.channels + channel, inside, 0.0)
    return values.to(x.data.dtype.element_ty)


@triton.jit
def _forward(
    taps,
    x,
    size,
    weight,
    hidden_bias,
    affine,
    pointwise,
    shortcut,
    bias,
    out,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    output_tiles: tl.constexpr = (out.channels + OUTPUTS - 1) // OUTPUTS
    sample, pixel, inside = pixel_tile(size, tl.program_id(0) // output_tiles, PIXELS)
    output = tl.program_id(0) % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    total = tl.zeros((PIXELS, OUTPUTS), REAL)
    for step in range((x.channels + CHANNELS - 1) // CHANNELS):
        channel = step * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        hidden = _hidden(
            taps, x, size, weight, hidden_bias, affine, sample, pixel, inside, channel, REAL
        )
        factors = tl.trans(_matrix(pointwise, output, channel, x, out))
        total = multiply_add(rectified(hidden, REAL).to(factors.dtype), factors, total, PRECISION)
        if shortcut is not None:
            factors = tl.trans(_matrix(shortcut, output, channel, x, out))
            total = multiply_add(read(x, sample, pixel, channel, inside), factors, total, PRECISION)

    output = output[None, :]
    if bias is not None:
        total += tl.load(bias + output, output < out.channels, 0.0)
    if shortcut is None:
        total += read(x, sample, pixel, output, inside).to(REAL)
    write(out, sample, pixel, output, inside, total)


@triton.jit(do_not_specialize=["tiles", "parts"])
def _backward(
    taps,
    x,
    size,
    weight,
    hidden_bias,
    affine,
    pointwise,
    grad,
    grad_hidden,
    pointwise_sums,
    bias_sums,
    tiles,
    parts,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    channel_tiles: tl.constexpr = (x.channels + CHANNELS - 1) // CHANNELS
    output_tiles: tl.constexpr = (grad.channels + OUTPUTS - 1) // OUTPUTS
    channel_tile, rest = tl.program_id(0) % channel_tiles, tl.program_id(0) // channel_tiles
    output_tile, part = rest % output_tiles, rest // output_tiles
    channel = channel_tile * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    output = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    factors = _matrix(pointwise, output, channel, x, grad)

    total, bias_total = tl.zeros((OUTPUTS, CHANNELS), REAL), tl.zeros((OUTPUTS,), REAL)
    for tile in range(part, tiles, parts):
        sample, pixel, inside = pixel_tile(size, tile, PIXELS)
        hidden = _hidden(
            taps, x, size, weight, hidden_bias, affine, sample, pixel, inside, channel, REAL
        )
        incoming = read(grad, sample, pixel, output[None, :], inside)
        if pointwise_sums is not None:
            activated = rectified(hidden, REAL).to(incoming.dtype)
            total = multiply_add(tl.trans(incoming), activated, total, PRECISION)
        if bias_sums is not None:  # noqa: SIM102 (the outer test is made at compile time)
            if channel_tile == 0:
                bias_total += tl.sum(incoming.to(REAL), 0)
        if output_tile == 0:
            outgoing = multiply_add(incoming, factors, tl.zeros_like(hidden), PRECISION)
            for other in range(1, output_tiles):
                more = read(grad, sample, pixel, other * OUTPUTS + output[None, :], inside)
                more_factors = _matrix(pointwise, other * OUTPUTS + output, channel, x, grad)
                outgoing = multiply_add(more, more_factors, outgoing, PRECISION)
            write(grad_hidden, sample, pixel, channel, inside, gated(outgoing, hidden, REAL))

    row, wanted = part.to(tl.int64) * grad.channels + output, output < grad.channels
    if pointwise_sums is not None:
        places = pointwise_sums + row[:, None] * x.channels + channel
        tl.store(places, total, wanted[:, None] & (channel < x.channels))
    if bias_sums is not None:
        tl.store(bias_sums + row, bias_total, wanted & (channel_tile == 0))
