"""Works out, once for each layer, the stencil that its branches share and the map onto it."""

from collections.abc import Sequence
from functools import lru_cache
from math import isfinite
from numbers import Real
from operator import index
from typing import Any, NamedTuple

from .constant import Constant
from .patterns import IDENTITY, Branch, Offset, Pattern, resolve
from .stencil import MAX_CACHED, Stencil, Tap
from .tracing import at_compile_time

Pair = tuple[int, int]
Sizes = tuple[int, ...]
Size = int | Sequence[int]

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
# By the number of axes, and far above real use: the matrix grows as the window's size squared.
MAX_KERNEL_SIZE = {2: 31, 3: 9}
MAX_STEP = 1 << 16


class Family(NamedTuple):
    """Branches that read much the same taps, and so run best as one wide convolution."""

    branches: tuple[int, ...]
    matrix: Constant  # from their weights to the taps of `stencil`
    stencil: Stencil


class Plan:
    """Everything about a difference convolution but its tensors.

    The sizes given are along the pattern's axes. Those kept are along (T, H, W), and an image is
    one frame. With `plane`, the pattern's rows are time and `padding_mode` applies to time alone.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        theta: float,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        padding_mode: str,
        plane: str | None = None,
    ) -> None:
        self.patterns = tuple(resolve(branch, kernel_size) for branch in branches)
        self.shapes = tuple(pattern.shape for pattern in self.patterns)
        self.keys = tuple(str(b) for b in range(len(self.shapes)))  # in a layer's `weights`
        self.identities = tuple(b for b, branch in enumerate(branches) if branch == IDENTITY)
        if len(self.identities) == len(branches):
            raise ValueError(f"branches must include one with weights, unlike {branches}")
        if self.identities and max(stride) > 1:
            raise ValueError(f"an identity branch needs a stride of 1, not {stride}")
        self.padding_mode = padding_mode
        self.plane = plane
        self.rank = 4 if plane is None and len(kernel_size) == 2 else 5
        self.pads_first = plane is None and padding_mode != "zeros"
        self.stride = self._on_axes(stride, 1)
        self.dilation = self._on_axes(dilation, 1)
        rows = [
            [{self._on_axes(pixel, 0): value for pixel, value in row.items()} for row in own]
            for own in (_rows(pattern, theta) for pattern in self.patterns)
        ]
        used = [{pixel for row in own for pixel in row} or {(0, 0, 0)} for own in rows]
        self.offsets = tuple(sorted(set().union(*used)))
        # A pattern that reaches past the window pads that much more, and so keeps the shape.
        half = [size // 2 for size in self._on_axes(kernel_size, 1)]
        self.radius = tuple(max(half[a], *(abs(p[a]) for p in self.offsets)) for a in range(3))
        self.padding = tuple(
            margin + (self.radius[a] - half[a]) * self.dilation[a]
            for a, margin in enumerate(self._on_axes(padding, 0))
        )
        everything = self._family(range(len(rows)), rows, used)
        # From the weights of all branches to the taps.
        self.matrix = everything.matrix
        self.stencil = everything.stencil
        self.each_alone = tuple(self._family([b], rows, used) for b in range(len(rows)))
        self.families = tuple(self._family(own, rows, used) for own in self._kin(used))

    def _on_axes(self, values: Sequence[int], other: int) -> Tap:
        """Places values along the pattern's axes among (T, H, W)."""
        if self.plane is None:
            return (values[0] if len(values) == 3 else other, values[-2], values[-1])
        return (
            (values[0], other, values[1]) if self.plane == "wt" else (values[0], values[1], other)
        )

    def _kin(self, used: Sequence[set[Tap]]) -> list[list[int]]:
        """Each identity alone. Any other joins a branch of whose taps it uses over half."""
        groups: list[list[int]] = []
        weighted = [b for b in range(len(used)) if b not in self.identities]
        for b in sorted(weighted, key=lambda b: -len(used[b])):
            for group in groups:
                if used[b] <= used[group[0]] and 2 * len(used[b]) > len(used[group[0]]):
                    group.append(b)
                    break
            else:
                groups.append([b])
        return [[b] for b in self.identities] + [sorted(group) for group in groups]

    def _family(
        self,
        branches: Sequence[int],
        rows: Sequence[Sequence[dict[Tap, float]]],
        used: Sequence[set[Tap]],
    ) -> Family:
        offsets = sorted(set().union(*[used[b] for b in branches]))
        matrix = [[row.get(pixel, 0.0) for pixel in offsets] for b in branches for row in rows[b]]
        readers = [sum((p in used[b]) << i for i, b in enumerate(branches)) for p in offsets]
        padding = (0, 0, 0) if self.pads_first else self.padding
        reach = [self.radius[a] * self.dilation[a] - padding[a] for a in range(3)]
        taps = [[pixel[a] * self.dilation[a] + reach[a] for a in range(3)] for pixel in offsets]
        replicate_time = self.plane is not None and self.padding_mode == "replicate"
        shrink = [2 * side for side in reach]
        stencil = Stencil(taps, self.stride[1:], shrink, replicate_time, readers, self.stride[0])
        return Family(tuple(branches), Constant(matrix), stencil)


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


def as_sizes(name: str, value: Any, axes: int, least: int, most: int = MAX_STEP) -> Sizes:
    try:
        numbers = [index(v) for v in value] if isinstance(value, Sequence) else [index(value)]
    except TypeError:
        numbers = []
    if len(numbers) not in (1, axes) or min(numbers) < least or max(numbers) > most:
        count = "two" if axes == 2 else "three"
        raise ValueError(
            f"{name} must be one or {count} integers, {least} to {most}, not {value!r}"
        )
    return tuple(numbers * axes)[:axes]


def as_pair(name: str, value: Any, least: int, most: int = MAX_STEP) -> Pair:
    first, second = as_sizes(name, value, 2, least, most)
    return first, second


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
    axes: int = 2,
) -> Plan:
    """The plan for `nn.Conv2d`'s arguments or, with three axes, `nn.Conv3d`'s."""
    size = as_sizes("kernel_size", kernel_size, axes, 1, MAX_KERNEL_SIZE[axes])
    steps = as_sizes("stride", stride, axes, 1)
    spacing = as_sizes("dilation", dilation, axes, 1)
    if any(length % 2 == 0 for length in size):
        raise ValueError(f"kernel_size must be odd, so that the window has a centre, not {size}")
    if padding_mode not in PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {PADDING_MODES}, not {padding_mode!r}")
    if not isinstance(padding, str):
        margin = as_sizes("padding", padding, axes, 0)
    elif padding == "valid":
        margin = (0,) * axes
    elif padding == "same" and max(steps) == 1:
        margin = tuple(length // 2 * step for length, step in zip(size, spacing, strict=True))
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
