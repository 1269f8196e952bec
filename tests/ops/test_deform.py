"""Deformable convolution with autograd's tools, the compiler and the exporters."""

import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

from pdconv import ModulatedDeformConv2d, backend
from pdconv.functional import deform_conv2d

from ..support.deform_cases import (
    KINDS,
    LAYOUTS,
    Case,
    arranged,
    assert_near,
    cases,
    each_kind,
    plain,
    torchvisions,
)

SMALL = Case(batch=1, channels=2, out_channels=2, size=(3, 3), kernel=(2, 2), window={})


def positional(case, tensors):
    def function(*values):
        return deform_conv2d(**dict(zip(tensors, values, strict=True)), **case.window)

    return function


def trained(*arguments, **options):
    layer = ModulatedDeformConv2d(*arguments, **options)
    for parameter in layer.predictor.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer.eval()


@given(case=cases())
def test_the_plain_form_matches_torchvision(case):
    tensors, grad = case.tensors()
    assert_near(plain(tensors, grad, case.window), torchvisions(tensors, grad, case.window))


def test_the_plain_form_takes_wild_offsets():
    tensors, grad = SMALL.tensors()
    tensors["offset"][0, :4, 0, 0] = torch.tensor([torch.inf, -torch.inf, 1e30, 65000])
    tame = tensors | {"offset": tensors["offset"].clamp(-99, 99)}
    assert_near(plain(tensors, grad, {}), torchvisions(tame, grad, {}))
    tensors["offset"][0, 0, 1, 1] = torch.nan
    assert plain(tensors, grad, {})["output"][0, 0].isnan().tolist() == [[0, 0], [0, 1]]


@each_kind
def test_first_and_second_derivatives(provider, case):
    tensors, _ = case.tensors()
    inputs = [x.to(provider).requires_grad_() for x in tensors.values()]
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert gradcheck(positional(case, tensors), inputs, **options)
    assert gradgradcheck(positional(case, tensors), inputs, **options)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_opcheck(provider, layout):
    tensors, _ = arranged(KINDS["grouped"], layout, torch.float32)
    inputs = [x.to(provider).requires_grad_() for x in tensors.values()]
    results = torch.library.opcheck(torch.ops.pdconv.deform, (*inputs, [1] * 8))
    assert set(results.values()) == {"SUCCESS"}


def test_function_transforms_and_forward_mode():
    tensors, grad = SMALL.tensors()
    function, inputs = positional(SMALL, tensors), tuple(tensors.values())
    expected = torchvisions(tensors, grad, {})
    grads = torch.func.grad(lambda inputs: (function(*inputs) * grad).sum())(inputs)
    assert_near(dict(zip(tensors, grads, strict=True)), expected)

    tangents = tuple(map(torch.randn_like, inputs))
    slope = sum((expected[name] * t).sum() for name, t in zip(tensors, tangents, strict=True))
    torch.testing.assert_close((torch.func.jvp(function, inputs, tangents)[1] * grad).sum(), slope)
    with forward_ad.dual_level():
        dual = function(*map(forward_ad.make_dual, inputs, tangents))
        torch.testing.assert_close((forward_ad.unpack_dual(dual).tangent * grad).sum(), slope)

    layer, images = trained(2, 2, 3), torch.randn(3, 2, 4, 4)
    torch.testing.assert_close(torch.vmap(layer)(images), layer(images))


def test_autocast_with_offsets_from_a_convolution(provider):
    layer, x = trained(4, 6, 3, padding=1).to(provider), torch.randn(2, 4, 5, 5, device=provider)
    with torch.autocast(provider.type, torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in layer.parameters())
    torch.testing.assert_close(y.float(), layer(x), atol=0.03, rtol=0)


def test_flops_are_counted_as_a_convolutions():
    case = KINDS["grouped"]
    tensors = {name: x.requires_grad_() for name, x in case.tensors()[0].items()}
    with FlopCounterMode(display=False) as theirs:
        torch.conv2d(tensors["input"], tensors["weight"], padding=1, groups=case.groups)
    with FlopCounterMode(display=False) as ours, backend("native"):
        deform_conv2d(**tensors, **case.window).sum().backward()
    assert ours.get_total_flops() == 3 * theirs.get_total_flops() > 0


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_compiles_whole_with_dynamic_sizes(layout):
    torch.compiler.reset()
    layer = trained(4, 6, 3, padding=1, groups=2, offset_groups=2)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with backend("native"), torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(2, 4, 5, 7), (3, 4, 9, 6)]:
            x = layout(torch.randn(shape)).requires_grad_()
            sources = [x, *layer.parameters()]
            grads = [torch.autograd.grad(f(x).square().sum(), sources) for f in (compiled, layer)]
            torch.testing.assert_close(*grads)


def test_exports_with_dynamic_sizes():
    layer, free = trained(4, 6, 3, stride=2, padding=1), torch.export.Dim.DYNAMIC
    sizes = ({0: free, 2: free, 3: free},)
    program = torch.export.export(layer, (torch.randn(2, 4, 9, 11),), dynamic_shapes=sizes)
    x = torch.randn(3, 4, 14, 7)
    torch.testing.assert_close(program.module()(x), layer(x))


class Bare(torch.nn.Module):
    def forward(self, x, offset, weight):
        return deform_conv2d(x, offset, weight, stride=(2, 1), padding=(0, 2), dilation=(1, 2))


def run_in_onnx_runtime(model, example, inputs, path, **options):
    torch.onnx.export(model, example, path, verbose=False, **options)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert [node.domain for node in graph.node if node.op_type == "DeformConv"] == [""]
    feeds = {value.name: x.numpy() for value, x in zip(graph.input, inputs, strict=True)}
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, feeds)[0])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_layer_exports_to_onnxs_own_operator(tmp_path):
    layer = trained(6, 9, (2, 3), padding="same", groups=3, offset_groups=2)
    example, x = torch.randn(2, 6, 5, 7), torch.randn(3, 6, 8, 6)
    sizes = ({0: "batch", 2: "height", 3: "width"},)
    y = run_in_onnx_runtime(layer, (example,), (x,), tmp_path / "a.onnx", dynamic_shapes=sizes)
    torch.testing.assert_close(y, layer(x))


def test_the_function_exports_without_mask_or_bias(tmp_path):
    inputs = (torch.randn(1, 2, 5, 4), torch.randn(1, 18, 2, 4), torch.randn(3, 2, 3, 3))
    y = run_in_onnx_runtime(Bare().eval(), inputs, inputs, tmp_path / "a.onnx")
    torch.testing.assert_close(y, Bare()(*inputs))
