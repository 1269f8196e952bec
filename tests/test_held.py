"""Whatever a user does to a layer's submodules takes effect, or is refused by name."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from timm.layers.norm_act import FrozenBatchNormAct2d
from torch import nn

import pdconv

from .support import changes
from .support.layers import DIFFERENCE_LAYERS, made, step
from .support.oracle import randomised

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


def block():
    return randomised(pdconv.DiffBlock2d(4, 6, downsample=True, norm=True)).double().eval()


def by_definition(block, x):
    x = F.max_pool2d(x, 2)
    return block.shortcut(x) + block.pointwise(block.depthwise(block.input_norm(x)).relu())


def assert_follows(layer, x, expected):
    for model in (layer, pdconv.fold(layer), pdconv.fold(layer, fused=True)):
        torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("name", "change"),
    [(name, change) for name in ("pointwise", "shortcut") for change in changes.OF_CONVS]
    + [("input_norm", change) for change in (*changes.OF_ANY, changes.pruned)]
    + [("depthwise", change) for change in (changes.hook, changes.pre_hook, changes.Adapter)],
)
def test_a_change_to_a_part_of_a_block_takes_effect(name, change):
    layer, x = block(), torch.randn(2, 4, 8, 6).double()
    before = layer(x)
    changes.apply(change, layer, name)
    assert not torch.allclose(layer(x), before)
    assert_follows(layer, x, by_definition(layer, x))


@pytest.mark.parametrize(
    "settings",
    [{"padding_mode": "reflect"}, {"dilation": 2, "padding": 2}, {"groups": 2}, {"bias": True}],
    ids=str,
)
def test_a_block_takes_any_difference_convolution(settings):
    layer, x = block(), torch.randn(2, 4, 8, 6).double()
    layer.depthwise = pdconv.DiffConv2d(4, 4, **{"padding": 1, "groups": 4} | settings).double()
    assert_follows(layer, x, by_definition(layer, x))


def test_strides_set_inside_a_block_take_effect():
    layer, x = block(), torch.randn(2, 4, 8, 6).double()
    layer.depthwise.stride = layer.shortcut.stride = (2, 2)
    assert layer(x).shape == (2, 6, 2, 2)
    assert_follows(layer, x, by_definition(layer, x))


@pytest.mark.parametrize("name", ["pooled", "depthwise_norm", "dense_norm", "block", "block_norm"])
def test_hooks_that_only_watch_fire_once_and_change_nothing(name):
    x = torch.randn(DIFFERENCE_LAYERS[name][1]).double()
    layer, watched = made(name), made(name)
    watched.load_state_dict(layer.state_dict())
    parts = [m for m in watched.modules() if not isinstance(m, nn.ModuleList | nn.ParameterList)]
    seen = []
    for part in parts[1:]:
        part.register_full_backward_hook(lambda module, *_: seen.append(module))
    torch.testing.assert_close(step(watched, x), step(layer, x))
    assert sorted(map(id, seen)) == sorted(map(id, parts[1:]))
    torch.testing.assert_close(watched.eval()(x[0]), layer.eval()(x[0]))


@pytest.mark.parametrize("change", [changes.hook, changes.Adapter])
def test_a_change_to_a_fused_layer_takes_effect(change):
    layer = pdconv.Fused(pdconv.CPDC2d(4, 4, padding=1), relu=True, residual=True, pool=True)
    x = torch.randn(2, 4, 6, 6)
    changes.apply(change, layer, "layer")
    assert_follows(layer, x, F.max_pool2d(layer.layer(x).relu() + x, 2))


def frozen_with_activation():
    return FrozenBatchNormAct2d(4, act_layer=nn.ReLU)


@pytest.mark.parametrize(
    "make",
    [lambda: BatchNormAct2d(4), frozen_with_activation, lambda: nn.GroupNorm(2, 4), nn.Identity],
)
def test_any_module_serves_as_a_branchs_norm_but_does_not_fold(make):
    layer = pdconv.DiffConv2d(4, 4, bias=False, branches=["central", "conv"], mix="sum", norm=True)
    layer.norms[0] = make()
    x = torch.randn(2, 4, 6, 6)
    central = pdconv.functional.cpdc2d(x, layer.weights[0])
    expected = layer.norms[0](central) + layer.norms[1](F.conv2d(x, layer.weights[1]))
    torch.testing.assert_close(layer(x), expected)
    with pytest.raises(TypeError, match=rf"norms\[0\].*{type(layer.norms[0]).__name__}"):
        pdconv.fold(layer)


def test_a_deformable_layers_predictor_can_be_wrapped():
    layer, x = made("deform"), torch.randn(2, 2, 5, 5).double()
    changes.hook(layer.predictor)
    expected = layer(x)
    layer.predictor._forward_hooks.clear()
    changes.apply(changes.Adapter, layer, "predictor")
    torch.testing.assert_close(layer(x), expected)
