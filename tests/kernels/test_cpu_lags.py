"""The statistics that come from lags survive large means and smooth images in fp32."""

import pytest
import torch

import pdconv
from pdconv.ops.moments import moments
from pdconv.stencil import Stencil

from ..support.operators import SQUARE, on_images
from ..support.paths import watch_paths

CHANNELS, SIDE = 17, 96
KERNELS = {
    "identity": [0, 0, 0, 0, 1, 0, 0, 0, 0],
    "nearly identity": [1e-3, 0, 0, 0, 1, 0, 0, -2e-3, 0],
    "edge": [0, 0, 0, -1, 0, 1, 0, 0, 0],
    "laplacian": [0, 1, 0, 1, -4, 1, 0, 1, 0],
}


def blob():
    line = torch.linspace(-4, 4, SIDE).square().neg().exp()
    return line[:, None] * line * (1 + torch.rand(2, CHANNELS, 1, 1))


IMAGES = {
    "large mean": lambda: 1000 + torch.randn(2, CHANNELS, SIDE, SIDE),
    "ramp": lambda: torch.arange(SIDE) + 0.01 * torch.randn(2, CHANNELS, SIDE, SIDE),
    "smooth blob": blob,
}


def step(x, weight):
    """Each branch's variance, and the gradients of their logarithms."""
    stencil = Stencil(on_images(SQUARE), readers=[(1 << len(KERNELS)) - 1] * 9)
    variances = moments(x.requires_grad_(), weight.requires_grad_(), None, stencil)[0][1]
    grad_x, grad_weight = torch.autograd.grad(variances.log().sum(), (x, weight))
    return [*variances, grad_x, *grad_weight]


@pytest.mark.parametrize("image", IMAGES)
def test_variances_and_gradients_keep_their_digits(monkeypatch, image):
    torch.manual_seed(0)
    x = IMAGES[image]().contiguous(memory_format=torch.channels_last)
    weight = torch.tensor(list(KERNELS.values()))[:, None].repeat(1, CHANNELS, 1)
    with pdconv.backend("reference"):
        exact = step(x.double(), weight.double())
    taken = watch_paths(monkeypatch)
    with pdconv.backend("native"):
        found = step(x, weight)
    assert taken["moments_forward"] == taken["moments_backward"] == {"lags"}
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True)]
    assert max(errors[: len(KERNELS)]) < 5e-4 and max(errors) < 5e-3, errors
