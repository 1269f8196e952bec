from pdconv.models.networks.imagenet import TimmBackbone
from pdconv.models.training.recipes import FINE_TUNE
from pdconv.models.training.stage import Stage

from pdconv import models

from ...support.commands import (
    curve,
)
from ...support.runs import checkpoint


def test_given_weights_decide_the_options_over_the_preset(tmp_path, stills):
    models.save(models.create("sdnet", width=0.1), tmp_path / "plain.safetensors")
    recipe = {"preset": "short", "size": 32, "epochs": 1, "batch_size": 10}
    tuned = models.train(stills, tmp_path / "run", weights=tmp_path / "plain.safetensors", **recipe)
    assert models.load(tuned).options["norm"] is False


def test_an_imagenet_backbone_goes_through_both_stages(tmp_path, stills, monkeypatch):
    stages = []
    monkeypatch.setattr(TimmBackbone, "load_imagenet", lambda self: None)
    monkeypatch.setattr(Stage, "run", lambda stage, _: stages.append(stage.learner.network.options))
    models.train(stills, tmp_path / "run", model="stdnet-eff", weights="imagenet")
    assert [options["temporal"] for options in stages] == [None, "stdm"]


def test_a_whole_network_is_fine_tuned_at_its_size(tmp_path, stills, succeeds, tiny_weights):
    train = ("train", "--data", stills, "--weights", tiny_weights, "--epochs", 1, "-o")
    printed = succeeds(*train, tmp_path / "run")
    settings = checkpoint(tmp_path / "run")["settings"]
    assert (settings["size"], settings["lr"]) == (32, FINE_TUNE.lr)
    assert "at the start, held-out loss" in printed.err
    assert list(curve(tmp_path / "run", "validation/mae")) == [0, 2]
    start = models.load(tiny_weights).state_dict()
    tuned = models.load(tmp_path / "run/weights.safetensors").state_dict()
    moved = {key for key in start if not start[key].equal(tuned[key])}
    assert moved and not any("running" in key for key in moved)

    harmful = succeeds(*train, tmp_path / "harmed", "--lr", 0.03, "-q")
    assert harmful.err.startswith("pdconv: warning: the run ended worse than it started")
    assert "nothing is held out" in succeeds(*train, tmp_path / "blind", "--held-out", 0, "-q").err


def test_a_run_that_improves_gets_no_warning(tmp_path, stills, succeeds):
    network = models.create("sdnet", width=0.1)
    network.preprocessing = models.Preprocessing(32)
    models.save(network, tmp_path / "poor.safetensors")
    start = ("--weights", tmp_path / "poor.safetensors", "--lr", 1e-2, "--validate-every", 99)
    assert not succeeds("train", "--data", stills, *start, "-q", "-o", tmp_path / "run").err


def test_fine_tuning_keeps_a_clips_length_and_pidinets_own_size(
    tmp_path, stills, video_weights, fails, monkeypatch
):
    stages = []
    monkeypatch.setattr(Stage, "run", lambda stage, _: stages.append(stage.learner))
    models.save(models.create("pidinet-tiny-l"), tmp_path / "edges.safetensors")
    for start in (video_weights, tmp_path / "edges.safetensors"):
        models.train(stills, tmp_path / "run", weights=start, progress=False)
        assert stages.pop().network.preprocessing == models.load(start).preprocessing
    assert "needs --weights" in fails(
        "train", "--data", stills, "-o", tmp_path, "--preset", "fine-tune"
    )


def test_a_video_network_starts_from_sdnets_backbone(
    tmp_path, stills, tiny_weights, fails, monkeypatch
):
    started = []
    monkeypatch.setattr(Stage, "run", lambda stage, _: started.append(stage))
    recipe = {"model": "stdnet", "backbone": "duts", "preset": "shipped", "epochs": 3}
    models.train(stills, tmp_path / "run", progress=False, **recipe)
    steps_and_sizes = [(len(stage.training), len(stage.training.slots)) for stage in started]
    assert steps_and_sizes == [(1, 16), (6, 8)]
    assert {stage.learner.recipe.backbone_rate for stage in started} == {0.1}
    shipped = models.create("sdnet", "duts").backbone.state_dict()
    for network in (stage.learner.network for stage in started):
        assert all(
            shipped[key].equal(value) for key, value in network.backbone.state_dict().items()
        )
    train = ("train", "--data", stills, "-o", tmp_path / "run", "--backbone", tiny_weights)
    assert "does not fit stdnet: its stem" in fails(*train, "--model", "stdnet")
    assert "not both" in fails(*train, "--weights", "duts")
