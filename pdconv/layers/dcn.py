"""DCNv3 and DCNv4, with their authors' arguments and state-dict keys."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..counting import Countable
from ..held import is_plain
from ..ops.aggregate import check_window, packed_channels
from ..ops.checks import autocast, check_activation, widened
from ..ops.dcn import dcnv3, dcnv4, settings_of
from ..ops.dense import dense
from ..stencil import POINT
from ..tracing import exporting

# torch.fx records calls of these, whose checks it could not trace.
fx.wrap("_check_channels")
fx.wrap("dcnv3")
fx.wrap("dcnv4")
fx.wrap("_as_image")
fx.wrap("_softmax_over_taps")

_ACTIVATIONS = {"GELU": nn.GELU, "ReLU": nn.ReLU, "SiLU": nn.SiLU}


class _Core(Countable):
    """A module, so that counters find it. Its settings are `dcnv3`'s, from `kernel_size` on."""

    def __init__(self, taps: int) -> None:
        super().__init__()
        self.taps = taps

    def forward(
        self, values: Tensor, offset: Tensor, mask: Tensor | None, *settings: Any
    ) -> Tensor:
        if mask is None:
            return dcnv4(values, offset, *settings)
        return dcnv3(values, offset, mask, *settings)

    def counted(self) -> nn.Module:
        return _WeightedSum(self.taps)


class _WeightedSum(nn.Module):
    """Costs one product for each tap of each value."""

    def __init__(self, taps: int) -> None:
        super().__init__()
        self.sum = nn.Linear(taps, 1, bias=False, device="meta")

    def forward(self, values: Tensor, *_: Any) -> Tensor:
        self.sum.to_empty(device=values.device).to(values.dtype)
        return self.sum(values[..., None].expand(*values.shape, self.sum.in_features))


class _ChannelsLast(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.permute(0, 2, 3, 1)


class _Dcn(nn.Module):
    """What both versions have: the core, and the gate that lets a pixel keep its own value."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        stride: int,
        pad: int,
        dilation: int,
        group: int,
        offset_scale: float,
        center_feature_scale: bool,
        remove_center: bool,
    ) -> None:
        super().__init__()
        geometry, window = settings_of(
            kernel_size, stride, pad, dilation, group, remove_center, False
        )
        check_window(window, channels)
        spans = (geometry.dilation_y * (window[0] - 1), geometry.dilation_x * (window[1] - 1))
        if geometry[:2] != (1, 1) or (2 * geometry.top, 2 * geometry.left) != spans:
            raise ValueError(
                "the layer predicts offsets for every input pixel, so it needs stride=1 and "
                f"pad=dilation * (kernel_size - 1) / 2, not {stride=} and {pad=} with "
                f"{kernel_size=} and {dilation=}"
            )
        self.channels = channels
        self.kernel_size = kernel_size
        self.stride = stride
        self.pad = pad
        self.dilation = dilation
        self.group = group
        self.offset_scale = offset_scale
        self.center_feature_scale = center_feature_scale
        self.remove_center = remove_center
        self.core = _Core(window.taps)
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.empty(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.empty(group))

    def reset_parameters(self) -> None:
        """The projections start Xavier-uniform, and all that predicts starts at zero."""
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter)
        for name, child in self.named_children():
            if isinstance(child, nn.Linear):
                for parameter in child.parameters():
                    nn.init.zeros_(parameter)
                if name.endswith("_proj"):
                    nn.init.xavier_uniform_(child.weight)

    def _reset_parameters(self) -> None:
        """InternImage calls this, after it has initialised every linear layer in its own way."""
        self.reset_parameters()

    def _sampled(self, values: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        window = (self.kernel_size, self.stride, self.pad, self.dilation, self.group)
        return self.core(values, offset, mask, *window, self.offset_scale, self.remove_center)

    def _gated(self, sampled: Tensor, values: Tensor, features: Tensor) -> Tensor:
        if not self.center_feature_scale:
            return sampled
        weight = self.center_feature_scale_proj_weight
        gate = F.linear(features, weight, self.center_feature_scale_proj_bias).sigmoid()
        change = (values - sampled).reshape(-1, self.group, self.channels // self.group)
        return sampled + (change * gate.reshape(-1, self.group, 1)).reshape_as(sampled)

    def extra_repr(self) -> str:
        names = ("kernel_size", "pad", "dilation", "group", "offset_scale", "remove_center")
        return ", ".join([str(self.channels), *[f"{name}={getattr(self, name)}" for name in names]])


def _depthwise(channels: int, size: int) -> nn.Conv2d:
    if size < 1 or size % 2 == 0:
        raise ValueError(f"dw_kernel_size must be positive and odd, not {size}")
    return nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels)


def _linear(layer: nn.Module, image: Tensor) -> Tensor:
    """`layer(image)`. On a CPU, our 1x1 convolution takes half of a linear layer's time."""
    weight: Any = getattr(layer, "weight", None)
    is_ours = isinstance(image, Tensor) and image.is_cpu and type(weight) is nn.Parameter
    if (
        not is_ours
        or exporting()
        or torch.jit.is_tracing()
        or not is_plain(layer, nn.Linear.forward)
    ):
        return layer(image)
    bias: Any = layer.bias
    x = autocast(image).permute(0, 3, 1, 2)
    y = dense(x, widened(weight)[..., None], None if bias is None else widened(bias), POINT)
    return y.permute(0, 2, 3, 1).contiguous()


def _softmax_over_taps(logits: Tensor, group: int, taps: int) -> Tensor:
    batch, height, width, count = logits.shape
    if not logits.is_cpu:
        return logits.reshape(batch, height, width, group, taps).softmax(4).flatten(3)
    # A CPU is ten times as slow along a short last axis.
    planes = logits.permute(0, 3, 1, 2).reshape(batch, group, taps, height, width).softmax(2)
    return planes.reshape(batch, count, height, width).permute(0, 2, 3, 1)


def _check_channels(input: Tensor, channels: int, rank: int) -> None:
    check_activation("input", input, (rank,))
    if input.shape[-1] != channels:
        raise ValueError(
            f"input must have its {channels} channels last, but has shape {tuple(input.shape)}"
        )


class DCNv3(_Dcn):
    """InternImage's deformable layer (Wang et al., CVPR 2023). It maps (N, H, W, C) to the same."""

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        dw_kernel_size: int | None = None,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        act_layer: str = "GELU",
        norm_layer: str = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
    ) -> None:
        window = (kernel_size, stride, pad, dilation, group)
        super().__init__(channels, *window, offset_scale, center_feature_scale, remove_center)
        if act_layer not in _ACTIVATIONS:
            raise ValueError(f"act_layer must be one of {tuple(_ACTIVATIONS)}, not {act_layer!r}")
        if norm_layer == "LN":
            norm = nn.Sequential(_ChannelsLast(), nn.LayerNorm(channels, eps=1e-6))
        elif norm_layer == "BN":
            norm = nn.Sequential(nn.BatchNorm2d(channels), _ChannelsLast())
        else:
            raise ValueError(f"norm_layer must be 'LN' or 'BN', not {norm_layer!r}")
        self.dw_kernel_size = kernel_size if dw_kernel_size is None else dw_kernel_size
        convolution = _depthwise(channels, self.dw_kernel_size)
        self.dw_conv = nn.Sequential(convolution, norm, _ACTIVATIONS[act_layer]())
        self.offset = nn.Linear(channels, 2 * group * self.core.taps)
        self.mask = nn.Linear(channels, group * self.core.taps)
        self.input_proj = nn.Linear(channels, channels)
        self.output_proj = nn.Linear(channels, channels)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        _check_channels(input, self.channels, 4)
        values = _linear(self.input_proj, input)
        features = self.dw_conv(input.permute(0, 3, 1, 2))
        mask = _softmax_over_taps(_linear(self.mask, features), self.group, self.core.taps)
        sampled = self._sampled(values, _linear(self.offset, features), mask)
        return _linear(self.output_proj, self._gated(sampled, values, features))


