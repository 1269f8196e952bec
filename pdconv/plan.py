"""Works out, once for each layer, the stencil that its branches share and the map onto it."""

from collections.abc import Sequence
from functools import lru_cache
from math import isfinite
from numbers import Real
from operator import index
from typing import Any

from .constant import Constant
from .patterns import Branch, Offset, Pattern, resolve
from .stencil import MAX_CACHED, Stencil
from .tracing import at_compile_time

Pair = tuple[int, int]
Size = int | Sequence[int]

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
# Far above real use: a larger window is a mistake, and its matrix grows as the fourth power.
MAX_KERNEL_SIZE = 31
MAX_STEP = 1 << 16


class Plan:
    """Everything about a difference convolution but its tensors.

    With `plane`, the pattern's rows are time and `padding_mode` applies to time alone.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        theta: float,
        kernel_size: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        padding_mode: str,
        plane: str | None = None,
    ) -> None:
        self.patterns = tuple(resolve(branch, kernel_size) for branch in branches)
        self.shapes = tuple(pattern.shape for pattern in self.patterns)
        self.keys = tuple(str(b) for b in range(len(self.shapes)))  # in a layer's `weights`
        self.stride = stride
        self.dilation = dilation
        self.padding_mode = padding_mode
        self.plane = plane
        self.rank = 4 if plane is None else 5
        rows = [_rows(pattern, theta) for pattern in self.patterns]
        used = [{pixel for row in branch for pixel in row} or {(0, 0)} for branch in rows]
        self.offsets = tuple(sorted(set().union(*used)))
        # A pattern that reaches past the window pads that much more, and so keeps the shape.
        self.radius = tuple(
            max(kernel_size[axis] // 2, *(abs(pixel[axis]) for pixel in self.offsets))
            for axis in range(2)
        )
        self.padding = tuple(
            padding[axis] + (self.radius[axis] - kernel_size[axis] // 2) * dilation[axis]
            for axis in range(2)
        )
        self.pads_first = plane is None and padding_mode != "zeros"
        self.stencil = self._make_stencil(
            [sum((pixel in taps) << b for b, taps in enumerate(used)) for pixel in self.offsets]
        )
        # From the weights of all branches to the taps.
        self.matrix = self._matrix([row for own in rows for row in own], range(len(self.offsets)))
        # For each branch alone, its matrix and its stencil.
        parts = [self.stencil.of_branch(b) for b in range(len(rows))]
        self.parts = tuple(
            (self._matrix(own, taps), part) for own, (taps, part) in zip(rows, parts, strict=True)
        )

    def _matrix(self, rows: list[dict[Offset, float]], taps: Sequence[int]) -> Constant:
        return Constant([[row.get(self.offsets[tap], 0.0) for tap in taps] for row in rows])

    def _make_stencil(self, readers: list[int]) -> Stencil:
        padding = (0, 0) if self.pads_first else self.padding
        reach = [self.radius[axis] * self.dilation[axis] - padding[axis] for axis in range(2)]
        taps = [
            self.on_axes(dy * self.dilation[0] + reach[0], dx * self.dilation[1] + reach[1], 0)
            for dy, dx in self.offsets
        ]
        replicate_time = self.plane is not None and self.padding_mode == "replicate"
        shrink = self.on_axes(2 * reach[0], 2 * reach[1], 0)
        return Stencil(taps, self.stride, shrink, replicate_time, readers)

    def on_axes(self, row: int, column: int, other: int) -> tuple[int, int, int]:
        """Places values for the pattern's rows and columns among (T, H, W)."""
        if self.plane is None:
            return other, row, column
        return (row, other, column) if self.plane == "wt" else (row, column, other)


def _rows(pattern: Pattern, theta: float) -> list[dict[Offset, float]]:
    """For each weight, the pixels that it really reads, with their coefficients."""
    rows = []
    for terms in pattern.rows:
        row: dict[Offset, float] = {}
        for pixel, constant, factor in terms:
            row[pixel] = row.get(pixel, 0.0) + constant + factor * theta
        rows.append({pixel: value for pixel, value in row.items() if value})
    return rows


_cached_plan = lru_cache(MAX_CACHED)(Plan)


def as_pair(name: str, value: Any, least: int, most: int = MAX_STEP) -> Pair:
    try:
        numbers = [index(v) for v in value] if isinstance(value, Sequence) else [index(value)]
    except TypeError:
        numbers = []
    if len(numbers) not in (1, 2) or min(numbers) < least or max(numbers) > most:
        raise ValueError(f"{name} must be one or two integers, {least} to {most}, not {value!r}")
    return numbers[0], numbers[-1]


def as_branches(branches: Sequence[Branch] | Pattern) -> tuple[Branch, ...]:
    listed = (branches,) if isinstance(branches, str | Pattern) else tuple(branches)
    if not listed or not all(isinstance(branch, str | Pattern) for branch in listed):
        raise ValueError(f"branches must list names or Patterns, not {branches!r}")
    return listed


def _checked(branches: Sequence[Branch], theta: float) -> tuple[tuple[Branch, ...], float]:
    if not isinstance(theta, Real) or not isfinite(theta):
        raise ValueError(f"theta must be a finite number, not {theta!r}")
    return as_branches(branches), float(theta)


@at_compile_time
def image_plan(
    branches: Sequence[Branch],
    theta: float = 1.0,
    kernel_size: Size = 3,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    padding_mode: str = "zeros",
) -> Plan:
    """The plan for `nn.Conv2d`'s arguments."""
    size = as_pair("kernel_size", kernel_size, 1, MAX_KERNEL_SIZE)
    steps = as_pair("stride", stride, 1)
    spacing = as_pair("dilation", dilation, 1)
    if size[0] % 2 == 0 or size[1] % 2 == 0:
        raise ValueError(f"kernel_size must be odd, so that the window has a centre, not {size}")
    if padding_mode not in PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {PADDING_MODES}, not {padding_mode!r}")
    if not isinstance(padding, str):
        margin = as_pair("padding", padding, 0)
    elif padding == "valid":
        margin = (0, 0)
    elif padding == "same" and steps == (1, 1):
        margin = (size[0] // 2 * spacing[0], size[1] // 2 * spacing[1])
    else:
        raise ValueError(f"padding may be 'valid' or, with stride 1, 'same', but not {padding!r}")
    return _cached_plan(*_checked(branches, theta), size, steps, margin, spacing, padding_mode)


@at_compile_time
def clip_plan(branches: Sequence[Branch], theta: float, plane: str, time_padding: str) -> Plan:
    """The plan for a size-keeping 3x3 on a plane of a clip."""
    if plane not in ("wt", "ht"):
        raise ValueError(f"plane must be 'wt' or 'ht', not {plane!r}")
    if time_padding not in ("replicate", "zeros"):
        raise ValueError(f"time_padding must be 'replicate' or 'zeros', not {time_padding!r}")
    ones = (1, 1)
    return _cached_plan(*_checked(branches, theta), (3, 3), ones, ones, ones, time_padding, plane)
