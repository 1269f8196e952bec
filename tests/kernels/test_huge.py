"""One image of more than 2^31 values. It takes 14 GB, so it runs only with PDCONV_HUGE=1.

The image repeats a square. So its corners, and its sums per pixel, are those of a small one.
"""

import copy
import os

import pytest
import torch

import pdconv

from ..support.oracle import randomised, relative_error
from ..support.strategies import NAMES

pytestmark = pytest.mark.skipif("PDCONV_HUGE" not in os.environ, reason="PDCONV_HUGE is not set")

C, SQUARE, MANY = 16, 116, 100
SPARSE = pdconv.Pattern([((-1, -1), (1, 1))])
LAYERS = {
    "depthwise": lambda: pdconv.DiffConv2d(C, C, padding=1, groups=C),
    "radial": lambda: pdconv.RPDC2d(C, C, padding=1, groups=C),
    "strided": lambda: pdconv.APDC2d(C, C, stride=2, padding=1, groups=C),
    "norms": lambda: pdconv.DiffConv2d(C, C, padding=1, groups=C, branches=NAMES[:2], norm=True),
    "winograd": lambda: pdconv.CPDC2d(C, C, padding=1),
    "dense": lambda: pdconv.DiffConv2d(C, C, padding=1, branches=[SPARSE]),
    "dense_pool": lambda: pdconv.Fused(LAYERS["dense"](), pool=True),
    "block": lambda: pdconv.DiffBlock2d(C, C),
    "pool_block": lambda: pdconv.DiffBlock2d(C, C, downsample=True),
}


def repeated(square, count, layout):
    side = count * SQUARE
    image = torch.empty(1, C, side, side, dtype=square.dtype, memory_format=layout)
    square = square.contiguous(memory_format=layout)
    image.unflatten(3, (count, -1)).unflatten(2, (count, -1)).copy_(square[:, :, None, :, None])
    return image


def corners(image, side):
    return torch.cat([image[..., :side, :side], image[..., -side:, -side:]])


def step(layer, x):
    """The output's and the input gradient's corners, and the other gradients per pixel."""
    y = layer(x.requires_grad_())
    stride = x.shape[2] // y.shape[2]
    output, edge = corners(y.detach(), SQUARE // stride), torch.autograd.graph.get_gradient_edge(y)
    del y  # to make room, and for the same reason x serves as its gradient
    grad = x.detach()[..., ::stride, ::stride]
    grad_x, *others = torch.autograd.grad([edge], [x, *layer.parameters()], [grad])
    sums = torch.cat([other.flatten() for other in others]) / x.numel()
    return output, corners(grad_x, SQUARE), sums


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_past_2_to_the_31(name, layout):
    layer, square = randomised(LAYERS[name]()), torch.randn(1, C, SQUARE, SQUARE).bfloat16()
    with pdconv.backend("reference"):
        two, four = (
            step(copy.deepcopy(layer), repeated(square, n, layout).float()) for n in (2, 4)
        )
    # The border's share of a sum halves as the side doubles, and is all but gone at MANY.
    expected = (*four[:2], 2 * four[2] - two[2])
    assert C * (MANY * SQUARE) ** 2 > 2**31
    with pdconv.backend("native"), torch.autocast("cpu", torch.bfloat16):
        actual = step(layer, repeated(square, MANY, layout))  # a failure must not keep the image
    errors = list(map(relative_error, actual, expected))
    assert max(errors) < 0.02, errors
