"""`fold` and `convert` keep a model's function, and leave the original alone."""

import copy
import pickle

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import pdconv

from .support.layers import LAYERS, made
from .support.oracle import forward, randomised, relative_error
from .support.replicas import replica
from .support.strategies import TOLERANCE, block_cases, clip_cases, image_cases

cases = st.tuples(st.booleans(), st.booleans()).flatmap(
    lambda flags: (
        image_cases("cpu", flags[0], 6, flags[1])
        | clip_cases("cpu", flags[0], 6, flags[1])
        | block_cases("cpu", 6, flags[1])
    )
)


@given(cases)
def test_every_layer_folds(case):
    layer, x = case
    for module in layer.eval().modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.weight.data[0] = 0
    state, expected = copy.deepcopy(layer.state_dict()), forward(layer, x)
    plain, fused = pdconv.fold(layer), pdconv.fold(layer, fused=True)
    saved = pickle.dumps(plain)
    assert b"pdconv" not in saved
    for folded in (plain, fused, pdconv.fold(fused), pickle.loads(saved)):
        assert relative_error(folded(x), expected, floor=1e-3) < TOLERANCE[x.dtype]
        assert not any("Norm" in type(module).__name__ for module in folded.modules())
        for parameter in folded.parameters():
            parameter.data.zero_()
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


class UserModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = pdconv.CPDC2d(4, 4, padding=1)
        self.nested = nn.ModuleDict(
            {"again": nn.Sequential(self.shared, nn.BatchNorm2d(4), nn.ReLU())}
        )
        self.fused = pdconv.Fused(
            pdconv.APDC2d(4, 4, padding=1), relu=True, residual=True, pool=True
        )

    def forward(self, x):
        return self.fused(self.nested["again"](x) + self.shared(input=x))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_users_model(fused, training):
    model, x = randomised(UserModel()).train(training), torch.randn(2, 4, 6, 6)
    folded = pdconv.fold(model, fused)
    torch.testing.assert_close(folded(x), model(x))
    assert all(module.training == training for module in folded.modules())
    assert isinstance(folded.nested["again"][1], nn.BatchNorm2d if training else nn.Identity)
    assert isinstance(model.shared, pdconv.CPDC2d)
    assert fused or type(folded.shared) is nn.Conv2d


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda _, inputs, y: 2 * y),
        lambda layer: layer.register_forward_pre_hook(lambda _, inputs: inputs[0].sin()),
        lambda layer: (prune.l1_unstructured(layer, "weight", 0.5), layer.weight_orig.data.mul_(3)),
        parametrizations.weight_norm,
    ],
)
def test_hooks_and_parametrisations_survive(change):
    layer, x = pdconv.CPDC2d(4, 4), torch.randn(2, 4, 6, 6)
    change(layer)
    torch.testing.assert_close(pdconv.fold(layer)(x), layer(x))


def test_a_subclass_with_its_own_forward_is_refused():
    class Rectified(pdconv.CPDC2d):
        def forward(self, input):
            return super().forward(input).relu()

    with pytest.raises(TypeError, match="Rectified overrides forward"):
        pdconv.fold(Rectified(4, 4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_folded_16_bit_kernel_still_sums_to_zero(dtype):
    folded = pdconv.fold(
        pdconv.DiffConv2d(32, 32, branches=["central", "angular", "radial"], dtype=dtype)
    )
    assert folded.weight.dtype == dtype
    assert not folded.weight.double().sum((2, 3)).any()


def test_a_fused_layer_keeps_its_precision_when_cast():
    layer = pdconv.CPDC2d(16, 16, groups=16, bias=False)
    x = (20 + 0.5 * torch.randn(2, 16, 12, 12)).bfloat16()
    y = pdconv.fold(layer, fused=True).bfloat16()(x)
    assert relative_error(y, forward(layer.double(), x.double())) < 0.0025


def test_only_a_plain_kernel_that_is_rounded_late_leaks_the_mean():
    layer = pdconv.CPDC2d(16, 16, groups=16, bias=False)
    x = (20 + 0.5 * torch.randn(2, 16, 12, 12)).bfloat16()
    expected = forward(copy.deepcopy(layer).double(), x.double())
    forms = [pdconv.fold(layer, fused=True), pdconv.fold(layer), pdconv.fold(layer.bfloat16())]
    with torch.autocast("cpu", torch.bfloat16):
        fused, late, early = [relative_error(form(x), expected) for form in forms]
    assert fused < 0.0025 and early < 0.01 and 0.05 < late < 0.1


def test_norms_merge_in_nested_sequences():
    inner = nn.Sequential(pdconv.CPDC2d(2, 2), nn.BatchNorm2d(2), pdconv.APDC2d(2, 2))
    last = pdconv.Fused(pdconv.CPDC2d(2, 2), relu=True, channels_last=True)
    model, x = nn.Sequential(inner, nn.BatchNorm2d(2), last).eval(), torch.randn(1, 2, 9, 9)
    folded = pdconv.fold(model)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(x[0]), model(x)[0])


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3))
    model[1].weight = model[0].weight
    first, second = pdconv.convert(model)
    assert first.weights[0] is second.weights[0] and first.logits is second.logits
    assert first.bias is not second.bias


