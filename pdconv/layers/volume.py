"""Central differences in 3D, on clips or volumes (N, C, T, H, W)."""

from typing import Any

from ..patterns import Branch
from ..plan import Plan, Size, as_sizes, image_plan
from .base import DifferenceConv


class CPDC3d(DifferenceConv):
    """`nn.Conv3d` over each pixel minus `theta` times the centre, with the same arguments.

    With `pattern="st"` every weight subtracts the centre. With "t" only those of the previous and
    the next frame do, and with "tr" they subtract the centre's mean over the three frames.
    `pattern` may also be a `Pattern` of (dt, dy, dx) pairs.
    """

    _settings = ("kernel_size", "stride", "padding", "dilation", "padding_mode", "pattern", "theta")
    _single = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        theta: float = 1.0,
        pattern: Branch = "st",
    ) -> None:
        super().__init__()
        self.kernel_size = as_sizes("kernel_size", kernel_size, 3, 1)
        self.stride = as_sizes("stride", stride, 3, 1)
        self.padding = padding if isinstance(padding, str) else as_sizes("padding", padding, 3, 0)
        self.dilation = as_sizes("dilation", dilation, 3, 1)
        self.padding_mode = padding_mode
        self.pattern = pattern
        self.theta = theta
        factory = {"device": device, "dtype": dtype}
        self._build(in_channels, out_channels, groups, bias, "sum", False, factory)

    def _make_plan(self) -> Plan:
        geometry = (self.kernel_size, self.stride, self.padding, self.dilation, self.padding_mode)
        return image_plan((self.pattern,), self.theta, *geometry, axes=3)
