from unittest.mock import Mock

import pytest
from pdconv.models.cli import main
from pdconv.models.training import losses
from pdconv.models.training.objective import Objective

from pdconv import models

from ...support.commands import (
    pixels,
    save,
    write_pairs,
)
from ...support.runs import ONE_EPOCH, TINY, weights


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
    forward = Objective.logits

    def watched(*arguments):
        logits = forward(*arguments)
        if logits.requires_grad:
            logits.register_hook(gradients.append)
        return logits

    monkeypatch.setattr(Objective, "logits", watched)
    recipe = {"size": 32, "scales": 1, "epochs": 1, "batch_size": 10, "loss": tuple(losses.LOSSES)}
    models.train(
        stills, tmp_path / "run", ignore_values=255, cache=cache, options={"width": 0.1}, **recipe
    )
    (gradient,) = gradients
    assert gradient[:, :, :14].all() and not gradient[:, :, 18:].any()


def test_a_photo_too_large_for_the_memory_is_not_left_out(tmp_path, stills, fails, monkeypatch):
    monkeypatch.setattr("pdconv.models.media.images.decode", Mock(side_effect=MemoryError))
    line = fails("train", "--data", stills, *TINY, "-q", "-o", tmp_path / "run")
    assert line.endswith("0.jpg: ran out of memory")
