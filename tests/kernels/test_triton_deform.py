"""The fused deformable convolution, which here takes every dtype and width."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from torch.autograd import gradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pdconv
from pdconv.functional import deform_conv2d
from pdconv.kernels import REGISTRY
from pdconv.kernels.cuda import CudaKernels
from pdconv.ops import native

from ..support.deform_cases import (
    LAYOUTS,
    TOLERANCES,
    Case,
    arranged,
    assert_near,
    cases,
    ours,
    plain,
    torchvisions,
)
from ..support.launches import recorded
from ..support.providers import HAS_GPU, on_one_gpu
from . import test_deform as everywhere

pytest.importorskip("triton")

SMALL = Case(channels=8, out_channels=5, size=(3, 5), kernel=(2, 2))


@pytest.fixture
def fused(monkeypatch):
    monkeypatch.setattr(CudaKernels, "fuses", lambda *_: True)


@on_one_gpu
@settings(max_examples=6)
@given(case=cases().filter(lambda case: case.channels < 30))
def test_outputs_and_gradients_match_torchvision(provider, fused, case):
    groups = case.offset_groups if case.offset_groups < 4 else 1
    case = replace(case, batch=1, groups=1, offset_groups=groups, out_channels=7)
    tensors, grad = arranged(case, LAYOUTS[case.channels % 4])
    expected = torchvisions(tensors, grad, case.window)
    assert_near(ours(tensors, grad, case.window, provider), expected)


@on_one_gpu
def test_several_tiles_along_every_axis(provider, fused):
    case = Case(1, 66, 33, (3, 6), (1, 2), offset_groups=2, window={"padding": (0, 1)})
    tensors, grad = arranged(case, LAYOUTS[1])
    assert_near(ours(tensors, grad, case.window, provider), plain(tensors, grad, case.window))


@on_one_gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_tensor_cores_take_wide_layers_by_default(provider, monkeypatch, dtype):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    case = Case(1, 32, 20, (8, 9), (2, 2), offset_groups=2)
    tensors, grad = arranged(case, LAYOUTS[0], dtype)
    kernels = REGISTRY[provider.type]
    with mock.patch.object(kernels, "run", wraps=kernels.run) as run:
        results = ours(tensors, grad, case.window, provider)
    assert {"fused_deform_forward", "fused_deform_backward"} < {c.args[0] for c in run.mock_calls}
    assert_near(results, plain(tensors, grad, case.window), max(TOLERANCES[dtype], 2e-3))


@on_one_gpu
@pytest.mark.parametrize(("outputs", "apart"), [(5, False), (33, True)])
def test_a_small_layers_fields_need_no_kernel_of_their_own(provider, fused, outputs, apart):
    from pdconv.kernels.triton import deform_backward

    case = replace(SMALL, batch=1, out_channels=outputs, offset_groups=2)
    tensors, grad = arranged(case, LAYOUTS[1])
    with mock.patch.object(
        deform_backward, "_plan_fields", wraps=deform_backward._plan_fields
    ) as plan:
        assert_near(ours(tensors, grad, case.window, provider), plain(tensors, grad, case.window))
    assert plan.called == apart


@on_one_gpu
@pytest.mark.parametrize("name", ["offset", "mask", "weight"])
def test_each_gradient_alone(provider, fused, name):
    everywhere.test_each_gradient_alone(provider, None, SMALL, name)


@on_one_gpu
def test_either_mode(provider, fused, either_mode):
    everywhere.test_each_gradient_alone(provider, None, SMALL, "input")


@on_one_gpu
@pytest.mark.filterwarnings("ignore:invalid value")
def test_values_that_are_not_finite(provider, fused):
    everywhere.test_far_samples_are_zero(provider, None, SMALL, torch.float32)
    everywhere.test_a_nan_offset_stays_in_its_own_pixel(provider, None, SMALL, 1)
    everywhere.test_an_infinite_pixel_reaches_only_the_samples_that_touch_it(provider, SMALL)


@on_one_gpu
def test_fp32_offsets_beside_16_bit_input(provider, fused):
    everywhere.test_fp32_offsets_keep_their_precision_beside_16_bit_input(provider, SMALL)


@on_one_gpu
def test_gradcheck_and_opcheck(provider, fused):
    tensors, _ = replace(SMALL, batch=1, size=(2, 2), kernel=(1, 2)).tensors()
    inputs = [x.to(provider).requires_grad_() for x in tensors.values()]

    def function(*values):
        return torch.ops.pdconv.deform(*values, [1] * 8)[0]

    assert gradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)
    results = torch.library.opcheck(torch.ops.pdconv.deform, (*inputs, [1] * 8))
    assert set(results.values()) == {"SUCCESS"}


class Traffic(TorchDispatchMode):
    """Counts each tensor once for every kernel that is given it, ours or PyTorch's."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def add(self, *values):
        tensors = {id(x): x for x in tree_leaves(values) if isinstance(x, torch.Tensor)}
        self.sizes += [x.nbytes for x in tensors.values()]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and "empty" not in operator.name():
            self.add(result, () if "new_" in operator.name() else args)
        return result


def passes(width, layout, side=56, batch=16):
    """Of a 3x3 in bf16, forward and backward: each tensor's bytes, over an activation's."""
    from pdconv.kernels.triton.launches import Launch

    shapes = [(batch, channels, side, side) for channels in (width, 18, 9)]
    inputs = [layout(torch.zeros(shape, dtype=torch.bfloat16)) for shape in shapes]
    inputs.append(torch.zeros(width, width, 3, 3))
    x, offset, mask, weight = (tensor.requires_grad_() for tensor in inputs)
    traffic = Traffic()

    def listed(*arguments):
        traffic.add(offset, mask, arguments[-3:])  # it reads no input for the lists alone

    with (
        recorded(),
        pdconv.backend("native"),
        mock.patch.object(Launch, "__call__", lambda _, *tensors: traffic.add(tensors)),
        mock.patch.object(REGISTRY["cpu"], "sample_differentiate", listed),
        mock.patch.object(native, "count_dispatch_modes", lambda: 0),  # to see inside ours
    ):
        grad = torch.zeros_like(x)
        with traffic:
            y = deform_conv2d(x, offset, weight, padding=1, mask=mask)
            forward = len(traffic.sizes)
            torch.autograd.grad(y, inputs, grad)
    shares = [size / x.nbytes for size in traffic.sizes]
    return shares[:forward], shares[forward:]


@pytest.mark.skipif(HAS_GPU, reason="the emulated GPU has no Triton beside a real one")
@pytest.mark.parametrize(("width", "activations"), [(64, 4), (128, 6), (256, 6)])
def test_a_step_makes_few_passes_over_memory(width, activations):
    forward, backward = passes(width, LAYOUTS[1])
    assert (forward.count(1), backward.count(1)) == (2, activations)
    assert sum(forward) <= 4 and sum(backward) <= 12  # with the fields, weights and lists
    assert [shares.count(1) for shares in passes(width, LAYOUTS[0])] == [4, activations + 4]
