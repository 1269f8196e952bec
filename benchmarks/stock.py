"""pdconv's layers as a competent user writes them in plain PyTorch.

Each class wraps one of our layers for its parameters and settings, and runs none of its code.
With `fold`, the branches' weights are summed on every call. Without, each branch is a convolution.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from pdconv.models.extras import require
from torch import Tensor, nn

import pdconv
from pdconv.layers.base import DifferenceConv

GRID = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
CLOCKWISE = (1, 2, 5, 0, 4, 8, 3, 6, 7)


def kernel_matrix(branch: str, theta: float, size: int) -> Tensor:
    """Maps a branch's nine weights to a flat kernel of size x size."""
    pairs: Any = {
        "conv": [(pixel, None) for pixel in GRID],
        "central": [(pixel, (0, 0)) for pixel in GRID],
        "angular": [(pixel, GRID[k]) for pixel, k in zip(GRID, CLOCKWISE, strict=True)],
        "radial": [((2 * dy, 2 * dx), (dy, dx)) for dy, dx in [GRID[4], *GRID[:4], *GRID[5:]]],
    }[branch]
    matrix = torch.zeros(9, size, size)
    centre = size // 2
    for k, (plus, minus) in enumerate(pairs):
        matrix[k, centre + plus[0], centre + plus[1]] += 1
        if minus is not None:
            matrix[k, centre + minus[0], centre + minus[1]] -= theta
    return matrix.flatten(1)


class Stock(nn.Module):
    def __init__(self, source: Any, fold: bool) -> None:
        super().__init__()
        self.source = source
        self.fold = fold


class Convolution(Stock):
    """Any of the 3x3 difference convolutions, on images or on clips."""

    def __init__(self, source: Any, fold: bool) -> None:
        tensors = source.tensors()
        super().__init__(source, fold and not tensors.norms)
        self.weights = nn.ParameterList(tensors.weights)
        self.norms = nn.ModuleList(tensors.norms)
        self.logits = tensors.logits
        self.plane = getattr(source, "plane", None)
        self.sizes = [5 if branch == "radial" else 3 for branch in source.branches]
        if self.fold:
            self.sizes = [max(self.sizes)] * len(self.sizes)
        parts = zip(source.branches, self.sizes, strict=True)
        matrices = [kernel_matrix(branch, source.theta, size) for branch, size in parts]
        for index, matrix in enumerate([torch.cat(matrices)] if self.fold else matrices):
            self.register_buffer(f"matrix{index}", matrix.to(self.weights[0]))

    def forward(self, x: Tensor) -> Tensor:
        source = self.source
        weights = list(self.weights)
        shares = None if self.logits is None else self.logits.softmax(0)
        if self.plane is not None:
            frames = max(self.sizes) // 2
            mode = "constant" if source.time_padding == "zeros" else "replicate"
            x = F.pad(x, (0, 0, 0, 0, frames, frames), mode)
        if self.fold:
            stacked = weights[0] if len(weights) == 1 else torch.stack(weights, 2)
            if shares is not None:
                stacked = stacked * shares[:, None, None]
            return self.convolve(x, self.kernel(stacked, 0), source.bias)
        total: Any = None
        for index, weight in enumerate(weights):
            plain = source.branches[index] == "conv"
            y = self.convolve(x, weight if plain else self.kernel(weight, index), None)
            y = self.norms[index](y) if self.norms else y
            y = y if shares is None else y * shares[index]
            total = y if total is None else total + y
        if source.bias is None:
            return total
        return total + source.bias.to(total.dtype).view(-1, *[1] * (x.dim() - 2))

    def kernel(self, weight: Tensor, index: int) -> Tensor:
        flat = weight.flatten(2) @ getattr(self, f"matrix{index}")
        return flat.unflatten(2, (self.sizes[index], -1))

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        source = self.source
        radius = kernel.shape[-1] // 2
        if self.plane is None:
            padding = [source.padding[i] + (radius - 1) * source.dilation[i] for i in range(2)]
            return F.conv2d(x, kernel, bias, source.stride, padding, source.dilation, source.groups)
        if spare := max(self.sizes) // 2 - radius:
            x = x[:, :, spare:-spare]
        if self.plane == "wt":
            return F.conv3d(x, kernel.unsqueeze(3), bias, 1, (0, 0, radius), 1, source.groups)
        return F.conv3d(x, kernel.unsqueeze(4), bias, 1, (0, radius, 0), 1, source.groups)


