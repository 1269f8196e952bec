from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pdconv
from pdconv import models

from ...support.networks import DISTINCT, every_variant, tiny_input, unsettled


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sdnet", 745_197),
        ("sdnet-a", 851_502),
        ("stdnet", 1_268_181),
        ("stdnet-a", 1_353_966),
        ("ddnet", 3_334_802),
        ("pidinet", 710_149),
        ("pidinet-small", 183_763),
        ("pidinet-tiny", 84_477),
        ("pidinet-tiny-l", 73_369),
    ],
)
def test_parameter_counts_are_the_authors(name, expected):
    assert count(models.create(name)) == expected


def test_folded_stdnet_eff_is_near_the_papers_size():
    assert count(pdconv.fold(models.create("stdnet-eff").eval())) == pytest.approx(5.49e6, rel=0.05)


@pytest.mark.parametrize("autocast", [False, True])
@every_variant
def test_trains(name, options, autocast):
    model = models.create(name, **options)
    x = tiny_input(model, frames=2)
    target = torch.zeros_like(x[:, :1])
    target[..., :8, :] = 1
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            logits = model(x)
        loss = F.binary_cross_entropy_with_logits(logits.float(), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    for key, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), key


@pytest.mark.parametrize("name", ["sdnet", "stdnet-a", "pidinet-tiny", "ddnet"])
def test_gradients_match_the_plain_pytorch_path(name):
    model = unsettled(name).double().train()
    x = tiny_input(model, frames=2).double()

    def gradients():
        return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))

    found = gradients()
    with pdconv.backend("reference"):
        torch.testing.assert_close(found, gradients())


@pytest.mark.parametrize("name", DISTINCT)
def test_compiles_as_one_graph(name):
    torch.compiler.reset()
    model = models.create(name)
    x = tiny_input(model, frames=2)
    found = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(found, model(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", DISTINCT)
@torch.no_grad()
def test_sizes(name):
    model = models.create(name).eval()
    side = model.min_size
    for batch, frames, size in [(1, 1, (side, side)), (2, 5, (side + 1, 3 * side - 1))]:
        x = tiny_input(model, batch, frames, size)
        assert model(x).shape == x[:, :1].shape
    with pytest.raises(ValueError, match=f"at least {side} pixels"):
        model(tiny_input(model, size=(40, side - 1)))


@pytest.mark.parametrize("name", ["sdnet-a", "stdnet", "pidinet-tiny", "ddnet"])
@torch.no_grad()
def test_a_batchs_items_do_not_mix(name):
    model = unsettled(name)
    x = tiny_input(model)
    torch.testing.assert_close(model(x)[1:], model(x[1:]), rtol=1e-4, atol=1e-5)
    assert model(x[:0]).shape == x[:0, :1].shape


@pytest.mark.parametrize(
    ("temporal", "mixes"), [("stdm", True), ("attention", True), (None, False)]
)
@torch.no_grad()
def test_only_temporal_modules_mix_frames(temporal, mixes):
    model = unsettled("stdnet", temporal=temporal)
    x = tiny_input(model, batch=1, frames=2)
    before = model(x)[:, :, 0]
    x[:, :, 1] *= -3
    assert torch.equal(model(x)[:, :, 0], before) != mixes


@torch.no_grad()
def test_temporal_attention_is_a_transformer_block_at_each_pixel():
    ours = unsettled("stdnet", temporal="attention").stages[0].temporal.mixer
    block = nn.TransformerEncoderLayer(48, 4, 96, 0.0, F.silu, batch_first=True, norm_first=True)
    block.norm1, block.norm2 = ours.qkv[0], ours.mlp[0]
    block.linear1, block.linear2, block.self_attn.out_proj = ours.mlp[1], ours.mlp[3], ours.output
    block.self_attn.in_proj_weight, block.self_attn.in_proj_bias = ours.qkv[1].parameters()
    clip = torch.randn(2, 48, 5, 3, 4)
    torch.testing.assert_close(ours(clip)[..., 2, 1], block(clip[..., 2, 1].mT).mT)


@torch.no_grad()
def test_without_temporal_modules_the_spatial_result_is_used_twice():
    twice, joined = [unsettled("stdnet", temporal=t).stages[0].merge for t in (None, "stdm")]
    joined.load_state_dict(twice.state_dict())
    x = torch.randn(2, 24, 5, 6)
    torch.testing.assert_close(twice(x), joined(x, x))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("sdnet", [(60, 16), (120, 8), (240, 4), (240, 2)]),
        ("pidinet-tiny", [(20, 32), (40, 16), (80, 8), (80, 4)]),
        ("stdnet-eff", [(24, 16), (40, 8), (64, 4), (176, 2)]),
        ("ddnet", [(256, 8), (512, 4)]),
    ],
)
def test_the_backbone_alone_extracts_features(name, shapes):
    backbone = models.create(name).backbone
    assert [tuple(x.shape[1:3]) for x in backbone(torch.randn(2, 3, 32, 32))] == shapes
    assert list(backbone.channels) == [channels for channels, _ in shapes]


