"""Damaged and foreign weights and checkpoints are named with the cause, and nothing is changed."""

import io
import os
import re

import pytest
import safetensors.torch
import torch
from pdconv.models.authors import read_checkpoint

from pdconv import models

from ..support.commands import contents, write_pairs


def pickled(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return file.getvalue()


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


VALUES = torch.arange(1000.0)
FOREIGN = {"fc.weight": VALUES}
TRAINING = {"format": "pdconv training checkpoint", "version": 1}
NEWER = {"pdconv": '{"version": 2}'}
NOT_SAFETENSORS, NOT_TORCH = "cut short, or not a safetensors", "cut short, or not a PyTorch"
# Each file's content, and what is said of it as a.safetensors, a.pth and checkpoint.pt.
FILES = {
    "empty": (b"", "is empty", "is empty", "is empty"),
    "folder": (None, "is a folder", "is a folder", "is a folder"),
    "jpeg": (b"\xff\xd8\xff\xe0\0\x10JFIF" + bytes(99), NOT_SAFETENSORS, NOT_TORCH, NOT_TORCH),
    "web page": (b"<!DOCTYPE html><title>404</title>", NOT_SAFETENSORS, NOT_TORCH, NOT_TORCH),
    "other safetensors": (safetensors.torch.save(FOREIGN), "not written by", NOT_TORCH, NOT_TORCH),
    "newer weights": (safetensors.torch.save(FOREIGN, NEWER), "version 2", NOT_TORCH, NOT_TORCH),
    "other network": (pickled(FOREIGN), NOT_SAFETENSORS, "it lacks backbone", "not written by"),
    "list": (pickled([1, 2]), NOT_SAFETENSORS, "does not hold a network's", "not written by"),
    "code": (pickled(MakesFolder()), NOT_SAFETENSORS, "run Python code", "run Python code"),
    "changed byte": (
        pickled(FOREIGN).replace(VALUES[500:502].numpy().tobytes(), bytes(8)),
        *(NOT_SAFETENSORS, "is damaged", "is damaged"),
    ),
    "bare checkpoint": (pickled(TRAINING), NOT_SAFETENSORS, "is for resuming a run", "is damaged"),
    "newer checkpoint": (
        pickled(TRAINING | {"version": 3}),
        *(NOT_SAFETENSORS, "is for resuming a run", "version 3, and this pdconv reads version 2"),
    ),
}
TRAIN = ("train", "--data", "data", "-o", "run", "-q", "--device", "cpu")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pairs(tmp_path / "data/images", tmp_path / "data/masks", "a")


def place(path, content):
    path.parent.mkdir(exist_ok=True)
    path.mkdir() if content is None else path.write_bytes(content)


@pytest.mark.parametrize("name", ["a.safetensors", "a.pth"])
@pytest.mark.parametrize("kind", FILES)
def test_as_weights(tmp_path, fails, kind, name):
    content, cause = FILES[kind][0], FILES[kind][2 if name == "a.pth" else 1]
    message = f"{re.escape(name)} .*{cause}"
    place(tmp_path / name, content)
    before = sorted(tmp_path.rglob("*")), contents(tmp_path)

    with pytest.raises((ValueError, IsADirectoryError), match=message):
        models.create("pidinet-tiny-l", name)
    # The search for a network that fits is slow, and the same for every command.
    commands = [("predict", "data/images", "-o", "out"), ("export", "-o", "new/a.onnx"), TRAIN]
    for command in commands[:1] if "lacks" in cause else commands:
        assert re.search(message, fails(*command, "--weights", name, "--model", "pidinet-tiny-l"))
        unnamed = fails(*command, "--weights", name)
        assert re.search("name it with --model" if "lacks" in cause else message, unnamed)
    assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before


@pytest.mark.parametrize("kind", FILES)
def test_as_a_runs_checkpoint(tmp_path, fails, kind):
    content, *_, cause = FILES[kind]
    place(tmp_path / "run/checkpoint.pt", content)
    place(tmp_path / "run/weights.safetensors", b"the last weights")
    before = contents(tmp_path)
    assert re.search(rf"checkpoint\.pt .*{cause}", fails(*TRAIN, "--model", "pidinet-tiny-l"))
    assert contents(tmp_path).items() >= before.items()


@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy"])
def test_a_cut_at_any_point_is_refused(tmp_path, form):
    network = models.create("pidinet-tiny-l")
    path = tmp_path / ("a.safetensors" if form == "safetensors" else "a.pth")
    if form == "safetensors":
        models.save(network, path)
    else:
        torch.save(network.state_dict(), path, _use_new_zipfile_serialization=form == "zip")
    size = path.stat().st_size
    for length in sorted({*range(1, 30), *range(1, size, size // 30), size - 1}, reverse=True):
        os.truncate(path, length)
        with pytest.raises(ValueError, match="is damaged, cut short"):
            models.load(path) if form == "safetensors" else read_checkpoint(path)
