"""Inputs for deformable convolution, and ways to run and compare them."""

from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import strategies as st
from torchvision.ops import deform_conv2d as torchvision_deform_conv2d

from pdconv import backend
from pdconv.functional import deform_conv2d

TOLERANCES = {torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass
class Case:
    batch: int = 2
    channels: int = 4
    out_channels: int = 6
    size: tuple = (5, 6)
    kernel: tuple = (3, 3)
    groups: int = 1
    offset_groups: int = 1
    window: dict = field(default_factory=lambda: {"padding": 1})
    offsets: str = "random"
    absent: tuple = ()

    def tensors(self):
        """The arguments by name, and the output's gradient, in fp64."""
        generator = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, dtype=torch.float64, generator=generator)

        x = normal(self.batch, self.channels, *self.size)
        weight = normal(self.out_channels, self.channels // self.groups, *self.kernel)
        size = torch.conv2d(x[:0, :1], weight[:1, :1], **self.window).shape[2:]
        samples = self.offset_groups * self.kernel[0] * self.kernel[1]
        offset = 2 * normal(self.batch, 2 * samples, *size)
        offset = {
            "random": offset,
            "zero": offset * 0,
            "minus one": offset * 0 - 1,
            "whole": offset.round(),
            "halves": offset.round() / 2,
        }[self.offsets]
        tensors = {
            "input": x,
            "offset": offset,
            "mask": normal(self.batch, samples, *size),
            "weight": weight,
            "bias": normal(self.out_channels),
        }
        present = {name: value for name, value in tensors.items() if name not in self.absent}
        return present, normal(self.batch, self.out_channels, *size)


# One for each path: dense, narrow groups that cross offset groups, depthwise.
KINDS = {
    "dense": Case(channels=8, out_channels=5),
    "grouped": Case(channels=6, out_channels=9, groups=3, offset_groups=2),
    "depthwise": Case(channels=8, out_channels=8, groups=8, offset_groups=2),
}
each_kind = pytest.mark.parametrize("case", KINDS.values(), ids=KINDS)


@st.composite
def cases(draw):
    def pair(least, most):
        return draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    channels = draw(st.sampled_from([1, 2, 3, 6, 8, 12, 20, 36, 70]))
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    groups = draw(st.sampled_from([1, channels, *divisors]))
    kernel, padding, dilation = pair(1, 3), pair(0, 2), pair(1, 2)
    spans = [d * (k - 1) + 1 - 2 * p for k, p, d in zip(kernel, padding, dilation, strict=True)]
    return Case(
        batch=draw(st.integers(1, 3)),
        channels=channels,
        out_channels=groups * draw(st.sampled_from([1, 1, 2, 7])),
        size=tuple(max(span, 1) + more for span, more in zip(spans, pair(0, 7), strict=True)),
        kernel=kernel,
        groups=groups,
        offset_groups=draw(st.sampled_from(divisors)),
        window={"stride": pair(1, 2), "padding": padding, "dilation": dilation},
        offsets=draw(st.sampled_from(["random", "zero", "minus one", "whole", "halves"])),
        absent=tuple(draw(st.sets(st.sampled_from(["mask", "bias"])))),
    )


def step(function, tensors, grad, window, wanted=None):
    """The output and the wanted gradients, by name."""
    wanted = list(tensors) if wanted is None else wanted
    leaves = {name: x.detach().requires_grad_(name in wanted) for name, x in tensors.items()}
    output = function(**leaves, **window)
    grads = torch.autograd.grad(output, [leaves[name] for name in wanted], grad)
    return {"output": output.detach(), **dict(zip(wanted, grads, strict=True))}


def ours(tensors, grad, window, device="cpu", wanted=None):
    moved = {name: x.to(device) for name, x in tensors.items()}
    results = step(deform_conv2d, moved, grad.to(device), window, wanted)
    return {name: x.cpu() for name, x in results.items()}


def torchvisions(tensors, grad, window):
    exact = {name: x.double().contiguous() for name, x in tensors.items()}
    return step(torchvision_deform_conv2d, exact, grad.double().contiguous(), window)


def plain(tensors, grad, window):
    """Our plain PyTorch form in fp64, which is quicker than torchvision on larger cases."""
    with backend("reference"):
        return ours({name: x.double() for name, x in tensors.items()}, grad.double(), window)


def assert_near(results, expected, tolerance=1e-12):
    """Each error is within `tolerance` of the largest expected value, or of 1."""
    for name, result in results.items():
        assert result.shape == expected[name].shape, name
        error = (result.double() - expected[name]).abs().max()
        assert error <= tolerance * max(expected[name].abs().max(), 1), name


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def scattered(x):
    """The same values at an unaligned address, with no stride of 1 and rows that do not join."""
    room = x.new_full([2 * length + 1 for length in x.shape], torch.nan)
    return room[(slice(1, None, 2),) * x.dim()].copy_(x)


def transposed(x):
    return x.mT.contiguous().mT if x.dim() == 4 else x


LAYOUTS = [torch.Tensor.contiguous, channels_last, scattered, transposed]


def arranged(case, layout, dtype=torch.float64):
    tensors, grad = case.tensors()
    return {name: layout(x.to(dtype)) for name, x in tensors.items()}, layout(grad.to(dtype))
