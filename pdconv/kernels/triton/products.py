"""Matrix products: their precision and their weights."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launches import Gpu, Launch, planned

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_PAIRS = 128


def on_tensor_cores(gpu: Gpu, x: Tensor) -> bool:
    """If not, the products take several times the registers, and tiles must be small."""
    return x.element_size() == 2 or (x.dtype == torch.float32 and gpu.tf32)


def arithmetic(gpu: Gpu, x: Tensor) -> dict[str, Any]:
    """The constants that say how a kernel sums and multiplies."""
    return {
        "REAL": tl.float64 if x.dtype == torch.float64 else tl.float32,
        "PRECISION": "tf32" if x.dtype == torch.float32 and gpu.tf32 else "ieee",
    }


@triton.jit
def multiply_add(a, b, total, PRECISION: tl.constexpr):
    if _INTERPRETED:  # whose bf16 arithmetic is wrong
        a, b = a.to(total.dtype), b.to(total.dtype)
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def rectified(values, REAL: tl.constexpr):
    """A ReLU that keeps NaN."""
    return tl.maximum(values.to(REAL), 0.0, tl.PropagateNan.ALL).to(values.dtype)


@triton.jit
def gated(gradient, gate, REAL: tl.constexpr):
    """A ReLU's gradient, given its input or its output."""
    return tl.where(gate.to(REAL) <= 0, tl.zeros_like(gradient), gradient)


def arranged(gpu: Gpu, weight: Tensor, x: Tensor) -> Tensor:
    """`weight` (O, C, K) as (O, K, C), rounded for products with x as `round_keeping_sum` does.

    That function would take a dozen launches.
    """
    outputs, channels, taps = weight.shape
    if taps == 1:
        return weight.mT
    result = x.new_empty(outputs, taps, channels)
    _arrangement((gpu,), weight, result)
    return result


@planned
def _arrangement(gpu: Gpu, weight: Tensor, result: Tensor) -> Launch:
    outputs, channels, taps = weight.shape
    # TF32 has the significand of fp16, and bf16's range.
    limits = torch.finfo(torch.bfloat16 if result.dtype == torch.bfloat16 else torch.float16)
    return Launch(
        _arrange,
        triton.cdiv(outputs * channels, _PAIRS),
        pairs=outputs * channels,
        channels=channels,
        output_stride=weight.stride(0),
        channel_stride=weight.stride(1),
        TAPS=taps,
        EPSILON=limits.eps if on_tensor_cores(gpu, result) else 0,
        SMALLEST=limits.smallest_normal if result.dtype == torch.float16 else 1e-30,
        PAIRS=_PAIRS,
    )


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
