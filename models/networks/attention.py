"""Attention over an image's patches, and over a clip's frames."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .steps import Composed, Conv, Step, are_biased_pointwise, is_pointwise, resize


class Pointwise(Composed):
    """A 1x1 convolution."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1, bias=bias)

    def literal(self, x: Tensor) -> Tensor:
        return self.conv(x)

    def is_composable(self) -> bool:
        return is_pointwise(self.conv)

    def compose(self) -> list[Conv]:
        return [Conv.of(self.conv)]

    @staticmethod
    def run(steps: Sequence[Step], x: Tensor) -> Tensor:
        return steps[0](x)


class SeparableAttention(Composed):
    """MobileViTv2's attention (Mehta and Rastegari, 2022) of x, added to `residual`."""

    def __init__(self, width: int, patch: int) -> None:
        super().__init__()
        self.patch = patch
        self.sizes = [1, width, width]
        self.qkv = nn.Conv2d(width, 1 + 2 * width, 1)
        self.output = nn.Conv2d(width, width, 1)
        self.run = partial(_attend, patch)

    def literal(self, x: Tensor, residual: Tensor) -> Tensor:
        query, keys, values = self.qkv(x).split(self.sizes, 1)
        context = _weighted_means(self.patch, query, keys)
        return self.output(_times_context(self.patch, values.relu(), context)) + residual

    def is_composable(self) -> bool:
        return are_biased_pointwise([self.qkv]) and is_pointwise(self.output)

    def compose(self) -> list[Conv]:
        assert self.qkv.bias is not None
        weights = self.qkv.weight.flatten(2).split(self.sizes)
        biases = self.qkv.bias.split(self.sizes)
        parts = [Conv([weights[i]], biases[i], relu=i == 2) for i in range(3)]
        return [*parts, Conv.of(self.output)]


def _attend(patch: int, steps: Sequence[Step], x: Tensor, residual: Tensor) -> Tensor:
    query, keys, relu_values, output = steps
    # The shares sum to one, so the keys' mean is the key of the mean: no pixel needs its own key.
    context = keys(_weighted_means(patch, query(x), x))
    return output(_times_context(patch, relu_values(x), context), residual=residual)


def _weighted_means(patch: int, query: Tensor, x: Tensor) -> Tensor:
    """(N, C, patch, patch): one softmax for each place in a patch, over the pixels that have it."""
    ys = torch.arange(x.shape[2], device=x.device)
    xs = torch.arange(x.shape[3], device=x.device)
    places = torch.arange(patch * patch, device=x.device)
    place = ((ys % patch * patch)[:, None] + xs % patch).flatten()
    shares = torch.where(place == places[:, None], query.flatten(2), -torch.inf).softmax(2)
    means = shares @ x.permute(0, 2, 3, 1).flatten(1, 2)
    return means.unflatten(1, (patch, patch)).permute(0, 3, 1, 2)


def _times_context(patch: int, values: Tensor, context: Tensor) -> Tensor:
    batch, width, rows, columns = values.shape
    values = values.permute(0, 2, 3, 1)
    values = values.reshape(batch, rows // patch, patch, columns // patch, patch, width)
    mixed = values * context.permute(0, 2, 3, 1)[:, None, :, None]
    return mixed.reshape(batch, rows, columns, width).permute(0, 3, 1, 2)


class AttentionLayer(nn.Module):
    def __init__(self, width: int, patch: int) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(1, width)
        self.attention = SeparableAttention(width, patch)
        self.norm2 = nn.GroupNorm(1, width)
        self.mlp = Pointwise(width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.attention(self.norm1(x), x)
        return x + F.silu(self.mlp(self.norm2(x)))


class AttentionModule(nn.Module):
    """Two attention layers at half the width. The output's size is rounded up to whole patches."""

    def __init__(self, channels: int, patch: int) -> None:
        super().__init__()
        width = channels // 2
        self.patch = patch
        self.narrow = Pointwise(channels, width, bias=False)
        self.layers = nn.Sequential(AttentionLayer(width, patch), AttentionLayer(width, patch))
        self.norm = nn.GroupNorm(1, width)
        self.widen = Pointwise(width, channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.narrow(x)
        patch = self.patch
        # A recorded graph serves every size, and resizing to the same size changes nothing.
        recorded = (
            isinstance(x, fx.Proxy) or torch.compiler.is_exporting() or torch.jit.is_tracing()
        )
        if patch > 1 and (recorded or x.shape[2] % patch or x.shape[3] % patch):
            size = [(x.shape[axis] + patch - 1) // patch * patch for axis in (2, 3)]
            x = resize(x, size, align_corners=True)
        return self.widen(self.norm(self.layers(x)))


class TemporalAttention(nn.Module):
    """A pre-norm transformer block whose tokens are the frames at one pixel of a clip.

    It is spelled out as PyTorch's attention kernels limit the batch, which here is every pixel.
    """

    def __init__(self, channels: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 3 * channels))
        self.output = nn.Linear(channels, channels)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 2 * channels),
            nn.SiLU(),
            nn.Linear(2 * channels, channels),
        )

    def forward(self, clip: Tensor) -> Tensor:
        x = clip.permute(0, 2, 3, 4, 1)
        # Each is (batch, rows, columns, heads, frames, channels of a head).
        query, key, value = (
            self.qkv(x).unflatten(4, (3, self.heads, -1)).permute(4, 0, 2, 3, 5, 1, 6)
        )
        shares = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)
        x = x + self.output((shares @ value).permute(0, 4, 1, 2, 3, 5).flatten(4))
        return (x + self.mlp(x)).permute(0, 4, 1, 2, 3)
