"""DCNv3 and DCNv4: the layers, and their cores under PyTorch's tools."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from pdconv import DCNv3, DCNv4, backend
from pdconv.functional import dcnv3, dcnv4

from ..support.dcn_cases import VERSIONS, Case, cases, literal, literal_v4
from ..support.deform_cases import assert_near
from ..support.layers import made
from .test_onnx import exported

AUTHORS = {
    "plain": {"group": 2},
    "scaled": {
        "group": 4,
        "offset_scale": 1.5,
        "center_feature_scale": True,
        "remove_center": True,
        "dw_kernel_size": 5,
    },
}
each_layer = pytest.mark.parametrize("name", ["dcnv3", "dcnv4"])


def trained(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer.double()


@pytest.mark.parametrize("name", AUTHORS)
def test_dcnv3_loads_the_authors_weights_and_gives_their_output(provider, data, name):
    saved = {key: torch.from_numpy(x) for key, x in np.load(data / "expected/dcnv3.npz").items()}
    prefix = f"{name}/state/"
    layer = DCNv3(32, **AUTHORS[name])
    layer.load_state_dict({k.removeprefix(prefix): x for k, x in saved.items() if prefix in k})
    y = layer.to(provider)(saved[f"{name}/input"].to(provider))
    assert_near({"y": y.cpu()}, {"y": saved[f"{name}/output"]}, 1e-5)


def test_dcnv3_with_a_batch_norm():
    layer = trained(DCNv3(8, group=2, norm_layer="BN", act_layer="SiLU"))
    x, state = torch.randn(2, 4, 5, 8).double(), layer.state_dict()
    q = layer.dw_conv[0](x.movedim(3, 1))
    q = F.batch_norm(q, None, None, state["dw_conv.1.0.weight"], state["dw_conv.1.0.bias"], True)
    q = F.silu(q).movedim(1, 3)
    mask = layer.mask(q).unflatten(3, (2, 9)).softmax(4).flatten(3)
    expected = layer.output_proj(literal(layer.input_proj(x), layer.offset(q), mask, group=2))
    assert_close(layer(x), expected)


def test_dcnv4_with_all_of_its_parts():
    layer = trained(
        DCNv4(6, group=3, dw_kernel_size=3, center_feature_scale=True, output_bias=False)
    )
    assert {key: tuple(x.shape) for key, x in layer.state_dict().items()} == {
        "center_feature_scale_proj_weight": (3, 6),
        "center_feature_scale_proj_bias": (3,),
        "offset_mask_dw.weight": (6, 1, 3, 3),
        "offset_mask_dw.bias": (6,),
        "offset_mask.weight": (88, 6),
        "offset_mask.bias": (88,),
        "value_proj.weight": (6, 6),
        "value_proj.bias": (6,),
        "output_proj.weight": (6, 6),
    }
    x = torch.randn(2, 4, 5, 6).double()
    fields = layer.offset_mask(layer.offset_mask_dw(x.movedim(3, 1)).movedim(1, 3))
    y = literal_v4(layer.value_proj(x), fields, group=3)
    gate = F.linear(y, *layer.parameters(recurse=False)).sigmoid().repeat_interleave(2, 3)
    expected = layer.output_proj((1 - gate) * y + gate * layer.value_proj(x))
    assert_close(layer(x.flatten(1, 2), (4, 5)), expected.flatten(1, 2))


def test_dcnv4_without_projections_on_a_square():
    layer, x = trained(DCNv4(4, without_pointwise=True)), torch.randn(2, 3, 3, 4).double()
    assert list(layer.state_dict()) == ["offset_mask.weight", "offset_mask.bias"]
    assert_close(layer(x.flatten(1, 2)), literal_v4(x, layer.offset_mask(x)).flatten(1, 2))


@pytest.mark.parametrize("kind", [DCNv3, DCNv4])
def test_only_the_projections_and_the_convolution_start_off_zero(kind):
    reset = trained(kind(center_feature_scale=True))
    reset._reset_parameters()
    for layer in (kind(center_feature_scale=True), reset):
        for key, x in layer.state_dict().items():
            if key.endswith("_proj.weight"):
                assert 0.95 < x.abs().max() / (6 / 128) ** 0.5 <= 1
            else:
                assert key.startswith("dw_conv") or not x.any(), key


@given(case=cases())
def test_the_plain_form_matches_the_definition(case):
    tensors, grad = case.tensors()
    with backend("reference"):
        assert_near(case.ours(tensors, grad), case.expected(tensors, grad))


@pytest.mark.parametrize("case", VERSIONS.values(), ids=VERSIONS)
def test_first_and_second_derivatives(provider, case):
    def function(*tensors):
        return case.function(*tensors, **case.settings)

    inputs = [x.to(provider).requires_grad_() for x in case.tensors()[0].values()]
    assert gradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)
    assert gradgradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("form", ["v3", "v4", "depthwise"])
def test_opcheck(provider, form):
    tensors = Case(4 if form == "v4" else 3).tensors(torch.float32)[0].values()
    x, offset, *mask = (x.to(provider).movedim(3, 1).requires_grad_() for x in tensors)
    parameters = (x.new_full((1,), 1.5), None, None)
    if form == "depthwise":
        parameters = (None, *(x.new_ones(s, requires_grad=True) for s in [(16, 1, 3, 3), (16,)]))
    window = [3, 3, 2, form != "depthwise", 0, form == "v4"]
    arguments = (x, offset, *(mask or [None]), *parameters, [1] * 8, [*map(int, window)])
    assert set(torch.library.opcheck(torch.ops.pdconv.aggregate, arguments).values()) == {"SUCCESS"}


@each_layer
@pytest.mark.parametrize("chosen", ["native", "reference"])
def test_compiles_whole_with_dynamic_sizes(name, chosen):
    torch.compiler.reset()
    layer = made(name)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with backend(chosen), torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(2, 4, 5, 7), (3, 4, 9, 6)]:
            x = torch.randn(shape).double().requires_grad_()
            sources = [x, *layer.parameters()]
            assert_close(
                *[torch.autograd.grad(f(x).square().sum(), sources) for f in (compiled, layer)]
            )


@each_layer
def test_the_default_exporter_writes_deform_conv(name, tmp_path):
    sizes = {"dynamic_shapes": ({0: "batch", 2: "height", 3: "width"},)}
    inputs = [(torch.randn(shape),) for shape in [(2, 4, 5, 7), (3, 4, 8, 6)]]
    assert "DeformConv" in exported(
        made(name).float().eval(), *inputs, tmp_path / "a.onnx", **sizes
    )


def test_flops_are_counted_as_a_depthwise_convolutions():
    tensors, grad = Case().tensors()
    with FlopCounterMode(display=False) as counter, backend("native"):
        Case().ours(tensors, grad)
    assert counter.get_total_flops() == 3 * 2 * 9 * grad.numel()


def test_thop_counts_the_core():
    profile, x = pytest.importorskip("thop").profile, torch.randn(2, 9, 8)
    macs, _ = profile(DCNv4(8, group=2, without_pointwise=True), (x,), verbose=False)
    assert macs == x.numel() * (56 + 9)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: DCNv3(6), "6 channels do not divide into 4 groups"),
        (lambda: DCNv3(kernel_size=5), "not stride=1 and pad=1 with kernel_size=5"),
        (lambda: DCNv4(stride=2), "needs stride=1"),
        (lambda: DCNv3(dw_kernel_size=4), "dw_kernel_size must be positive and odd"),
        (lambda: DCNv3(act_layer="Tanh"), "act_layer must be one of"),
        (lambda: DCNv3(norm_layer="GN"), "norm_layer must be"),
        (lambda: DCNv4(kernel_size=1, pad=0, remove_center=True), "leaves no tap"),
        (lambda: DCNv3(8)(torch.ones(1, 8, 5, 5)), "its 8 channels last"),
        (lambda: DCNv4(8)(torch.ones(1, 6, 8)), "6 pixels are no square"),
        (lambda: DCNv4(8)(torch.ones(1, 6, 8), (2, 2)), "do not fill shape"),
        (
            lambda: dcnv4(*torch.ones(2, 1, 3, 3, 4)),
            r"offset_mask must have shape \(1, 3, 3, 112\)",
        ),
        (lambda: dcnv4(*torch.ones(2, 1, 3, 3, 4), 2, remove_center=True), "has no centre"),
        (lambda: dcnv3(*torch.ones(3, 1, 3, 3, 4), offset_scale=torch.nan), "must be finite"),
    ],
)
def test_bad_arguments_are_named(use, message):
    with pytest.raises(ValueError, match=message):
        use()