class RepVGG(Stock):
    """RepVGG's or MobileOne's block, as timm has them: a 3x3, a 1x1 or nothing before each norm."""

    def forward(self, x: Tensor) -> Tensor:
        source = self.source
        terms = []
        for weight, norm in zip(source.weights, source.norms, strict=True):
            z = x
            if weight is not None:
                z = F.conv2d(x, weight, None, 1, weight.shape[-1] // 2, 1, source.groups)
            terms.append(norm(z))
        return sum(terms[1:], terms[0])


class Central3d(Stock):
    """The pattern "st". Without `fold` it is its authors' two convolutions."""

    def forward(self, x: Tensor) -> Tensor:
        source = self.source
        sums = source.theta * source.weight.sum((2, 3, 4), keepdim=True)
        window = {"padding": 1, "groups": source.groups}
        if self.fold:
            return F.conv3d(x, source.weight - F.pad(sums, (1,) * 6), **window)
        return F.conv3d(x, source.weight, **window) - F.conv3d(x, sums, groups=source.groups)


def _convolution(source: Any, fold: bool) -> Stock:
    return (RepVGG if "1x1" in source.branches else Convolution)(source, fold)


class Block(Stock):
    def forward(self, x: Tensor) -> Tensor:
        block = self.source
        x = F.max_pool2d(x, 2) if block.downsample else x
        y = x if block.input_norm is None else block.input_norm(x)
        y = block.pointwise(block.depthwise(y).relu_())
        return y + (x if block.shortcut is None else block.shortcut(x))


class Epilogue(Stock):
    def forward(self, x: Tensor) -> Tensor:
        fused = self.source
        y = fused.layer(x)
        y = y.relu_() if fused.relu else y
        y = y + x if fused.residual else y
        return F.max_pool2d(y, 2) if fused.pool else y


class Deformable(Stock):
    """On torchvision's operator, in fp32 as its own autocast rule has it."""

    def __init__(self, source: Any, fold: bool) -> None:
        super().__init__(source, fold)
        self.operator = require("torchvision.ops", "bench").deform_conv2d

    def forward(self, x: Tensor, *fields: Tensor) -> Tensor:
        layer = self.source
        if not fields:
            offset, logits = layer.predictor(x).split(layer.predictor.out_channels * 2 // 3, 1)
            fields = (offset, logits.sigmoid())
        offset, mask = (field.float() for field in fields)
        window = (layer.stride, layer.padding, layer.dilation)
        with torch.autocast(x.device.type, enabled=False):
            y = self.operator(x.float(), offset, layer.weight, layer.bias, *window, mask)
        return y.to(x.dtype)


class Plain(nn.Module):
    """The `nn.Conv2d` with a layer's weights: another function, which the layer would replace."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        window = (layer.weight.shape[2:], layer.stride, layer.padding, layer.dilation)
        self.conv = nn.Conv2d(layer.in_channels, layer.out_channels, *window, layer.groups)
        self.conv.weight = layer.weight
        self.conv.bias = layer.bias

    def forward(self, x: Tensor, *fields: Tensor) -> Tensor:
        return self.conv(x)


LAYERS: dict[type[nn.Module], Callable[[Any, bool], Stock]] = {
    pdconv.CPDC3d: Central3d,
    DifferenceConv: _convolution,
    pdconv.DiffBlock2d: Block,
    pdconv.Fused: Epilogue,
    pdconv.DeformConv2d: Deformable,
    pdconv.ModulatedDeformConv2d: Deformable,
}
