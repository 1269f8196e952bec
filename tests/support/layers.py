"""A small layer for each operator, and a training step to compare them by."""

import torch

import pdconv
from pdconv.ops.checks import check_activation

from .oracle import randomised
from .strategies import NAMES

torch.fx.wrap("check_activation")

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


class OnPlanes(torch.nn.Module):
    """Gives DCNv3 and DCNv4 the order of axes that the other layers have."""

    def __init__(self, kind, **options):
        super().__init__()
        self.dcn = kind(4, group=2, **options)

    def forward(self, input):
        check_activation("input", input, (4,))
        x = input.permute(0, 2, 3, 1)
        if isinstance(self.dcn, pdconv.DCNv3):
            return self.dcn(x).permute(0, 3, 1, 2)
        return self.dcn(x.flatten(1, 2), x.shape[1:3]).reshape_as(x).permute(0, 3, 1, 2)


DEFORMABLE_LAYERS = {
    "deform": (lambda: pdconv.ModulatedDeformConv2d(2, 3, 3, padding=1), IMAGES),
    "dcnv3": (lambda: OnPlanes(pdconv.DCNv3, offset_scale=0.7, remove_center=True), (2, 4, 4, 5)),
    "dcnv4": (lambda: OnPlanes(pdconv.DCNv4, center_feature_scale=True), (2, 4, 4, 5)),
}
LAYERS = DIFFERENCE_LAYERS | DEFORMABLE_LAYERS


def made(name):
    layer = randomised(LAYERS[name][0]()).double()
    for parameter in layer.parameters() if name in DEFORMABLE_LAYERS else ():
        if not parameter.any():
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
