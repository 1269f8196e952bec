"""mmcv's layers and checkpoints."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import deform_conv2d

import pdconv
from pdconv.mmcv import DeformConv2dPack, ModulatedDeformConv2dPack

# Kernel size, stride, padding, dilation, groups and offset groups.
ARGUMENTS = (3, 2, 1, 2, 2, 4)
LAYERS = {
    "v1": lambda: DeformConv2dPack(8, 6, *ARGUMENTS),
    "v2": lambda: ModulatedDeformConv2dPack(8, 6, *ARGUMENTS),
    "ours": lambda: pdconv.ModulatedDeformConv2d(8, 6, *ARGUMENTS[:-1], offset_groups=4),
}


def checkpoint(modulated):
    fields = 4 * 9 * (2 + modulated)
    shapes = {"weight": (6, 4, 3, 3), "conv_offset.weight": (fields, 8, 3, 3)}
    shapes |= {"conv_offset.bias": (fields,)} | ({"bias": (6,)} if modulated else {})
    return {f"0.{key}": torch.randn(shape).double() / 4 for key, shape in shapes.items()}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_a_checkpoint_of_mmcvs_loads_whole(name, strict):
    model, state = nn.Sequential(LAYERS[name]()).double(), checkpoint(name != "v1")
    assert model.load_state_dict(state, strict) == ([], [])
    x = torch.randn(2, 8, 9, 8).double()
    fields = F.conv2d(x, state["0.conv_offset.weight"], state["0.conv_offset.bias"], 2, 1, 2)
    mask = None if name == "v1" else fields[:, 72:].sigmoid()
    parameters = (state["0.weight"], state.get("0.bias"))
    expected = deform_conv2d(x, fields[:, :72], *parameters, 2, 1, 2, mask)
    for form in (model, pdconv.fold(model), torch.fx.symbolic_trace(model)):
        torch.testing.assert_close(form(x), expected)


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_gradcheck(provider, name):
    model = nn.Sequential(LAYERS[name]()).double()
    model.load_state_dict(checkpoint(name != "v1"))
    x = torch.randn(1, 8, 5, 4, dtype=torch.float64, device=provider, requires_grad=True)
    assert torch.autograd.gradcheck(model.to(provider), x, fast_mode=True, nondet_tol=1e-12)


def test_a_checkpoint_with_both_spellings_is_refused():
    model = nn.Sequential(LAYERS["ours"]())
    with pytest.raises(RuntimeError, match=r"Unexpected key.*conv_offset"):
        model.load_state_dict(checkpoint(True) | model.state_dict())


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_offsets_start_at_zero(name):
    layer = LAYERS[name]()
    assert not layer.conv_offset.weight.any()
    nn.init.ones_(layer.conv_offset.bias)
    layer.reset_parameters()
    assert not layer.conv_offset.bias.any()
