"""The rounding of kernels that PyTorch will apply in 16 bits, and wide layers, which need it."""

import pytest
import torch

import pdconv
from pdconv.ops.rounding import round_keeping_sum

from ..support.oracle import assert_matches, randomised
from ..support.strategies import NAMES, TOLERANCE, laid_out


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 2), (5, 3, 9), (70, 131, 17), (3, 2050, 4)], ids=str)
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_taps_that_sum_to_zero_still_do(provider, dtype, shape, backend):
    weight = torch.randn(shape) * torch.randn(*shape[:2], 1).mul(2).exp()
    weight[..., 0] = -weight[..., 1:].sum(-1)
    weight, grad = weight.to(provider), torch.randn(shape).to(provider, dtype)
    for channels_last in (False, True):
        with pdconv.backend(backend):
            rounded = round_keeping_sum(weight.requires_grad_(), dtype, channels_last)
        assert rounded.dtype == dtype and not rounded.double().sum(-1).any()
        largest = weight.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(dtype).smallest_normal)
        assert ((rounded - weight).abs() <= 1.6 * torch.finfo(dtype).eps * largest).all()
        assert torch.equal(torch.autograd.grad(rounded, weight, grad)[0], grad.float())


def test_opcheck():
    arguments = (torch.randn(3, 4, 9, requires_grad=True), torch.bfloat16, True)
    assert set(torch.library.opcheck(torch.ops.pdconv.round, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_wide_layer(dtype, compiled):
    layer = randomised(pdconv.DiffConv2d(260, 250, padding=1, branches=NAMES)).to(dtype)
    x = laid_out(torch.randn(1, 260, 5, 6, dtype=dtype), "channels_last")
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    assert_matches(layer, x, TOLERANCE[dtype], run=run)
