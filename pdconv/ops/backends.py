"""The user's choice of what runs the operators."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

BACKENDS = ("auto", "native", "reference")


def _checked(name: str, source: str = "backend") -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {BACKENDS}, not {name!r}")
    return name


class _Process:
    def __init__(self) -> None:
        self.backend = _checked(os.environ.get("PDCONV_BACKEND") or "auto", "PDCONV_BACKEND")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None


_process = _Process()
_thread = _Thread()


def get_backend() -> str:
    """The backend in force in this thread."""
    return _thread.backend or _process.backend


def set_backend(name: str) -> None:
    """Selects what runs pdconv's operators in the whole process, as PDCONV_BACKEND does.

    "auto", the default, picks the fastest that is right. "reference" is plain PyTorch. "native" is
    our kernels, and raises with the reason where none applies.
    """
    _process.backend = _checked(name)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Overrides `set_backend` in this thread, for the length of a `with` block."""
    previous = _thread.backend
    _thread.backend = _checked(name)
    try:
        yield
    finally:
        _thread.backend = previous
