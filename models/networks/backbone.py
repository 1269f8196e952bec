"""The backbone of PiDiNet, SDNet and STDNet."""

from typing import Any

from torch import Tensor, nn

from pdconv import DiffBlock2d, DiffConv2d, Fused

from .attention import AttentionModule
from .network import check_choice, check_input

# The branches of the four layers of a stage. The stem counts as the first stage's first layer.
BRANCHES: dict[str, list[tuple[str, ...]]] = {
    "sdnet": [("conv", "central", "angular")] * 3 + [("conv", "central", "angular", "radial")],
    "pidinet": [("central",), ("angular",), ("radial",), ("conv",)],
    "baseline": [("conv",)] * 4,
    "baseline-rep": [("conv",) * 3] * 3 + [("conv",) * 4],
}
PATCHES = (2, 2, 1)


class Backbone(nn.Module):
    """A stem and four stages, whose outputs it returns.

    Their strides are 2 to 16, or 1 to 8 without `pool_stem`. With `attention`, an attention module
    replaces the last two blocks of each stage but the first. `bias` is that of the blocks' 1x1s.
    """

    def __init__(
        self,
        width: int = 60,
        branches: str = "sdnet",
        norm: bool = False,
        attention: bool = False,
        pool_stem: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_choice("branches", branches, BRANCHES)
        check_choice("norm", norm, (False, True))
        self.channels = (width, 2 * width, 4 * width, 4 * width)
        self.min_size = 16 if pool_stem else 8
        first, second, *last = BRANCHES[branches]

        def block(inputs: int, outputs: int, kinds: tuple[str, ...], **options: Any) -> nn.Module:
            return DiffBlock2d(inputs, outputs, kinds, norm=norm, bias=bias, **options)

        # The first block's pool is done by the stem, whose full-size output is then never stored.
        stem = DiffConv2d(3, width, 3, padding=1, bias=False, branches=first)
        self.stem = Fused(stem, pool=pool_stem, channels_last=True)
        opening = block(width, width, second, shortcut=pool_stem)
        stages = [nn.Sequential(opening, *[block(width, width, kinds) for kinds in last])]
        for inputs, outputs, patch in zip(self.channels, self.channels[1:], PATCHES, strict=False):
            blocks = [
                block(inputs, outputs, first, downsample=True),
                block(outputs, outputs, second),
            ]
            if attention:
                blocks.append(AttentionModule(outputs, patch))
            else:
                blocks += [block(outputs, outputs, kinds) for kinds in last]
            stages.append(nn.Sequential(*blocks))
        self.stages = nn.ModuleList(stages)

    def forward(self, images: Tensor) -> list[Tensor]:
        check_input(images, self.min_size)
        return stage_outputs(self.stem, self.stages, images)


def stage_outputs(stem: nn.Module, stages: nn.ModuleList, images: Tensor) -> list[Tensor]:
    x = stem(images)
    features = []
    for stage in stages:
        x = stage(x)
        features.append(x)
    return features
