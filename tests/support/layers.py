"""A small layer for each operator, and a training step to compare them by."""

import torch

import pdconv

from .oracle import randomised
from .strategies import NAMES

IMAGES, CLIPS = (2, 2, 4, 5), (1, 2, 2, 3, 3)
DIFFERENCE_LAYERS = {
    "depthwise": (lambda: pdconv.RPDC2d(2, 2, 3, (2, 1), 1, groups=2), IMAGES),
    "dense": (lambda: pdconv.DiffConv2d(2, 3, padding=1), IMAGES),
    "pooled": (lambda: pdconv.Fused(pdconv.CPDC2d(2, 3, padding=1), pool=True), IMAGES),
    "depthwise_norm": (lambda: pdconv.STDC3d(2, 2, groups=2, norm=True), CLIPS),
    "dense_norm": (lambda: pdconv.STDC3d(2, 2, "ht", NAMES[:2], norm=True), CLIPS),
    "block": (lambda: pdconv.DiffBlock2d(2, 3, NAMES[2:], downsample=True), IMAGES),
    "block_norm": (lambda: pdconv.DiffBlock2d(2, 2, NAMES[:2], norm=True), IMAGES),
}
LAYERS = DIFFERENCE_LAYERS | {
    "deform": (lambda: pdconv.ModulatedDeformConv2d(2, 3, 3, padding=1), IMAGES)
}


def made(name):
    layer = randomised(LAYERS[name][0]()).double()
    for parameter in layer.predictor.parameters() if hasattr(layer, "predictor") else ():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


def enlarged(name, rows=0):
    """An input with enough work for the kernels to want several threads."""
    *leading, _, _ = LAYERS[name][1]
    return torch.randn(*leading, 60 + rows, 90, dtype=torch.float64)


def step(layer, x, run=None):
    """The output, the gradients and the buffers after one forward and backward."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = (layer if run is None else run)(x)
    y.sin().sum().backward()
    return [y.detach(), x.grad, *(p.grad for p in layer.parameters()), *layer.buffers()]
