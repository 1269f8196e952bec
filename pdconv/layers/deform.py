"""Deformable convolution layers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..counting import Countable
from ..ops.checks import check_activation
from ..ops.deform import deform_conv2d
from ..ops.deform_geometry import make_geometry
from ..plan import PADDING_MODES, Size, as_pair

# torch.fx records calls of these, whose checks it could not trace.
fx.wrap("check_activation")
fx.wrap("deform_conv2d")


# TorchScript cannot compile `deform_conv2d`, but can call it as an operator.
_library = torch.library.Library("pdconv", "FRAGMENT")
for _name, _padding in (("deform_conv2d", "int[]"), ("deform_conv2d.named", "str")):
    _library.define(
        f"{_name}(Tensor input, Tensor offset, Tensor weight, Tensor? bias, int[] stride, "
        f"{_padding} padding, int[] dilation, Tensor? mask) -> Tensor"
    )
    _library.impl(_name, deform_conv2d, "CompositeImplicitAutograd")


class Deformable(Countable):
    """The arguments and parameters of a convolution."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_divides("groups", groups, "in_channels", in_channels)
        check_divides("groups", groups, "out_channels", out_channels)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.kernel_size = as_pair("kernel_size", kernel_size, 1)
        geometry = make_geometry(self.kernel_size, stride, padding, dilation)
        self.stride = geometry[:2]
        self.dilation = geometry[2:4]
        self.padding = padding if isinstance(padding, str) else geometry[4:6]
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        Deformable.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Draws from the distribution that `nn.Conv2d` starts with."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def counted(self) -> nn.Module:
        """Counters have no rule for the sampling, so only the products are counted."""
        return SideBySide([self._plain_conv(self.out_channels, self.groups, self.bias is not None)])

    def _plain_conv(self, outputs: int, groups: int, bias: bool) -> nn.Module:
        window: Any = (self.kernel_size, self.stride, self.padding, self.dilation, groups, bias)
        factory: Any = {"device": "meta", "dtype": self.weight.dtype}
        conv = nn.Conv2d(self.in_channels, outputs, *window, **factory)
        for parameter in conv.to_empty(device=self.weight.device).parameters():
            nn.init.zeros_(parameter)
        return conv

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding!r}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}"
        )


class SideBySide(nn.ModuleList):
    def forward(self, input: Tensor, *fields: Tensor | None) -> Tensor:
        outputs = [conv(input) for conv in self]
        return outputs[0]


def check_divides(name: str, groups: int, total_name: str, total: int) -> None:
    if groups < 1 or total < 1 or total % groups:
        raise ValueError(f"{total_name}={total} must be a positive multiple of {name}={groups}")


class DeformConv2d(Deformable):
    """A drop-in for `torchvision.ops.DeformConv2d`: the caller supplies the offsets and mask."""

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        window = (self.stride, self.padding, self.dilation)
        if torch.jit.is_scripting():
            return torch.ops.pdconv.deform_conv2d(
                input, offset, self.weight, self.bias, *window, mask
            )
        else:  # TorchScript skips only a branch, and not what follows a return
            return deform_conv2d(input, offset, self.weight, self.bias, *window, mask)


class _Predictor(nn.Conv2d):
    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class ModulatedDeformConv2d(Deformable):
    """DCNv2 with the arguments of `nn.Conv2d`. It predicts its own offsets and mask.

    The first two thirds of `predictor`'s channels are the offsets, in `deform_conv2d`'s order, and
    the rest are the mask's logits. It starts at zero: no offsets, and a mask of one half.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        offset_groups: int = 1,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, bias, device, dtype)
        check_divides("offset_groups", offset_groups, "in_channels", in_channels)
        self.padding_mode = padding_mode
        self.offset_groups = offset_groups
        outputs = 3 * offset_groups * math.prod(self.kernel_size)
        self.predictor = _Predictor(
            in_channels, outputs, self.kernel_size, device=device, dtype=dtype
        )
        self._align_predictor()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "padding_mode" and value not in PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {PADDING_MODES}, not {value!r}")
        super().__setattr__(name, value)
        if name in ("stride", "padding", "dilation", "padding_mode") and hasattr(self, "predictor"):
            self._align_predictor()

    def _align_predictor(self) -> None:
        """It must predict for the same output pixels. Other modes pad the input beforehand."""
        predictor: Any = self.predictor
        predictor.stride = self.stride
        predictor.dilation = self.dilation
        predictor.padding = self.padding if self.padding_mode == "zeros" else (0, 0)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.predictor.reset_parameters()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """mmcv calls the predictor `conv_offset`. Given both, loading reports that one as extra."""
        for name in ("weight", "bias"):
            theirs = f"{prefix}conv_offset.{name}"
            ours = f"{prefix}predictor.{name}"
            if theirs in state_dict and ours not in state_dict:
                state_dict[ours] = state_dict.pop(theirs)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def counted(self) -> nn.Module:
        fields = 3 * self.offset_groups * math.prod(self.kernel_size)
        return SideBySide([super().counted(), self._plain_conv(fields, 1, True)])

    def forward(self, input: Tensor) -> Tensor:
        check_activation("input", input, (3, 4))
        padding = self.padding
        if self.padding_mode != "zeros":
            *_, top, left, bottom, right = make_geometry(
                self.kernel_size, self.stride, self.padding, self.dilation
            )
            input = F.pad(input, (left, right, top, bottom), self.padding_mode)
            padding = (0, 0)
        offsets = 2 * self.offset_groups * math.prod(self.kernel_size)
        offset, logits = self.predictor(input).split([offsets, offsets // 2], -3)
        window = (self.stride, padding, self.dilation)
        return deform_conv2d(input, offset, self.weight, self.bias, *window, logits.sigmoid())

    def extra_repr(self) -> str:
        extra = f"padding_mode={self.padding_mode!r}, offset_groups={self.offset_groups}"
        return f"{super().extra_repr()}, {extra}"
