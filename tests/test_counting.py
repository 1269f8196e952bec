"""The usual counters give our layers and networks the count of their folded forms."""

import io

import ptflops
import pytest
import thop
import torch
import torchinfo
from torch import nn

import pdconv

from .support import changes
from .support.layers import DIFFERENCE_LAYERS, made
from .support.networks import tiny_input, unsettled


def by_thop(model, x):
    return thop.profile(model, (x,), verbose=False)[0]


def by_ptflops(model, x):
    options = {"print_per_layer_stat": False, "as_strings": False, "ost": io.StringIO()}
    size = tuple(x.shape[1:])
    return ptflops.get_model_complexity_info(model, size, **options)[0] * len(x)


counters = pytest.mark.parametrize("count", [by_thop, by_ptflops])


@pytest.mark.parametrize("name", DIFFERENCE_LAYERS)
def test_thop_counts_a_layer_as_folded(name):
    layer, x = made(name), torch.randn(DIFFERENCE_LAYERS[name][1]).double()
    expected = by_thop(pdconv.fold(layer), x)
    assert by_thop(layer, x) == by_thop(pdconv.fold(layer, fused=True), x) == expected > 0
    assert layer.training and not any(m._forward_hooks for m in layer.modules())


@counters
def test_a_subclass_that_is_called_twice_counts_as_two_convolutions(count):
    class Own(pdconv.DiffConv2d):
        pass

    x = torch.randn(2, 4, 9, 9)
    ours, theirs = Own(4, 4, 3, 2, groups=2), nn.Conv2d(4, 4, 3, 2, groups=2)
    assert count(nn.Sequential(ours, ours), x) == count(nn.Sequential(theirs, theirs), x) > 0


@counters
def test_a_deformable_layer_counts_as_its_two_convolutions(count):
    x = torch.randn(2, 4, 9, 9)
    expected = count(nn.Conv2d(4, 6, 3, 2, groups=2), x) + count(nn.Conv2d(4, 54, 3, 2), x)
    assert count(pdconv.ModulatedDeformConv2d(4, 6, 3, 2, groups=2, offset_groups=2), x) == expected


def test_thop_counts_a_deformable_layer_with_given_offsets():
    inputs = (torch.randn(1, 4, 5, 5), torch.randn(1, 18, 3, 3))
    layer = pdconv.DeformConv2d(4, 6, 3, bias=False)
    assert thop.profile(layer, inputs, verbose=False)[0] == 6 * 3 * 3 * 4 * 9


def test_a_block_that_does_not_fold_is_counted_once():
    block, x = pdconv.DiffBlock2d(4, 6), torch.randn(1, 4, 8, 8)
    expected = by_thop(block, x)
    changes.apply(changes.Adapter, block, "pointwise")
    assert by_thop(block, x) == expected


@pytest.mark.parametrize(
    ("name", "options"),
    [("sdnet-a", {"width": 0.5}), ("pidinet-tiny", {}), ("stdnet", {}), ("ddnet", {})],
)
def test_a_network_counts_as_folded(name, options):
    model = unsettled(name, **options)
    x, folded = tiny_input(model, 1, 2, (32, 32)), pdconv.fold(model)
    expected = by_thop(folded, x)
    assert by_thop(model, x) == by_thop(pdconv.fold(model, fused=True), x) == expected > 1e5
    # ptflops also counts each pool and resize that it sees, and sees some of them twice.
    assert by_ptflops(model, x) == pytest.approx(by_ptflops(folded, x), rel=0.03)


def test_torchinfo_is_sent_to_the_folded_model(recwarn):
    model = nn.Sequential(pdconv.CPDC2d(4, 6, bias=False))
    summary = torchinfo.summary(pdconv.fold(model), (1, 4, 5, 5), verbose=0)
    assert summary.total_mult_adds == 6 * 3 * 3 * 4 * 9 and not recwarn
    with pytest.warns(UserWarning, match=r"give it pdconv.fold\(model\)"):
        torchinfo.summary(model, (1, 4, 5, 5), verbose=0)
