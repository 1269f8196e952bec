"""Our layers behave as `nn.Conv2d` does, and bad input gets an error that names its cause."""

import copy
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import pdconv
from pdconv import functional
from pdconv.kernels import REGISTRY

from ..support.oracle import assert_matches, forward, randomised, relative_error
from ..support.strategies import NAMES, laid_out

KINDS = [pdconv.CPDC2d, pdconv.APDC2d, pdconv.RPDC2d, pdconv.DiffConv2d]
kinds = pytest.mark.parametrize("kind", KINDS)
groupings = pytest.mark.parametrize("groups", [1, 2, 4])


@kinds
def test_arguments_are_those_of_conv2d(kind):
    ours = list(inspect.signature(kind).parameters.values())
    for mine, theirs in zip(ours, inspect.signature(nn.Conv2d).parameters.values(), strict=False):
        assert mine.name == theirs.name
        assert mine.default == (3 if mine.name == "kernel_size" else theirs.default)
    assert not issubclass(kind, nn.Conv2d)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_state_and_initial_values_are_those_of_conv2d(kind):
    ours = kind(4, 6, groups=2).state_dict()
    torch.manual_seed(0)
    torch.testing.assert_close(ours, nn.Conv2d(4, 6, 3, groups=2).state_dict())


def test_logits_start_at_zero_for_conv_and_one_for_the_rest():
    assert pdconv.DiffConv2d(1, 1, branches=NAMES).logits.tolist() == [0, 1, 1, 1]
    assert pdconv.DiffConv2d(1, 1, mix="sum").logits is None


@kinds
@groupings
@pytest.mark.parametrize("batch", [(), (0,), (33,), (80,)], ids=str)
def test_any_batch(kind, groups, batch):
    layer, x = kind(4, 4, 3, 1, 1, groups=groups), torch.randn(*batch, 4, 5, 6, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
    if y.numel():
        torch.testing.assert_close(y.view(-1, 4, 5, 6), forward(layer, x.view(-1, 4, 5, 6)))


@pytest.mark.parametrize(
    "layer", [pdconv.DiffConv2d(4, 4, padding=1, norm=True), pdconv.DiffBlock2d(4, 4, norm=True)]
)
def test_an_empty_batch_leaves_the_statistics_alone(layer):
    layer(torch.randn(0, 4, 5, 6)).sum().backward()
    assert all(not parameter.grad.any() for parameter in layer.parameters())
    assert all(b.eq(1).all() for name, b in layer.named_buffers() if name.endswith("running_var"))


@groupings
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("norm", [False, True])
def test_the_layout_is_kept(groups, mode, norm):
    layer = pdconv.DiffConv2d(4, 4, padding=1, groups=groups, padding_mode=mode, norm=norm)
    for layout in (torch.channels_last, torch.contiguous_format):
        y = layer(torch.randn(2, 4, 5, 6).contiguous(memory_format=layout))
        assert y.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("groups", [1, 4])
def test_a_clip_of_channels_last_frames_is_neither_copied_nor_padded(groups):
    frames = laid_out(torch.randn(6, 4, 5, 7), "channels_last").requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = pdconv.STDC3d(4, 4, "ht", groups=groups)(frames.unflatten(0, (2, 3)).transpose(1, 2))
    assert [t.data_ptr() for t in saved if t.numel() >= frames.numel()] == [frames.data_ptr()]
    assert y.transpose(1, 2).flatten(0, 1).data_ptr() == y.data_ptr()


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda norm: pdconv.DiffBlock2d(8, 8, NAMES, norm=norm),
        lambda norm: pdconv.DiffConv2d(8, 8, padding=1, groups=8, norm=norm),
    ],
)
def test_only_the_input_is_saved(make, norm):
    x, saved = torch.randn(2, 8, 32, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        make(norm)(x)
    assert {t.data_ptr() for t in saved if t.numel() > x.numel() / 4} == {x.data_ptr()}


def test_copies_and_casts_of_a_radial_layer():
    layer, x = pdconv.RPDC2d(4, 4, padding=1, groups=4, theta=0.7), torch.randn(2, 4, 6, 7)
    expected = layer(x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), expected)
    assert relative_error(copy.deepcopy(layer).half()(x.half()), expected) < 2e-3
    assert_matches(copy.deepcopy(layer).half().double(), x.double(), 1e-12)
    late = pdconv.RPDC2d(4, 4, padding=1, groups=4, theta=0.7, device="meta")
    assert late(x.to("meta")).shape == x.shape
    late.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert torch.equal(late(x), expected)


