import pytest
import torch
import torch.nn.functional as F

from pdconv.ops.pool import max_pool

from ..support.providers import on_gpu_kernels


@on_gpu_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, 8, 5, 7), (1, 3, 2, 2), (1, 3, 230, 200)])
def test_pool_picks_what_pytorch_picks_among_ties_and_nans(provider, dtype, layout, shape):
    x = torch.randint(3, shape).to(provider, dtype, memory_format=layout)
    x[torch.rand(shape) < 0.1] = torch.nan
    x.requires_grad_()
    ours, theirs = max_pool(x), F.max_pool2d(x, 2)
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(*(torch.autograd.grad(y, x, grad)[0] for y in (ours, theirs)))
