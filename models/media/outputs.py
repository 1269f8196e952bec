"""Keeping outputs off the files that users own."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..files import remove_unfinished

# Written into every picture and video that we make, so that a later run can tell them apart.
SIGNATURE = "pdconv predict"


def file_identity(path: Path) -> tuple[int, int] | None:
    """Equal for two paths to one file, by link or by spelling. None if there is no file."""
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_dev, status.st_ino


def protect_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    owners = {file_identity(path): path for path in inputs}
    owners.pop(None, None)
    for output in outputs:
        if owner := owners.get(file_identity(output)):
            raise ValueError(f"writing {output} would overwrite the input {owner}")


def check_named_output(path: Path, suffixes: tuple[str, ...], inputs: Iterable[Path]) -> None:
    """For an output that the user names. The suffix catches arguments given in the wrong place."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    protect_inputs([path], inputs)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_unfinished(path.parent)
