"""What a step asks of the host and of memory, counted and not timed."""

import pdconv.models as models
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pdconv

from .support.launches import recorded
from .support.providers import HAS_GPU
from .support.strategies import NAMES

# These wait for a GPU, or copy to it from the host.
BLOCKING = ("_local_scalar_dense", "lift_fresh", "nonzero", "is_nonzero", "equal")


class Tally(TorchDispatchMode):
    """The operations of a step, views and allocations aside, and the bytes that they touch."""

    def __init__(self):
        super().__init__()
        self.operations, self.blocking, self.bytes = [], [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        self.blocking += [name] * (name in BLOCKING)
        if not operator.is_view and "empty" not in name and name != "_unsafe_view":
            self.operations.append(name)
            tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
            self.bytes += sum(x.nbytes for x in tensors)
        return result


def tally(model, x):
    """Of the second step, as the first makes constants."""
    for _ in range(2):
        model.zero_grad()
        x = x.detach().requires_grad_(x.shape[1] > 3)
        with Tally() as counted:
            with torch.autocast("cpu", enabled=x.dtype == torch.bfloat16):
                y = model(x)
            y.backward(torch.empty_like(y))
    return counted


MODELS = {
    "block with norms": (lambda: pdconv.DiffBlock2d(8, 8, NAMES, norm=True), 8, 16),
    "SDNet": (lambda: models.create("sdnet"), 3, 250),
    "SDNet with norms": (lambda: models.create("sdnet", norm=True), 3, 400),
}


@pytest.mark.parametrize("name", MODELS)
def test_operations_on_the_cpu(name):
    make, channels, most = MODELS[name]
    assert len(tally(make().train(), torch.randn(2, channels, 32, 32)).operations) <= most


@pytest.mark.skipif(HAS_GPU, reason="the emulated GPU has no Triton beside a real one")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_operations_on_a_gpu(name, dtype):
    make, channels, most = MODELS[name]
    with recorded():
        counted = tally(make().train(), torch.randn(2, channels, 32, 32, dtype=dtype))
    assert len(counted.operations) <= most and not counted.blocking


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", ["sdnet-a", "pidinet-tiny", "stdnet", "deformable"])
def test_a_warm_step_never_waits_or_copies_from_the_host(name, backend):
    if name == "deformable":
        model = nn.Sequential(pdconv.ModulatedDeformConv2d(3, 4, 3))
    else:
        model = models.create(name).train()
    x = torch.randn(2, 3, *[2] * (name == "stdnet"), 32, 32)
    with pdconv.backend(backend):
        assert not tally(model, x.bfloat16()).blocking


class Stock(nn.Module):
    """What a good user would write: one folded kernel, or with norms one for each branch."""

    def __init__(self, width, is_block, norm):
        super().__init__()
        count = 3 if norm else 1
        self.kernels = nn.Parameter(torch.randn(count, width, 1, 3, 3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(norm * (count + 1)))
        self.pointwise = nn.Conv2d(width, width, 1) if is_block else None

    def forward(self, x):
        normed = self.norms[-1](x) if self.norms else x
        terms = [F.conv2d(normed, kernel, padding=1, groups=x.shape[1]) for kernel in self.kernels]
        # The shares can scale the norms' weights, and so cost no pass.
        terms = [norm(z) for norm, z in zip(self.norms, terms, strict=False)] or terms
        y = sum(terms[1:], terms[0])
        return y if self.pointwise is None else x + self.pointwise(y.relu_())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("is_block", "norm"), [(False, False), (True, False), (True, True)])
def test_the_pytorch_route_moves_what_stock_does(is_block, norm, layout):
    x = torch.randn(8, 16, 48, 48).to(torch.bfloat16, memory_format=layout)
    ours = pdconv.DiffBlock2d(16, 16, norm=norm)
    ours = ours if is_block else ours.depthwise
    with pdconv.backend("reference"):
        assert tally(ours, x).bytes <= 1.1 * tally(Stock(16, is_block, norm), x).bytes