@pytest.mark.parametrize("name", ["stdnet-eff", "ddnet"])
@torch.no_grad()
def test_batch_norms_can_be_synchronised(name):
    model = unsettled(name)
    x = tiny_input(model)
    expected = model(x)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(deepcopy(model))
    for synchronised in (converted, pdconv.synchronize_norms(model)):
        assert not any(isinstance(module, nn.BatchNorm2d) for module in synchronised.modules())
        torch.testing.assert_close(synchronised(x), expected)
        torch.testing.assert_close(pdconv.fold(synchronised)(x), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["sdnet-a", "stdnet", "pidinet-tiny", "ddnet"])
@torch.no_grad()
def test_16_bit_networks(name, dtype):
    model = unsettled(name)
    x = tiny_input(model)
    expected = model(x)
    model.to(dtype)
    for form in (model, pdconv.fold(model), pdconv.fold(model, fused=True)):
        logits = form(x.to(dtype))
        assert logits.dtype == dtype
        assert (logits - expected).abs().max() < 8 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize(("norm", "limit"), [(False, 75), (True, 100)])
def test_activations_saved_for_a_320_pixel_image_in_mib(norm, limit):
    model = models.create("sdnet", norm=norm)
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(torch.randn(1, 3, 320, 320))
    assert 20 < sum(storage.nbytes() for storage in saved.values()) / 2**20 <= limit


@pytest.mark.parametrize(
    ("name", "x", "error", "message"),
    [
        ("sdnet", torch.zeros(3, 32, 32), ValueError, r"shape \(N, 3, H, W\)"),
        ("sdnet", torch.zeros(1, 1, 32, 32), ValueError, r"shape \(N, 3, H, W\)"),
        ("sdnet", torch.zeros(1, 3, 32, 32, dtype=torch.uint8), TypeError, "not torch.uint8"),
        ("stdnet", torch.zeros(1, 3, 32, 32), ValueError, r"shape \(N, 3, T, H, W\)"),
        ("stdnet", torch.zeros(1, 3, 0, 32, 32), ValueError, "T > 0"),
    ],
)
def test_bad_input(name, x, error, message):
    with pytest.raises(error, match=message):
        models.create(name)(x)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sdnet-b", {}, "choose from sdnet, "),
        ("sdnet", {"attention": True}, "it has width, branches, norm"),
        ("pidinet", {"width": 2}, "it has branches"),
        ("sdnet", {"width": 0}, "width must be"),
        ("sdnet", {"width": 1e6}, "width must be"),
        ("sdnet", {"width": "1"}, "width must be"),
        ("sdnet", {"branches": ["conv"]}, "branches must be"),
        ("sdnet", {"norm": "false"}, "norm must be"),
        ("stdnet", {"temporal": "lstm"}, "temporal must be"),
        ("stdnet", {"temporal_branches": "conv"}, "temporal_branches must"),
        ("stdnet", {"temporal_branches": []}, "temporal_branches must"),
        ("stdnet", {"temporal": None, "time_padding": "zeros"}, "need temporal='stdm'"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        models.create(name, **options)


@pytest.mark.parametrize("name", ["pidinet-tiny", "pidinet-tiny-l"])
def test_pidinets_side_maps_are_those_that_it_mixes(name):
    network = models.create(name).double()
    x = torch.randn(2, 3, 19, 26, dtype=torch.float64)
    quick = network.with_side_maps(x)
    mixed = []
    with network.head.mix.register_forward_pre_hook(lambda _, inputs: mixed.append(inputs[0])):
        expected = torch.cat([network(x), *mixed], 1)
        torch.testing.assert_close(network.with_side_maps(x), expected)
    torch.testing.assert_close(quick, expected)
    with pytest.raises(ValueError, match="folding has merged the side maps"):
        pdconv.fold(network.eval()).with_side_maps(x)
