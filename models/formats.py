"""What reading weight files and checkpoints has in common, so that each refusal names its cause."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

State = dict[str, Tensor]
WEIGHTS_SUFFIX = ".safetensors"
TRAINING_CHECKPOINT = "pdconv training checkpoint"


def check_has_content(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a file")
    with path.open("rb") as file:
        if not file.read(1):
            raise ValueError(f"{path} is empty")


def check_version(path: Path, found: object, supported: int) -> None:
    if found != supported:
        advice = ": upgrade it" if isinstance(found, int) and found > supported else ""
        raise ValueError(
            f"{path} has format version {found}, and this pdconv reads version {supported}{advice}"
        )


def read_torch_file(path: Path) -> Any:
    """What `torch.save` wrote, on the CPU, if that is only tensors and plain values."""
    check_has_content(path)
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            _verify_checksums(file)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            cause = "is damaged, cut short, or not a PyTorch checkpoint"
            if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
                cause = f"is refused, as loading it would run Python code ({refused[1]})"
            raise ValueError(f"{path} {cause}") from error


def _verify_checksums(file: BinaryIO) -> None:
    """PyTorch writes them, unless told not to, but would load a tensor that fails its own."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.CRC:
                    archive.read(member)
    file.seek(0)
