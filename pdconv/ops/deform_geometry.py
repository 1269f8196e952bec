"""Where a deformable convolution's taps lie, and the offsets and masks that move them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..plan import Size, as_pair
from .checks import check_activation, check_tensor, real_dtype

# Coordinates are 32-bit, and need room for an offset that crosses the whole image.
MAX_SIDE = 2**29


class Geometry(NamedTuple):
    """csrc/deform.h reads these in this order."""

    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    top: int
    left: int
    bottom: int
    right: int

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> tuple[int, int]:
        if min(self[:4]) < 1 or min(self) < 0:
            raise ValueError(f"{self} has a step below 1 or a padding below 0")
        height = size[0] + self.top + self.bottom
        width = size[1] + self.left + self.right
        if height > MAX_SIDE or width > MAX_SIDE or max(self) > MAX_SIDE:
            raise ValueError(f"a padded side, stride or dilation may be {MAX_SIDE} at most")
        rows = (height - self.dilation_y * (kernel[0] - 1) - 1) // self.stride_y + 1
        columns = (width - self.dilation_x * (kernel[1] - 1) - 1) // self.stride_x + 1
        if rows < 1 or columns < 1:
            raise ValueError(
                f"an input of size {tuple(size)} is too small: with this kernel and padding "
                f"the output's size would be {(rows, columns)}"
            )
        return rows, columns


def make_geometry(
    kernel: Sequence[int], stride: Size, padding: Size | str, dilation: Size
) -> Geometry:
    """From the arguments of `nn.Conv2d`."""
    stride = as_pair("stride", stride, 1)
    dilation = as_pair("dilation", dilation, 1)
    if not isinstance(padding, str):
        padding = as_pair("padding", padding, 0)
        return Geometry(*stride, *dilation, *padding, *padding)
    if padding == "valid":
        return Geometry(*stride, *dilation, 0, 0, 0, 0)
    if padding != "same":
        raise ValueError(f"padding must be 'same', 'valid', an int or two ints, not {padding!r}")
    if stride != (1, 1):
        raise ValueError(f"padding='same' needs a stride of 1, not {stride}")
    rows = dilation[0] * (kernel[0] - 1)
    columns = dilation[1] * (kernel[1] - 1)
    top = rows // 2
    left = columns // 2
    return Geometry(*stride, *dilation, top, left, rows - top, columns - left)


def as_field(field: Tensor, x: Tensor) -> Tensor:
    """An offset or mask in a dtype that goes with x. Integers are left for `check_field`."""
    keep = field.dtype == x.dtype or not field.is_floating_point()
    return field if keep else field.to(real_dtype(x))


def check_field(name: str, field: Tensor | None, shape: Sequence[int], x: Tensor) -> None:
    if field is not None:
        check_activation(name, field, (4,))
        check_tensor(name, field, shape, x, x.dtype if field.dtype == x.dtype else real_dtype(x))
