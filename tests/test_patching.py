"""torchvision's own function and layer, on our kernels."""

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close
from torchvision.ops import DeformConv2d, deform_conv2d

import pdconv

from .support.deform_cases import (
    KINDS,
    arranged,
    assert_near,
    cases,
    channels_last,
    each_kind,
    plain,
    step,
    torchvisions,
)


def inputs():
    return torch.randn(2, 4, 5, 6), torch.randn(2, 18, 5, 6), torch.rand(2, 9, 5, 6)


def is_patched():
    x, offset, _ = inputs()
    y = deform_conv2d(x, offset, torch.ones(3, 4, 3, 3, requires_grad=True), padding=1)
    return "pdconv" in y.grad_fn.name()


def test_the_patch_lasts_until_it_is_undone():
    assert not is_patched()
    patch = pdconv.patch_torchvision()
    try:
        with pdconv.patch_torchvision():
            assert is_patched()
        assert is_patched()
    finally:
        patch.undo()
    with pytest.raises(ValueError, match="offset has 18"), pdconv.patch_torchvision():
        deform_conv2d(*inputs()[:2], torch.ones(3, 4, 9, 9))
    assert not is_patched()


@each_kind
def test_results_and_their_layout_are_torchvisions(provider, case):
    tensors, grad = arranged(case, channels_last)
    expected = torchvisions(tensors, grad, case.window)
    moved = {name: x.to(provider) for name, x in tensors.items()}
    with pdconv.patch_torchvision():
        results = step(deform_conv2d, moved, grad.to(provider), case.window)
    assert results["output"].stride() == expected["output"].stride()
    assert_near({name: x.cpu() for name, x in results.items()}, expected)


@settings(max_examples=5)
@given(case=cases())
def test_any_patched_call_matches_the_plain_form(provider, case):
    tensors, grad = case.tensors()
    moved = {name: x.to(provider) for name, x in tensors.items()}
    with pdconv.patch_torchvision():
        results = step(deform_conv2d, moved, grad.to(provider), case.window)
    assert_near({name: x.cpu() for name, x in results.items()}, plain(tensors, grad, case.window))


def test_gradcheck(provider):
    layer = DeformConv2d(4, 3, 3, padding=1).to(provider).double()
    tensors = [x.to(provider).double().requires_grad_() for x in inputs()]
    with pdconv.patch_torchvision():
        assert torch.autograd.gradcheck(layer, tensors, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_keeps_the_inputs_dtype(dtype):
    case = KINDS["dense"]
    tensors, _ = arranged(case, channels_last, torch.float32)
    tensors |= {"input": tensors["input"].to(dtype), "offset": tensors["offset"].bfloat16()}
    expected = deform_conv2d(**{name: x.float() for name, x in tensors.items()}, **case.window)
    with torch.autocast("cpu"), pdconv.patch_torchvision():
        y = deform_conv2d(**tensors, **case.window)
    assert y.dtype == dtype
    assert_near({"y": y}, {"y": expected}, 1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "tool",
    [
        lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
        lambda layer: torch.export.export(layer, inputs()).module(),
        torch.fx.symbolic_trace,
        torch.jit.script,
    ],
    ids=["compile", "export", "fx", "script"],
)
def test_a_patched_layer_still_suits_pytorchs_tools(tool):
    layer, given = DeformConv2d(4, 6, 3, padding=1), inputs()
    expected = layer(*given)
    with pdconv.patch_torchvision(), torch.profiler.profile() as profile:
        assert_close(tool(layer)(*given), expected)
    assert not any("torchvision::" in event.name for event in profile.events())