def test_clip_layers_take_either_memory_format():
    layer, x = pdconv.STDC3d(4, 4, norm=True), torch.randn(1, 4, 2, 5, 5).double()
    assert_matches(layer.to(torch.float64, memory_format=torch.channels_last_3d), x, 1e-10)


def test_pruning_reaches_weights_that_are_only_held():
    layer, x = pdconv.DiffBlock2d(4, 4).double(), torch.randn(1, 4, 5, 5).double()
    held = [(layer.depthwise.weights, "0"), (layer.pointwise, "weight")]
    for module, name in held:
        prune.l1_unstructured(module, name, 0.5)
    optimiser = torch.optim.SGD(layer.parameters(), 0.01)
    for _ in range(2):
        layer(x).square().sum().backward()
        optimiser.step()
    expected = layer(x)
    torch.testing.assert_close(pdconv.fold(layer)(x), expected)
    for module, name in held:
        prune.remove(module, name)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(forward(layer, x), expected)


def test_fx_traces_layers_as_leaves():
    layers = [pdconv.CPDC2d(4, 4), pdconv.DiffBlock2d(4, 4), pdconv.Fused(pdconv.APDC2d(4, 4))]
    model, x = nn.Sequential(*layers), torch.randn(1, 4, 7, 7)
    traced = torch.fx.symbolic_trace(model)
    assert [node.op for node in traced.graph.nodes].count("call_module") == 3
    assert torch.equal(traced(x), model(x))


def test_changing_a_setting_takes_effect():
    layer = pdconv.CPDC2d(3, 3, dtype=torch.float64)
    layer.theta, layer.stride, layer.dilation, layer.padding = 0.3, (2, 1), (2, 2), (2, 2)
    assert assert_matches(layer, torch.randn(1, 3, 8, 8).double(), 1e-12).shape == (1, 3, 4, 8)
    with pytest.raises(ValueError, match="kernel_size"):
        layer.kernel_size = (5, 5)
    with pytest.raises(ValueError, match="theta"):
        layer.theta = nn.Parameter(torch.ones(()))
    assert (layer.kernel_size, layer.theta) == ((3, 3), 0.3)


@pytest.mark.parametrize("fused", [None, True])
def test_weights_are_never_stale(fused):
    layer, x = pdconv.CPDC2d(3, 3, bias=False).eval(), torch.randn(1, 3, 5, 5)
    layer = pdconv.fold(layer, fused=True) if fused else layer
    with torch.no_grad():
        before = layer(x)
        layer.weight.data.mul_(2)
        torch.testing.assert_close(layer(x), 2 * before)


def test_a_first_call_in_inference_mode_does_not_spoil_training():
    layer, x = pdconv.DiffConv2d(2, 2, theta=0.123).double(), torch.randn(1, 2, 5, 5).double()
    with torch.inference_mode():
        layer(x)
    assert_matches(layer, x, 1e-12)


