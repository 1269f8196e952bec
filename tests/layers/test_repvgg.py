"""RepVGG's and MobileOne's blocks as branches of a `DiffConv2d`."""

import pytest
import torch
from timm.models.byobnet import LayerFn, MobileOneBlock, RepVggBlock
from torch import nn

import pdconv
from pdconv import functional

from ..support.oracle import assert_matches, forward, randomised

BLOCKS = {
    "RepVGG": lambda: RepVggBlock(6, 6, layers=LayerFn()),
    "strided RepVGG": lambda: RepVggBlock(6, 8, stride=2, layers=LayerFn()),
    "grouped RepVGG": lambda: RepVggBlock(6, 6, group_size=3, layers=LayerFn()),
    "MobileOne": lambda: MobileOneBlock(6, 6, group_size=1, num_conv_branches=4, layers=LayerFn()),
    "MobileOne's 1x1": lambda: MobileOneBlock(6, 6, 1, num_conv_branches=4, layers=LayerFn()),
}


def parts_of(block):
    """Each branch's name, convolution and norm."""
    square = block.conv_kxk if isinstance(block.conv_kxk, nn.ModuleList) else [block.conv_kxk]
    point = getattr(block, "conv_1x1", None) or getattr(block, "conv_scale", None)
    parts = [("conv", part.conv, part.bn) for part in square]
    parts += [("1x1", point.conv, point.bn)] if point else []
    return parts + ([("identity", None, block.identity)] if block.identity else [])


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_outputs_gradients_and_statistics_are_timms(name, layout, backend):
    block = BLOCKS[name]().double()
    names, convs, norms = zip(*parts_of(block), strict=True)
    first = convs[0]
    window = (first.kernel_size, first.stride, first.padding, 1, first.groups, False)
    options = {"branches": names, "mix": "sum", "norm": True, "dtype": torch.float64}
    layer = pdconv.DiffConv2d(first.in_channels, first.out_channels, *window, **options)
    randomised(nn.ModuleDict({"norms": nn.ModuleList(norms)}))
    for b, (conv, norm) in enumerate(zip(convs, norms, strict=True)):
        layer.norms[b].load_state_dict(norm.state_dict())
        if conv is not None:
            layer.weights[b].data.copy_(conv.weight)
    x = (3 + torch.randn(3, 6, 7, 8).double()).contiguous(memory_format=layout).requires_grad_()
    with pdconv.backend(backend):
        ours, theirs = layer(x).relu(), block(x)
    torch.testing.assert_close(ours, theirs)
    weights = [conv.weight for conv in convs if conv is not None]
    torch.testing.assert_close(
        torch.autograd.grad(ours.sin().sum(), [x, *layer.parameters()]),
        torch.autograd.grad(theirs.sin().sum(), [x, *weights, *nn.ModuleList(norms).parameters()]),
    )
    torch.testing.assert_close(layer.norms.state_dict(), nn.ModuleList(norms).state_dict())
    folded = pdconv.fold(layer.eval())
    assert type(folded) is nn.Conv2d
    torch.testing.assert_close(folded(x).relu(), block.eval()(x))


@pytest.mark.parametrize("groups", [1, 2])
def test_derivatives_functions_and_compilation(groups):
    names = ("identity", "conv", "1x1")
    layer = pdconv.DiffConv2d(2, 2, padding=1, groups=groups, branches=names, norm=True)
    layer, x = randomised(layer).double(), torch.randn(2, 2, 3, 4).double().requires_grad_()
    assert list(layer.weights.state_dict()) == ["1", "2"]

    def function(x, *weights):
        options = {"branches": names, "logits": layer.logits, "norms": layer.norms}
        return functional.diff_conv2d(x, [None, *weights], layer.bias, 1, 1, 1, groups, **options)

    inputs = (x, *layer.weights.parameters())
    torch.testing.assert_close(function(*inputs), forward(layer, x))
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert_matches(layer, x, 1e-9, run=torch.compile(layer, backend="eager", fullgraph=True))


@pytest.mark.parametrize("groups", [1, 2], ids=["RepVGG", "MobileOne"])
def test_gradcheck_on_every_provider(provider, groups):
    names = ("conv",) * groups + ("1x1", "identity")
    layer = pdconv.DiffConv2d(2, 2, padding=1, groups=groups, branches=names, norm=True)
    x = torch.randn(1, 2, 2, 3, dtype=torch.float64, device=provider, requires_grad=True)
    assert torch.autograd.gradcheck(randomised(layer).to(x), x, fast_mode=True)


def test_blocks_and_clips_take_them_too():
    names = ("conv", "conv", "1x1", "identity")
    block = randomised(pdconv.DiffBlock2d(5, 7, names, norm=True)).double()
    assert_matches(block, torch.randn(2, 5, 6, 7).double(), 1e-9)
    clip = randomised(pdconv.STDC3d(3, 3, "ht", names, norm=True)).double()
    assert_matches(clip, torch.randn(2, 3, 3, 4, 5).double(), 1e-9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pdconv.DiffConv2d(2, 3, branches=("conv", "identity")), "2 channels into 3"),
        (lambda: pdconv.DiffConv2d(2, 2, stride=2, branches=("conv", "identity")), "stride of 1"),
        (lambda: pdconv.DiffConv2d(2, 2, branches="identity"), "one with weights"),
        (lambda: pdconv.convert(nn.Conv2d(2, 2, 3), branches=("conv", "identity")), "at zero"),
        (
            lambda: functional.diff_conv2d(torch.ones(1, 1, 3, 3), [None], branches="conv"),
            "None for each identity",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
