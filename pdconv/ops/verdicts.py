"""Keeps the trials' verdicts on disk, so that a machine pays for each once."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch


class Verdict(NamedTuple):
    right: bool  # whether our kernels may run a call
    faster: bool  # and whether they should
    reason: str

    @staticmethod
    def stock(reason: str) -> "Verdict":
        return Verdict(False, False, reason)


def load(machine: str, call_class: str) -> Verdict | None:
    """None if there is no verdict, or a damaged one."""
    try:
        stored = json.loads(_path(machine, call_class).read_bytes())
        verdict = Verdict(**stored["verdict"])
        intact = stored["class"] == call_class and list(map(type, verdict)) == [bool, bool, str]
    except (OSError, RuntimeError, ValueError, TypeError, KeyError):
        return None
    return verdict if intact else None


def store(machine: str, call_class: str, verdict: Verdict) -> None:
    """Each verdict is a file that appears whole, since several ranks may write at once."""
    content = {"machine": machine, "class": call_class, "verdict": verdict._asdict()}
    with suppress(OSError, RuntimeError):  # a read-only cache only means another trial next time
        path = _path(machine, call_class)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps(content, indent=1))
            draft.replace(path)


def cache_folder() -> Path:
    if chosen := os.environ.get("PDCONV_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pdconv")


def _path(machine: str, call_class: str) -> Path:
    versions = f"{machine} {torch.__version__} {_code_digest()}"
    name = f"{_digest(call_class.encode())}.json"
    return cache_folder() / "verdicts" / _digest(versions.encode()) / name


@cache
def _code_digest() -> str:
    """Of our kernels, and of the operators that call them and that they are raced against."""
    package = Path(__file__).parents[1]
    patterns = ("kernels/**/*.py", "kernels/_cuda*.so", "ops/*.py")
    files = sorted(file for pattern in patterns for file in package.glob(pattern))
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