@pytest.mark.parametrize(("groups", "chosen"), [(16, "native"), (1, "native"), (1, "reference")])
def test_a_large_mean_does_not_leak_through_bf16(groups, chosen):
    layer = pdconv.CPDC2d(16, 16, groups=groups, bias=False)
    x = (20 + 0.5 * torch.randn(2, 16, 12, 12)).bfloat16()
    with pdconv.backend(chosen), torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    limit = 0.0025 if chosen == "native" and groups > 1 else 0.01
    assert relative_error(y, forward(layer.double(), x.double())) < limit


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (pdconv.STDC3d(48, 144, time_padding="zeros"), (2, 17, 10)),
        (pdconv.CPDC2d(24, 48, padding=7, dilation=7), (20, 55)),
        (pdconv.CPDC2d(314, 48, 5, padding=2), (1, 55)),
    ],
)
def test_bf16_shapes_that_onednn_gets_wrong(layer, size):
    x = laid_out(torch.randn(2, layer.in_channels, *size).bfloat16(), "channels_last")
    with pdconv.backend("reference"):
        assert_matches(layer.bfloat16(), x, 5e-2)


def test_functions_agree_with_layers():
    x, clip = torch.randn(2, 4, 7, 8), torch.randn(2, 4, 3, 5, 6)
    for kind in KINDS[:3]:
        layer = kind(4, 6, 3, 2, 2, 2, 2, theta=0.7)
        function = getattr(functional, kind.__name__.lower())
        assert torch.equal(function(x, layer.weight, layer.bias, 2, 2, 2, 2, theta=0.7), layer(x))
    for kind in (pdconv.CSTDC3d, pdconv.ASTDC3d):
        layer, function = kind(4, 6, "ht"), getattr(functional, kind.__name__.lower())
        assert torch.equal(function(clip, layer.weight, layer.bias, "ht"), layer(clip))
    for layer, function, given in (
        (pdconv.DiffConv2d(4, 6, norm=True), functional.diff_conv2d, x),
        (pdconv.STDC3d(4, 6, norm=True), functional.stdc3d, clip),
    ):
        y = function(given, layer.weights, layer.bias, logits=layer.logits, norms=layer.norms)
        assert torch.equal(y, layer(given))
    block = pdconv.DiffBlock2d(4, 6, downsample=True)
    products = (
        block.pointwise.weight,
        block.pointwise.bias + block.shortcut.bias,
        block.shortcut.weight,
    )
    y = functional.diff_block2d(
        x, block.depthwise.weights, *products, logits=block.depthwise.logits, downsample=True
    )
    assert torch.equal(y, block(x))


@pytest.mark.parametrize("chosen", ["native", "reference"])
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("flags", range(16))
def test_dense_stencil_is_a_sum_of_dilated_convolutions(chosen, layout, flags):
    relu_input, relu, add, pool = (bool(flags >> bit & 1) for bit in range(4))
    rates = (3, 11)
    taps = functional.make_stencil(
        [(r * y, r * x) for r in rates for y in (-1, 0, 1) for x in (-1, 0, 1)]
    )
    shapes = [(2, 5, 9, 21), (7, 5, 18), (7,), (2, 7, 9, 21)]
    x, weight, bias, residual = (torch.randn(shape).double() for shape in shapes)
    leaves = [t.requires_grad_() for t in (laid_out(x, layout), weight, bias, residual)][: 3 + add]
    x = leaves[0]
    kernels = weight.view(7, 5, 2, 3, 3).unbind(2)
    source = x.relu() if relu_input else x
    expected = bias.view(-1, 1, 1) + sum(
        F.conv2d(source, k, None, 1, r, r) for k, r in zip(kernels, rates, strict=True)
    )
    expected = (expected.relu() if relu else expected) + (residual if add else 0)
    expected = F.max_pool2d(expected, 2) if pool else expected
    options = {
        "relu_input": relu_input,
        "relu": relu,
        "residual": residual if add else None,
        "pool": pool,
    }
    with pdconv.backend(chosen):
        y = functional.dense_stencil(x, weight, taps, bias, **options)
        with torch.no_grad():
            torch.testing.assert_close(
                functional.dense_stencil(x, weight, taps, bias, **options), expected
            )
    grad = torch.randn_like(y)
    torch.testing.assert_close(
        (y, *torch.autograd.grad(y, leaves, grad)),
        (expected, *torch.autograd.grad(expected, leaves, grad)),
    )


