import shutil
import subprocess
import threading
import time

import numpy as np
import pytest
import torch
from filelock import FileLock
from pdconv.models.files import UNFINISHED
from pdconv.models.training import checkpoints
from pdconv.models.training.checkpoints import exclusive_use
from pdconv.models.training.learner import Learner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pdconv import models

from ...support.commands import (
    COMMAND,
    ONE_THREAD,
    contents,
    thread_count,
    write_pairs,
)
from ...support.runs import TINY, checkpoint, weights


@pytest.fixture
def one_thread():
    """As in the launched commands: sums depend on how many threads share them."""
    with thread_count(1):
        yield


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


def test_a_run_with_numpys_numbers_resumes(tmp_path, stills):
    recipe = {"size": 32, "scales": 1, "lr": np.logspace(-3, -2, 2)[0], "batch_size": np.int64(10)}
    for epochs in (1, 2):
        models.train(
            stills, tmp_path / "run", epochs=epochs, options={"width": np.float64(0.1)}, **recipe
        )
    assert checkpoint(tmp_path / "run")["step"] == 2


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
