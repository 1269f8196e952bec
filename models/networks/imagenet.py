"""Backbones cut from timm's ImageNet classifiers."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pdconv.extending import (
    Countable,
    PlainConv2d,
    absorb_norm,
    is_plain,
    is_plain_norm,
    norm_affine,
)

from ..extras import require
from .backbone import stage_outputs
from .network import check_input
from .steps import Affine


class NormAct(nn.Module):
    """timm's batch norm with an activation inside, as two plain modules.

    Tools that replace or synchronise batch norms would skip timm's, or drop its activation.
    """

    def __init__(self, joined: Any) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(joined.num_features, joined.eps, joined.momentum)
        self.norm.load_state_dict(joined.state_dict())
        self.activation: nn.Module = joined.act

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(x))

    @torch.no_grad()
    def merged_into(self, before: nn.Module | None) -> nn.Module:
        """What is left of it once `before`, if that is a convolution, has taken the norm over."""
        norm: Any = self.norm
        if not is_plain(self, NormAct.forward) or not is_plain_norm(norm):
            return self
        if _holds_its_weights(before):
            absorb_norm(before, norm)
            return self.activation
        scale, shift = [values.to(norm.running_var.dtype) for values in norm_affine(norm)]
        return nn.Sequential(Affine(scale, shift), self.activation)


def _holds_its_weights(layer: nn.Module | None) -> bool:
    """Whether it is a plain convolution, with no pruning or the like."""
    return (
        type(layer) is nn.Conv2d
        and is_plain(layer, nn.Conv2d.forward)
        and isinstance(layer.weight, nn.Parameter)
        and isinstance(layer.bias, nn.Parameter | None)
    )


class Features(nn.Module):
    def __init__(self, stem: nn.Module, stages: list[nn.Module]) -> None:
        super().__init__()
        self.stem = stem
        self.stages = nn.ModuleList(stages)

    def forward(self, images: Tensor) -> list[Tensor]:
        check_input(images, 16)
        return stage_outputs(
            self.stem, self.stages, images.contiguous(memory_format=torch.channels_last)
        )


class TimmBackbone(Features, Countable):
    """The first part of the classifier `architecture`."""

    architecture: str
    channels: tuple[int, ...]

    def __init__(self, pretrained: bool = False) -> None:
        timm = require("timm", "backbones")
        super().__init__(*self.cut(timm.create_model(self.architecture, pretrained=pretrained)))
        for parent in list(self.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.BatchNorm2d):
                    setattr(parent, name, NormAct(child))

    @staticmethod
    def cut(classifier: Any) -> tuple[nn.Module, list[nn.Module]]:
        """The stem and the stages."""
        raise NotImplementedError

    def load_imagenet(self) -> None:
        """Has timm download the weights, unless it has done so before."""
        self.load_state_dict(type(self)(pretrained=True).state_dict())

    def folded(self, fused: bool) -> nn.Module:
        # In both architectures, a norm declared right after a convolution is applied to its output.
        for parent in list(self.modules()):
            for (_, before), (name, norm) in pairwise([("", None), *parent.named_children()]):
                if isinstance(norm, NormAct):
                    setattr(parent, name, norm.merged_into(before))
        return Features(self.stem, list(self.stages))


class EfficientNet(TimmBackbone):
    """EfficientNet-B5 through its fifth stage, with features at strides 2 to 16."""

    architecture = "efficientnet_b5"
    channels = (24, 40, 64, 176)

    @staticmethod
    def cut(classifier: Any) -> tuple[nn.Module, list[nn.Module]]:
        stem = nn.Sequential(classifier.conv_stem, classifier.bn1)
        stages = classifier.blocks
        return stem, [*stages[:3], stages[3:5]]


class DenseNet(TimmBackbone):
    """DenseNet-169 through its second dense block, with features at strides 4 and 8."""

    architecture = "densenet169"
    channels = (256, 512)

    @staticmethod
    def cut(classifier: Any) -> tuple[nn.Module, list[nn.Module]]:
        layers = list(classifier.features)
        for layer in [*layers[3].values(), *layers[5].values()]:
            layer.conv2 = PlainConv2d.of(layer.conv2)
        return nn.Sequential(*layers[:3]), [layers[3], nn.Sequential(*layers[4:6])]