def test_patterns_from_other_papers():
    horizontal = [((r, -1), (r, 1)) for r in (-1, 0, 1)]
    vertical = [((-1, c), (1, c)) for c in (-1, 0, 1)]
    cross = [(pixel, (0, 0)) for pixel in [(-1, 0), (0, -1), (0, 0), (0, 1), (1, 0)]]
    lopsided = [((0, 3), (-2, 1)), ((1, 1), None)]
    for pairs in (["conv", "central", "angular", horizontal, vertical], [cross], [lopsided, cross]):
        branches = [p if isinstance(p, str) else pdconv.Pattern(p) for p in pairs]
        for groups in (1, 4):
            layer = pdconv.DiffConv2d(
                4, 4, padding=1, groups=groups, branches=branches, mix="sum"
            ).double()
            x = torch.randn(2, 4, 6, 7).double()
            torch.testing.assert_close(
                assert_matches(layer, x, 1e-12, pairs), pdconv.fold(layer)(x)
            )


def test_a_pattern_from_a_matrix():
    laplacian = pdconv.Pattern.from_matrix([(0, -1), (0, 0), (0, 1)], [[1, -2, 1]])
    x = torch.tensor([1.0, 4, 9, 16]).view(1, 1, 1, 4)
    y = functional.diff_conv2d(
        x, [torch.full((1, 1, 1), 3.0)], padding=(1, 0), branches=[laplacian]
    )
    assert y.flatten().tolist() == [6, 6]


