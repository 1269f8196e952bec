"""The parts that the decoders of PiDiNet, SDNet and STDNet share."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pdconv.extending import is_plain, is_plain_conv, is_plain_norm, parameter_of
from pdconv.functional import spatial_gate, top_down

from .steps import (
    SQUARE,
    Affine,
    Composed,
    Conv,
    Shift,
    Step,
    Taps,
    are_biased_pointwise,
    fused_convs,
    is_pointwise,
    resize,
)


class CDCM(Composed):
    """The compact dilation module: a 1x1, then a sum of dilated 3x3s. Rate 1 is the identity.

    A ReLU comes first or, with `norm`, a batch norm and a ReLU come last.
    """

    def __init__(
        self, in_channels: int, width: int, rates: Sequence[int], norm: bool = False
    ) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(in_channels, width, 1)
        self.dilated: Any = nn.ModuleDict(
            {
                str(index): nn.Conv2d(width, width, 3, padding=rate, dilation=rate, bias=False)
                for index, rate in enumerate(rates)
                if rate > 1
            }
        )
        self.norm = nn.BatchNorm2d(width) if norm else None
        self.has_identity = 1 in rates
        self.taps = Taps(*[rate for rate in rates if rate > 1])

    def literal(self, x: Tensor) -> Tensor:
        x = self.reduce(x.relu() if self.norm is None else x)
        terms = [layer(x) for layer in self.dilated.values()] + [x] * self.has_identity
        y = sum(terms[1:], terms[0])
        return y if self.norm is None else self.norm(y).relu()

    def is_composable(self) -> bool:
        layers = self.dilated.values()
        if len(layers) != len(self.taps.rates):
            return False
        for layer, settings in zip(layers, self.taps.settings, strict=True):
            if not is_plain_conv(layer, settings) or layer.bias is not None:
                return False
        return is_pointwise(self.reduce) and (self.norm is None or is_plain_norm(self.norm))

    def compose(self) -> list[Conv]:
        kernels = [parameter_of(layer, "weight") for layer in self.dilated.values()]
        weight = (kernels[0] if len(kernels) == 1 else torch.stack(kernels, 2)).flatten(2)
        if self.has_identity:
            # The identity is free as a part of the first kernel's centre.
            identity = torch.eye(weight.shape[0], dtype=weight.dtype, device=weight.device)
            weight = weight + F.pad(identity.unsqueeze(2), (4, weight.shape[2] - 5))
        normed = self.norm is not None
        return [
            Conv.of(self.reduce, relu_input=not normed),
            Conv([weight], None, self.taps, relu=normed, norm=self.norm),
        ]

    @staticmethod
    def run(steps: Sequence[Step], x: Tensor) -> Tensor:
        reduce, dilated = steps
        return dilated(reduce(x))


class CSAM(Composed):
    """The compact spatial attention module, as the one-channel gate that multiplies its input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(channels, 4, 1)
        self.score = nn.Conv2d(4, 1, 3, padding=1, bias=False)

    def literal(self, x: Tensor) -> Tensor:
        return self.score(self.reduce(x.relu())).sigmoid()

    def is_composable(self) -> bool:
        return is_pointwise(self.reduce) and is_plain_conv(self.score, SQUARE.settings[0])

    def compose(self) -> list[Conv]:
        return [Conv.of(self.reduce, relu_input=True), Conv.of(self.score, taps=SQUARE)]

    @staticmethod
    def run(steps: Sequence[Step], x: Tensor) -> Tensor:
        convs = fused_convs(steps, x)
        if convs and convs[1].bias is None and convs[1].weights[0].shape[0] == 1:
            return spatial_gate(x, convs[0].weights[0], convs[0].bias, convs[1].weights[0])
        reduce, score = steps
        return score(reduce(x)).sigmoid()


class Refiners(nn.Module):
    """A CDCM and a CSAM for each of the backbone's stages. Returns the features and their gates."""

    def __init__(self, channels: Sequence[int], width: int, rates: Sequence[Sequence[int]]) -> None:
        super().__init__()
        stages = zip(channels, rates, strict=True)
        self.cdcms = nn.ModuleList([CDCM(inputs, width, stage) for inputs, stage in stages])
        self.csams = nn.ModuleList([CSAM(width) for _ in channels])

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        refined = [cdcm(features[stage]) for stage, cdcm in enumerate(self.cdcms)]
        return refined, [csam(refined[stage]) for stage, csam in enumerate(self.csams)]


class TopDownHead(Composed):
    """Gated features to logits. From coarse to fine: resize, concatenate, and merge with a 1x1.

    All of that is linear, so each stage is projected straight to its share of the logits, and only
    one-channel maps are gated and resized. With one stage it is a 1x1.
    """

    def __init__(self, width: int, stages: int) -> None:
        super().__init__()
        self.width = width
        last = nn.Conv2d(width * min(stages, 2), 1, 1)
        others = [nn.Conv2d(2 * width, width, 1) for _ in range(stages - 2)]
        self.merges: Any = nn.ModuleList([last, *others])

    def literal(self, features: list[Tensor], gates: list[Tensor], size: Sequence[int]) -> Tensor:
        *finer, total = [x * gate for x, gate in zip(features, gates, strict=True)]
        for stage, x in reversed(list(enumerate(finer))):
            total = self.merges[stage](torch.cat([x, resize(total, x.shape[2:])], 1))
        return resize(total if finer else self.merges[0](total), size)

    def is_composable(self) -> bool:
        merges = list(self.merges)
        return are_biased_pointwise(merges) and merges[0].out_channels == 1

    def compose(self) -> list[Step]:
        last, *others = self.merges
        row = last.weight.flatten(2)  # as a 1x1's weight, (1, channels, 1)
        bias = last.bias
        rows = []
        for merge in others:
            own, coarser = row.chunk(2, 1)
            rows.append(own)
            # Sums of products, as autocast would round a matrix product's operands.
            row = (coarser * merge.weight.flatten(1)).sum(1).unsqueeze(2)
            bias = bias + coarser.flatten().dot(merge.bias)
        rows += row.chunk(row.shape[1] // self.width, 1)
        return [*[Conv([own]) for own in rows], Shift(bias)]

    @staticmethod
    def run(
        steps: Sequence[Step], features: list[Tensor], gates: list[Tensor], size: Sequence[int]
    ) -> Tensor:
        *projections, shift = steps
        convs = fused_convs(projections, features[0])
        if convs and type(shift) is Affine and is_plain(shift, Affine.forward):
            weights = [conv.weights[0] for conv in convs]
            weights[-1] = weights[-1] * parameter_of(shift, "scale")
            return top_down(features, gates, weights, parameter_of(shift, "shift").view(1), size)
        maps = [project(features[i]) * gates[i] for i, project in enumerate(projections)]
        total = shift(maps.pop())
        for finer in reversed(maps):
            total = finer + resize(total, finer.shape[2:])
        return resize(total, size)
