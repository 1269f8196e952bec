"""Stencils in plain PyTorch: for other devices, wide layers, second derivatives and export."""

from collections.abc import Sequence
from functools import cache
from math import gcd, prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..stencil import Stencil, Tap
from ..tracing import at_compile_time
from .checks import no_autocast


class Window(NamedTuple):
    """The smallest dilated kernel that holds some taps. Each field is (t, y, x)."""

    start: tuple[int, ...]
    size: tuple[int, ...]
    dilation: tuple[int, ...]
    # For each of its cells in row-major order, the index of the tap there, or -1.
    cells: tuple[int, ...]

    @staticmethod
    def around(taps: Sequence[Tap]) -> "Window":
        start = [min(tap[axis] for tap in taps) for axis in range(3)]
        dilation = [gcd(*[tap[axis] - start[axis] for tap in taps]) or 1 for axis in range(3)]
        places = [[(tap[a] - start[a]) // dilation[a] for a in range(3)] for tap in taps]
        size = [max(place[axis] for place in places) + 1 for axis in range(3)]
        cells = [-1] * prod(size)
        for index, (t, y, x) in enumerate(places):
            cells[(t * size[1] + y) * size[2] + x] = index
        return Window(tuple(start), tuple(size), tuple(dilation), tuple(cells))

    def kernel(self, weight: Tensor) -> Tensor:
        """Spreads (out, in, taps) over (out, in, t, y, x)."""
        if self.cells != tuple(range(weight.shape[2])):
            # Slices, because indexing has a slow backward and needs its indices on the device.
            pieces, first = [], 0
            for end in range(1, len(self.cells) + 1):
                last = self.cells[end - 1]
                if end == len(self.cells) or self.cells[end] != (last + 1 if last >= 0 else -1):
                    hole = (*weight.shape[:2], end - first)
                    run = slice(self.cells[first], last + 1)
                    pieces.append(weight.new_zeros(hole) if last < 0 else weight[..., run])
                    first = end
            weight = torch.cat(pieces, 2)
        return weight.unflatten(2, self.size)

    def padding(self, stencil: Stencil) -> list[tuple[int, int]]:
        """(before, after) for each axis. Negative amounts crop."""
        ends = [self.start[a] + (self.size[a] - 1) * self.dilation[a] for a in range(3)]
        return [(-self.start[a], ends[a] - stencil.shrink[a]) for a in range(3)]


@at_compile_time
@cache
def _windows(text: str) -> tuple[tuple[int, int, Window], ...]:
    """(first tap, end, their window) for each convolution that a stencil needs."""
    taps = Stencil.parse(text).taps
    return tuple((first, end, Window.around(taps[first:end])) for first, end in _runs(taps))


def _runs(taps: Sequence[Tap]) -> list[tuple[int, int]]:
    """Splits the taps into runs that each fill much of a window, such as one for each dilation."""
    for length in (len(taps), 9):
        runs = [(first, min(first + length, len(taps))) for first in range(0, len(taps), length)]
        if all(_fills_window(taps[first:end]) for first, end in runs):
            return runs
    return [(index, index + 1) for index in range(len(taps))]


def _fills_window(taps: Sequence[Tap]) -> bool:
    return len(set(taps)) == len(taps) and len(Window.around(taps).cells) <= max(3 * len(taps), 25)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stencil: Stencil, groups: int = 1
) -> Tensor:
    """Applies `weight` (out, in / groups, taps), in x's dtype."""
    total = None
    for first, end, window in _windows(stencil.text):
        kernel = window.kernel(weight if end - first == weight.shape[2] else weight[..., first:end])
        part = _convolve_window(x, kernel, bias if first == 0 else None, window, stencil, groups)
        total = part if total is None else total + part
    assert total is not None
    return total


def _convolve_window(
    x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, stencil: Stencil, groups: int
) -> Tensor:
    padding = window.padding(stencil)
    # oneDNN's bf16 weight gradient is wrong for two frames that it pads itself.
    if stencil.replicate_time or (x.dim() == 5 and x.dtype == torch.bfloat16 and any(padding[0])):
        mode = "replicate" if stencil.replicate_time else "constant"
        x = F.pad(x, (0, 0, 0, 0, *padding[0]), mode=mode)
        padding[0] = (0, 0)
    axes = x.dim() - 2
    padding = padding[-axes:]
    inner = [max(min(pair), 0) for pair in padding]
    outer = [side - inner[a] for a in reversed(range(axes)) for side in padding[a]]
    if any(outer):
        # Pad before cropping: a crop may be larger than the input.
        x = F.pad(x, [max(side, 0) for side in outer])
        if min(outer) < 0:
            x = F.pad(x, [min(side, 0) for side in outer])
    if axes == 2:
        return F.conv2d(
            x, kernel[:, :, 0], bias, stencil.stride, inner, window.dilation[1:], groups
        )
    return F.conv3d(x, kernel, bias, (1, *stencil.stride), inner, window.dilation, groups)


def convolve_precisely(
    x: Tensor, weight: Tensor, bias: Tensor | None, stencil: Stencil, groups: int
) -> Tensor:
    """`convolve` in the weight's dtype, whatever x's and autocast's. The result has it too."""
    with no_autocast(x):
        return convolve(x.to(weight.dtype), weight, bias, stencil, groups)


def round_keeping_sum(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts (..., taps) to 16 bits so that taps which sum to zero still do.

    Rounded one by one they would not, and the input's mean would leak into the output. So the
    running sums are rounded, to the spacing of the largest tap, and then differenced.
    """
    if weight.dtype == dtype or weight.shape[-1] == 1:
        return weight.to(dtype)
    exact, limits = weight.detach(), torch.finfo(dtype)
    largest = exact.abs().amax(-1, keepdim=True).clamp_min(max(limits.smallest_normal, 1e-30))
    # The margin leaves room for a largest tap that is rounded up past a power of two.
    spacing = torch.exp2(torch.log2(largest * (1 + limits.eps)).floor()) * limits.eps
    sums = (exact.cumsum(-1) / spacing).round() * spacing
    rounded = sums - F.pad(sums[..., :-1], (1, 0))
    return (rounded + (weight - exact)).to(dtype)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def apply_affine(x: Tensor, affine: Tensor | None) -> Tensor:
    return x if affine is None else x * per_channel(affine[0], x) + per_channel(affine[1], x)