X = torch.zeros(1, 4, 5, 5)
W = torch.zeros(4, 4, 3, 3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: pdconv.CPDC2d(0, 4), "in_channels"),
        (lambda: pdconv.CPDC2d(4, 3, groups=2), "out_channels"),
        (lambda: pdconv.CPDC2d(4, 4, groups=0), "groups"),
        (lambda: pdconv.CPDC2d(4, 4, 2), "kernel_size"),
        (lambda: pdconv.CPDC2d(4, 4, 100001), "kernel_size"),
        (lambda: pdconv.APDC2d(4, 4, 5), "kernel_size"),
        (lambda: pdconv.RPDC2d(4, 4, 1), "kernel_size"),
        (lambda: pdconv.CPDC2d(4, 4, stride=0), "stride"),
        (lambda: pdconv.CPDC2d(4, 4, dilation=1.5), "dilation"),
        (lambda: pdconv.CPDC2d(4, 4, padding=-1), "padding"),
        (lambda: pdconv.CPDC2d(4, 4, stride=2, padding="same"), "padding"),
        (lambda: pdconv.CPDC2d(4, 4, padding_mode="mirror"), "padding_mode"),
        (lambda: pdconv.CPDC2d(4, 4, theta=float("nan")), "theta"),
        (lambda: pdconv.DiffConv2d(4, 4, branches=()), "branches"),
        (lambda: pdconv.DiffConv2d(4, 4, branches=["sobel"]), "branches"),
        (lambda: pdconv.DiffConv2d(4, 4, mix="mean"), "mix"),
        (lambda: pdconv.STDC3d(4, 4, "hw"), "plane"),
        (lambda: pdconv.DiffBlock2d(4, 6, shortcut=False), "shortcut"),
        (lambda: pdconv.Fused(nn.Conv2d(4, 4, 3)), "layer"),
        (lambda: pdconv.Pattern([(0, 1)]), "pixel"),
        (lambda: pdconv.Pattern([((0, 1 << 40), None)]), "pixel"),
        (lambda: pdconv.CPDC2d(3, 4)(X), "input must have 3 channels"),
        (lambda: pdconv.CPDC2d(4, 4)(X[0, 0]), "input must have 3 or 4 dimensions"),
        (lambda: pdconv.CPDC2d(4, 4)(X.double()), "input is torch.float64"),
        (lambda: pdconv.CPDC2d(4, 4)(X.long()), "input must be floating"),
        (lambda: pdconv.CPDC2d(4, 4)(X.to("meta")), "input is on meta"),
        (lambda: pdconv.CPDC2d(4, 4)(X.numpy()), "input must be a tensor"),
        (lambda: pdconv.CPDC2d(4, 4)(X.to_sparse()), "input must be a dense"),
        (lambda: pdconv.CPDC2d(4, 4, dilation=3)(X), "input of shape .* too small"),
        (lambda: pdconv.CPDC2d(4, 4, padding=2, groups=4)(X[:, :, :0]), "input of shape"),
        (lambda: pdconv.DiffBlock2d(4, 4, downsample=True)(X[..., :1]), "input"),
        (
            lambda: pdconv.DiffConv2d(4, 4, 5, branches=["conv"], norm=True)(X),
            "more than one value",
        ),
        (lambda: pdconv.Fused(pdconv.CPDC2d(4, 4), residual=True)(X), "residual"),
        (lambda: functional.cpdc2d(X, W[0]), "weight"),
        (lambda: functional.cpdc2d(X, W, torch.zeros(3)), "bias"),
        (lambda: functional.cpdc2d(X, W, torch.zeros(4).double()), "bias"),
        (lambda: functional.cpdc2d(X, W, groups=3), "groups"),
        (lambda: functional.diff_conv2d(X, [W]), "weights"),
        (lambda: functional.diff_conv2d(X, [W] * 3, logits=torch.zeros(2)), "logits"),
        (lambda: functional.diff_block2d(X, [W[:, :1]] * 3, W[:3, :, :1, :1]), "pointwise"),
        (lambda: functional.diff_block2d(X, [W] * 3, W[:, :, :1, :1]), "weight"),
        (
            lambda: functional.dense_stencil(X, W.flatten(2), functional.make_stencil([(0, 0)])),
            "weight",
        ),
        (lambda: functional.batch_norm(X, nn.BatchNorm2d(3)), "norm"),
        (lambda: functional.batch_norm(X, nn.BatchNorm2d(3, affine=False)), "norm"),
        (lambda: functional.batch_norm(X, nn.Identity()), "norms must be batch norms"),
        (lambda: pdconv.backend("cudnn").__enter__(), "backend"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (pdconv.CPDC2d(4, 4, 13, groups=4), "169 taps"),
        (pdconv.CPDC2d(4, 4, padding=40, dilation=40, groups=4), "spans 81"),
        (pdconv.CPDC2d(4, 4, stride=65, padding=60, groups=4), "stride is"),
    ],
)
def test_native_says_why_it_cannot_and_auto_falls_back(layer, reason):
    x = torch.randn(1, 4, 14, 14)
    with pdconv.backend("native"), pytest.raises(RuntimeError, match=reason):
        layer(x)
    assert_matches(layer, x, 1e-5)


def test_a_build_without_kernels_says_so_once(monkeypatch):
    monkeypatch.setitem(REGISTRY, "cpu", "no compiler")
    monkeypatch.setattr("pdconv.ops.journal._warned", set())
    with pytest.warns(UserWarning, match="unaccelerated on cpu .* no compiler") as caught:
        assert_matches(pdconv.DiffBlock2d(4, 4), torch.randn(1, 4, 5, 5), 1e-5)
    assert len(caught) == 1


def test_threads_get_their_own_backend_and_the_same_results():
    layer, x = randomised(pdconv.DiffBlock2d(20, 20, NAMES)), torch.randn(2, 20, 40, 40)

    def step(_):
        return torch.autograd.grad(layer(x).square().sum(), list(layer.parameters()))

    expected = step(0)
    with pdconv.backend("reference"), ThreadPoolExecutor(3) as pool:
        for grads in pool.map(step, range(6)):
            assert all(map(torch.equal, grads, expected))


def test_import_loads_nothing_heavy():
    code = (
        "import sys, torch; old = set(sys.modules); import pdconv; print(*set(sys.modules) - old)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True, text=True
    )
    names = loaded.stdout.split()
    assert "pdconv.kernels" in names
    assert not [
        n for n in names if n.startswith(("triton", "torch._dynamo", "pdconv.models", "sympy"))
    ]
