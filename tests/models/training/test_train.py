import json
import shutil
import subprocess
import sys
import threading
import time
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from filelock import FileLock
from pdconv.models.cli import main
from pdconv.models.files import UNFINISHED
from pdconv.models.networks.imagenet import TimmBackbone
from pdconv.models.runtime import frame_logits
from pdconv.models.training import checkpoints, losses
from pdconv.models.training.checkpoints import exclusive_use
from pdconv.models.training.datasets import Pair
from pdconv.models.training.learner import Learner, _compute_dtype
from pdconv.models.training.recipes import FINE_TUNE
from pdconv.models.training.squares import Squares
from pdconv.models.training.stage import Stage
from pdconv.models.training.world import World
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pdconv import models

from ...support.commands import (
    COMMAND,
    ONE_THREAD,
    contents,
    curve,
    launch,
    pixels,
    save,
    thread_count,
    write_pairs,
)

TINY = ("--size", 32, "--batch-size", 4, "--option", "width=0.1", "--device", "cpu")


@pytest.fixture
def stills(tmp_path):
    write_pairs(tmp_path / "data/images", tmp_path / "data/masks", range(10))
    return tmp_path / "data"


@pytest.fixture
def one_thread():
    """As in the launched commands: sums depend on how many threads share them."""
    with thread_count(1):
        yield


def checkpoint(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)


def weights(run):
    return (run / "weights.safetensors").read_bytes()


def test_killed_and_resumed_it_ends_with_the_same_weights(tmp_path, stills, succeeds, one_thread):
    recipe = ("train", "--data", stills, "--preset", "short", *TINY, "--start-size", 16)
    recipe += ("--epochs", 12, "--held-out", 0.2, "--validate-every", 3)
    succeeds(*recipe, "-o", tmp_path / "unbroken")

    run = tmp_path / "broken"
    command = [str(part) for part in (COMMAND, *recipe, "-o", run, "--checkpoint-seconds", 0)]
    for step in (3, 11):
        with subprocess.Popen(command, env=ONE_THREAD, stderr=subprocess.DEVNULL) as process:
            while not (run / "checkpoint.pt").exists() or checkpoint(run)["step"] < step:
                assert process.poll() is None
                time.sleep(0.01)
            process.kill()
        assert checkpoint(run)["step"] < 24
    assert "resuming at step" in succeeds(*recipe, "-o", run, "--workers", 1).err
    assert weights(run) == weights(tmp_path / "unbroken")

    succeeds(*recipe, "-o", run)  # A finished run stays as it is.
    assert weights(run) == weights(tmp_path / "unbroken")
    assert not list(run.glob(".*.pt"))
    curves = EventAccumulator(str(tmp_path / "unbroken/tensorboard")).Reload()
    assert [event.step for event in curves.Scalars("validation/mae")] == [6, 12, 18, 24]
    assert len(curves.Scalars("training/loss")) == 24 and curves.Tags()["images"]


def test_two_stages_resume_exactly_in_either(tmp_path, stills, monkeypatch):
    write_pairs(tmp_path / "clips/images/a", tmp_path / "clips/masks/a", range(5))
    recipe = {"model": "stdnet", "size": 32, "clip_length": 3, "batch_size": 6, "epochs": 1}
    recipe |= {"data": [stills, tmp_path / "clips"], "device": "cpu", "checkpoint_seconds": 0}
    learn, steps, stops = Learner.learn, [], []

    def interruptible(learner, batch, *arguments):
        steps.append((learner.network.options["temporal"], batch.pixels.shape[1], learner.step))
        if steps[-1] in stops:
            stops.remove(steps[-1])
            raise KeyboardInterrupt
        return learn(learner, batch, *arguments)

    monkeypatch.setattr(Learner, "learn", interruptible)
    unbroken = models.train(output=tmp_path / "unbroken", **recipe)
    assert steps == [(None, 1, 0), (None, 1, 1), ("stdm", 3, 0), ("stdm", 3, 1)]
    stops += steps[1::2]
    while stops:
        with pytest.raises(KeyboardInterrupt):
            models.train(output=tmp_path / "broken", **recipe)
    assert models.train(output=tmp_path / "broken", **recipe).read_bytes() == unbroken.read_bytes()

    first = models.load(tmp_path / "unbroken/image-stage/weights.safetensors")
    second = models.load(unbroken)
    assert (second.preprocessing.size, second.preprocessing.clip_length) == (32, 3)

    def movement(part):
        pairs = zip(*(getattr(net, part).parameters() for net in (first, second)), strict=True)
        return max((before - after).abs().max() for before, after in pairs)

    assert 0 < movement("backbone") < 2e-5 < 5e-4 < movement("head") < 2e-3


