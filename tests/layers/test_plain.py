"""`PlainConv2d` beside the `nn.Conv2d` that it stands for."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import pdconv
from pdconv.extending import PlainConv2d

from ..support.dispatch import Operators


@pytest.mark.parametrize(
    ("settings", "is_ours"),
    [
        ({}, True),
        ({"bias": False}, True),
        ({"stride": 2}, False),
        ({"padding": 0}, False),
        ({"groups": 2}, False),
        ({"padding_mode": "reflect"}, False),
    ],
    ids=str,
)
def test_it_computes_what_conv2d_does(settings, is_ours):
    torch.manual_seed(0)
    conv = nn.Conv2d(40, 32, 3, **{"padding": 1} | settings)
    x = torch.randn(2, 40, 9, 11, requires_grad=True)
    with Operators() as operators:
        found = PlainConv2d.of(conv)(x)
    assert any("pdconv" in name for name in operators.seen) == is_ours
    expected = conv(x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    gradients = [
        torch.autograd.grad(y, [x, *conv.parameters()], expected) for y in (found, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_it_converts_and_folds_as_conv2d_does():
    layer, x = PlainConv2d(4, 4, 3, padding=1), torch.randn(1, 4, 6, 6)
    assert type(pdconv.convert(layer)) is pdconv.DiffConv2d
    prune.l1_unstructured(layer, "weight", 0.5)
    folded = pdconv.fold(layer)
    assert type(folded) is nn.Conv2d
    torch.testing.assert_close(folded(x), layer(x))
