"""Whole layers as users run them: in TF32 or under autocast, at the papers' sizes, and compiled.

The emulated GPU takes the same tests on a few pixels and channels.
"""

from copy import deepcopy

import pytest
import torch
from torch import nn

import pdconv
from pdconv.functional import dense_stencil, make_stencil

from ..support.operators import SQUARE, activation
from ..support.providers import HAS_GPU, on_one_gpu

pytestmark = on_one_gpu


class Dilations(nn.Module):
    """SDNet's decoder: a ReLU, a 1x1, and the sum of four dilated 3x3s."""

    POINT = make_stencil([(0, 0)])
    DILATED = make_stencil([(rate * y, rate * x) for rate in (5, 7, 9, 11) for y, x in SQUARE])

    def __init__(self, channels):
        super().__init__()
        narrow = width(24)
        self.reduce = nn.Parameter(torch.randn(narrow, channels, 1) / channels**0.5)
        self.bias = nn.Parameter(torch.randn(narrow))
        self.dilated = nn.Parameter(torch.randn(narrow, narrow, 36) / 30)

    def forward(self, x):
        x = dense_stencil(x, self.reduce, self.POINT, self.bias, relu_input=True)
        return dense_stencil(x, self.dilated, self.DILATED)


def width(channels):
    return channels if HAS_GPU else channels // 12


# A layer for so many channels, and its input. The first four are prone to Hopper's races.
CASES = {
    "dense": (lambda c: pdconv.CPDC2d(c, c, padding=1), (24, width(64), 160, 160)),
    "clip": (lambda c: pdconv.STDC3d(c, c), (8, width(48), 8, 64, 64)),
    "decoder": (Dilations, (24, width(120), 80, 80)),
    "rectified": (
        lambda c: pdconv.Fused(pdconv.APDC2d(c, width(64), padding=1), relu=True),
        (8, width(48), 151, 203),
    ),
    "stem": (lambda c: pdconv.DiffConv2d(c, width(60), padding=1), (8, 3, 320, 320)),
    "depthwise": (
        lambda c: pdconv.DiffConv2d(c, c, padding=1, groups=c),
        (24, width(60), 160, 160),
    ),
    "block": (lambda c: pdconv.DiffBlock2d(c, c), (24, width(60), 160, 160)),
    "widening": (
        lambda c: pdconv.DiffBlock2d(c, 2 * c, downsample=True),
        (24, width(60), 160, 160),
    ),
    "norms": (lambda c: pdconv.DiffBlock2d(c, c, norm=True), (24, width(240), 40, 40)),
}
# TF32 has the significand of fp16.
EPSILON = {torch.float32: 2**-10, torch.bfloat16: 2**-7}
REPEATS = 20 if HAS_GPU else 1


@pytest.fixture(autouse=True)
def pytorchs_defaults(provider, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


def made(name, device, dtype, layout):
    make, shape = CASES[name]
    if not HAS_GPU:
        shape = (1, shape[1], *[2] * (len(shape) - 3), 6)
    return make(shape[1]).to(device), activation(shape, device, dtype, layout)


def step(layer, x, grad):
    """The output, the input's gradient, and all the parameters' gradients as one vector."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
        y = layer(x)
    grad_x, *others = torch.autograd.grad(y, [x, *layer.parameters()], grad.to(y.dtype))
    return y.detach(), grad_x, torch.cat([other.flatten() for other in others])


def check(layer, run, x, tolerance, repeats=0):
    with pdconv.backend("reference"):
        exact = deepcopy(layer).double()
        y = exact(x.double()).detach()
        # It is small where the output is, so that rounding may flip a ReLU there.
        grad = (y * torch.randn_like(y)).to(x.dtype)
        expected = step(exact, x.double(), grad)
    found = step(run, x, grad)
    for result, value in zip(found, expected, strict=True):
        assert (result - value).norm() < tolerance * value.norm()
    for _ in range(repeats):
        assert all(map(torch.equal, step(run, x, grad), found))


@pytest.mark.parametrize("layout", ["interleaved", *["planar"] * HAS_GPU])
@pytest.mark.parametrize("dtype", EPSILON, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_step_is_right_and_repeats_bit_for_bit(provider, name, dtype, layout):
    layer, x = made(name, provider, dtype, layout)
    check(layer, layer, x, 3 * EPSILON[dtype], REPEATS)


@pytest.mark.parametrize("backend", ["native", "auto"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("widening", torch.bfloat16), *[("norms", torch.float32), ("clip", torch.bfloat16)] * HAS_GPU],
    ids=str,
)
def test_a_compiled_step_is_right(provider, name, dtype, backend):
    layer, x = made(name, provider, dtype, "interleaved")
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    # PyTorch, which "auto" may pick, rounds the hidden layer, and that flips some of its ReLUs.
    tolerance = 3 * EPSILON[dtype] if backend == "native" else 2 * EPSILON[dtype] ** 0.5
    with pdconv.backend(backend):
        check(layer, compiled, x, tolerance)
