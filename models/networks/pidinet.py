"""PiDiNet (Su et al., ICCV 2021): edges."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .backbone import Backbone
from .decoder import Refiners
from .network import Network
from .steps import Composed, Conv, Shift, Step, are_biased_pointwise, resize

RATES = ((5, 7, 9, 11),) * 4


class SideHead(Composed):
    """A 1x1 turns each stage's gated features into a map, and another mixes the resized maps."""

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        self.sides: Any = nn.ModuleList([nn.Conv2d(inputs, 1, 1) for inputs in channels])
        self.mix = nn.Conv2d(len(channels), 1, 1)
        assert self.mix.bias is not None
        nn.init.constant_(self.mix.weight, 1 / len(channels))
        nn.init.zeros_(self.mix.bias)

    def literal(self, features: list[Tensor], gates: list[Tensor]) -> Tensor:
        if gates:
            features = [x * gate for x, gate in zip(features, gates, strict=True)]
        first, *others = [side(x) for side, x in zip(self.sides, features, strict=True)]
        return self.mix(torch.cat([first, *[resize(side, first.shape[2:]) for side in others]], 1))

    def is_composable(self) -> bool:
        layers = [*self.sides, self.mix]
        return are_biased_pointwise(layers) and {layer.out_channels for layer in layers} == {1}

    def compose(self) -> list[Step]:
        assert self.mix.bias is not None
        shares = self.mix.weight.flatten()
        weights = [side.weight.flatten(2) * shares[i] for i, side in enumerate(self.sides)]
        bias = (torch.cat([side.bias for side in self.sides]) * shares).sum() + self.mix.bias
        return [*[Conv([weight]) for weight in weights], Shift(bias)]

    @staticmethod
    def run(steps: Sequence[Step], features: list[Tensor], gates: list[Tensor]) -> Tensor:
        *projections, shift = steps
        maps = [project(features[i]) for i, project in enumerate(projections)]
        if gates:
            maps = [side * gates[i] for i, side in enumerate(maps)]
        total = shift(maps[0])
        for side in maps[1:]:
            total = total + resize(side, total.shape[2:])
        return total


class PiDiNet(Network):
    min_size = 8

    def __init__(
        self, channels: int, refined_channels: int | None, branches: str = "pidinet"
    ) -> None:
        super().__init__()
        self.backbone = Backbone(channels, branches, pool_stem=False, bias=False)
        widths = self.backbone.channels
        self.refiners = Refiners(widths, refined_channels, RATES) if refined_channels else None
        self.head = SideHead([refined_channels or width for width in widths])

    def logits(self, x: Tensor) -> Tensor:
        features = self.backbone(x)
        if self.refiners is None:
            return self.head(features, [])
        return self.head(*self.refiners(features))
