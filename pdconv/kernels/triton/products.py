"""Matrix products: their precision and their weights."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from .launches import INTERPRETED, Gpu, Launch, planned

_INTERPRETED = tl.constexpr(INTERPRETED)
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
def rounded(values, PRECISION: tl.constexpr):
    """An operand for `multiply_add`. Tensor cores drop the 13 bits of fp32 that TF32 lacks, which
    would shrink every product, so half of the last place that they keep is added first."""
    if PRECISION == "tf32":
        raised = (values.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
        values = tl.where(tl.abs(values) < float("inf"), raised, values)
    return values


@triton.jit
def multiply_add(a, b, total, PRECISION: tl.constexpr):
    if _INTERPRETED:
        a = _as_tensor_cores_read(a, total.dtype, PRECISION)
        b = _as_tensor_cores_read(b, total.dtype, PRECISION)
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def _as_tensor_cores_read(values, REAL: tl.constexpr, PRECISION: tl.constexpr):
    """For the interpreter, which knows no TF32 and whose bf16 arithmetic is wrong."""
    if PRECISION == "tf32":
        values = (values.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return values.to(REAL)


@triton.jit
def awaited(total):
    """A product's result, once the product has finished.

    On Hopper, a pipelined loop leaves its product running into the next step. That is safe only if
    the operands go from memory to the product untouched, and nowhere else (see races.py). Triton
    waits for a result that is used, so this uses it, in a copy that the assembler removes.
    """
    if not _INTERPRETED:  # noqa: SIM102, as the interpreter has no GPU to ask
        if cuda_capability_geq(9) and not cuda_capability_geq(10) and total.dtype == tl.float32:
            total = tl.inline_asm_elementwise(
                "mov.f32 $0, $1;", "=f,f", [total], tl.float32, is_pure=True, pack=1
            )
    return total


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

    That function would take a dozen launches. A 1x1 has no sum to keep, and is left to the kernel.
    """
    outputs, channels, taps = weight.shape
    if taps == 1:
        return weight.mT
    result = x.new_empty(outputs, taps, channels)
    _plan_arrangement((gpu,), weight, result)
    return result


@planned
def _plan_arrangement(gpu: Gpu, weight: Tensor, result: Tensor) -> Launch:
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
        total = tl.zeros_like(largest)
        written = tl.zeros_like(largest)
    for tap in tl.static_range(TAPS):
        value = tl.load(weight + tap, inside, 0.0)
        if EPSILON > 0:
            total += value
            value = tl.floor(total / spacing + 0.5) * spacing - written
            written += value
        tl.store(result + tap * channels, value.to(result.dtype.element_ty), inside)
