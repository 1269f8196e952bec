"""Whatever a user does to a network's submodules takes effect."""

import copy

import pytest
import torch
from pdconv.models.networks.steps import Composed
from torch import nn
from torch.nn.utils import prune

import pdconv

from ...support import changes
from ...support.networks import tiny_input, unsettled

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

NETWORKS = [
    ("sdnet-a", {"width": 0.2}),
    ("pidinet-tiny", {}),
    ("pidinet-tiny-l", {}),
    ("stdnet", {"temporal": None}),
    ("ddnet", {}),
]


@pytest.fixture(scope="module")
def calls():
    """A module of each composed kind, and inputs that it gets."""
    found = {}

    def record(module, inputs):
        kind = (type(module), *[type(part) for part in module.modules()], len(inputs))
        found.setdefault((*kind, getattr(module, "repeated", None)), (module, inputs))

    torch.manual_seed(0)
    for name, options in NETWORKS:
        model = unsettled(name, **options).double()
        composed = [module for module in model.modules() if isinstance(module, Composed)]
        handles = [module.register_forward_pre_hook(record) for module in composed]
        with torch.no_grad():
            model(tiny_input(model, 2, 1).double())
        for handle in handles:
            handle.remove()
    assert {kind[0] for kind in found} == set(Composed.__subclasses__())
    return list(found.values())


@pytest.mark.parametrize("training", [False, True])
def test_the_composed_steps_equal_the_literal_module(calls, training):
    for module, inputs in calls:
        module = copy.deepcopy(module).train(training)
        assert module.is_composable()
        torch.testing.assert_close(module(*inputs), module.literal(*inputs))


@pytest.mark.parametrize("change", changes.OF_CONVS)
@torch.no_grad()
def test_a_change_to_any_one_part_takes_effect(calls, change):
    kinds = nn.Conv2d
    if change is not changes.own_conv_forward:
        kinds |= nn.ConvTranspose2d
    if change in changes.OF_ANY:
        kinds |= nn.BatchNorm2d
    for original, inputs in calls:
        for name in [name for name, part in original.named_modules() if isinstance(part, kinds)]:
            module = copy.deepcopy(original)
            changes.apply(change, module, name)
            results = [pdconv.fold(module)(*inputs), module(*inputs)]
            torch.testing.assert_close(results, [module.literal(*inputs)] * 2)


def test_norms_without_running_statistics_use_the_batchs(calls):
    normed = [call for call in calls if getattr(call[0], "norm", None) is not None]
    assert normed
    for module, inputs in normed:
        module = copy.deepcopy(module)
        module.norm = nn.BatchNorm2d(module.norm.num_features, track_running_stats=False).double()
        torch.testing.assert_close(module.eval()(*inputs), module.literal(*inputs))


def test_a_pruned_network_loads_and_trains():
    first, second = [unsettled("sdnet", width=0.2) for _ in range(2)]
    for module in (*first.modules(), *second.modules()):
        if isinstance(module, nn.Conv2d):
            prune.l1_unstructured(module, "weight", 0.3)
    second.load_state_dict(first.state_dict())
    x = tiny_input(first)
    assert torch.equal(second(x), first(x))
    for _ in range(2):
        second(x).sum().backward()
    assert all(parameter.grad is not None for parameter in second.parameters())
