"""Difference convolutions on images."""

from collections.abc import Sequence
from typing import Any

from ..patterns import DEFAULT_BRANCHES, Branch
from ..plan import Plan, Size, as_branches, as_pair, image_plan
from .base import DifferenceConv


class DiffConv2d(DifferenceConv):
    """Several difference convolutions, mixed, at the cost of one (DCR).

    It takes `nn.Conv2d`'s arguments and gives its output shape. Each of `branches` is "conv",
    "central", "angular", "radial", "1x1", "identity" or a `Pattern`, and may repeat. An identity's
    entry in `weights` is None. `mix` is "softmax", over learnt logits, or "sum".
    `theta` scales the subtracted pixels. `norm` gives each branch a batch norm of its own.
    """

    _settings = (
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "padding_mode",
        "branches",
        "theta",
    )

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
        branches: Sequence[Branch] = DEFAULT_BRANCHES,
        mix: str = "softmax",
        theta: float = 1.0,
        norm: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size = as_pair("kernel_size", kernel_size, 1)
        self.stride = as_pair("stride", stride, 1)
        self.padding = padding if isinstance(padding, str) else as_pair("padding", padding, 0)
        self.dilation = as_pair("dilation", dilation, 1)
        self.padding_mode = padding_mode
        self.branches = as_branches(branches)
        self.theta = theta
        factory = {"device": device, "dtype": dtype}
        self._build(in_channels, out_channels, groups, bias, mix, norm, factory)

    def _make_plan(self) -> Plan:
        window = (self.kernel_size, self.stride, self.padding, self.dilation, self.padding_mode)
        return image_plan(self.branches, self.theta, *window)


class _PixelDifference2d(DiffConv2d):
    _single = True
    _branch: str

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
    ) -> None:
        geometry = (kernel_size, stride, padding, dilation, groups, bias, padding_mode)
        super().__init__(
            in_channels, out_channels, *geometry, device, dtype, branches=self._branch, theta=theta
        )


class CPDC2d(_PixelDifference2d):
    """`nn.Conv2d` over each pixel minus `theta` times the centre, for any odd kernel size."""

    _branch = "central"


class APDC2d(_PixelDifference2d):
    """A 3x3 `nn.Conv2d` over each pixel minus `theta` times its clockwise neighbour."""

    _branch = "angular"


class RPDC2d(_PixelDifference2d):
    """A 3x3 `nn.Conv2d` over the outer ring of a 5x5 minus `theta` times the inner ring."""

    _branch = "radial"
