"""Launches kernels. Planning and Triton's own look-up happen once for each shape, not each call."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...stencil import MAX_CACHED

# The tile in which partial sums are added up.
_PARTS, _ENTRIES = 64, 32


class Gpu(NamedTuple):
    device: int
    multiprocessors: int
    shared_bytes: int  # the most that a program may have
    tf32: bool  # whether fp32 products may use it


class Launch:
    """A kernel with all its arguments but the operands, which come first."""

    def __init__(self, kernel: Any, programs: int, **arguments: Any) -> None:
        self.kernel, self.programs = kernel, programs
        self.constants = [arguments.pop(name) for name in kernel.arg_names if name in arguments]
        self.options = arguments
        self._compiled: Any = None

    def __call__(self, *operands: Any) -> None:
        if self._compiled:
            self._compiled(*operands, *self.constants)
            return
        grid = (self.programs, 1, 1)
        compiled = self.kernel[grid](*operands, *self.constants, **self.options)
        self._compiled = compiled and compiled[grid]  # the interpreter returns None


def planned(plan: Callable[..., Callable[..., None]]) -> Callable[..., None]:
    """`planned(plan)(settings, *operands)` is `plan(*settings, *operands)(*operands)`.

    An operand is a tensor, its `Pixels` or None. The plan must not keep one.
    """
    plans: dict[Hashable, Callable[..., None]] = {}

    def run(settings: tuple[Hashable, ...], *operands: Any) -> None:
        key = (settings, *[None if x is None else _description(x) for x in operands])
        launch = plans.get(key)
        if launch is None:
            if len(plans) >= MAX_CACHED:
                plans.clear()
            launch = plans[key] = plan(*settings, *operands)
        launch(*operands)

    return run


def _description(operand: Any) -> Hashable:
    """All that a plan, or Triton's choice of machine code, depends on."""
    x = operand[0] if isinstance(operand, tuple) else operand
    return x.shape, x.stride(), x.dtype, x.data_ptr() % 16 == 0


def summed(
    launch: Launch, parts: int, weight: Tensor | None, bias: Tensor | None
) -> Callable[..., None]:
    """For a kernel whose last two operands are gradients that it leaves as `parts` partial sums.

    A second kernel adds those up, in a fixed order.
    """
    if weight is None and bias is None:
        return launch
    counts = [0 if x is None else x.numel() for x in (weight, bias)]
    programs = sum(triton.cdiv(count, _ENTRIES) for count in counts)
    tile = {"PARTS": _PARTS, "ENTRIES": _ENTRIES}
    add_up = Launch(_add_up, programs, parts=parts, weights=counts[0], biases=counts[1], **tile)

    def run(*operands: Any) -> None:
        gradients = operands[-2:]
        partials = [None if x is None else x.new_empty(parts, x.numel()) for x in gradients]
        launch(*operands[:-2], *partials)
        add_up(*partials, *gradients)

    return run


@triton.jit(do_not_specialize=["parts", "weights", "biases"])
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
