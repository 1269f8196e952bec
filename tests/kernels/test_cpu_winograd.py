"""Winograd's cells of 4x4, which need larger inputs than the fuzz draws."""

import os
from random import Random

import pytest
import torch

import pdconv
from pdconv.ops.dense import Neighbours, dense
from pdconv.stencil import Stencil

from ..support.operators import SQUARE
from ..support.paths import watch_paths
from ..support.strategies import TOLERANCE, laid_out
from .test_fuzz import running_on

LARGE, WIDE = "winograd in large cells", "wide winograd"
CASES = int(os.environ.get("PDCONV_FUZZ_CASES", "240")) // 20
on_cpu = pytest.mark.parametrize("provider", ["cpu"], indirect=True)


def draw(random, path):
    """The tensors and the call of a dense stencil that should take `path`."""
    groups = random.choice([1, 1, 2]) if path == LARGE else 1
    inputs, outputs = (random.randint(*(32, 70) if path == LARGE else (160, 200)) for _ in "io")
    step = random.choice([1, 1, 2])
    offsets = [(step * y, step * x) for y, x in SQUARE if y or x or random.random() < 0.7]
    size = [random.randint(21, 27) if step == 1 else random.randint(22, 24) for _ in "yx"]
    stencil = Stencil([(0, y, x) for y, x in offsets])
    if path == LARGE and random.random() < 0.4:
        size = [random.choice([4, 8]), 5, 31]
        stencil = Stencil([(t, 0, x) for t, x in SQUARE], replicate_time=random.random() < 0.7)
    tensors = [
        torch.randn(3, groups * inputs, *size),
        torch.randn(groups * outputs, inputs, len(stencil.taps)) / inputs**0.5,
        # A ReLU's input must not be left to rounding.
        30 * torch.randn(groups * outputs).sign(),
        torch.randn(3, groups * outputs, *size),
    ]
    neighbours = Neighbours(random.random() < 0.3, random.random() < 0.3)
    adds = random.random() < 0.5

    def call(x, weight, bias, residual):
        return dense(x, weight, bias, stencil, residual if adds else None, neighbours)

    return tensors, call


def step(call, tensors, grad, wanted):
    leaves = [tensors[index].requires_grad_() for index in wanted]
    y = call(*tensors)
    return [y, *torch.autograd.grad(y, leaves, grad)]


@on_cpu
@pytest.mark.parametrize("path", [LARGE, WIDE])
@pytest.mark.parametrize("seed", range(CASES))
def test_random_cells(provider, monkeypatch, seed, path):
    random = Random(seed)
    torch.manual_seed(seed)
    (x, weight, bias, residual), call = draw(random, path)
    dtype = random.choice([*TOLERANCE, torch.float32])
    real = torch.promote_types(dtype, torch.float32)
    x, residual, grad = (
        laid_out(tensor.to(dtype), random.choice(["planar", "channels_last", "cropped"]))
        for tensor in (x, residual, torch.randn_like(residual))
    )
    tensors = [x, weight.to(real), bias.to(real), residual]
    wanted = random.choice([(0, 1, 2), (0, 1), (0,), (1, 2)])
    with pdconv.backend("reference"):
        exact = step(call, [tensor.double() for tensor in tensors], grad.double(), wanted)
    taken = watch_paths(monkeypatch)
    with running_on(random.choice([1, 2, 3, 7]), False):
        found = step(call, tensors, grad, wanted)
    assert taken["dense_forward"] == taken["dense_backward"] == {path}
    limit = 1e-5 if dtype == torch.float32 else TOLERANCE[dtype]
    for ours, truth in zip(found, exact, strict=True):
        assert (ours - truth).abs().max() <= limit * truth.abs().max()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("channels", "path"), [(33, LARGE), (161, WIDE)])
def test_a_value_that_is_not_finite_stays_in_its_window(monkeypatch, channels, path, value):
    taken = watch_paths(monkeypatch)
    layer = pdconv.CPDC2d(channels, channels, padding=1)
    x, grad = torch.randn(2, 1, channels, 28, 28)
    window = torch.zeros_like(x, dtype=torch.bool)
    window[:, :, 7:10, 4:7] = True
    layer(x.requires_grad_()).backward(grad)
    assert taken["dense_forward"] == taken["dense_backward"] == {path}
    x = x.detach()
    x[0, 3, 8, 5] = grad[0, 3, 8, 5] = value
    y = layer(x.requires_grad_())
    y.backward(grad)
    assert torch.equal(~y.isfinite(), window) and torch.equal(~x.grad.isfinite(), window)


@pytest.mark.parametrize(
    ("side", "pool", "paths"), [(12, False, {WIDE}), (12, True, set()), (3, False, set())]
)
def test_very_many_weights_stay_with_pytorch_unless_winograd_takes_them(
    monkeypatch, side, pool, paths
):
    taken = watch_paths(monkeypatch)
    pdconv.Fused(pdconv.CPDC2d(350, 350, padding=1), pool=pool)(torch.randn(1, 350, side, side))
    assert taken["dense_forward"] == paths
