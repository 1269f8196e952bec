"""An ordinary 3x3 convolution on our kernels."""

from typing import Any

from torch import Tensor, fx, nn

from .counting import Countable
from .functional import dense_stencil, make_stencil
from .held import conv_settings, settings_of

_SETTINGS = conv_settings(3, padding=1)
_TAPS = make_stencil([(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)])


class PlainConv2d(nn.Conv2d, Countable):
    """An `nn.Conv2d` that runs on our kernels if it is a dense 3x3 that keeps the size."""

    @staticmethod
    def of(conv: nn.Conv2d) -> "PlainConv2d":
        """It shares the parameters of `conv`."""
        return _like(conv, PlainConv2d)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy) or settings_of(self) != _SETTINGS:
            return super().forward(input)
        return dense_stencil(input, self.weight.flatten(2), _TAPS, self.bias)

    def folded(self, fused: bool) -> nn.Module:
        return self if fused else _like(self, nn.Conv2d)


def _like(conv: Any, kind: Any) -> Any:
    shape = (conv.in_channels, conv.out_channels, conv.kernel_size)
    geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
    layer = kind(*shape, *geometry, False, conv.padding_mode, device="meta")
    for name in ("weight", "bias"):
        value = getattr(conv, name)
        is_computed = not isinstance(value, nn.Parameter | None)  # as by pruning
        setattr(layer, name, nn.Parameter(value.detach()) if is_computed else value)
    return layer
