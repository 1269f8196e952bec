"""The largest files that we read."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, PngImagePlugin

MAX_PIXELS = 256_000_000  # Phones reach 200 megapixels.
MAX_METADATA_BYTES = 256 * 2**20  # Editors have been known to leave 100 MB of history.

_OURS = {
    (Image, "MAX_IMAGE_PIXELS"): MAX_PIXELS,
    (PngImagePlugin, "MAX_TEXT_CHUNK"): MAX_METADATA_BYTES,
    (PngImagePlugin, "MAX_TEXT_MEMORY"): MAX_METADATA_BYTES,
}
_lock = threading.Lock()
_saved: list[dict] = []  # The program's own limits, once for each reader at work.


def too_large(path: Path) -> ValueError:
    return ValueError(f"{path}: larger than the limit of {MAX_PIXELS // 10**6} megapixels")


@contextmanager
def our_limits() -> Iterator[None]:
    """Pillow's limits are global, so the program gets its own back when the last reader is done."""
    with _lock:
        _saved.append(_saved[0] if _saved else _exchange(_OURS))
    try:
        yield
    finally:
        with _lock:
            theirs = _saved.pop()
            if not _saved:
                _exchange(theirs)


def _exchange(limits: dict) -> dict:
    before = {place: getattr(*place) for place in limits}
    for (module, name), limit in limits.items():
        setattr(module, name, limit)
    return before
