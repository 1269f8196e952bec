"""STDNet (Su et al., TPAMI 2025): salient objects in video."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn

from pdconv import Fused, STDC3d
from pdconv.extending import is_plain_norm
from pdconv.functional import gated_join

from .attention import TemporalAttention
from .backbone import Backbone
from .decoder import CDCM, CSAM, TopDownHead
from .imagenet import EfficientNet
from .network import Network, check_choice
from .steps import Composed, Conv, Step, is_pointwise, resize

WIDTH = 24
BRANCHES = ("conv", "central", "angular")


class Projection(Composed):
    """A 1x1 over the concatenation of `parts` equally wide inputs, a batch norm and maybe a ReLU.

    With `repeated`, one input stands for all the parts.
    """

    def __init__(
        self, inputs: int, outputs: int, relu: bool = True, parts: int = 1, repeated: bool = False
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.relu = relu
        self.parts = parts
        self.repeated = repeated

    def literal(self, *inputs: Tensor) -> Tensor:
        y = self.norm(self.conv(torch.cat(inputs * self.parts if self.repeated else inputs, 1)))
        return y.relu() if self.relu else y

    def is_composable(self) -> bool:
        return is_pointwise(self.conv) and is_plain_norm(self.norm)

    def compose(self) -> list[Conv]:
        weights = self.conv.weight.flatten(2).unflatten(1, (self.parts, -1))
        parts = [weights.sum(1)] if self.repeated else weights.unbind(1)
        return [Conv(parts, self.conv.bias, relu=self.relu, norm=self.norm)]

    @staticmethod
    def run(steps: Sequence[Step], *inputs: Tensor) -> Tensor:
        return steps[0](*inputs)


class Temporal(nn.Module):
    """Runs `mixer` on the clips that a batch of frames makes up, and narrows the result."""

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer
        self.project = Projection(2 * WIDTH, WIDTH)

    def forward(self, frames: Tensor, length: int) -> Tensor:
        return self.project(to_frames(self.mixer(to_clips(frames, length))))


def stdm(branches: Sequence[str], time_padding: str) -> nn.Module:
    """The spatiotemporal difference module: residual STDCs on the W-T and then the H-T plane."""
    channels = 2 * WIDTH
    layers = [
        STDC3d(
            channels, channels, plane, branches, bias=False, norm=True, time_padding=time_padding
        )
        for plane in ("wt", "ht")
    ]
    return nn.Sequential(*[Fused(layer, relu=True, residual=True) for layer in layers])


class Join(nn.Module):
    """Puts a coarser stage's gated features beside a finer one's."""

    def __init__(self, fused: bool = False) -> None:
        super().__init__()
        self.fused = fused

    def forward(self, finer: Tensor, coarser: Tensor, gate: Tensor) -> Tensor:
        if self.fused and not isinstance(finer, fx.Proxy):
            return gated_join(finer, coarser, gate)
        return torch.cat([finer, resize(coarser * gate, finer.shape[2:])], 1)

    def folded(self, fused: bool) -> nn.Module:
        return self if fused == self.fused else Join(fused)


class Stage(nn.Module):
    """One stage of the decoder. Returns its features and their gate."""

    def __init__(self, in_channels: int, coarsest: bool, mixer: nn.Module | None) -> None:
        super().__init__()
        self.project = Projection(in_channels, 2 * WIDTH if coarsest else WIDTH)
        self.join = None if coarsest else Join()
        self.spatial = CDCM(2 * WIDTH, WIDTH, (1, 3, 5), norm=True)
        self.temporal = None if mixer is None else Temporal(mixer)
        self.merge = Projection(2 * WIDTH, WIDTH, relu=False, parts=2, repeated=mixer is None)
        self.csam = CSAM(WIDTH)

    def forward(self, x: Tensor, coarser: Sequence[Tensor], length: int) -> tuple[Tensor, Tensor]:
        x = self.project(x)
        if self.join is not None:
            x = self.join(x, *coarser)
        parts = [self.spatial(x)]
        if self.temporal is not None:
            parts.append(self.temporal(x, length))
        x = self.merge(*parts)
        return x, self.csam(x)


class STDNet(Network):
    takes_clips = True

    def __init__(
        self,
        backbone: str,
        temporal: str | None = "stdm",
        temporal_branches: Sequence[str] = BRANCHES,
        time_padding: str = "replicate",
    ) -> None:
        super().__init__()
        check_choice("temporal", temporal, ("stdm", "attention", None))
        check_choice("time_padding", time_padding, ("replicate", "zeros"))
        branches = tuple(temporal_branches)
        if not branches or sorted(branches) != sorted(set(BRANCHES) & set(branches)):
            raise ValueError(
                f"temporal_branches must list some of {BRANCHES}: {temporal_branches!r}"
            )
        if temporal != "stdm" and (branches != BRANCHES or time_padding != "replicate"):
            raise ValueError("temporal_branches and time_padding need temporal='stdm'")

        def mixer() -> nn.Module | None:
            if temporal == "stdm":
                return stdm(branches, time_padding)
            return TemporalAttention(2 * WIDTH) if temporal else None

        self.backbone: Backbone | EfficientNet = (
            EfficientNet()
            if backbone == "efficientnet"
            else Backbone(norm=True, attention=backbone == "sdnet-a")
        )
        channels = enumerate(self.backbone.channels)
        self.stages = nn.ModuleList([Stage(inputs, i == 3, mixer()) for i, inputs in channels])
        self.head = TopDownHead(WIDTH, 1)

    def logits(self, x: Tensor) -> Tensor:
        length = x.shape[2]
        features = self.backbone(x.transpose(1, 2).flatten(0, 1))
        gated: Sequence[Tensor] = ()
        for index in (3, 2, 1, 0):
            gated = self.stages[index](features[index], gated, length)
        refined, gate = gated
        return to_clips(self.head([refined], [gate], x.shape[3:]), length)


# With channels last, both of these are views.
def to_frames(clips: Tensor) -> Tensor:
    return clips.permute(0, 2, 3, 4, 1).flatten(0, 1).permute(0, 3, 1, 2)


def to_clips(frames: Tensor, length: int) -> Tensor:
    return frames.permute(0, 2, 3, 1).unflatten(0, (-1, length)).permute(0, 4, 1, 2, 3)
