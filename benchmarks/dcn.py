"""DCNv3 and DCNv4 on (N, C, H, W) inputs, and the `grid_sample` form that they race."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pdconv
from pdconv import functional

UNTUNED = (3, 60, 37, 45)
_TAPS = 9


class Dcn(nn.Module):
    """A 3x3 layer, or its core alone, which then takes its offsets and mask as inputs."""

    def __init__(self, version: str, channels: int, group: int, core_only: bool = False) -> None:
        super().__init__()
        self.packed = version == "DCNv4"
        self.group = group
        self.layer: Any = None if core_only else getattr(pdconv, version)(channels, group=group)

    def spread_offsets(self, pixels: float) -> None:
        for part in self.modules():
            if isinstance(part, nn.Linear) and not part.weight.any():
                nn.init.normal_(part.weight, std=pixels * part.in_features**-0.5)

    def fields(self, x: Tensor, pixels: float) -> list[Tensor]:
        samples = self.group * _TAPS
        widths = [-(-3 * samples // 8) * 8] if self.packed else [2 * samples, samples]
        shapes = [(len(x), width, *x.shape[2:]) for width in widths if self.layer is None]
        return [pixels * torch.randn(shape, device=x.device) for shape in shapes]

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.on_pixels(*[x.permute(0, 2, 3, 1) for x in inputs]).permute(0, 3, 1, 2)

    def on_pixels(self, x: Tensor, *fields: Any) -> Tensor:
        if self.layer is None:
            core: Any = functional.dcnv4 if self.packed else functional.dcnv3
            return core(x, *fields, group=self.group)
        return (
            self.layer(x.flatten(1, 2), x.shape[1:3]).view_as(x) if self.packed else self.layer(x)
        )


class GridSampled(nn.Module):
    """It takes the parameters of a `Dcn`, and runs none of pdconv's code."""

    def __init__(self, source: Dcn) -> None:
        super().__init__()
        self.source = source

    def forward(self, *inputs: Tensor) -> Tensor:
        x, *fields = [tensor.permute(0, 2, 3, 1) for tensor in inputs]
        layer = self.source.layer
        if layer is None:
            y = self._core(x, *fields)
        elif self.source.packed:
            y = layer.output_proj(self._core(layer.value_proj(x), layer.offset_mask(x)))
        else:
            weight, bias = layer.dw_conv[0].parameters()
            features = F.conv2d(inputs[0], weight, bias, padding=1, groups=len(weight))
            features = layer.dw_conv[1:](features)
            mask = layer.mask(features).unflatten(3, (-1, _TAPS)).softmax(4).flatten(3)
            y = layer.output_proj(self._core(layer.input_proj(x), layer.offset(features), mask))
        return y.permute(0, 3, 1, 2)

    def _core(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, height, width, _ = x.shape
        group = self.source.group
        if mask is None:
            blocks = offset[..., : 3 * group * _TAPS].unflatten(3, (group, -1))
            offset, mask = blocks.split(2 * _TAPS, 4)
        count = partial(torch.arange, device=x.device, dtype=torch.float32)
        pixels = torch.cartesian_prod(count(height), count(width)).flip(1)
        centres = pixels[:, None, None] + torch.cartesian_prod(count(-1, 2), count(-1, 2)) + 0.5
        places = centres + offset.reshape(batch, height * width, group, _TAPS, 2)
        grid = (places * (2 / (pixels[-1] + 1)) - 1).transpose(1, 2).flatten(0, 1)
        planes = x.permute(0, 3, 1, 2).reshape(batch * group, -1, height, width)
        samples = F.grid_sample(planes.float(), grid, align_corners=False)
        shares = mask.reshape(batch, -1, group, _TAPS).transpose(1, 2).flatten(0, 1)
        sums = (samples * shares[:, None]).sum(3).view(batch, -1, height, width)
        return sums.permute(0, 2, 3, 1).to(x.dtype).contiguous()


def layers(gpu: bool) -> Iterator[tuple[str, tuple[int, ...], Callable[[], nn.Module]]]:
    """InternImage-T's first three stages on photos of 224 pixels, and an odd shape."""
    batch = 64 if gpu else 8
    stages = [((batch, 64 << stage, 56 >> stage, 56 >> stage), 4 << stage) for stage in range(3)]
    for version in ("DCNv3", "DCNv4"):
        for shape, group in [*stages, (UNTUNED, 3)]:
            build = partial(Dcn, version, shape[1], group)
            yield version.lower(), shape, build
            yield f"{version.lower()}-core", shape, partial(build, core_only=True)