class DCNv4(_Dcn):
    """FlashInternImage's layer (Xiong et al., CVPR 2024). It maps (N, H * W, C) to the same."""

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
    ) -> None:
        window = (kernel_size, stride, pad, dilation, group)
        super().__init__(channels, *window, offset_scale, center_feature_scale, remove_center)
        self.dw_kernel_size = dw_kernel_size
        self.without_pointwise = without_pointwise
        if dw_kernel_size is not None:
            self.offset_mask_dw = _depthwise(channels, dw_kernel_size)
        self.offset_mask = nn.Linear(channels, packed_channels(group * self.core.taps))
        if not without_pointwise:
            self.value_proj = nn.Linear(channels, channels)
            self.output_proj = nn.Linear(channels, channels, bias=output_bias)
        self.reset_parameters()

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """`shape` is the image's (H, W). Without it the image must be square."""
        _check_channels(input, self.channels, 3)
        image = _as_image(input, shape)
        values = image if self.without_pointwise else _linear(self.value_proj, image)
        if self.dw_kernel_size is not None:
            image = self.offset_mask_dw(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        sampled = self._sampled(values, _linear(self.offset_mask, image), None)
        output = self._gated(sampled, values, sampled)
        if not self.without_pointwise:
            output = _linear(self.output_proj, output)
        return output.flatten(1, 2)


def _as_image(tokens: Tensor, shape: Sequence[int] | None) -> Tensor:
    batch, count, channels = tokens.shape
    size = [math.isqrt(int(count))] * 2 if shape is None else shape
    if len(size) != 2 or size[0] * size[1] != count:
        problem = "are no square: pass shape=(H, W)" if shape is None else f"do not fill {shape=}"
        raise ValueError(f"the input's {count} pixels {problem}")
    return tokens.reshape(batch, size[0], size[1], channels)
