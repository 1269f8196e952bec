"""A small layer for each operator, and a training step to compare them by."""

import torch

import pdconv

from .. import test_autograd
from ..oracle import randomised

LAYERS = test_autograd.LAYERS | {
    "deform": (lambda: pdconv.ModulatedDeformConv2d(2, 3, 3, padding=1), test_autograd.IMAGES)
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