def test_two_ranks_have_one_ranks_gradients(tmp_path, stills, succeeds):
    recipe = ("train", "--data", stills, *TINY, "--batch-size", 10, "--epochs", 1)
    recipe += ("--preset", "short", "--size", 64, "--precision", "fp32")  # It has batch norms.
    succeeds(*recipe, "-o", tmp_path / "one")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2)
    torchrun += ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0")
    torchrun += ("--local-addr", "127.0.0.1", "-m", "pdconv")
    result = launch(*recipe, "-o", tmp_path / "two", program=torchrun)
    assert result.returncode == 0, result.stderr

    # After one step, Adam's first moment is a tenth of the gradient.
    one, two = (checkpoint(tmp_path / run)["optimizer"]["state"] for run in ("one", "two"))
    assert one.keys() == two.keys() and one[0]["step"] == 1 and one[0]["exp_avg"].any()
    for index, state in one.items():
        error = (state["exp_avg"] - two[index]["exp_avg"]).norm()
        assert error <= 1e-2 * state["exp_avg"].norm() + 1e-6
    one, two = (checkpoint(tmp_path / run)["muon"]["state"] for run in ("one", "two"))
    assert one and one.keys() == two.keys()
    for index, state in one.items():
        momentum = state["momentum_buffer"]
        assert (momentum - two[index]["momentum_buffer"]).norm() <= 1e-2 * momentum.norm() + 1e-6


def test_the_first_ranks_refusal_reaches_the_others(monkeypatch):
    sent = []

    def broadcast(objects):
        sent.append(list(objects))
        objects[:] = sent[0]

    def refuse():
        raise ValueError("holds another run")

    monkeypatch.setattr(torch.distributed, "broadcast_object_list", broadcast)
    for rank, work in enumerate([refuse, None]):
        with pytest.raises(ValueError, match="holds another run"):
            World(torch.device("cpu"), rank, 2).from_leader(work)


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
    squares = [torch.from_numpy(Squares(64)[pair]) for pair in pairs]
    images = torch.stack(squares).permute(0, 3, 1, 2)[:, :3] / 255
    with torch.no_grad():
        stored, actual = (
            frame_logits(network.train(mode), images, network.preprocessing, None)
            for mode in (False, True)
        )
    assert (stored - actual).std() < 0.05 * actual.std()


def test_damaged_files_are_named_and_the_rest_is_trained_on(tmp_path, stills, succeeds, capsys):
    train = ("train", "--data", stills, *TINY, "--epochs", 1, "--scales", 1, "-q", "-o")
    (stills / "images/4.jpg").write_bytes((stills / "images/4.jpg").read_bytes()[:700])
    (stills / "masks/7.png").write_bytes(b"")
    assert main([str(part) for part in (*train, tmp_path / "run")]) == 1
    photo, mask, summary = capsys.readouterr().err.splitlines()
    assert "4.jpg: damaged" in photo and "7.png: not an image" in mask and "without" in summary

    for path in stills.glob("*/[47].*"):
        path.unlink()
    succeeds(*train, tmp_path / "clean")
    assert weights(tmp_path / "run") == weights(tmp_path / "clean")
    succeeds(*train, tmp_path / "run", "--epochs", 2)  # It is still the same run.


def test_a_run_with_numpys_numbers_resumes(tmp_path, stills):
    recipe = {"size": 32, "scales": 1, "lr": np.logspace(-3, -2, 2)[0], "batch_size": np.int64(10)}
    for epochs in (1, 2):
        models.train(
            stills, tmp_path / "run", epochs=epochs, options={"width": np.float64(0.1)}, **recipe
        )
    assert checkpoint(tmp_path / "run")["step"] == 2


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


def test_a_run_waits_for_a_killed_ones_loaders_and_clears_its_leftovers(tmp_path):
    leftover = tmp_path / f"{UNFINISHED}0.safetensors"
    leftover.write_text("half")
    lock = FileLock(tmp_path / ".pdconv.lock", thread_local=False)
    lock.acquire()
    threading.Timer(0.2, lock.release).start()
    with exclusive_use(tmp_path):
        assert checkpoints.RunFolder(tmp_path, {}).read() is None
    assert not leftover.exists()


def test_a_run_never_takes_over_other_files(
    tmp_path, stills, succeeds, fails, tiny_weights, monkeypatch
):
    monkeypatch.setattr(checkpoints, "LOCK_SECONDS", 0)
    train = ("train", "--data", stills, *TINY, "--epochs", 2, "--scales", 1, "-q", "-o")
    succeeds(*train, tmp_path / "run")
    (tmp_path / "kept").mkdir()
    shutil.copy(tiny_weights, tmp_path / "kept")
    before = contents(tmp_path)

    assert "lr was 0.001 and is now 0.5" in fails(*train, tmp_path / "run", "--lr", 0.5)
    assert "past the epochs" in fails(*train, tmp_path / "run", "--epochs", 1)
    assert "would replace" in fails(*train, tmp_path / "kept")
    with exclusive_use(tmp_path / "run"):
        assert "another run is training" in fails(*train, tmp_path / "run")
    assert all(path.read_bytes() == body for path, body in before.items() if body)
    write_pairs(stills / "images", stills / "masks", ["new"])
    assert "data was" in fails(*train, tmp_path / "run")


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


