import json
import shutil
import sys

import pytest
import torch
from pdconv.models.runtime import frame_logits
from pdconv.models.training import losses
from pdconv.models.training.datasets import Pair
from pdconv.models.training.examples import read_square
from pdconv.models.training.learner import _compute_dtype

from pdconv import models

from ...support.commands import (
    curve,
)
from ...support.runs import TINY, checkpoint


def test_a_non_finite_loss_stops_with_the_last_good_checkpoint(
    tmp_path, stills, fails, monkeypatch
):
    factors = iter([1, 1, torch.inf])
    monkeypatch.setitem(losses.LOSSES, "mse", lambda *pair: losses.mse(*pair) * next(factors))
    run = ("-o", tmp_path / "run", "--loss", "mse", "--checkpoint-seconds", 0, "-q")
    assert "step 2 because the loss is inf" in fails("train", "--data", stills, *TINY, *run)
    state = checkpoint(tmp_path / "run")
    assert state["step"] == 2
    assert all(tensor.isfinite().all() for tensor in state["network"].values())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_full_precision(tmp_path, stills, succeeds, precision):
    curves = []
    for name in ("fp32", precision):
        recipe = ("--preset", "short", "--epochs", 1, "--precision", name)
        succeeds("train", "--data", stills, *TINY, *recipe, "-o", tmp_path / name)
        curves.append(curve(tmp_path / name, "training/loss"))
    assert curves[0] != curves[1] and curves[1] == pytest.approx(curves[0], rel=0.1)


@pytest.mark.parametrize(("quicker", "dtype"), [(False, None), (True, torch.bfloat16)])
def test_a_cpu_trains_in_bf16_where_that_is_quicker(monkeypatch, quicker, dtype):
    monkeypatch.setattr("pdconv.models.training.learner.is_bf16_cpu", lambda device: quicker)
    assert _compute_dtype("auto", torch.device("cpu")) == dtype
    assert _compute_dtype("fp32", torch.device("cpu")) is None


def test_branch_logits_stay_frozen_for_their_epochs(tmp_path, stills, succeeds):
    moved = []
    for epochs in (1, 2):  # The second run lengthens the first.
        recipe = ("--epochs", epochs, "--scales", 1, "--freeze-logits", 1)
        succeeds("train", "--data", stills, *TINY, *recipe, "-o", tmp_path / "run")
        trained = checkpoint(tmp_path / "run")["network"]
        torch.manual_seed(0)
        start = models.create("sdnet", width=0.1).state_dict()
        moved.append({not start[k].equal(trained[k]) for k in start if k.endswith(".logits")})
    assert moved == [{False}, {True}]


def test_averaged_weights_get_their_own_norm_statistics(tmp_path, stills):
    plain = {"crop": 0, "jitter": 0, "flip": False, "held_out": 0, "batch_size": 10}
    recipe = {"preset": "short", "size": 64, "epochs": 6, "options": {"width": 0.1}} | plain
    network = models.load(models.train(stills, tmp_path / "run", **recipe))
    last = checkpoint(tmp_path / "run")["network"]
    assert all(not value.equal(last[key]) for key, value in network.named_parameters())

    pairs = [Pair(stills / f"images/{n}.jpg", stills / f"masks/{n}.png") for n in range(10)]
    squares = [torch.from_numpy(read_square(64, pair)) for pair in pairs]
    images = torch.stack(squares).permute(0, 3, 1, 2)[:, :3] / 255
    with torch.no_grad():
        stored, actual = (
            frame_logits(network.train(mode), images, network.preprocessing, None)
            for mode in (False, True)
        )
    assert (stored - actual).std() < 0.05 * actual.std()


def test_mistakes_get_one_line(tmp_path, stills, fails, monkeypatch):
    train = ("train", *TINY, "-q", "-o", tmp_path / "run", "--data")
    assert "No such file" in fails(*train, tmp_path / "gone")
    assert "found no photos with masks" in fails(*train, stills / "images")
    assert "no option 'depth'" in fails(*train, stills, "--option", "depth=3")
    assert "KEY=VALUE" in fails(*train, stills, "--option", "norm")
    assert "epochs must be at least 1" in fails(*train, stills, "--epochs", 0)
    assert "workers must be at least 0" in fails(*train, stills, "--workers", -1)
    for photo in (stills / "images").iterdir():
        photo.write_bytes(b"")
    assert "0.jpg: not an image" in fails(*train, stills)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pdconv[train]" in fails(*train, stills)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("sdnet", "--size 64 --epochs 150 --lr 3e-3 --option width=0.5"),
        ("stdnet", "--size 48 --epochs 40 --lr 1e-2 --clip-length 2 --batch-size 2"),
        ("ddnet", "--size 64 --epochs 100"),
    ],
)
def test_each_network_overfits_real_frames(data, tmp_path, succeeds, name, recipe):
    for ours, theirs in {"images": "JPEGImages", "masks": "Annotations"}.items():
        for video in ("blackswan", "dog"):
            (tmp_path / "data" / ours / video).mkdir(parents=True)
            for frame in sorted((data / "davis-clips" / theirs / "480p" / video).iterdir())[:2]:
                shutil.copy(frame, tmp_path / "data" / ours / video)
    plain = ("--batch-size", 4, "--scales", 1, "--crop", 0, "--no-flip", "--validate-every", 999)
    plain += ("--schedule", "one-cycle", *recipe.split())
    run = tmp_path / "run"
    succeeds("train", "--model", name, "--data", tmp_path / "data", "-o", run, *plain)
    trained = ("--weights", run / "weights.safetensors")
    succeeds("predict", tmp_path / "data/images", "-o", tmp_path / "maps", *trained)
    printed = succeeds("evaluate", tmp_path / "maps", tmp_path / "data/masks", "--json")
    assert json.loads(printed.out)["mae"] < 0.05


def test_frozen_offsets_stay_at_zero_while_the_masks_learn(tmp_path, stills, succeeds, fails):
    train = ("train", "--data", stills, "--preset", "short", "--size", 32, "--epochs", 2)
    train += ("--batch-size", 10, "--validate-every", 9, "--freeze-offsets", "-q", "-o")
    succeeds(*train, tmp_path / "run", "--model", "ddnet")
    for layer in models.load(tmp_path / "run/weights.safetensors").deformable:
        for parameter in layer.predictor.parameters():
            assert not parameter[:18].any() and parameter[18:].any()
    assert "sdnet has no offsets" in fails(*train, tmp_path / "other")
