"""The cores of DCNv3 and DCNv4, in their authors' layout."""

import math

from torch import Tensor

from ..kernels.interface import Maybe, Window
from ..plan import Size, as_pair
from .aggregate import Aggregate, check_window, packed_channels
from .checks import autocast, check_activation, real_dtype
from .deform_geometry import Geometry, as_field, check_field, make_geometry
from .routing import run


def dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Size = 3,
    stride: Size = 1,
    pad: Size = 1,
    dilation: Size = 1,
    group: int = 4,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """DCNv3's core: each pixel of the (N, Ho, Wo, C) result is a weighted sum of P samples.

    `input` is (N, H, W, C). `offset` is (N, Ho, Wo, group * P * 2): for each group of channels and
    each tap, column by column, dx and then dy. `mask` is (N, Ho, Wo, group * P), and is used as it
    is. `offset_scale` multiplies both the offsets and the taps' distances from the centre.
    """
    settings = settings_of(kernel_size, stride, pad, dilation, group, remove_center, False)
    return _aggregate(input, {"offset": offset, "mask": mask}, offset_scale, *settings)


def dcnv4(
    input: Tensor,
    offset_mask: Tensor,
    kernel_size: Size = 3,
    stride: Size = 1,
    pad: Size = 1,
    dilation: Size = 1,
    group: int = 4,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """DCNv4's core, which is `dcnv3` with the offsets and the mask in one tensor.

    The last axis of `offset_mask` has each group's P pairs and then its P weights. It is padded at
    the end to a multiple of 8.
    """
    settings = settings_of(kernel_size, stride, pad, dilation, group, remove_center, True)
    return _aggregate(input, {"offset_mask": offset_mask}, offset_scale, *settings)


def settings_of(
    kernel_size: Size,
    stride: Size,
    pad: Size,
    dilation: Size,
    group: int,
    remove_center: bool,
    packed: bool,
) -> tuple[Geometry, Window]:
    kernel = as_pair("kernel_size", kernel_size, 1)
    window = Window(*kernel, group, True, bool(remove_center), packed)
    return make_geometry(kernel, stride, pad, dilation), window


def _aggregate(
    input: Tensor, fields: dict[str, Tensor], factor: float, geometry: Geometry, window: Window
) -> Tensor:
    check_activation("input", input, (4,))
    if not -math.inf < factor < math.inf:
        raise ValueError(f"offset_scale must be finite, not {factor}")
    check_window(window, input.shape[3])
    x = autocast(input)
    size = geometry.output_size(x.shape[1:3], window[:2])
    samples = window.groups * window.taps
    widths = {"offset": 2 * samples, "mask": samples, "offset_mask": packed_channels(samples)}
    planes: list[Tensor] = []
    for name, given in fields.items():
        check_activation(name, given, (4,))
        field = as_field(given, x)
        # Checked here too, so that an error has the caller's names and order of axes.
        check_field(name, field, (x.shape[0], *size, widths[name]), x)
        planes.append(field.permute(0, 3, 1, 2))
    mask: Maybe = None if window.packed else planes[1]
    scale = None if factor == 1 else x.new_full((1,), factor, dtype=real_dtype(x))
    call = Aggregate(x.permute(0, 3, 1, 2), planes[0], mask, scale, None, None, geometry, window)
    return run(call)[0].permute(0, 2, 3, 1).contiguous()
