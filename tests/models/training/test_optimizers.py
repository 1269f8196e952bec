import io

import pytest
import torch
from pdconv.models.training.batches import Batch
from pdconv.models.training.learner import Learner
from pdconv.models.training.optimizers import KernelMuon, make_optimizers
from pdconv.models.training.recipes import recipe_for
from pdconv.models.training.world import World

from pdconv import models


def learner_for(seed=0, **changes):
    torch.manual_seed(seed)
    network = models.create("sdnet", width=0.1, norm=True)
    return Learner(network, recipe_for("sdnet", "short", **changes), World(torch.device("cpu")))


def take_step(learner):
    generator = torch.Generator().manual_seed(learner.step)
    pixels = torch.randint(256, (2, 1, 32, 32, 4), dtype=torch.uint8, generator=generator)
    learner.learn(Batch(pixels, torch.eye(3, 4).repeat(2, 1, 1)), 1e-2, False)


def values(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()


def test_muon_takes_the_wide_kernels_and_adam_all_else():
    network = models.create("sdnet", norm=True)
    names = {parameter.data_ptr(): name for name, parameter in network.named_parameters()}
    adam, muon = (
        [names[p.data_ptr()] for group in optimizer.param_groups for p in group["params"]]
        for optimizer in make_optimizers(
            network, network.backbone, recipe_for("sdnet", "short")
        ).values()
    )
    assert sorted(adam + muon) == sorted(names.values())
    assert all(name in muon for name in names.values() if name.endswith("pointwise.weight"))
    assert not [name for name in muon if "depthwise" in name or "bias" in name or "norm" in name]


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_kernel_moves_as_its_matrix_does_under_pytorchs_muon(monkeypatch, has_bf16):
    monkeypatch.setattr("pdconv.models.training.optimizers.is_bf16_cpu", lambda _: has_bf16)
    torch.manual_seed(0)
    kernel = torch.nn.Parameter(torch.randn(16, 4, 3, 3))
    matrix = torch.nn.Parameter(kernel.detach().flatten(1).clone())
    ours = KernelMuon([{"params": [kernel]}])
    theirs = torch.optim.Muon([matrix], adjust_lr_fn="match_rms_adamw")
    start = matrix.detach().clone()
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        ours.take_gradients()
        ours.step()
        theirs.step()
    error = (kernel.flatten(1) - matrix).norm() / (matrix - start).norm()
    assert error == 0 if has_bf16 else 0 < error < 0.05


def test_muon_resumes_exactly():
    unbroken, resumed, file = learner_for(), learner_for(seed=1), io.BytesIO()
    for _ in range(2):
        take_step(unbroken)
    torch.save(unbroken.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    assert state["muon"]["state"]
    resumed.load_state_dict(state)
    for learner in (unbroken, resumed) * 2:
        take_step(learner)
    assert values(resumed.network).equal(values(unbroken.network))
    assert values(resumed.result).equal(values(unbroken.result))


@pytest.mark.parametrize("overflowing", ["weight", "bias"])  # Muon's, and Adam's.
def test_an_overflow_in_fp16_skips_both_optimisers(overflowing):
    learner = learner_for(precision="fp16")
    learner._scaler.load_state_dict(learner._scaler.state_dict() | {"scale": 1.0})
    parameter = getattr(learner.network.backbone.stages[3][3].pointwise, overflowing)
    before = values(learner.network)
    with parameter.register_hook(lambda gradient: gradient + torch.inf):
        take_step(learner)
    assert values(learner.network).equal(before)
    assert not learner.state_dict()["muon"]["state"]
    take_step(learner)
    assert values(learner.network).isfinite().all() and not values(learner.network).equal(before)


@pytest.mark.parametrize("preset", ["short", "shipped"])
def test_ddnets_offsets_learn_far_slower_than_its_backbone(preset):
    """At the backbone's rate they leave the map within 60 steps, and nothing more is learnt."""
    torch.manual_seed(0)
    network = models.create("ddnet")
    learner = Learner(network, recipe_for("ddnet", preset), World(torch.device("cpu")))
    parts = (network.backbone, network.deformable[0].predictor)
    before = [values(part) for part in parts]
    take_step(learner)
    backbone, offsets = (
        (values(p) - old).abs().mean() for p, old in zip(parts, before, strict=True)
    )
    assert 0 < offsets < backbone / 30
