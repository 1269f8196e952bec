"""A run's folder: its checkpoint, its weights, and what may be replaced there."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ..files import atomic_path, remove_unfinished
from ..formats import TRAINING_CHECKPOINT, check_version, read_torch_file
from .recipes import Recipe

VERSION = 2
IMAGE_STAGE = "image-stage"  # The subfolder of a video network's first stage.
# Under older versions of filelock, a killed run's loading processes keep its lock for 5 seconds.
LOCK_SECONDS = 10


@contextmanager
def exclusive_use(folder: Path) -> Iterator[None]:
    """Keeps other runs out of `folder`. The system drops the lock if this process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".pdconv.lock").acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise OSError(f"another run is training in {folder}") from None
    with held:
        yield


@dataclass(frozen=True)
class RunFolder:
    """`settings` tell this run from any other, which must not take over its files."""

    path: Path
    settings: dict[str, Any]

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def weights(self) -> Path:
        return self.path / "weights.safetensors"

    def write(self, state: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        header = {"format": TRAINING_CHECKPOINT, "version": VERSION, "settings": self.settings}
        # Writing a file itself, PyTorch would not say that the disk is full.
        content = io.BytesIO()
        torch.save(header | state, content)
        with atomic_path(self.checkpoint) as partial:
            partial.write_bytes(content.getbuffer())

    def read(self) -> dict[str, Any] | None:
        """The state to resume from, or None for a new run."""
        remove_unfinished(self.path)
        if not os.path.lexists(self.checkpoint):
            if os.path.lexists(self.weights):  # A run writes its first checkpoint before these.
                raise ValueError(f"a new run would replace {self.weights}; choose another folder")
            return None
        state = self.load()
        # A setting that is newer than the run has a default that does what the run did.
        before = _as_json(asdict(Recipe()) | state["settings"])
        changes = [
            f"{name} was {before.get(name)} and is now {value}"
            for name, value in _as_json(self.settings).items()
            if before.get(name) != value
        ]
        if changes:
            raise ValueError(
                f"{self.path} holds another run ({'; '.join(changes)}); "
                "repeat its settings to resume it, or choose another folder"
            )
        return state

    def load(self) -> dict[str, Any]:
        """The checkpoint in the current format, whichever run wrote it."""
        try:
            state = read_torch_file(self.checkpoint)
        except ValueError as error:
            advice = "choose another folder"
            if self.weights.is_file():
                advice += f", where --weights {self.weights} would go on from the last weights"
            raise ValueError(f"{error}; {advice}") from error
        if not isinstance(state, dict) or state.get("format") != TRAINING_CHECKPOINT:
            raise ValueError(f"{self.checkpoint} was not written by pdconv train")
        if state.get("version") != 1:
            check_version(self.checkpoint, state.get("version"), VERSION)
        if not isinstance(state.get("settings"), dict):
            raise ValueError(f"{self.checkpoint} is damaged: it does not record its settings")
        return _from_version_1(state) if state["version"] == 1 else state


def started_in_version(folder: Path) -> int:
    """The format's version when the run in `folder` began, whose defaults it keeps."""
    for run in (RunFolder(folder, {}), RunFolder(folder / IMAGE_STAGE, {})):
        if os.path.lexists(run.checkpoint):
            return run.load()["settings"]["started_in_version"]
    return VERSION


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Adds the settings that version 1 lacked, at the values that stand for what it did."""
    added = {
        "started_in_version": 1,
        "object_values": "",
        "ignore_values": "",
        "validation": None,
    }
    return state | {"version": 2, "settings": state["settings"] | added}


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """Equal whether a sequence came as a list or as a tuple."""
    return json.loads(json.dumps(settings))
