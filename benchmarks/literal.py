"""The networks as their papers state them, in plain PyTorch, and the swap that builds them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from pdconv.models.networks import attention, backbone, ddnet, decoder, imagenet, stdnet
from pdconv.models.networks.steps import resize
from torch import Tensor, nn

from pdconv.extending import PlainConv2d

from .stock import LAYERS, Stock


class Backbone(Stock):
    """Keeps the input's layout, which ours does not."""

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [self.source.stem(images)]
        for stage in self.source.stages:
            features.append(stage(features[-1]))
        return features[1:]


class CDCM(Stock):
    def forward(self, x: Tensor) -> Tensor:
        cdcm = self.source
        x = cdcm.reduce(x.relu() if cdcm.norm is None else x)
        terms = [layer(x) for layer in cdcm.dilated.values()] + [x] * cdcm.has_identity
        y = sum(terms[1:], terms[0])
        return y if cdcm.norm is None else cdcm.norm(y).relu_()


class CSAM(Stock):
    def forward(self, x: Tensor) -> Tensor:
        return self.source.score(self.source.reduce(x.relu())).sigmoid()


class TopDownHead(Stock):
    def forward(self, features: list[Tensor], gates: list[Tensor], size: Sequence[int]) -> Tensor:
        merges = self.source.merges
        *finer, x = [feature * gates[stage] for stage, feature in enumerate(features)]
        for stage in reversed(range(len(finer))):
            x = merges[stage](torch.cat([finer[stage], resize(x, finer[stage].shape[2:])], 1))
        return resize(x if finer else merges[0](x), size)


class Projection(Stock):
    def forward(self, *parts: Tensor) -> Tensor:
        projection = self.source
        parts = parts * projection.parts if projection.repeated else parts
        y = projection.norm(projection.conv(parts[0] if len(parts) == 1 else torch.cat(parts, 1)))
        return y.relu_() if projection.relu else y


class Pointwise(Stock):
    def forward(self, x: Tensor) -> Tensor:
        return self.source.conv(x)


class SeparableAttention(Stock):
    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        layer = self.source
        patch = layer.patch
        # (batch, channels, row of patches, row in a patch, column of patches, column in a patch)
        qkv = layer.qkv(x).unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
        query, keys, values = qkv.split(layer.sizes, 1)
        shares = (query - query.logsumexp((2, 4), keepdim=True)).exp()
        context = (keys * shares).sum((2, 4), keepdim=True)
        return residual + layer.output((F.relu(values) * context).flatten(4).flatten(2, 3))


def to_frames(clips: Tensor) -> Tensor:
    if clips.stride(1) == 1:
        return stdnet.to_frames(clips)
    return clips.transpose(1, 2).flatten(0, 1).contiguous()


def to_clips(frames: Tensor, length: int) -> Tensor:
    if frames.stride(1) == 1:
        return stdnet.to_clips(frames, length)
    return frames.unflatten(0, (-1, length)).transpose(1, 2).contiguous()


class Temporal(Stock):
    def forward(self, frames: Tensor, length: int) -> Tensor:
        return self.source.project(to_frames(self.source.mixer(to_clips(frames, length))))


class STDNet(Stock):
    def forward(self, clips: Tensor) -> Tensor:
        network = self.source
        length = clips.shape[2]
        features = network.backbone(to_frames(clips))
        gated: Sequence[Tensor] = ()
        for index in (3, 2, 1, 0):
            gated = network.stages[index](features[index], gated, length)
        refined, gate = gated
        return to_clips(network.head([refined], [gate], clips.shape[3:]), length)


class UpsamplingHead(Stock):
    def forward(self, x: Tensor, size: Sequence[int]) -> Tensor:
        head = self.source
        if self.fold:  # Our head merges its weights in plain PyTorch, so stock gets that too.
            return head(x, size)
        x = resize(head.second(head.first(x)), [side // 2 for side in size], align_corners=True)
        return resize(head.third(x), size, align_corners=True)


SWAPS: dict[type[nn.Module], Callable[[Any, bool], Stock]] = LAYERS | {
    backbone.Backbone: Backbone,
    imagenet.Features: Backbone,
    decoder.CDCM: CDCM,
    decoder.CSAM: CSAM,
    decoder.TopDownHead: TopDownHead,
    attention.Pointwise: Pointwise,
    attention.SeparableAttention: SeparableAttention,
    stdnet.Projection: Projection,
    stdnet.Temporal: Temporal,
    stdnet.STDNet: STDNet,
    ddnet.UpsamplingHead: UpsamplingHead,
}


def to_stock(module: nn.Module, fold: bool) -> nn.Module:
    """Swaps our modules for their stock forms, in place. The parameters stay the same objects."""
    for name, child in module.named_children():
        setattr(module, name, to_stock(child, fold))
    if isinstance(module, PlainConv2d):
        return module.folded(fused=False)
    for kind, form in SWAPS.items():
        if isinstance(module, kind):
            return form(module, fold)
    return module
