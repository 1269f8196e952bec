"""The authors' checkpoints give what the authors' code computes from them."""

import re

import numpy as np
import pytest
import torch

import pdconv
from pdconv import models

from ..support.commands import pixels, save, scene

CHECKPOINTS = {
    "sdnet": "sdnet_from_scratch",
    "sdnet-a": "sdneta_from_pretrained",
    "stdnet": "stdnet_untrained_decoder",
    "stdnet-a": "stdneta_untrained_decoder",
    "ddnet": "ddnet_untrained",
    "pidinet": "table5_pidinet",
    "pidinet-small": "table5_pidinet-small",
    "pidinet-tiny-l": "table5_pidinet-tiny-l",
}
FORMS = {
    "eval": lambda model: model,
    "train": lambda model: model.train(),
    "folded": pdconv.fold,
    "fused": lambda model: pdconv.fold(model, fused=True),
}


def checkpoint(data, stem):
    return data / "checkpoints" / f"{stem}.pth"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_outputs_match(data, name, form):
    model = FORMS[form](models.create(name, checkpoint(data, CHECKPOINTS[name])))
    arrays = np.load(data / "expected" / f"{CHECKPOINTS[name]}.npz")
    mode = "train" if form == "train" and "even_train" in arrays else "eval"
    if name == "ddnet":
        model.backbone.eval()  # there are no expected values for its batch statistics
    for case in ("even",) if name == "ddnet" else ("even", "odd"):
        expected = torch.from_numpy(arrays[f"{case}_{mode}"])
        with torch.no_grad():
            logits = model(torch.from_numpy(arrays[f"{case}_input"]).float())
        found, scale = (logits, expected.abs().max()) if name == "ddnet" else (logits.sigmoid(), 1)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * scale)


@pytest.mark.parametrize(
    ("name", "options", "stem"),
    [
        ("sdnet", {"norm": True}, "sdnet_stage1_backbone"),
        ("stdnet", {}, "sdnet_stage1_backbone"),
        ("sdnet-a", {}, "sdneta_imagenet_pretrained_backbone"),
        ("stdnet-a", {"temporal": None}, "sdneta_imagenet_pretrained_backbone"),
    ],
)
def test_backbones_load(data, name, options, stem):
    path = checkpoint(data, stem)
    model = models.create(name, path, **options)
    theirs = torch.load(path, map_location="cpu", weights_only=True)["module.block4_2.conv2.weight"]
    assert torch.equal(model.backbone.stages[3][1].pointwise.weight, theirs)
    with pytest.raises(ValueError, match="backbone only"):
        models.create(name, path, allow_backbone_only=False, **options)


@pytest.mark.parametrize(
    ("name", "stem", "fits"),
    [
        ("sdnet", "sdneta_from_pretrained", "sdnet-a"),
        ("pidinet-tiny", "table5_pidinet-tiny-l", "pidinet-tiny-l"),
        ("sdnet", "sdnet_stage1_backbone", "the backbone of stdnet and sdnet with norm=True"),
    ],
)
def test_another_networks_checkpoint_is_named(data, name, stem, fits):
    with pytest.raises(ValueError, match=f"does not fit {name}: it fits {fits}$"):
        models.create(name, checkpoint(data, stem))


def pidinet_checkpoint(path, idle):
    """A tiny PiDiNet in the authors' keys, with `idle` weights emptied layer by layer."""
    torch.manual_seed(0)
    network = models.create("pidinet-tiny-l", branches="baseline").eval()
    state = {"init_block.weight": network.backbone.stem.layer.weights[0]}
    blocks = [
        (f"block{stage + 1}_{index + 1}", block)
        for stage, members in enumerate(network.backbone.stages)
        for index, block in enumerate(members)
    ]
    for (name, block), weight in zip(blocks, (idle * 4)[1:], strict=True):
        if weight is not None:
            block.depthwise.weights[0].detach().flatten(2)[..., weight] = 1e-39
        for key, value in block.state_dict().items():
            key = key.replace("depthwise.weights.0", "conv1.weight").replace("pointwise", "conv2")
            state[f"{name}.{key}"] = value
    for key, value in network.head.state_dict().items():
        key = re.sub(r"sides\.(\d)", r"conv_reduces.\1.conv", key).replace("mix", "classifier")
        state[key] = value
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, path)
    return network


def test_pidinets_baseline_needs_its_option(tmp_path, succeeds, fails):
    path = tmp_path / "baseline.pth"
    network = pidinet_checkpoint(path, [None] * 4)
    photo = scene()[0]
    command = ("predict", save(tmp_path / "a.png", photo), "-o", tmp_path / "out")
    command += ("--model", "pidinet-tiny-l", "--weights", path)
    assert "--option branches=baseline" in fails(*command)
    succeeds(*command, "--option", "branches=baseline")
    assert np.array_equal(pixels(tmp_path / "out/a.png"), models.Predictor(network)(photo))
    succeeds(*command, "--option", "branches=pidinet")  # As if trained without weight decay.
    assert not np.array_equal(pixels(tmp_path / "out/a.png"), models.Predictor(network)(photo))


def test_idle_weights_show_pidinets_operators(tmp_path):
    path = tmp_path / "a.pth"
    pidinet_checkpoint(path, [4, 4, 0, None])
    assert models.create("pidinet-tiny-l", path).options == {"branches": "pidinet"}
    with pytest.raises(ValueError, match="with difference convolutions, not branches=baseline"):
        models.create("pidinet-tiny-l", path, branches="baseline")
    pidinet_checkpoint(path, [4] * 4)
    with pytest.raises(ValueError, match="another order"):
        models.create("pidinet-tiny-l", path, branches="pidinet")
