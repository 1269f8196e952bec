"""Matrix products: their precision, their weights, and how their kernels are launched."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..precision import convolutions_use_tf32

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_PAIRS = 128


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    kernel[(programs,)](*arguments, **constants)


def precision(x: Tensor) -> str:
    return "tf32" if x.dtype == torch.float32 and convolutions_use_tf32() else "ieee"


def on_tensor_cores(x: Tensor) -> bool:
    """If not, the products take several times the registers, and tiles must be small."""
    return x.element_size() == 2 or precision(x) == "tf32"


def tile_side(count: int, largest: int) -> int:
    return max(16, min(triton.next_power_of_2(count), largest))


def split_count(multiprocessors: int, programs: int, tiles: int) -> int:
    """Into how many parts to split a sum over tiles of pixels, if each part takes `programs`."""
    wanted = max(4 * multiprocessors // programs, 1)
    # A part writes a whole partial sum, which takes a few tiles to be worth it.
    return triton.cdiv(tiles, max(triton.cdiv(tiles, wanted), 4))


def partial_sums(gradient: Tensor | None, parts: int) -> Tensor | None:
    return None if gradient is None else gradient.new_empty(parts, *gradient.shape)


def add_up(partials: Tensor | None, gradient: Tensor | None) -> None:
    if partials is not None:
        torch.sum(partials, 0, out=gradient)


@triton.jit
def multiply_add(a, b, total, PRECISION: tl.constexpr):
    if _INTERPRETED:  # whose bf16 arithmetic is wrong
        a, b = a.to(total.dtype), b.to(total.dtype)
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def rectified(values, REAL: tl.constexpr):
    """A ReLU that keeps NaN."""
    return tl.where(values.to(REAL) < 0, tl.zeros_like(values), values)


@triton.jit
def gated(gradient, gate, REAL: tl.constexpr):
    """A ReLU's gradient, given its input or its output."""
    return tl.where(gate.to(REAL) <= 0, tl.zeros_like(gradient), gradient)


def arranged(weight: Tensor, x: Tensor) -> Tensor:
    """`weight` (O, C, K) as (O, K, C), rounded for products with x as `round_keeping_sum` does.

    That function would take a dozen launches.
    """
    outputs, channels, taps = weight.shape
    if taps == 1:
        return weight.mT
    result = x.new_empty(outputs, taps, channels)
    exact = not on_tensor_cores(x)
    # TF32 has the significand of fp16, and bf16's range.
    limits = torch.finfo(torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float16)
    launch(
        _arrange,
        triton.cdiv(outputs * channels, _PAIRS),
        weight,
        result,
        outputs * channels,
        channels,
        *weight.stride()[:2],
        TAPS=taps,
        EPSILON=0 if exact else limits.eps,
        SMALLEST=limits.smallest_normal if x.dtype == torch.float16 else 1e-30,
        PAIRS=_PAIRS,
    )
    return result


@triton.jit
def _arrange(
    weight,
    result,
    pairs,
    channels,
    output_stride,
    channel_stride,
    TAPS: tl.constexpr,
    EPSILON: tl.constexpr,
    SMALLEST: tl.constexpr,
    PAIRS: tl.constexpr,
):
    pair = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    inside = pair < pairs
    weight += pair // channels * output_stride + pair % channels * channel_stride
    result += pair // channels * TAPS * channels + pair % channels
    if EPSILON > 0:
        largest = tl.full((PAIRS,), SMALLEST, tl.float32)
        for tap in tl.static_range(TAPS):
            largest = tl.maximum(largest, tl.abs(tl.load(weight + tap, inside, 0.0)))
        exponent = (largest * (1 + EPSILON)).to(tl.int32, bitcast=True) & 0x7F800000
        spacing = exponent.to(tl.float32, bitcast=True) * EPSILON
        total, written = tl.zeros_like(largest), tl.zeros_like(largest)
    for tap in tl.static_range(TAPS):
        value = tl.load(weight + tap, inside, 0.0)
        if EPSILON > 0:
            total += value
            value = tl.floor(total / spacing + 0.5) * spacing - written
            written += value
        tl.store(result + tap * channels, value.to(result.dtype.element_ty), inside)
