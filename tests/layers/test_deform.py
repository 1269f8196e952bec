"""The public layers and their arguments."""

import copy
import inspect
import pickle

import pytest
import torch
import torchvision
from torch import nn

from pdconv import DeformConv2d, ModulatedDeformConv2d, backend, fold
from pdconv.functional import deform_conv2d

from ..support.deform_cases import Case


def test_signatures_begin_as_torchvisions():
    def arguments(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = torchvision.ops
    assert arguments(deform_conv2d) == arguments(theirs.deform_conv2d)
    assert arguments(DeformConv2d.forward) == arguments(theirs.DeformConv2d.forward)
    assert arguments(DeformConv2d)[:8] == arguments(theirs.DeformConv2d)
    assert arguments(ModulatedDeformConv2d)[:-1] == arguments(nn.Conv2d)


@pytest.mark.parametrize("bias", [True, False])
def test_the_same_seed_gives_torchvisions_layer(bias):
    layers = []
    for kind in (DeformConv2d, torchvision.ops.DeformConv2d):
        torch.manual_seed(1)
        layers.append(kind(4, 6, (3, 2), 2, (1, 0), (1, 2), 2, bias))
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))
    inputs = (torch.randn(2, 4, 5, 7), torch.randn(2, 12, 3, 3), torch.rand(2, 6, 3, 3))
    torch.testing.assert_close(*(layer(*inputs) for layer in layers))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("shape", [(2, 4, 7, 8), (4, 7, 8), (0, 4, 7, 8)])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": (2, 0), "stride": (1, 2), "groups": 2},
        {"kernel_size": (2, 4), "padding": "same", "dilation": (3, 1)},
        {"kernel_size": 3, "padding": "valid"},
        {"kernel_size": 3, "padding": (1, 2), "padding_mode": "reflect"},
        {"kernel_size": 2, "padding": "same", "padding_mode": "circular"},
    ],
)
def test_a_new_modulated_layer_is_half_a_convolution(provider, options, shape):
    layer = ModulatedDeformConv2d(4, 6, **options, device=provider, offset_groups=2)
    conv = nn.Conv2d(4, 6, **options, device=provider)
    conv.load_state_dict({"weight": layer.weight / 2, "bias": layer.bias})
    x = torch.randn(shape, device=provider)
    torch.testing.assert_close(layer(x), conv(x))


def test_the_predictor_gives_offsets_and_then_mask_logits():
    layer, x = ModulatedDeformConv2d(4, 6, 3, padding=1, offset_groups=2), torch.randn(2, 4, 5, 5)
    assert list(layer.state_dict()) == ["weight", "bias", "predictor.weight", "predictor.bias"]
    nn.init.normal_(layer.predictor.weight, std=0.2)
    fields = layer.predictor(x)
    expected = torchvision.ops.deform_conv2d(
        x, fields[:, :36], layer.weight, layer.bias, padding=1, mask=fields[:, 36:].sigmoid()
    )
    torch.testing.assert_close(layer(x), expected)
    layer.reset_parameters()
    assert not layer.predictor.weight.any()


def test_copies_casts_and_folding_keep_the_layer():
    model = nn.Sequential(ModulatedDeformConv2d(2, 3, 3), nn.BatchNorm2d(3)).eval()
    nn.init.normal_(model[0].predictor.bias)
    x = torch.randn(1, 2, 5, 5)
    assert not isinstance(model[0], nn.Conv2d)
    for other in (fold(model), fold(model, fused=True), pickle.loads(pickle.dumps(model))):
        assert type(other[0]) is ModulatedDeformConv2d
        torch.testing.assert_close(other(x), model(x))
    for dtype in (torch.float16, torch.float64):
        y = copy.deepcopy(model).to(dtype)(x.to(dtype))
        torch.testing.assert_close(y, model(x).to(dtype), atol=5e-3, rtol=0)


@pytest.mark.parametrize("choice", ["native", "reference"])
@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("input", lambda x: x[0, 0], "input must have 3 or 4 dimensions"),
        ("input", lambda x: x.long(), "input must be floating point"),
        ("input", lambda x: x[:, :3], "does not fit an input of 3 channels"),
        ("input", lambda x: x[:, :0], "only the batch may be empty"),
        ("input", lambda x: x.float(), "weight must be torch.float32"),
        ("input", lambda x: x[..., :1].expand(-1, -1, -1, 2**29), "536870912 at most"),
        ("offset", lambda x: x[:, :17], "needs 18 for each offset group"),
        ("offset", lambda x: x.repeat(1, 3, 1, 1), "must divide the input's 4 channels"),
        ("offset", lambda x: x[:1], r"offset must have shape \(2, 18, 5, 6\)"),
        ("offset", lambda x: x.to("meta"), "offset is on meta"),
        ("mask", lambda x: x[..., 1:], r"mask must have shape \(2, 9, 5, 6\)"),
        ("mask", lambda x: x > 0, "mask must be floating point"),
        ("mask", lambda x: x.to_sparse(), "mask must be a dense tensor"),
        ("bias", lambda x: x[1:], r"bias must have shape \(6,\)"),
        ("stride", lambda _: 0, "stride must be one or two integers, 1 to"),
        ("stride", lambda _: 1.5, "stride must be one or two integers"),
        ("dilation", lambda _: 9, "too small"),
        ("padding", lambda _: (1, -1), "padding must be one or two integers, 0 to"),
        ("padding", lambda _: "full", "padding must be 'same'"),
    ],
)
def test_bad_arguments_are_named(choice, name, spoil, message):
    arguments = Case().tensors()[0] | {"padding": 1}
    arguments[name] = spoil(arguments.get(name))
    with backend(choice), pytest.raises((ValueError, TypeError), match=message):
        deform_conv2d(**arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, "in_channels=4 must be a positive multiple of groups=3"),
        ({"groups": 4}, "out_channels=6"),
        ({"offset_groups": 0}, "offset_groups=0"),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"padding_mode": "mirror"}, "padding_mode must be one of"),
    ],
)
def test_bad_layer_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ModulatedDeformConv2d(4, 6, 3, **options)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("options", [{"padding": 1}, {"padding": "same", "bias": False}], ids=str)
def test_the_layer_traces_and_scripts(options, tmp_path):
    layer = DeformConv2d(2, 3, 3, **options)
    x, offset, mask = torch.randn(2, 2, 5, 5), torch.randn(2, 18, 5, 5), torch.rand(2, 9, 5, 5)
    torch.jit.script(layer).save(tmp_path / "layer.pt")
    for twin in (torch.fx.symbolic_trace(layer), torch.jit.load(tmp_path / "layer.pt")):
        for fields in ((offset.requires_grad_(),), (offset, mask)):
            outputs = [module(x, *fields) for module in (twin, layer)]
            torch.testing.assert_close(*outputs)
            torch.testing.assert_close(*[torch.autograd.grad(y.sum(), offset) for y in outputs])


def test_the_modulated_layer_traces_by_itself():
    layer = ModulatedDeformConv2d(2, 3, 3, padding=1, padding_mode="reflect")
    nn.init.normal_(layer.predictor.weight)
    x = torch.randn(2, 2, 5, 5)
    assert torch.equal(torch.fx.symbolic_trace(layer)(x), layer(x))
