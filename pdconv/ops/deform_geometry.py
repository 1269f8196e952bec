"""Where a deformable convolution's taps lie before their offsets move them."""

from collections.abc import Sequence
from operator import index
from typing import NamedTuple

Pair = int | Sequence[int]

# Coordinates are 32-bit, and need room for an offset that crosses the whole image.
MAX_SIDE = 2**29


def pair(name: str, value: Pair, least: int) -> tuple[int, int]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, 2) or not all(hasattr(v, "__index__") for v in values):
        raise TypeError(f"{name} must be an int or two ints, not {value!r}")
    first, second = index(values[0]), index(values[-1])
    if first < least or second < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return first, second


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
        height, width = size[0] + self.top + self.bottom, size[1] + self.left + self.right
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
    kernel: Sequence[int], stride: Pair, padding: Pair | str, dilation: Pair
) -> Geometry:
    """From the arguments of `nn.Conv2d`."""
    stride, dilation = pair("stride", stride, 1), pair("dilation", dilation, 1)
    if not isinstance(padding, str):
        padding = pair("padding", padding, 0)
        return Geometry(*stride, *dilation, *padding, *padding)
    if padding == "valid":
        return Geometry(*stride, *dilation, 0, 0, 0, 0)
    if padding != "same":
        raise ValueError(f"padding must be 'same', 'valid', an int or two ints, not {padding!r}")
    if stride != (1, 1):
        raise ValueError(f"padding='same' needs a stride of 1, not {stride}")
    rows, columns = dilation[0] * (kernel[0] - 1), dilation[1] * (kernel[1] - 1)
    top, left = rows // 2, columns // 2
    return Geometry(*stride, *dilation, top, left, rows - top, columns - left)
