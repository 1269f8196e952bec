"""The statistics that come from lags, which need larger images than the fuzz often draws."""

import os
from random import Random

import pytest
import torch

import pdconv
from pdconv.ops.moments import moments
from pdconv.stencil import Stencil

from ..support.operators import SQUARE, on_images
from ..support.paths import watch_paths
from ..support.strategies import TOLERANCE, laid_out
from .test_fuzz import running_on

CASES = int(os.environ.get("PDCONV_FUZZ_CASES", "240")) // 12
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
    most = 5e-4 if image == "smooth blob" else 5e-6
    assert max(errors[: len(KERNELS)]) < most and max(errors) < 5e-3, errors


@pytest.mark.parametrize("provider", ["cpu"], indirect=True)
@pytest.mark.parametrize("seed", range(CASES))
def test_random_lags(provider, monkeypatch, seed):
    random = Random(seed)
    torch.manual_seed(seed)
    rows, columns = random.choice([(1, 1), (1, 1), (2, 1), (1, 3), (0, 1)])
    # The window may lie to one side of its output.
    top, left = (random.choice([0, 0, -1, 1]) for _ in "yx")
    offsets = sorted({(rows * (y + top), columns * (x + left)) for y, x in SQUARE})
    readers = [0b111 | random.getrandbits(1) << 3 for _ in offsets]
    readers[0] |= 0b1000
    stencil = Stencil(on_images(offsets), readers=readers)
    channels = random.choice([random.randint(9, 40), 261])
    size = [
        *[2] * random.getrandbits(1),
        *[max(22 * n, 2) + random.randint(0, 9) for n in (rows, columns)],
    ]
    dtype = random.choice([*TOLERANCE, torch.float32])
    real = torch.promote_types(dtype, torch.float32)
    x, carry = (
        laid_out(values.to(dtype), random.choice(["planar", "channels_last", "cropped"]))
        for values in 1 + torch.randn(2, random.randint(1, 2), channels, *size)
    )
    tensors = [x, torch.randn(4, channels, len(offsets), dtype=real)]
    tensors.append(torch.randn(2, channels, dtype=real) if random.random() < 0.5 else None)
    wanted = [
        i for i, tensor in enumerate(tensors) if tensor is not None and random.random() < 0.8
    ] or [0]
    grad = torch.randn(2, 4, channels, dtype=real) * x[:, 0].numel() / 20

    def run(convert):
        given = [None if tensor is None else convert(tensor).detach() for tensor in tensors]
        leaves = [given[i].requires_grad_() for i in wanted]
        results = moments(*given, stencil)[: 1 + (0 in wanted)]
        grads = [convert(grad), convert(carry)][: len(results)]
        return [results[0], *torch.autograd.grad(results, leaves, grads)]

    with pdconv.backend("reference"):
        exact = run(torch.Tensor.double)
    taken = watch_paths(monkeypatch)
    with running_on(random.choice([1, 2, 3]), False):
        found = run(lambda tensor: tensor)
    assert taken["moments_forward"] == taken["moments_backward"] == {"lags"}
    for ours, truth in zip(found, exact, strict=True):
        assert (ours - truth).abs().max() <= TOLERANCE[ours.dtype] * truth.abs().max()
