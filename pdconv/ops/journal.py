"""Records what runs each call, for `pdconv.explain`, and warns when a kernel is lost."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Entry:
    operator: str
    native: bool  # whether our kernels ran
    reason: str
    # The paths that the kernels took.
    forward: str = ""
    backward: str = ""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entries: list[Entry] | None = None


thread = _Thread()
_warned: set[str] = set()


@contextmanager
def recording() -> Iterator[list[Entry]]:
    """Yields the entries of this thread's calls. Their backward fills them in on any thread."""
    previous = thread.entries
    thread.entries = []
    try:
        yield thread.entries
    finally:
        thread.entries = previous


def warn_once(device_type: str, cause: str) -> None:
    """One cause, such as an old driver, fails many kernels, so only the first is told."""
    if device_type not in _warned:
        _warned.add(device_type)
        warnings.warn(
            f"pdconv runs unaccelerated on {device_type} where it must, because {cause}. "
            "pdconv.explain(model, *inputs) shows the layers that this affects.",
            stacklevel=2,
        )
