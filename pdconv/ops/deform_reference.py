"""Deformable convolution in plain PyTorch, with only operators that ONNX has from opset 12."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.interface import Maybe
from .checks import no_autocast, real_dtype
from .deform_geometry import MAX_SIDE, Geometry
from .layouts import is_channels_last


def reference(
    x: Tensor, offset: Tensor, mask: Maybe, weight: Tensor, bias: Maybe, geometry: Geometry
) -> Tensor:
    real = real_dtype(x)
    columns = _sample(x.to(real), offset.to(real), mask, weight.shape[2:], geometry)
    with no_autocast(x):
        y = F.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=_groups(x, weight))
    y = y.to(x.dtype)
    if is_channels_last(x):  # by permuting, as vmap takes no memory format
        return y.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return y.contiguous()


def _groups(x: Tensor, weight: Tensor) -> int:
    return int(x.shape[1] // weight.shape[1])


def _sample(
    x: Tensor, offset: Tensor, mask: Maybe, kernel: Sequence[int], geometry: Geometry
) -> Tensor:
    """Every tap's masked sample, as (N, C * taps, rows, columns)."""
    batch, channels, height, width = x.shape
    rows, columns = offset.shape[2:]
    offset_groups = offset.shape[1] // (2 * kernel[0] * kernel[1])
    taps = (batch, offset_groups, *kernel)
    pairs = offset.reshape(*taps, 2, rows, columns)
    dy = pairs.select(4, 0)
    dx = pairs.select(4, 1)

    def steps(count: int, step: int) -> Tensor:
        return torch.arange(count, device=x.device) * step

    base_y = steps(kernel[0], geometry.dilation_y)[:, None] + steps(rows, geometry.stride_y)
    base_x = steps(kernel[1], geometry.dilation_x)[:, None] + steps(columns, geometry.stride_x)
    along_y = _neighbours(base_y[:, None, :, None] - geometry.top, dy, height)
    along_x = _neighbours(base_x[:, None, :] - geometry.left, dx, width)

    # A corner outside reads the border of zeros: multiplying by zero would spread infinities.
    pixels = F.pad(x, (1, 1, 1, 1)).flatten(2)
    pixels = pixels.reshape(batch, offset_groups, channels // offset_groups, pixels.shape[2])
    scale = 1 if mask is None else mask.reshape(*taps, rows, columns).to(x.dtype)
    total = x.new_zeros(())
    for row, row_share in along_y:
        for column, column_share in along_x:
            cells = (row * (width + 2) + column).flatten(2).unsqueeze(2)
            corner = pixels.gather(3, cells.expand(-1, -1, pixels.shape[2], -1))
            total = total + corner * (row_share * column_share * scale).flatten(2).unsqueeze(2)
    return total.reshape(batch, channels * kernel[0] * kernel[1], rows, columns)


def _neighbours(base: Tensor, offset: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """The two pixels around base + offset, counted from the border, each with its share.

    The offset is split before the base is added, so no precision is lost far from the origin.
    """
    offset = torch.where(offset.abs() > 2 * MAX_SIDE, 2 * MAX_SIDE, offset)
    whole = offset.detach().floor()
    low = base + whole.nan_to_num(2 * MAX_SIDE).long() + 1
    fraction = offset - whole
    return [(low.clamp(0, size + 1), 1 - fraction), ((low + 1).clamp(0, size + 1), fraction)]
