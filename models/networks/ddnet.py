"""DDNet: salient objects from densely connected deformable convolutions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pdconv import ModulatedDeformConv2d
from pdconv.extending import PlainConv2d, is_plain_conv

from .imagenet import DenseNet
from .network import Network, check_choice
from .steps import Composed, Step, Upsample, resize

FIRST_LOGIT = -1.5  # Salient objects cover about a fifth of a photo.


class UpsamplingHead(Composed):
    """Two transposed convolutions, a resize to half the input, a third, and a resize to the input.

    The third is a 1x1 to its nine taps, which are then scattered. That 1x1 commutes with the resize
    and merges into the second, so nine channels are made and resized in place of 128.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first = _smooth_upsampler(64, 64)
        self.second = _smooth_upsampler(64, 128)
        self.third = _smooth_upsampler(128, 1, FIRST_LOGIT)

    def literal(self, x: Tensor, size: Sequence[int]) -> Tensor:
        x = resize(self.second(self.first(x)), _halved(size), align_corners=True)
        return resize(self.third(x), size, align_corners=True)

    def is_composable(self) -> bool:
        for layer in (self.first, self.second, self.third):
            if (
                not is_plain_conv(layer, Upsample.settings, nn.ConvTranspose2d)
                or layer.bias is None
            ):
                return False
        return self.third.out_channels == 1

    def compose(self) -> list[Step]:
        first = self.first
        second = self.second
        third = self.third
        assert first.bias is not None and second.bias is not None and third.bias is not None
        taps = third.weight.flatten(1)
        merged = torch.einsum("icyx,ck->ikyx", second.weight, taps)
        scatter = torch.eye(9, dtype=taps.dtype, device=taps.device).view(9, 1, 3, 3)
        return [
            Upsample(first.weight, first.bias),
            Upsample(merged, second.bias @ taps),
            Upsample(scatter, third.bias),
        ]

    @staticmethod
    def run(steps: Sequence[Step], x: Tensor, size: Sequence[int]) -> Tensor:
        first, to_taps, scatter = steps
        x = resize(to_taps(first(x)), _halved(size), align_corners=True)
        return resize(scatter(x), size, align_corners=True)


def _halved(size: Sequence[int]) -> list[int]:
    return [size[0] // 2, size[1] // 2]


@torch.no_grad()
def _smooth_upsampler(inputs: int, outputs: int, bias: float = 0.0) -> nn.ConvTranspose2d:
    """It starts as a random 1x1 and a bilinear enlargement.

    Independent taps would draw a chequerboard. The quickest cure for that, and for logits that
    start at zero, is to throw the offsets off the map, from where no gradient brings them back.
    """
    layer = Upsample.layer(inputs, outputs)
    assert layer.bias is not None
    tent = layer.weight.new_tensor([0.5, 1, 0.5])
    mix = torch.randn_like(layer.weight[..., :1, :1]) * inputs**-0.5
    layer.weight.copy_(mix * tent[:, None] * tent)
    layer.bias.fill_(bias)
    return layer


class DDNet(Network):
    def __init__(self, dense_link: bool = True) -> None:
        super().__init__()
        check_choice("dense_link", dense_link, (False, True))
        self.dense_link = dense_link
        self.backbone = DenseNet()
        self.narrow = PlainConv2d(self.backbone.channels[-1], 256, 3, padding=1)
        widths = [(256, 128), (128, 128), (256 if dense_link else 128, 64)]
        self.deformable = nn.ModuleList(
            [ModulatedDeformConv2d(*pair, 3, padding=1, bias=False) for pair in widths]
        )
        self.head = UpsamplingHead()

    def logits(self, x: Tensor) -> Tensor:
        first, second, third = self.deformable
        a = first(self.narrow(self.backbone(x)[-1]))
        b = second(a)
        return self.head(third(torch.cat([a, b], 1) if self.dense_link else b), x.shape[2:])