def plain_network():
    shared = nn.Conv2d(4, 4, 3, padding="same", groups=4, padding_mode="reflect")
    first = nn.Conv2d(3, 4, 3, 2, 2, 2, bias=False).requires_grad_(False)
    return nn.Sequential(first, shared, nn.ReLU(), nn.Conv2d(4, 4, 1), shared).double()


@pytest.mark.parametrize("options", [{}, {"mix": "sum"}, {"branches": ["radial", "conv"]}], ids=str)
def test_converted_layers_start_out_the_same_and_then_learn(options):
    model, x = plain_network(), torch.randn(2, 3, 9, 9).double()
    converted = pdconv.convert(model, **options)
    torch.testing.assert_close(converted(x), model(x))
    assert isinstance(converted[1], pdconv.DiffConv2d) and converted[1] is converted[4]
    assert type(converted[3]) is type(model[1]) is nn.Conv2d
    converted(x).square().sum().backward()
    assert all(weight.grad.any() for weight in converted[1].weights)
    assert not any(parameter.requires_grad for parameter in converted[0].parameters())


@pytest.mark.parametrize("select", ["1", ["[1-4]"], lambda name, conv: conv.groups > 1])
def test_convert_chooses(select):
    converted = pdconv.convert(plain_network(), select)
    assert [isinstance(m, pdconv.DiffConv2d) for m in converted] == [
        False,
        True,
        False,
        False,
        True,
    ]


def test_convert_takes_a_bare_layer_and_refuses_mistakes():
    assert isinstance(pdconv.convert(nn.Conv2d(2, 2, 3)), pdconv.DiffConv2d)
    with pytest.raises(ValueError, match="'3', which names no plain 3x3"):
        pdconv.convert(plain_network(), "3")
    with pytest.raises(ValueError, match="must include 'conv'"):
        pdconv.convert(plain_network(), branches=["central"])


def test_a_weight_stays_shared_with_a_layer_that_is_not_converted():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.ConvTranspose2d(2, 2, 3), nn.Conv2d(2, 2, 3))
    model[1].weight = model[0].weight
    converted, x = pdconv.convert(model), torch.randn(1, 2, 6, 6)
    assert converted[0].weights[0] is converted[1].weight
    assert [converted[0].mix, converted[2].mix] == ["sum", "softmax"]
    torch.testing.assert_close(converted(x), model(x))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_step_moves_a_converted_kernel_as_far_as_the_original(kind):
    conv, x = nn.Conv2d(8, 8, 3), torch.randn(4, 8, 9, 9) + 0.3
    grad, moves = torch.randn(4, 8, 7, 7), []
    for layer in (pdconv.convert(conv), conv):
        before = pdconv.fold(layer).weight
        layer(x).backward(grad)
        kind(layer.parameters(), 1e-3).step()
        moves.append(pdconv.fold(layer).weight - before)
    ours, theirs = moves
    assert 0.8 < ours.norm() / theirs.norm() < 1.1
    assert 0.8 < ours.sum((2, 3)).norm() / theirs.sum((2, 3)).norm() < 1.1
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.98


