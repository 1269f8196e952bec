"""`fold(model, fused=True, int8=True)`, as users meet it."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import pdconv
from pdconv import models
from pdconv.kernels import REGISTRY

from .support.oracle import randomised

needs_int8 = pytest.mark.skipif(not REGISTRY["cpu"].multiplies_int8, reason="no 8-bit products")


@pytest.fixture
def model():
    layers = [
        pdconv.CPDC2d(3, 12, padding=1),
        pdconv.DiffBlock2d(12, 12),
        pdconv.DiffBlock2d(12, 12, norm=True),
        pdconv.DiffBlock2d(12, 20, downsample=True),
        nn.ReLU(),
        pdconv.DiffBlock2d(20, 20),
    ]
    return randomised(nn.Sequential(*layers)).eval()


@pytest.fixture
def fast(model):
    return pdconv.fold(model, fused=True, int8=True)


@pytest.fixture
def x():
    return torch.randn(2, 3, 12, 17)


def stages_in(model, x):
    return [choice.forward for choice in pdconv.explain(model, x) if choice.operator == "stage"]


def assert_unrounded(actual, expected):
    assert (actual - expected).norm() < 1e-5 * expected.norm()


def test_it_needs_the_fused_form(model):
    with pytest.raises(ValueError, match="needs fused=True"):
        pdconv.fold(model, int8=True)


@needs_int8
def test_blocks_join_up_to_a_pool_or_another_layer_even_outside_no_grad(model, fast, x):
    assert stages_in(fast, x) == ["8-bit products"] * 3
    assert 1e-4 < (fast(x) - model(x)).norm() / model(x).norm() < 0.05
    assert fast(x[0]).shape == model(x[0]).shape
    assert fast(x[:0]).shape == model(x[:0]).shape


@needs_int8
def test_a_block_with_a_hook_is_called_and_changes_nothing(fast, x):
    before, seen = fast(x), []
    fast[1].register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    assert torch.equal(fast(x), before)
    assert seen == [(2, 12, 12, 17)]


def test_it_follows_its_weights_and_survives_saving(model, fast, x):
    other = pdconv.fold(randomised(copy.deepcopy(model)), fused=True, int8=True)
    assert not torch.equal(other(x), fast(x))
    other.load_state_dict(pdconv.fold(model, fused=True).state_dict())
    file = io.BytesIO()
    torch.save(other, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), fast(x))


def test_without_the_instructions_it_is_the_fused_form(model, fast, x, monkeypatch):
    monkeypatch.setattr(REGISTRY["cpu"], "multiplies_int8", False)
    monkeypatch.setattr(REGISTRY["cpu"], "multiplies_bf16", False)
    assert torch.equal(fast(x), pdconv.fold(model, fused=True)(x))


def test_exports_other_devices_and_fp64_are_not_rounded(model, fast, x):
    program = torch.export.export(fast, (x,))
    assert "pdconv" not in program.graph_module.code
    assert_unrounded(program.module()(x), model(x))
    plain = pdconv.fold(fast)
    assert type(plain) is nn.Sequential
    assert_unrounded(plain(x), model(x))
    assert_unrounded(fast.double()(x.double()), model(x))
    assert fast.to("meta")(x.double().to("meta")).shape == model(x).shape


def test_gradients_are_those_of_the_unrounded_model(model, fast, x):
    x.requires_grad_()
    assert_unrounded(*[torch.autograd.grad(each(x).sum(), x)[0] for each in (fast, model)])


def test_it_compiles_traces_and_is_counted(model, fast, x):
    torch.compiler.reset()
    assert torch.equal(torch.compile(fast, backend="aot_eager", fullgraph=True)(x), fast(x))
    assert torch.equal(torch.fx.symbolic_trace(fast)(x), fast(x))
    counts = []
    for each in (fast, pdconv.fold(model, fused=True)):
        with FlopCounterMode(display=False) as counter:
            each(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@needs_int8
def test_the_shipped_maps_move_by_under_a_grey_level():
    network = models.create("sdnet", weights="duts").eval()
    fast = pdconv.fold(network, fused=True, int8=True)
    x = torch.randn(1, 3, 96, 96) / 4
    x[:, 0, 30:70, 25:60] += 2
    assert len(stages_in(fast, x)) == 4
    assert 0 < (fast(x).sigmoid() - network(x).sigmoid()).abs().mean() < 1 / 255
