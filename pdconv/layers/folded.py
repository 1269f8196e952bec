"""Layers whose weights are folded, and that still run on our kernels."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..counting import Countable
from ..dcr.convolution import apply_stencil
from ..dcr.inputs import pad_first, prepared_input, ranked_like
from ..held import is_plain
from ..kernels.interface import Maybe
from ..ops.block import block
from ..ops.dense import NONE
from ..ops.pool import max_pool
from ..ops.stage import stage
from ..plan import Plan, image_plan
from ..torch_private import own_modules, parameter_of
from .leaf import as_leaf
from .stock import stock_block, stock_convolution, stock_epilogue

_BLOCK_TENSORS = ("weight", "hidden_bias", "affine", "pointwise", "shortcut", "bias")


def _parameter(values: Maybe) -> nn.Parameter | None:
    return None if values is None else nn.Parameter(values.detach().clone())


class _Folded(Countable):
    _folds_away = (
        *_BLOCK_TENSORS,
        *("plan", "in_channels", "groups", "residual", "neighbours", "downsample", "int8"),
    )
    int8 = False

    def use_int8(self) -> None:
        self.int8 = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Ignores casts to 16 bits, after which a difference kernel would not sum to zero."""

        def apply(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype.itemsize >= 4 else tensor.to(result.device, torch.float32)

        return super()._apply(apply, recurse)


class FoldedConv(_Folded):
    """One stencil on our kernels. Its weights stay fp32 beside 16-bit inputs."""

    def __init__(
        self, plan: Plan, weight: Tensor, bias: Maybe, in_channels: int, groups: int
    ) -> None:
        super().__init__()
        self.plan = plan
        self.in_channels = in_channels
        self.groups = groups
        self.weight = nn.Parameter(weight.detach().clone())
        self.bias = _parameter(bias)
        self.residual = False
        self.neighbours = NONE

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return as_leaf(self, input)
        plan = self.plan
        weight = self.weight
        x = prepared_input(input, plan.rank, self.in_channels, weight, any_precision=True)
        epilogue = (x if self.residual else None, self.neighbours, self.int8)
        y = apply_stencil(
            pad_first(x, plan), weight, self.bias, plan.stencil, self.groups, *epilogue
        )
        return ranked_like(y, input)

    def folded(self, fused: bool) -> nn.Module:
        if fused:
            return self
        channels = (self.in_channels, self.groups)
        conv = stock_convolution(self.plan, self.weight, self.bias, *channels, self.weight.dtype)
        return stock_epilogue(conv, self.residual, self.neighbours)


class FoldedBlock(_Folded):
    """A block on our kernels, from the tensors that `ops.block` takes."""

    def __init__(self, plan: Plan, downsample: bool, *tensors: Maybe) -> None:
        super().__init__()
        self.plan = plan
        self.downsample = downsample
        for name, tensor in zip(_BLOCK_TENSORS, tensors, strict=True):
            self.register_parameter(name, _parameter(tensor))

    def _tensors(self) -> list[Any]:
        return [parameter_of(self, name) for name in _BLOCK_TENSORS]

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return as_leaf(self, input)
        if self.int8:
            return _run_as_stage(input, [self])
        tensors = self._tensors()
        x = prepared_input(input, 4, tensors[0].shape[0], tensors[0], any_precision=True)
        arguments: Any = (max_pool(x) if self.downsample else x, *tensors, self.plan.stencil)
        return ranked_like(block(*arguments), input)

    def folded(self, fused: bool) -> nn.Module:
        return self if fused else self.stock(next(self.parameters()).dtype)

    def stock(self, dtype: Any) -> nn.Module:
        weight, hidden_bias, affine, pointwise, shortcut, bias = self._tensors()
        channels = weight.shape[0]
        point = image_plan("conv", kernel_size=1)

        def product(matrix: Tensor, bias: Maybe) -> nn.Module:
            return stock_convolution(point, matrix.reshape(-1, 1), bias, channels, 1, dtype)

        return stock_block(
            self.downsample,
            None if affine is None else affine.to(dtype),
            stock_convolution(self.plan, weight, hidden_bias, channels, channels, dtype),
            product(pointwise, bias),
            None if shortcut is None else product(shortcut, None),
        )


class FoldedStage(nn.Sequential):
    """An `nn.Sequential` in which 8-bit blocks that follow each other run in one call."""

    @property
    def _folds_away(self) -> tuple[str, ...]:
        return tuple(own_modules(self))

    def forward(self, input: Any) -> Any:
        if isinstance(input, fx.Proxy):
            return super().forward(input)
        waiting: list[Any] = []
        for layer in self:
            joins = is_plain(layer, FoldedBlock.forward) and layer.int8
            if waiting and (not joins or layer.downsample):
                input = _run_as_stage(input, waiting)
                waiting = []
            if joins:
                waiting.append(layer)
            else:
                input = layer(input)
        return _run_as_stage(input, waiting) if waiting else input

    def folded(self, fused: bool) -> nn.Module:
        return self if fused else nn.Sequential(OrderedDict(own_modules(self)))


def _run_as_stage(input: Tensor, blocks: Sequence[FoldedBlock]) -> Tensor:
    tensors = [tensor for block in blocks for tensor in block._tensors()]
    x = prepared_input(input, 4, tensors[0].shape[0], tensors[0], any_precision=True)
    stencils = [block.plan.stencil for block in blocks]
    return ranked_like(stage(x, tensors, stencils, blocks[0].downsample), input)
