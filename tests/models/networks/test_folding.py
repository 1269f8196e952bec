import pickle
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import pdconv

from ...support import changes
from ...support.dispatch import Operators
from ...support.networks import every_variant, tiny_input, unsettled
from ...support.replicas import replica


@every_variant
@torch.no_grad()
def test_folding_keeps_the_outputs_and_leaves_stock_operators(name, options):
    model = unsettled(name, **options)
    x = tiny_input(model)
    expected = model(x)
    stock, fused = pdconv.fold(model), pdconv.fold(model, fused=True)
    refolded = pdconv.fold(fused)
    with Operators() as operators:
        torch.testing.assert_close(stock(x), expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(refolded(x), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(fused(x), expected, rtol=1e-4, atol=1e-4)
    assert {op for op in operators.seen if "pdconv" in op and "deform" not in op} == set()
    for module in (*stock.modules(), *fused.modules()):
        assert not isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("name", ["sdnet-a", "stdnet", "pidinet-tiny"])
@torch.no_grad()
def test_changed_weights_take_effect_at_once(name):
    model, other = unsettled(name), unsettled(name)
    x = tiny_input(model)
    model(x)
    for parameter, new in zip(
        model.state_dict().values(), other.state_dict().values(), strict=True
    ):
        parameter.data.copy_(new)
    assert torch.equal(model(x), other(x))


@pytest.mark.parametrize("name", ["sdnet-a", "pidinet-tiny", "stdnet", "ddnet"])
@torch.no_grad()
def test_every_form_replicates_and_traces(name):
    model = unsettled(name)
    x = tiny_input(model, 1, 2)
    expected = model(x)
    for form in (model, pdconv.fold(model), pdconv.fold(model, fused=True)):
        for twin in (replica(form), torch.fx.symbolic_trace(form)):
            torch.testing.assert_close(twin(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("change", [changes.pruned, changes.parametrised, changes.hook])
@torch.no_grad()
def test_a_changed_imagenet_backbone_folds(change):
    backbone, x = unsettled("ddnet").backbone, torch.randn(1, 3, 16, 16)
    for kind in (nn.Conv2d, nn.BatchNorm2d):
        change(
            [module for module in backbone.modules() if isinstance(module, kind)][kind is nn.Conv2d]
        )
    torch.testing.assert_close(pdconv.fold(backbone)(x), backbone(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
@torch.no_grad()
def test_folded_networks_can_be_copied_pickled_and_cast(fused):
    model = pdconv.fold(unsettled("stdnet-a"), fused=fused)
    x = tiny_input(model)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    torch.testing.assert_close(deepcopy(model).double()(x.double()).float(), model(x))


@torch.no_grad()
def test_fused_sdnet_runs_only_our_kernels_and_scales_one_weight():
    model = pdconv.fold(unsettled("sdnet", norm=True), fused=True)
    x = tiny_input(model).contiguous(memory_format=torch.channels_last)
    with Operators() as operators:
        model(x)
    stock = {op.split("::")[1].split(".")[0] for op in operators.seen if "pdconv" not in op}
    assert stock - {"view", "empty"} == {"mul"}


@pytest.mark.parametrize("name", ["sdnet-a", "stdnet", "ddnet"])
@torch.no_grad()
def test_fused_networks_read_no_values_back(name):
    """Graph capture forbids that, and fake tensors have no values to read."""
    model = pdconv.fold(unsettled(name), fused=True)
    x = tiny_input(model)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert model(mode.from_tensor(x)).shape[2:] == x.shape[2:]


RUN_WITHOUT_PDCONV = """
import sys, torch
sys.modules["pdconv"] = None
x, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), expected)
"""


@torch.no_grad()
def test_an_exported_program_runs_without_pdconv(tmp_path):
    model = unsettled("stdnet-a")
    x = tiny_input(model)
    torch.export.save(torch.export.export(pdconv.fold(model), (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", RUN_WITHOUT_PDCONV], cwd=tmp_path, check=True)
