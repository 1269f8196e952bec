"""Layers that run a difference convolution and its neighbours as one operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..dcr import Branches, block_products, convolve, residual_block
from ..held import check_held, refresh_weights
from ..norms import norm_affine
from ..ops.dense import Neighbours
from ..patterns import DEFAULT_BRANCHES, Branch
from .base import DifferenceConv
from .folded import FoldedBlock, FoldedConv
from .image import DiffConv2d
from .leaf import as_leaf
from .stock import stock_epilogue


def _tensors_of(name: str, layer: DifferenceConv) -> Branches:
    """Those of a layer that is held but not called."""
    check_held(name, layer, DifferenceConv.forward)
    refresh_weights(layer)
    return layer.tensors()


class DiffBlock2d(nn.Module):
    """skip(x) + pointwise(relu(depthwise(x))): the block of SDNet and PiDiNet.

    `downsample` starts with a 2x2 max-pool. The skip is a 1x1 if the block downsamples, changes
    the width or has `shortcut=True`, and x itself otherwise. `norm` adds a batch norm before the
    depthwise layer and one to each of its branches. `bias` is the pointwise layer's.

    The submodules only hold the parameters: they are not called, so their hooks do not fire,
    except those that prune or normalise a weight.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        branches: Sequence[Branch] = DEFAULT_BRANCHES,
        downsample: bool = False,
        norm: bool = False,
        *,
        bias: bool = True,
        shortcut: bool | None = None,
        mix: str = "softmax",
        theta: float = 1.0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        for name, count in (("in_channels", in_channels), ("out_channels", out_channels)):
            if count < 1:
                raise ValueError(f"{name} must be positive, not {count!r}")
        if shortcut is None:
            shortcut = downsample or in_channels != out_channels
        if not shortcut and in_channels != out_channels:
            raise ValueError("shortcut=False needs in_channels to equal out_channels")
        factory = {"device": device, "dtype": dtype}
        self.in_channels, self.out_channels, self.downsample = in_channels, out_channels, downsample
        self.input_norm = nn.BatchNorm2d(in_channels, **factory) if norm else None
        options = {"branches": branches, "mix": mix, "theta": theta, "norm": norm, **factory}
        self.depthwise = DiffConv2d(
            in_channels, in_channels, padding=1, groups=in_channels, bias=False, **options
        )
        self.pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=bias, **factory)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1, **factory) if shortcut else None

    def _products(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        pointwise, shortcut = self.pointwise, self.shortcut
        check_held("pointwise", pointwise, nn.Conv2d.forward)
        check_held("shortcut", shortcut, nn.Conv2d.forward)
        refresh_weights(pointwise, shortcut)
        if shortcut is None:
            return pointwise.weight, pointwise.bias, None, None
        return pointwise.weight, pointwise.bias, shortcut.weight, shortcut.bias

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return as_leaf(self, input)
        branches = _tensors_of("depthwise", self.depthwise)
        return residual_block(input, branches, *self._products(), self.downsample, self.input_norm)

    def folded(self, fused: bool) -> nn.Module:
        affine = None if self.input_norm is None else torch.stack(norm_affine(self.input_norm))
        tensors = (
            *_tensors_of("depthwise", self.depthwise).folded(),
            affine,
            *block_products(*self._products()),
        )
        block = FoldedBlock(self.depthwise.plan, self.downsample, *tensors)
        return block if fused else block.stock(self.pointwise.weight.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, downsample={self.downsample}"


class Fused(nn.Module):
    """pool?(relu?(layer(x)) + x?) for one of our convolutions, in one kernel where possible.

    The pool is a 2x2 max-pool, for images. With `channels_last`, the output has that layout
    whatever the input's. `layer` is not called, so its hooks do not fire.
    """

    def __init__(
        self,
        layer: DifferenceConv,
        *,
        relu: bool = False,
        residual: bool = False,
        pool: bool = False,
        channels_last: bool = False,
    ) -> None:
        super().__init__()
        if type(layer).forward is not DifferenceConv.forward:
            raise TypeError(f"layer must be a difference convolution, not {type(layer).__name__}")
        self.layer, self.relu, self.residual, self.pool = layer, relu, residual, pool
        self.channels_last = channels_last

    def _neighbours(self) -> Neighbours:
        return Neighbours(False, self.relu, self.pool, self.channels_last)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return as_leaf(self, input)
        return convolve(input, _tensors_of("layer", self.layer), self.residual, self._neighbours())

    def folded(self, fused: bool) -> nn.Module:
        check_held("layer", self.layer, DifferenceConv.forward)
        refresh_weights(self.layer)
        conv = self.layer.folded(fused)
        if not isinstance(conv, FoldedConv):
            return stock_epilogue(conv, self.residual, self._neighbours())
        conv.residual, conv.neighbours = self.residual, self._neighbours()
        return conv

    def extra_repr(self) -> str:
        return f"relu={self.relu}, residual={self.residual}, pool={self.pool}"
