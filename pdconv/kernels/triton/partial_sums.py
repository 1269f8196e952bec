"""Parameter gradients: programs write partial sums, which are added up in a fixed order."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .launches import Launch

# The tile in which they are added up.
_PARTS = 64
_ENTRIES = 32


def summed(
    launch: Launch, parts: int, weight: Tensor | None, bias: Tensor | None
) -> Callable[..., None]:
    """For a kernel that leaves its last two tensors, gradients, as `parts` partial sums."""
    if weight is None and bias is None:
        return launch
    counts = [0 if x is None else x.numel() for x in (weight, bias)]
    programs = sum(triton.cdiv(count, _ENTRIES) for count in counts)
    tile = {"PARTS": _PARTS, "ENTRIES": _ENTRIES}
    add_up = Launch(_add_up, programs, parts=parts, weights=counts[0], biases=counts[1], **tile)

    def run(*tensors: Any) -> None:
        gradients = tensors[-2:]
        partials = [None if x is None else x.new_empty(parts, x.numel()) for x in gradients]
        launch(*tensors[:-2], *partials)
        add_up(*partials, *gradients)

    return run


@triton.jit
def _add_up(
    weight_sums,
    bias_sums,
    weight,
    bias,
    parts,
    weights,
    biases,
    PARTS: tl.constexpr,
    ENTRIES: tl.constexpr,
):
    bias_tile = tl.program_id(0) - tl.cdiv(weights, ENTRIES)
    if bias_tile < 0:
        _add_tile(weight_sums, weight, parts, weights, tl.program_id(0), PARTS, ENTRIES)
    else:
        _add_tile(bias_sums, bias, parts, biases, bias_tile, PARTS, ENTRIES)


@triton.jit
def _add_tile(sums, result, parts, count, tile, PARTS: tl.constexpr, ENTRIES: tl.constexpr):
    if result is not None:
        entry = tile.to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
        total = tl.zeros((PARTS, ENTRIES), result.dtype.element_ty)
        for first in range(0, parts, PARTS):
            part = first + tl.arange(0, PARTS)[:, None].to(tl.int64)
            total += tl.load(sums + part * count + entry, (part < parts) & (entry < count), 0.0)
        tl.store(result + entry, tl.sum(total, 0), entry < count)
