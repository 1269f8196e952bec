"""mmcv's two deformable layers that predict their own offsets, with its arguments and keys."""

import math

from torch import Tensor, fx, nn

from .layers.deform import Deformable, ModulatedDeformConv2d, SideBySide, _Predictor, check_divides
from .ops.deform import deform_conv2d
from .plan import Size

__all__ = ["DeformConv2dPack", "ModulatedDeformConv2dPack"]

fx.wrap("deform_conv2d")


class ModulatedDeformConv2dPack(ModulatedDeformConv2d):
    """DCNv2. `conv_offset` is another name for `predictor`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(
            in_channels, out_channels, *window, groups, bias, offset_groups=deform_groups
        )
        self.deform_groups = deform_groups

    @property
    def conv_offset(self) -> nn.Conv2d:
        return self.predictor


class DeformConv2dPack(Deformable):
    """DCNv1: `conv_offset`, which starts at zero, predicts offsets and no mask.

    `im2col_step` is accepted and has no effect, since any batch size works.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, bias)
        check_divides("deform_groups", deform_groups, "in_channels", in_channels)
        self.deform_groups = deform_groups
        offsets = 2 * deform_groups * math.prod(self.kernel_size)
        self.conv_offset = _Predictor(in_channels, offsets, *window)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.conv_offset.reset_parameters()

    def counted(self) -> nn.Module:
        offsets = self._plain_conv(self.conv_offset.out_channels, 1, True)
        return SideBySide([super().counted(), offsets])

    def forward(self, input: Tensor) -> Tensor:
        window = (self.stride, self.padding, self.dilation)
        return deform_conv2d(input, self.conv_offset(input), self.weight, self.bias, *window)
