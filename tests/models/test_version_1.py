"""Files in format version 1 keep opening. A failure here calls for a reader, not new values."""

import hashlib
import lzma
from pathlib import Path

import pytest
import torch
from pdconv.models.training import learner

from pdconv import models

from ..support.commands import curve, save, scene, write_pairs

FIXTURES = Path(__file__).with_name("fixtures")
# The names and shapes of the tensors that each network's files hold.
LAYOUTS = [
    ("sdnet", {}, "5d4dd2bedf08"),
    ("sdnet-a", {}, "43431e6c509f"),
    ("stdnet", {}, "740735b7ee0c"),
    ("stdnet-a", {}, "3be04b8f9c9d"),
    ("stdnet-eff", {}, "887cdf12fcaf"),
    ("ddnet", {}, "cc18f56e11a6"),
    ("pidinet", {}, "67dcaee015de"),
    ("pidinet-small", {}, "f7fc7801bcdf"),
    ("pidinet-tiny", {}, "0e961ef60ea7"),
    ("pidinet-l", {}, "2512d13728f2"),
    ("pidinet-small-l", {}, "7863a8d8ba57"),
    ("pidinet-tiny-l", {}, "1867fcbb9660"),
    ("stdnet", {"temporal": "attention"}, "40897c5009a4"),
]


@pytest.mark.parametrize(("name", "options", "digest"), LAYOUTS)
def test_each_network_keeps_its_tensors(name, options, digest):
    state = models.create(name, **options).state_dict()
    layout = sorted((key, tuple(tensor.shape)) for key, tensor in state.items())
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:12] == digest


def test_a_file_of_weights_keeps_its_meaning():
    """Version 0.1.0 wrote the fixture, and gave these logits from it."""
    network = models.load(FIXTURES / "weights-v1.safetensors")
    assert network.preprocessing == models.Preprocessing(176)
    image = torch.arange(3.0 * 32 * 32).mul(0.37).sin().view(1, 3, 32, 32)
    expected = [0.349, 0.365, 0.338, 0.332, 0.347, 0.352, 0.32, 0.349, 0.345]
    assert network(image)[0, 0, ::12, ::12].flatten().tolist() == pytest.approx(expected, abs=6e-4)


def test_a_checkpoint_resumes(tmp_path):
    """The fixture is this run after two epochs. It has norms, Adam, Muon and an average."""
    for seed in range(4):  # A run knows its data by names and sizes, which BMP holds still.
        for folder, pixels in zip(("images", "masks"), scene(seed), strict=True):
            save(tmp_path / f"data/{folder}/{seed}.bmp", pixels)
    run, fixture = tmp_path / "run", FIXTURES / "checkpoint-v1.pt.xz"
    run.mkdir()
    (run / "checkpoint.pt").write_bytes(lzma.decompress(fixture.read_bytes()))
    options = {"width": 0.07, "branches": "pidinet"}
    recipe = {"preset": "short", "options": options, "size": 32, "batch_size": 4, "epochs": 5}
    models.train(tmp_path / "data", run, device="cpu", **recipe)
    assert curve(run, "training/loss") == pytest.approx({3: 1.6271, 4: 1.6057, 5: 1.6096}, abs=1e-3)


def test_a_run_from_trained_weights_resumes_with_the_recipe_that_it_began_with(
    tmp_path, monkeypatch
):
    """Version 1 gave it the paper's recipe, knew its weights by name and had no validation list.

    Its precision "auto" was fp32 on every CPU.
    """
    monkeypatch.setattr(learner, "is_bf16_cpu", lambda device: False)
    data = tmp_path / "data"
    for video in ("cat", "dog"):
        write_pairs(data / "JPEGImages" / video, data / "Annotations" / video, "12")
    (data / "ImageSets/2017").mkdir(parents=True)
    (data / "ImageSets/2017/train.txt").write_text("cat")
    start = tmp_path / "start.safetensors"
    models.save(models.create("sdnet", width=0.1), start)
    given = {"weights": start, "size": 32, "scales": 1, "batch_size": 2, "device": "cpu"}
    models.train(data, tmp_path / "unbroken", preset="paper", epochs=3, milestones=1, **given)
    run = tmp_path / "run"
    models.train(data, run, preset="paper", epochs=1, milestones=1, **given)
    state = torch.load(run / "checkpoint.pt")
    for added in (
        "started_in_version",
        "freeze_norms",
        "object_values",
        "ignore_values",
        "validation",
    ):
        del state["settings"][added]
    state["settings"]["weights"] = start.name
    torch.save(state | {"version": 1}, run / "checkpoint.pt")
    (data / "ImageSets/2017/val.txt").write_text("dog")
    monkeypatch.setattr(learner, "is_bf16_cpu", lambda device: True)

    for epochs in (2, 3):  # The second time, it is in the current format.
        weights = models.train(data, run, epochs=epochs, milestones=1, **given)
    assert weights.read_bytes() == (tmp_path / "unbroken/weights.safetensors").read_bytes()
    assert torch.load(run / "checkpoint.pt")["version"] == 2


def test_a_short_run_of_ddnet_resumes_at_the_rates_that_it_began_with(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_pairs(data / "images", data / "masks", "12")
    given = {"model": "ddnet", "preset": "short", "size": 16, "batch_size": 2, "device": "cpu"}
    models.train(data, run, epochs=1, lr=6e-3, backbone_rate=1, offset_rate=1, **given)
    state = torch.load(run / "checkpoint.pt")
    del state["settings"]["offset_rate"]
    torch.save(state | {"version": 1}, run / "checkpoint.pt")
    models.train(data, run, epochs=2, **given)
    resumed = torch.load(run / "checkpoint.pt")
    assert resumed["step"] == 2 and resumed["settings"]["lr"] == 6e-3
