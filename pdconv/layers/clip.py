"""Spatiotemporal difference convolutions on clips (N, C, T, H, W)."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..patterns import DEFAULT_BRANCHES, Branch
from ..plan import Plan, as_branches, clip_plan
from .base import DifferenceConv


class STDC3d(DifferenceConv):
    """`DiffConv2d`'s 3x3 branches on the (T, W) plane, "wt", or the (T, H) plane, "ht".

    It keeps the size. Space is padded with zeros, and time with the nearest frame unless
    `time_padding` is "zeros".
    """

    _settings = ("plane", "branches", "theta", "time_padding")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        plane: str = "wt",
        branches: Sequence[Branch] = DEFAULT_BRANCHES,
        groups: int = 1,
        bias: bool = True,
        norm: bool = False,
        *,
        mix: str = "softmax",
        theta: float = 1.0,
        time_padding: str = "replicate",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.plane = plane
        self.branches = as_branches(branches)
        self.theta = theta
        self.time_padding = time_padding
        factory = {"device": device, "dtype": dtype}
        self._build(in_channels, out_channels, groups, bias, mix, norm, factory)

    def _make_plan(self) -> Plan:
        return clip_plan(self.branches, self.theta, self.plane, self.time_padding)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Hides the weights' rank, which a move to `torch.channels_last_3d` would refuse."""

        def apply(tensor: Tensor) -> Tensor:
            flat = tensor.flatten(2) if tensor.dim() == 4 else tensor
            result = fn(flat)
            return tensor if result is flat else result.view(tensor.shape)

        return super()._apply(apply, recurse)


class _Difference3d(STDC3d):
    _single = True
    _branch: str

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        plane: str = "wt",
        groups: int = 1,
        bias: bool = True,
        *,
        theta: float = 1.0,
        time_padding: str = "replicate",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        options = {"theta": theta, "time_padding": time_padding, "device": device, "dtype": dtype}
        super().__init__(in_channels, out_channels, plane, self._branch, groups, bias, **options)


class CSTDC3d(_Difference3d):
    """`CPDC2d`'s pattern on a plane of a clip, as in `STDC3d`."""

    _branch = "central"


class ASTDC3d(_Difference3d):
    """`APDC2d`'s pattern on a plane of a clip, as in `STDC3d`."""

    _branch = "angular"
