"""A run's folder: its checkpoint, its weights, and what may be replaced there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ..files import atomic_path

FORMAT = "pdconv training checkpoint"
VERSION = 1
# Under older versions of filelock, a killed run's loading processes keep its lock for 5 seconds.
LOCK_SECONDS = 10


def remove_unfinished(path: Path) -> None:
    """Removes what killed writers of `path` left beside it. The caller holds the folder's lock."""
    for leftover in path.parent.glob(f".{'[0-9a-f]' * 32}{path.suffix}"):
        leftover.unlink()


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
        header = {"format": FORMAT, "version": VERSION, "settings": self.settings}
        with atomic_path(self.checkpoint) as partial, open(partial, "wb") as file:
            torch.save(header | state, file)

    def read(self) -> dict[str, Any] | None:
        """The state to resume from, or None for a new run."""
        remove_unfinished(self.checkpoint)
        remove_unfinished(self.weights)
        if not os.path.lexists(self.checkpoint):
            if os.path.lexists(self.weights):  # A run writes its first checkpoint before these.
                raise ValueError(f"a new run would replace {self.weights}; choose another folder")
            return None
        try:
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler raises many kinds.
            raise ValueError(f"{self.checkpoint} is damaged or is not a checkpoint") from error
        if not isinstance(state, dict) or state.get("format") != FORMAT:
            raise ValueError(f"{self.checkpoint} was not written by pdconv train")
        if state["version"] != VERSION:
            raise ValueError(
                f"{self.checkpoint} has format version {state['version']}; "
                f"this pdconv reads version {VERSION}"
            )
        changes = [
            f"{name} was {state['settings'].get(name)} and is now {value}"
            for name, value in self.settings.items()
            if state["settings"].get(name) != value
        ]
        if changes:
            raise ValueError(
                f"{self.path} holds another run ({'; '.join(changes)}); "
                "repeat its settings to resume it, or choose another folder"
            )
        return state
