"""PiDiNet (Su et al., ICCV 2021): edges."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .backbone import Backbone
from .decoder import Refiners
from .network import Network, check_input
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
        return self.mix(torch.cat(self._literal_sides(features, gates), 1))

    def _literal_sides(self, features: list[Tensor], gates: list[Tensor]) -> list[Tensor]:
        if gates:
            features = [x * gate for x, gate in zip(features, gates, strict=True)]
        return _at_finest([side(x) for side, x in zip(self.sides, features, strict=True)])

    def with_side_maps(self, features: list[Tensor], gates: list[Tensor]) -> Tensor:
        if not self.is_composable():
            stacked = torch.cat(self._literal_sides(features, gates), 1)
            return torch.cat([self.mix(stacked), stacked], 1)
        projections = [Conv([side.weight.flatten(2)]) for side in self.sides]
        maps = zip(self.sides, _gated_maps(projections, features, gates), strict=True)
        sides = _at_finest([x + side.bias[:, None, None] for side, x in maps])
        assert self.mix.bias is not None
        mixed = self.mix.bias
        for share, side in zip(self.mix.weight.flatten(), sides, strict=True):
            mixed = torch.addcmul(mixed, share, side)
        return torch.cat([mixed, *sides], 1)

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
        maps = _gated_maps(projections, features, gates)
        total = shift(maps[0])
        for side in maps[1:]:
            total = total + resize(side, total.shape[2:])
        return total


def _gated_maps(
    projections: Sequence[Step], features: list[Tensor], gates: list[Tensor]
) -> list[Tensor]:
    maps = [project(features[i]) for i, project in enumerate(projections)]
    return [side * gates[i] for i, side in enumerate(maps)] if gates else maps


def _at_finest(maps: list[Tensor]) -> list[Tensor]:
    return [maps[0], *[resize(side, maps[0].shape[2:]) for side in maps[1:]]]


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
        return self.head(*self._features_and_gates(x))

    def with_side_maps(self, x: Tensor) -> Tensor:
        check_input(x, self.min_size)
        if not isinstance(self.head, SideHead):
            raise ValueError("folding has merged the side maps: take them before folding")
        return self.head.with_side_maps(*self._features_and_gates(x))

    def _features_and_gates(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        features = self.backbone(x)
        return (features, []) if self.refiners is None else self.refiners(features)
