"""Modules whose convolutions are derived from their parameters, on every call or once by `fold`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from pdconv.extending import (
    Countable,
    as_leaf,
    child_of,
    conv_settings,
    is_plain,
    is_plain_conv,
    merge_norm,
    parameter_of,
    refresh_weights,
)
from pdconv.functional import batch_norm, dense_stencil, make_stencil


class Step(Protocol):
    """A function with its weights."""

    def __call__(self, *inputs: Any, **options: Any) -> Tensor: ...

    def frozen(self, fused: bool) -> nn.Module:
        """The same function as a module that owns a copy of the weights."""


class Composed(Countable):
    """`literal` is the module as its paper has it, with a call of each submodule.

    While `is_composable` finds the submodules as they were made, a quicker equal runs in its place:
    `compose` derives steps from their parameters, and `run` applies those.
    """

    literal: Callable[..., Tensor]
    run: Callable[..., Tensor]

    def is_composable(self) -> bool:
        raise NotImplementedError

    def compose(self) -> Sequence[Step]:
        raise NotImplementedError

    def forward(self, *inputs: Any) -> Tensor:
        first = inputs[0][0] if isinstance(inputs[0], list) else inputs[0]
        if isinstance(first, fx.Proxy) or not self.is_composable():
            return self.literal(*inputs)
        return self.run(self.compose(), *inputs)

    def folded(self, fused: bool) -> nn.Module:
        if not self.is_composable():
            return self
        with torch.no_grad():
            return Frozen(self.run, [step.frozen(fused) for step in self.compose()])


class Frozen(nn.Module):
    def __init__(self, run: Callable[..., Tensor], steps: Sequence[nn.Module]) -> None:
        super().__init__()
        self.run = run
        self.steps = nn.ModuleList(steps)

    def forward(self, *inputs: Any) -> Tensor:
        return self.run(list(child_of(self, "steps")), *inputs)


class Taps:
    """3x3 kernels at these dilation rates, summed. With no rates, a 1x1."""

    def __init__(self, *rates: int) -> None:
        self.rates = rates
        self.settings = [conv_settings(3, 1, rate, rate) for rate in rates] or [conv_settings()]
        offsets = [(dy * r, dx * r) for r in rates for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
        self.stencil = make_stencil(offsets or [(0, 0)])


POINT = Taps()
SQUARE = Taps(1)


def is_pointwise(layer: nn.Module) -> bool:
    return is_plain_conv(layer, POINT.settings[0])


def are_biased_pointwise(layers: Sequence[nn.Module]) -> bool:
    return False not in [is_pointwise(layer) and layer.bias is not None for layer in layers]


class Conv:
    """relu?(norm?(convolution(relu?(x)))) + residual, where x is the inputs' concatenation.

    Each input has a weight (out, in, taps) of its own, so nothing is really concatenated.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        bias: Tensor | None = None,
        taps: Taps | None = None,  # a 1x1; Dynamo cannot trace POINT as a default
        relu_input: bool = False,
        relu: bool = False,
        norm: nn.BatchNorm2d | None = None,
        narrow: bool = False,
    ) -> None:
        self.weights = weights
        self.bias = bias
        self.taps = POINT if taps is None else taps
        self.relu_input = relu_input
        self.relu = relu
        self.norm = norm
        self.narrow = narrow

    @staticmethod
    def of(layer: nn.Conv2d, **options: Any) -> "Conv":
        return Conv(
            [parameter_of(layer, "weight").flatten(2)], parameter_of(layer, "bias"), **options
        )

    def __call__(self, *inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.norm is not None and not self.norm.training and self.norm.running_mean is not None:
            return self.merged()(*inputs, residual=residual)
        if self.norm is None and not (self.relu and len(inputs) > 1):
            return self._sum(inputs, self.relu, residual)
        y = self._sum(inputs, False, None)
        y = y.relu() if self.norm is None else batch_norm(y, self.norm, relu=self.relu)
        return y if residual is None else y + residual

    def _sum(self, inputs: Sequence[Tensor], relu: bool, total: Tensor | None) -> Tensor:
        for index, x in enumerate(inputs):
            total = dense_stencil(
                x,
                self.weights[index],
                self.taps.stencil,
                None if index else self.bias,
                relu_input=self.relu_input,
                relu=relu,
                residual=total,
                narrow=self.narrow,
            )
        assert total is not None
        return total

    def merged(self) -> "Conv":
        """With the norm's running statistics in the weights."""
        if self.norm is None:
            return self
        weights, bias = merge_norm(self.weights, self.bias, self.norm)
        return Conv(weights, bias, self.taps, self.relu_input, self.relu)

    def frozen(self, fused: bool) -> nn.Module:
        return (FusedConv if fused else StockConv)(self.merged())


class FusedConv(Countable):
    int8 = False

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.weights = nn.ParameterList([_owned(weight) for weight in conv.weights])
        self.bias = None if conv.bias is None else _owned(conv.bias)
        self.options = (conv.taps, conv.relu_input, conv.relu)

    def use_int8(self) -> None:
        self.int8 = True

    def conv(self) -> Conv:
        holder = child_of(self, "weights")
        refresh_weights(holder)
        weights = [parameter_of(holder, str(i)) for i in range(len(holder))]
        return Conv(weights, parameter_of(self, "bias"), *self.options, narrow=self.int8)

    def forward(self, *inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(inputs[0], fx.Proxy):
            return as_leaf(self, *inputs, residual=residual)
        return self.conv()(*inputs, residual=residual)

    def folded(self, fused: bool) -> nn.Module:
        return self if fused else StockConv(self.conv())


def fused_convs(steps: Sequence[Step], x: Tensor) -> list[Conv] | None:
    """What the steps do, if each is a `FusedConv` that need not be called on x."""
    convs: list[Conv] = []
    for step in steps:
        if type(step) is not FusedConv or not is_plain(step, FusedConv.forward):
            return None
        convs.append(step.conv())
    return None if isinstance(x, fx.Proxy) else convs


class StockConv(nn.Module):
    """A `Conv` as one nn.Conv2d for each input and rate."""

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.relu_input = conv.relu_input
        self.relu = conv.relu
        self.layers = nn.ModuleList()
        rates = conv.taps.rates or (1,)
        size = 3 if conv.taps.rates else 1
        self.layers_per_input = len(rates)
        for weight in conv.weights:
            for rate, kernel in zip(rates, weight.split(size * size, 2), strict=True):
                geometry: Any = {"padding": rate * (size // 2), "dilation": rate}
                kernel = kernel.unflatten(2, (size, size))
                bias = None if self.layers else conv.bias
                layer = nn.Conv2d(kernel.shape[1], len(kernel), size, **geometry, device="meta")
                self.layers.append(_filled(layer, kernel, bias))

    def forward(self, *inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        sources = [x.relu() if self.relu_input else x for x in inputs]
        per_source = self.layers_per_input
        y, *others = [layer(sources[i // per_source]) for i, layer in enumerate(self.layers)]
        for other in others:
            y += other
        y = y.relu_() if self.relu else y
        return y if residual is None else y + residual


class Upsample:
    """A transposed 3x3 convolution with stride 2 and padding 1."""

    settings = conv_settings(3, 2, 1)

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.weight = weight
        self.bias = bias

    @staticmethod
    def layer(in_channels: int, out_channels: int, device: str | None = None) -> nn.ConvTranspose2d:
        return nn.ConvTranspose2d(in_channels, out_channels, 3, 2, 1, device=device)

    def __call__(self, x: Tensor) -> Tensor:
        return F.conv_transpose2d(x, self.weight, self.bias, stride=2, padding=1)

    def frozen(self, fused: bool) -> nn.Module:
        layer = self.layer(self.weight.shape[0], self.weight.shape[1], "meta")
        return _filled(layer, self.weight, self.bias)


class Shift:
    """Adds a constant to each channel."""

    def __init__(self, shift: Tensor) -> None:
        self.shift = shift

    def __call__(self, x: Tensor) -> Tensor:
        return x + self.shift[:, None, None]

    def frozen(self, fused: bool) -> nn.Module:
        return Affine(torch.ones_like(self.shift), self.shift)


class Affine(nn.Module):
    """Scales and shifts each channel."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale = _owned(scale[:, None, None])
        self.shift = _owned(shift[:, None, None])

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)


def _owned(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(memory_format=layout))


def _filled(
    layer: nn.Conv2d | nn.ConvTranspose2d, weight: Tensor, bias: Tensor | None
) -> nn.Module:
    layer.weight = _owned(weight, torch.channels_last)
    layer.bias = None if bias is None else _owned(bias)
    return layer


def resize(x: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    resized = F.interpolate(x, size, mode="bilinear", align_corners=align_corners)
    return resized.to(x.dtype)  # CUDA's autocast widens it