ONE_EPOCH = ("--epochs", 1, "--scales", 1)


def test_it_says_what_it_found_and_never_reads_the_test_split(tmp_path, succeeds):
    data = tmp_path / "data"
    for split, count in {"train": 5, "val": 3, "test": 2}.items():
        write_pairs(data / "images" / split, data / "masks" / split, range(count))
    (data / "images/test/0.jpg").write_bytes(b"")
    (data / "images/train/Thumbs.db").touch()
    train = ("train", "--data", data, *TINY, *ONE_EPOCH, "-o")
    lines = succeeds(*train, tmp_path / "run").err.splitlines()
    assert [line for line in lines if line.startswith(("found", "training"))] == [
        f"found 5 stills in {data}/images/train (train): for training",
        f"found 3 stills in {data}/images/val (val): for validation",
        f"found 2 stills in {data}/images/test (test): not used",
        "training on 5 stills; holding out 3 stills",
    ]
    assert lines[-1] == "pdconv: warning: skipped 1 file: 1 .db"
    printed = succeeds(*train, tmp_path / "share", "--held-out", 0.2)
    assert "training on 4 stills; holding out 1 still" in printed.err


def test_masks_train_alike_however_they_are_coded(tmp_path, stills, succeeds, fails):
    def train(run):
        return ("train", "--data", stills, *TINY, *ONE_EPOCH, "-q", "-o", tmp_path / run)

    masks = {path: pixels(path) for path in (stills / "masks").iterdir()}
    succeeds(*train("white"))
    for path, mask in masks.items():
        save(path, mask // 255 * 38)
    succeeds(*train("grey"))
    for level, (path, mask) in enumerate(masks.items(), 1):
        save(path, mask // 255 * level)
    assert "--object-values" in fails(*train("numbered"))
    succeeds(*train("numbered"), "--object-values", "1-254")
    assert (
        weights(tmp_path / "white") == weights(tmp_path / "grey") == weights(tmp_path / "numbered")
    )
    assert "object_values was" in fails(*train("numbered"), "--object-values", 1)
    for path, mask in masks.items():
        save(path, 0 * mask)
    assert "no mask has an object" in fails(*train("empty"))


@pytest.mark.parametrize("cache", [False, True])
def test_ignored_pixels_get_no_gradient(tmp_path, stills, monkeypatch, cache):
    for path in (stills / "masks").iterdir():
        labels = pixels(path) // 255
        labels[20:] = 255
        save(path, labels)
    gradients = []
    forward = Learner._forward

    def watched(*arguments):
        logits = forward(*arguments)
        if logits.requires_grad:
            logits.register_hook(gradients.append)
        return logits

    monkeypatch.setattr(Learner, "_forward", watched)
    recipe = {"size": 32, "scales": 1, "epochs": 1, "batch_size": 10, "loss": tuple(losses.LOSSES)}
    models.train(
        stills, tmp_path / "run", ignore_values=255, cache=cache, options={"width": 0.1}, **recipe
    )
    (gradient,) = gradients
    assert gradient[:, :, :14].all() and not gradient[:, :, 18:].any()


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


def test_starting_weights_are_known_by_their_content(tmp_path, stills, succeeds, fails):
    for seed, name in enumerate("ab"):
        torch.manual_seed(seed)
        (tmp_path / name).mkdir()
        models.save(models.create("sdnet", width=0.1), tmp_path / name / "weights.safetensors")
    train = ("train", "--data", stills, *TINY, "--epochs", 1, "-o", tmp_path / "run", "--weights")
    succeeds(*train, tmp_path / "a/weights.safetensors")
    assert "weights was the file" in fails(*train, tmp_path / "b/weights.safetensors", "-q")
    renamed = shutil.move(tmp_path / "a/weights.safetensors", tmp_path / "moved.safetensors")
    assert "resuming" in succeeds(*train, renamed).err


def test_a_photo_too_large_for_the_memory_is_not_left_out(tmp_path, stills, fails, monkeypatch):
    monkeypatch.setattr("pdconv.models.media.images.decode", Mock(side_effect=MemoryError))
    line = fails("train", "--data", stills, *TINY, "-q", "-o", tmp_path / "run")
    assert line.endswith("0.jpg: ran out of memory")
