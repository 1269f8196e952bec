"""Stencils in plain PyTorch: for other devices, wide layers, second derivatives and export."""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd, prod

import torch
import torch.nn.functional as F
from torch import Tensor

from ..constant import Constant
from ..stencil import MAX_CACHED, Stencil, Tap
from ..tracing import at_compile_time
from .checks import no_autocast


class Window:
    """The smallest dilated kernel that holds some taps. Its geometry is in (t, y, x)."""

    def __init__(self, taps: Sequence[Tap]) -> None:
        axes = list(zip(*taps, strict=True))
        self.start = tuple(min(axis) for axis in axes)
        self.dilation = tuple(gcd(*(i - min(axis) for i in axis)) or 1 for axis in axes)
        places = [[(tap[a] - self.start[a]) // self.dilation[a] for a in range(3)] for tap in taps]
        self.size = tuple(max(axis) + 1 for axis in zip(*places, strict=True))
        self.area = prod(self.size)
        self._cells = [(t * self.size[1] + y) * self.size[2] + x for t, y, x in places]
        self._in_order = self.area == len(taps) and self._cells == list(range(self.area))
        self.is_compact = self.area <= max(3 * len(taps), 25)
        cells = range(self.area if self.is_compact and not self._in_order else 0)
        self._spread = Constant([[cell == own for cell in cells] for own in self._cells])

    def kernel(self, weight: Tensor) -> Tensor:
        """Spreads (out, in, taps) over (out, in, t, y, x)."""
        if not self._in_order:
            weight = weight @ self._spread.like(weight)
        return weight.view(*weight.shape[:2], *self.size)  # ONNX can unflatten only from opset 13

    def padding(self, stencil: Stencil) -> list[tuple[int, int]]:
        """(before, after) for each axis. Negative amounts crop."""
        ends = [self.start[a] + (self.size[a] - 1) * self.dilation[a] for a in range(3)]
        return [(-self.start[a], ends[a] - stencil.shrink[a]) for a in range(3)]


@at_compile_time
@lru_cache(MAX_CACHED)
def _windows(text: str) -> tuple[tuple[int, int, Window], ...]:
    """(first tap, end, their window) for each convolution that a stencil needs."""
    taps = Stencil.parse(text).taps
    return tuple((first, end, Window(taps[first:end])) for first, end in _runs(taps))


def _runs(taps: Sequence[Tap]) -> list[tuple[int, int]]:
    """Splits the taps into runs that each fill much of a window, such as one for each dilation."""
    for length in (len(taps), 9):
        runs = [(first, min(first + length, len(taps))) for first in range(0, len(taps), length)]
        if all(Window(taps[first:end]).is_compact for first, end in runs):
            return runs
    return [(index, index + 1) for index in range(len(taps))]


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stencil: Stencil, groups: int = 1
) -> Tensor:
    """Applies `weight` (out, in / groups, taps), in x's dtype."""
    total = None
    geometries = _geometries(stencil.text, x.dim() - 2)
    for (first, end, window), known in zip(_windows(stencil.text), geometries, strict=True):
        kernel = window.kernel(weight if end - first == weight.shape[2] else weight[..., first:end])
        part = _convolve_window(x, kernel, bias if first == 0 else None, window, known, groups)
        total = part if total is None else total + part
    assert total is not None
    return total


class _Geometry:
    """How PyTorch's convolution runs one window of a stencil. `outer` is as `F.pad` takes it."""

    def __init__(self, window: Window, stencil: Stencil, axes: int) -> None:
        padding = window.padding(stencil)
        self.replicas = (0, 0, 0, 0, *padding[0]) if stencil.replicate_time else ()
        if stencil.replicate_time:
            padding[0] = (0, 0)
        padding = padding[-axes:]
        self.inner = tuple(max(min(pair), 0) for pair in padding)
        outer = [side - self.inner[a] for a in reversed(range(axes)) for side in padding[a]]
        self.outer = tuple(outer) if any(outer) else ()
        self.stride = (stencil.frame_stride, *stencil.stride)[-axes:]
        self.dilation = window.dilation[-axes:]


@at_compile_time
@lru_cache(MAX_CACHED)
def _geometries(text: str, axes: int) -> tuple[_Geometry, ...]:
    return tuple(_Geometry(window, Stencil.parse(text), axes) for _, _, window in _windows(text))


def _convolve_window(
    x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, known: _Geometry, groups: int
) -> Tensor:
    if known.replicas:
        x = F.pad(x, known.replicas, mode="replicate")
    if known.outer:
        # Pad before cropping: a crop may be larger than the input.
        x = F.pad(x, [max(side, 0) for side in known.outer])
        if min(known.outer) < 0:
            x = F.pad(x, [min(side, 0) for side in known.outer])
    conv = F.conv2d if x.dim() == 4 else F.conv3d
    kernel = kernel.squeeze(2) if x.dim() == 4 else kernel
    geometry = (known.stride, known.inner, known.dilation, groups)
    if _misleads_onednn(x, kernel, known.inner, window):
        with no_autocast(x):
            bias = None if bias is None else bias.float()
            return conv(x.float(), kernel.float(), bias, *geometry).to(x.dtype)
    return conv(x, kernel, bias, *geometry)


def _misleads_onednn(x: Tensor, kernel: Tensor, padding: Sequence[int], window: Window) -> bool:
    """Its bf16 weight gradient can be garbage with dilation, or with more padding than input."""
    if x.dtype != torch.bfloat16 or not x.is_cpu or not kernel.requires_grad:
        return False
    return max(window.dilation) > 1 or any(x.shape[2 + a] <= 2 * p for a, p in enumerate(padding))


def convolve_precisely(
    x: Tensor, weight: Tensor, bias: Tensor | None, stencil: Stencil, groups: int
) -> Tensor:
    """`convolve` in the weight's dtype, whatever x's and autocast's. The result has it too."""
    with no_autocast(x):
        return convolve(x.to(weight.dtype), weight, bias, stencil, groups)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """Of each channel. Only a batch norm does that in one pass with fp32 values beside 16 bits."""
    mean = torch.zeros_like(scale)
    half = torch.full_like(scale, 0.5)  # the variance, and with eps exactly 1
    shift = mean if shift is None else shift
    return F.batch_norm(x, mean, half, scale.contiguous(), shift.contiguous(), eps=0.5)


def apply_affine(x: Tensor, affine: Tensor | None) -> Tensor:
    return x if affine is None else scale_and_shift(x, affine[0], affine[1])
