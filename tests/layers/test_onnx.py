"""Every layer exports to a valid ONNX file, with either exporter."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import pdconv

from ..support.layers import DEFORMABLE_LAYERS, LAYERS, made

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:Constant folding"
)


def exported(model, example, inputs, path, **options):
    """The operators in the file, after a check of its result for `inputs`."""
    names = [f"input{index}" for index in range(len(inputs))]
    torch.onnx.export(model, example, path, input_names=names, verbose=False, **options)
    onnx.checker.check_model(path, full_check=True)
    feeds = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    (y,) = onnxruntime.InferenceSession(path).run(None, feeds)
    torch.testing.assert_close(torch.from_numpy(y), model(*inputs))
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("opset", [12, 18, 19])
@pytest.mark.parametrize("name", LAYERS)
def test_the_tracing_exporter_writes_any_form_for_any_size(name, opset, tmp_path):
    model, shape = nn.Sequential(made(name)).float().eval(), LAYERS[name][1]
    axes = {"input0": {0: "batch", len(shape) - 2: "height", len(shape) - 1: "width"}}
    example, x = torch.randn(shape), torch.randn(3, *shape[1:-2], 8, 9)
    options = {"dynamo": False, "opset_version": opset, "dynamic_axes": axes}
    for form in (model, pdconv.fold(model), pdconv.fold(model, fused=True)):
        operators = exported(form, (example,), (x,), tmp_path / "a.onnx", **options)
        assert ("DeformConv" in operators) == (name in DEFORMABLE_LAYERS and opset >= 19)
        assert name != "deform" or opset < 19 or len(operators) < 10


@pytest.mark.parametrize("options", [{"opset_version": 12}, {}], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_the_tracing_exporter_takes_given_offsets_and_no_bias(options, masked, tmp_path):
    layer = pdconv.DeformConv2d(4, 6, (2, 3), 1, "same", (1, 2), 2, bias=False).eval()
    inputs = (torch.randn(2, 4, 5, 4), 2 * torch.randn(2, 24, 5, 4), torch.rand(2, 12, 5, 4))
    inputs = inputs[: 2 + masked]
    operators = exported(layer, inputs, inputs, tmp_path / "a.onnx", dynamo=False, **options)
    assert ("DeformConv" in operators) == (not options)


@pytest.mark.parametrize("opset", [17, 18])
def test_the_default_exporter_spells_deform_conv_out_where_the_opset_lacks_it(opset, tmp_path):
    layer, inputs = made("deform").float().eval(), (torch.randn(2, 2, 4, 5),)
    operators = exported(layer, inputs, inputs, tmp_path / "a.onnx", opset_version=opset)
    assert "DeformConv" not in operators
