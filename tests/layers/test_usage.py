"""The layers under the tools that training code wraps around them."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils import checkpoint

import pdconv
from pdconv import functional
from pdconv.ops.reference import _windows
from pdconv.plan import _cached_plan

from ..support.layers import LAYERS, made, step
from ..support.oracle import assert_matches, forward, relative_error


def stock(layer):
    """The layer with each branch and norm run by itself, where there is such a form."""
    is_deformable = hasattr(layer, "predictor") or hasattr(layer, "dcn")
    return layer.forward if is_deformable else lambda x: forward(layer, x)


def save_everything():
    policy = checkpoint.CheckpointPolicy
    return checkpoint.create_selective_checkpoint_contexts(
        lambda _, op, *args, **kwargs: (
            # These two move the statistics, so they are recomputed, as stock's norms are.
            policy.MUST_SAVE
            if op.namespace == "pdconv" and op.name() not in ("pdconv::fold", "pdconv::mix")
            else policy.PREFER_RECOMPUTE
        )
    )


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": save_everything},
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing_moves_the_statistics_as_it_does_stock_norms(case, options):
    layer, x = case
    twin = copy.deepcopy(layer)
    assert_close(
        step(layer, x, lambda v: checkpoint.checkpoint(layer, v, **options)),
        step(twin, x, lambda v: checkpoint.checkpoint(stock(twin), v, **options)),
    )


@pytest.mark.parametrize("chosen", ["native", "reference"])
@pytest.mark.parametrize("name", LAYERS)
def test_training_after_the_caches_were_filled_in_inference_mode(name, chosen):
    _cached_plan.cache_clear()
    _windows.__wrapped__.cache_clear()
    layer, x = made(name), torch.randn(LAYERS[name][1]).double()
    twin = copy.deepcopy(layer)
    with pdconv.backend(chosen):
        for training in (False, True):
            with torch.inference_mode():
                assert_close(layer.train(training)(x), stock(twin.train(training))(x))
        assert_close(step(layer, x), step(twin, x, stock(twin)))


def test_a_whole_layer_survives_saving(case):
    layer, x = case
    for model in (layer, pdconv.fold(layer.eval()), pdconv.fold(layer, fused=True)):
        expected, file = model(x), io.BytesIO()
        torch.save(model, file)
        file.seek(0)
        for twin in (torch.load(file, weights_only=False), copy.deepcopy(model).share_memory()):
            assert torch.equal(twin(x), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_layers_made_on_the_meta_device(name):
    (make, shape), trained = LAYERS[name], made(name).float().eval()
    x = torch.randn(shape)
    with torch.device("meta"):
        assigned, reset = make().eval(), make().eval()
        assert assigned(torch.empty(shape)).shape == trained(x).shape
    assigned.load_state_dict(trained.state_dict(), assign=True)
    assert torch.equal(assigned(x), trained(x))
    for tensor in reset.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
    reset.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    assert all(tensor.abs().max() <= 1 for tensor in reset.state_dict().values())


@pytest.mark.parametrize("name", LAYERS)
def test_new_weights_take_effect_after_a_call_in_eval_mode(name):
    source, x = made(name).eval(), torch.randn(LAYERS[name][1]).double()

    def through_data(layer):
        for old, new in zip(
            *(m.state_dict(keep_vars=True).values() for m in (layer, source)), strict=True
        ):
            old.data.copy_(new)

    for update in (through_data, lambda layer: layer.load_state_dict(source.state_dict())):
        layer = made(name).eval()
        with torch.no_grad():
            assert not torch.equal(layer(x), source(x))
            update(layer)
            assert torch.equal(layer(x), source(x))


def test_weight_averaging_finds_the_norms(case):
    layer, x = case
    averaged, batches = swa_utils.AveragedModel(layer), [x, 2 * x + 1]
    averaged.update_parameters(layer)
    swa_utils.update_bn(batches, averaged)
    layer.forward = stock(layer)
    swa_utils.update_bn(batches, layer)
    assert_close(averaged.module.state_dict(), layer.state_dict())


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


REPARAMETRISATIONS = {
    "parametrize": lambda m, name: parametrize.register_parametrization(m, name, Doubled()),
    "weight_norm": parametrizations.weight_norm,
    "hooked_weight_norm": nn.utils.weight_norm,
    "prune": lambda m, name: prune.l1_unstructured(m, name, 0.3),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("tool", REPARAMETRISATIONS)
def test_every_parameter_may_be_computed_from_others(case, tool):
    layer, x = case
    plain, names = copy.deepcopy(layer), [name for name, _ in layer.named_parameters()]
    places = [
        (layer.get_submodule(path), key) for path, _, key in (n.rpartition(".") for n in names)
    ]
    for place in places:
        REPARAMETRISATIONS[tool](*place)
    optimiser = torch.optim.SGD(layer.parameters(), 0.01)
    for _ in range(2):
        assert all(result is not None for result in step(layer, x))
        optimiser.step()
    y = layer(x)
    for name, (module, key) in zip(names, places, strict=True):
        for hook in module._forward_pre_hooks.values():
            hook(module, ())
        plain.get_parameter(name).data.copy_(getattr(module, key))
    assert_close(y, plain(x))


def test_an_instance_norm_is_not_taken_for_a_frozen_batch_norm():
    x, norm = torch.randn(2, 2, 5, 5), nn.InstanceNorm2d(2, track_running_stats=True)
    assert_close(functional.batch_norm(x, norm), norm(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_a_cast_between_forward_and_backward_is_refused(dtype):
    folded = pdconv.fold(pdconv.CPDC2d(2, 2, groups=2), fused=True)
    for layer in (pdconv.ModulatedDeformConv2d(2, 2, 3), folded):
        y = layer(torch.randn(1, 2, 5, 5))
        layer.weight.data = layer.weight.data.to(dtype)
        with pytest.raises(RuntimeError, match="changed its shape, dtype or device"):
            y.sum().backward()


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_takes_a_model_in_either_16_bit_dtype(case, stored):
    layer, x = case
    if stored == torch.float16 and any(isinstance(m, nn.LayerNorm) for m in layer.modules()):
        pytest.skip("PyTorch's own LayerNorm refuses this on a CPU")
    expected = copy.deepcopy(layer.to(stored).eval()).double()(x)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x.float())
    assert y.dtype == torch.bfloat16 and relative_error(y, expected) < 0.04


@pytest.mark.parametrize(
    "settings",
    [
        {"padding": (2, 0)},
        {"stride": (2, 2)},
        {"dilation": (2, 2), "padding": (2, 2)},
        {"padding_mode": "reflect"},
    ],
    ids=str,
)
def test_changing_a_deformable_layers_settings_takes_effect(settings):
    layer, x = made("deform"), torch.randn(1, 2, 7, 8).double()
    expected = pdconv.ModulatedDeformConv2d(2, 3, 3, **{"padding": 1} | settings).double()
    expected.load_state_dict(layer.state_dict())
    for name, value in settings.items():
        setattr(layer, name, value)
    assert torch.equal(layer(x), expected(x))


def test_an_array_is_named_as_such(case):
    layer, x = case
    with pytest.raises(TypeError, match="input must be a tensor, not ndarray"):
        layer(x.numpy())


@pytest.mark.parametrize("pixel", [(0, 2), (0, -2), (2, 0), (-2, 0)])
def test_a_block_whose_taps_lie_to_one_side_keeps_its_skip(provider, pixel):
    pairs = [(pixel, None)]
    layer = pdconv.DiffBlock2d(3, 3, [pdconv.Pattern(pairs)], device=provider).double()
    assert_matches(layer, torch.randn(1, 3, 5, 6, device=provider).double(), 1e-12, [pairs])
