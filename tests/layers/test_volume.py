"""`CPDC3d` beside `nn.Conv3d`. tests/layers/test_oracle.py holds its kernels to the oracle."""

import pytest
import torch
from torch import nn

import pdconv
from pdconv import functional

from ..support.oracle import assert_matches, forward, relative_error
from ..support.strategies import laid_out

X = torch.randn(2, 4, 7, 8, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SETTINGS = [
    {"padding": 1},
    {"padding": "same", "dilation": (2, 1, 2), "groups": 2},
    {"stride": 2, "padding": (1, 0, 2), "padding_mode": "reflect"},
    {"stride": (3, 1, 2), "groups": 4, "kernel_size": (3, 1, 5)},
]


@pytest.mark.parametrize("pattern", ["st", "t", "tr"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_it_takes_conv3ds_arguments_and_folds_to_one(pattern, settings):
    layer = pdconv.CPDC3d(4, 4, theta=0.6, pattern=pattern, **settings).double()
    y = assert_matches(layer, X, 1e-10)
    plain = nn.Conv3d(4, 4, **{"kernel_size": 3} | settings).double()
    plain.load_state_dict(layer.state_dict())
    assert plain(X).shape == y.shape and layer(X[0]).shape == y.shape[1:]
    assert type(pdconv.fold(layer)) is nn.Conv3d
    for fused in (False, True):
        torch.testing.assert_close(pdconv.fold(layer, fused)(X), y)
    window = {name: value for name, value in settings.items() if name != "kernel_size"}
    torch.testing.assert_close(
        functional.cpdc3d(X, layer.weight, layer.bias, theta=0.6, pattern=pattern, **window), y
    )
    layer.theta = 0
    torch.testing.assert_close(layer(X), plain(X))


@pytest.mark.parametrize("groups", [1, 2])
def test_derivatives_and_compilation(provider, groups):
    layer = pdconv.CPDC3d(2, 2, padding=1, groups=groups, pattern="tr").to(provider).double()
    x = X[:1, :2, :2, :2, :3].to(provider).requires_grad_()

    def function(x, weight):
        return functional.cpdc3d(x, weight, padding=1, groups=groups, pattern="tr")

    assert torch.autograd.gradcheck(function, (x, layer.weight), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (x, layer.weight), fast_mode=True)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), layer(x))


def test_a_pattern_in_3d():
    motion = pdconv.Pattern([((1, 0, 0), (-1, 0, 0)), ((0, 2, 0), None)])
    layer = pdconv.CPDC3d(4, 4, padding=1, groups=4, bias=False, pattern=motion).double()
    padded = nn.functional.pad(X, (0, 0, 2, 2, 1, 1))
    first, second = layer.weight.view(4, 2, 1, 1, 1).unbind(1)
    expected = first * (padded[:, :, 2:, 2:-2] - padded[:, :, :-2, 2:-2])
    torch.testing.assert_close(layer(X), expected + second * padded[:, :, 1:-1, 4:])


def test_channels_last_weights_and_inputs():
    layer = pdconv.CPDC3d(4, 6, padding=1).double().to(memory_format=torch.channels_last_3d)
    y = assert_matches(layer, X.contiguous(memory_format=torch.channels_last_3d), 1e-10)
    assert y.is_contiguous(memory_format=torch.channels_last_3d)
    torch.testing.assert_close(y, forward(layer, X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pdconv.CPDC3d(2, 2, pattern="central"), "pattern must be among"),
        (lambda: pdconv.CPDC3d(2, 2, 5, pattern="t"), "3 in time"),
        (lambda: pdconv.CPDC3d(2, 2, (3, 3)), "one or three integers"),
        (lambda: pdconv.CPDC3d(2, 2, 11), "1 to 9"),
        (lambda: pdconv.CPDC3d(2, 2, pattern=pdconv.Pattern([((0, 1), None)])), "has 2 axes"),
        (lambda: pdconv.DiffConv2d(2, 2, branches=pdconv.Pattern([((0, 0, 1), None)])), "3 axes"),
        (lambda: pdconv.Pattern([((0, 0, 1), (0, 0))]), "must all be"),
        (lambda: functional.make_stencil([(0, 0, 1)]), "two integers"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
@pytest.mark.parametrize("padding", [1, (0, 1, 1), 2])
def test_wide_layers_take_winograds_method_on_the_cpu(layout, padding):
    layer = pdconv.CPDC3d(17, 19, padding=padding, pattern="t").double()
    x = torch.randn(2, 17, 4, 12, 12).double().contiguous(memory_format=layout)
    (_, choice) = pdconv.explain(layer, x)
    assert all("winograd" in p and "frame by frame" in p for p in (choice.forward, choice.backward))
    assert_matches(layer, x, 1e-10)
    layer.zero_grad()
    assert_matches(pdconv.Fused(layer, relu=True), x, 1e-10)


@pytest.mark.parametrize("provider", ["cpu"], indirect=True)
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("shape", [(19, 1, 9, 13), (19, 2, 29, 7), (3, 4, 13, 37)], ids=str)
@pytest.mark.parametrize(("padding", "dilation"), [(1, 1), (2, 1), (2, 2), ((3, 1, 1), 1)], ids=str)
def test_the_grids_of_a_volume_slide_together(provider, layout, shape, padding, dilation):
    layer = pdconv.CPDC3d(shape[0], shape[0], 3, 1, padding, dilation, shape[0], theta=0.6)
    assert_matches(layer, laid_out(torch.randn(2, *shape), layout), 1e-4)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="no bf16 products")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("in_bf16", [True, False])
@pytest.mark.parametrize("small", [True, False])
def test_pytorch_takes_wide_depthwise_inference_unless_small(training, in_bf16, small):
    layer = pdconv.CPDC3d(64, 64, padding=1, groups=64)
    x = torch.randn(1, 64, 2, 3, 4 if small else 300)
    x = x.contiguous(memory_format=torch.channels_last_3d)
    with torch.autocast("cpu", enabled=in_bf16), torch.set_grad_enabled(training):
        assert pdconv.explain(layer, x)[1].native == (training or small)
        y = layer(x)
    assert relative_error(y, forward(layer.double(), x.double())) < 0.02