def test_a_checkpoint_with_the_conv_branch_at_a_small_share_loads():
    """As `convert` once wrote them: with a new layer's logits, and the weight scaled to match."""
    conv, x = nn.Conv2d(2, 3, 3), torch.randn(1, 2, 5, 5)
    state = {"logits": torch.tensor([0.0, 1, 1]), "bias": conv.bias}
    state |= {f"weights.{b}": conv.weight * (b == 0) * (1 + 2 * torch.e) for b in range(3)}
    converted = pdconv.convert(nn.Conv2d(2, 3, 3))
    converted.load_state_dict(state)
    torch.testing.assert_close(converted(x), conv(x))


def test_a_converted_resnet_folds_back_into_its_own_architecture():
    def resnet():
        return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4).eval()

    original, x = resnet(), torch.randn(2, 3, 32, 32)
    converted = randomised(pdconv.convert(original, "layer[12]*"))
    original.load_state_dict(pdconv.fold(converted, merge_norms=False).state_dict())
    assert relative_error(original(x), converted(x)) < 1e-4
    assert pdconv.fold(converted).state_dict().keys() != original.state_dict().keys()


def decorate(module):
    module.f = -1
    module.gain = nn.Parameter(torch.ones(()))
    module.register_buffer("scratch", torch.zeros(2), persistent=False)
    module.register_forward_hook(lambda module, inputs, y: y * module.f)


def assert_decorated(module):
    for twin in (module, copy.deepcopy(module)):
        assert twin.f == -1 and "gain" in twin.state_dict() and "scratch" not in twin.state_dict()
        assert "scratch" in dict(twin.named_buffers())


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("fused", [False, True])
def test_fold_keeps_what_others_put_on_a_layer(name, fused):
    layer, x = made(name).eval(), torch.randn(LAYERS[name][1]).double()
    decorate(layer)
    folded = pdconv.fold(pdconv.fold(layer, fused))
    assert_decorated(folded)
    torch.testing.assert_close(copy.deepcopy(folded)(x), layer(x))


def test_convert_and_merged_norms_keep_what_others_put_on_a_layer():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2)).eval()
    decorate(model[0])
    model[0].activation = nn.ReLU()
    model[2].f = 7
    converted = pdconv.convert(model)
    folded = pdconv.fold(converted)
    for layer in (converted[0], folded[0]):
        assert_decorated(layer)
        assert isinstance(layer.activation, nn.ReLU)
    assert isinstance(folded[2], nn.Identity) and folded[2].f == 7 and not folded[2].state_dict()


def test_a_forward_replaced_on_the_instance_is_never_lost():
    for layer, use, cause in (
        (pdconv.CPDC2d(2, 2), pdconv.fold, "replaced on a CPDC2d"),
        (nn.Conv2d(2, 2, 3), pdconv.convert, "none of the model's plain"),
    ):
        layer.forward = torch.relu
        with pytest.raises((TypeError, ValueError), match=cause):
            use(layer)


@pytest.mark.parametrize("name", LAYERS)
def test_every_form_replicates_and_traces(name):
    model, x = nn.Sequential(made(name)).eval(), torch.randn(LAYERS[name][1]).double()
    for form in (model, pdconv.fold(model), pdconv.fold(model, fused=True)):
        torch.testing.assert_close(replica(form)(x), model(x))
        torch.testing.assert_close(torch.fx.symbolic_trace(form)(x), model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_folded_layers_script():
    model = nn.Sequential(made("block_norm"), made("pooled")).eval()
    x = torch.randn(1, 2, 6, 6).double()
    torch.testing.assert_close(torch.jit.script(pdconv.fold(model))(x), model(x))


def test_fx_refuses_a_layer_whose_hooks_it_would_double():
    model = nn.Sequential(pdconv.CPDC2d(2, 2))
    model[0].register_forward_hook(lambda module, inputs, y: 2 * y)
    with pytest.raises(TypeError, match="hooks of 0 twice"):
        torch.fx.symbolic_trace(model)
