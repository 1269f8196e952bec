"""Layers that run a difference convolution and its neighbours as one operator."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..counting import Countable
from ..dcr.block import block_products, residual_block
from ..dcr.branches import Branches
from ..dcr.convolution import convolve
from ..dcr.inputs import ranked_like
from ..dcr.norms import norm_affine
from ..held import conv_settings, is_plain, is_plain_conv, is_plain_norm
from ..ops.dense import Neighbours
from ..patterns import DEFAULT_BRANCHES, Branch
from ..torch_private import child_of, parameter_of
from .base import DifferenceConv
from .folded import FoldedBlock, FoldedConv
from .image import DiffConv2d
from .leaf import as_leaf
from .stock import stock_epilogue

_POINT = conv_settings()

_Products = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def _plain_tensors(layer: DifferenceConv) -> Branches | None:
    """Those of a held layer, unless it must really be called."""
    return layer.tensors() if is_plain(layer, DifferenceConv.forward) else None


def _as_matrices(
    pointwise: Tensor, shortcut: Tensor | None, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    return pointwise.flatten(1), None if shortcut is None else shortcut.flatten(1), bias


class DiffBlock2d(Countable):
    """skip(x) + pointwise(relu(depthwise(x))): the block of SDNet and PiDiNet.

    `downsample` starts with a 2x2 max-pool. The skip is a 1x1 if the block downsamples, changes
    the width or has `shortcut=True`, and x itself otherwise. `norm` adds a batch norm before the
    depthwise layer and one to each of its branches. `bias` is the pointwise layer's.

    It runs as one operator. Once a submodule has hooks, other settings or another class, the block
    calls its submodules one by one.
    """

    _folds_away = (
        *("input_norm", "depthwise", "pointwise", "shortcut"),
        *("in_channels", "out_channels", "downsample"),
    )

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
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.downsample = downsample
        self.input_norm = nn.BatchNorm2d(in_channels, **factory) if norm else None
        options = {"branches": branches, "mix": mix, "theta": theta, "norm": norm, **factory}
        self.depthwise = DiffConv2d(
            in_channels, in_channels, padding=1, groups=in_channels, bias=False, **options
        )
        self.pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=bias, **factory)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1, **factory) if shortcut else None

    def _plain_parts(self) -> tuple[Branches, _Products, nn.Module | None] | None:
        """What the one operator takes, unless a submodule must really be called."""
        depthwise = child_of(self, "depthwise")
        pointwise = child_of(self, "pointwise")
        shortcut = child_of(self, "shortcut")
        branches = _plain_tensors(depthwise)
        if (
            branches is None
            or not branches.plan.stencil.keeps_size
            or not depthwise.in_channels == depthwise.out_channels == branches.groups
            or not is_plain_conv(pointwise, _POINT)
            or not (shortcut is None or is_plain_conv(shortcut, _POINT))
        ):
            return None
        products = (
            parameter_of(pointwise, "weight"),
            parameter_of(pointwise, "bias"),
            None if shortcut is None else parameter_of(shortcut, "weight"),
            None if shortcut is None else parameter_of(shortcut, "bias"),
        )
        return branches, products, child_of(self, "input_norm")

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return as_leaf(self, input)
        parts = self._plain_parts()
        if parts is None:
            return self._literal(input)
        branches, products, norm = parts
        return residual_block(input, branches, *products, self.downsample, norm)

    def _literal(self, input: Tensor) -> Tensor:
        x = input.unsqueeze(0) if input.dim() == 3 else input
        x = F.max_pool2d(x, 2) if self.downsample else x
        hidden = self.depthwise(x if self.input_norm is None else self.input_norm(x)).relu()
        y = self.pointwise(hidden) + (x if self.shortcut is None else self.shortcut(x))
        return ranked_like(y, input)

    def folded(self, fused: bool) -> nn.Module:
        parts = self._plain_parts()
        if parts is None:
            return self
        branches, products, norm = parts
        if not all(map(is_plain_norm, branches.norms)) or not (norm is None or is_plain_norm(norm)):
            return self
        affine = None if norm is None else torch.stack(norm_affine(norm))
        tensors = (*branches.folded(), affine, *_as_matrices(*block_products(*products)))
        block = FoldedBlock(branches.plan, self.downsample, *tensors)
        return block if fused else block.stock(products[0].dtype)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, downsample={self.downsample}"


class Fused(Countable):
    """pool?(relu?(layer(x)) + x?) for one of our convolutions, in one kernel where possible.

    The pool is a 2x2 max-pool, for images. With `channels_last`, the output has that layout
    whatever the input's. Once `layer` has hooks or another class, the steps run one by one.
    """

    _folds_away = ("layer", "relu", "residual", "pool", "channels_last")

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
        self.layer = layer
        self.relu = relu
        self.residual = residual
        self.pool = pool
        self.channels_last = channels_last

    def _neighbours(self) -> Neighbours:
        return Neighbours(False, self.relu, self.pool, self.channels_last)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return as_leaf(self, input)
        branches = _plain_tensors(self.layer)
        if branches is None:
            return self._literal(input)
        return convolve(input, branches, self.residual, self._neighbours())

    def _literal(self, input: Tensor) -> Tensor:
        y = self.layer(input)
        y = y.relu() if self.relu else y
        y = y + input if self.residual else y
        y = F.max_pool2d(y, 2) if self.pool else y
        return y.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else y

    def folded(self, fused: bool) -> nn.Module:
        branches = _plain_tensors(self.layer)
        if branches is None or not all(map(is_plain_norm, branches.norms)):
            return self
        conv = self.layer.folded(fused)
        if not isinstance(conv, FoldedConv):
            return stock_epilogue(conv, self.residual, self._neighbours())
        conv.residual = self.residual
        conv.neighbours = self._neighbours()
        return conv

    def extra_repr(self) -> str:
        return f"relu={self.relu}, residual={self.residual}, pool={self.pool}"
