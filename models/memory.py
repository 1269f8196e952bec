"""Bounding what waits in queues, and saying which file the memory ran out on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# The decoded pixels that one queue may hold: two photos of 24 megapixels, or five of 12.
QUEUE_BYTES = 256 * 2**20


class OutOfMemory(MemoryError):
    """One that names its file."""


@contextmanager
def naming_memory_faults(subject: object) -> Iterator[None]:
    """Turns each library's way of running out of memory into one error about `subject`."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not isinstance(error, OutOfMemory):
            raise OutOfMemory(f"{subject}: ran out of memory") from error
        raise


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # PyTorch on a CPU, C++ libraries and Pillow's codecs say so only in words.
    phrases = ("can't allocate memory", "not enough memory", "bad_alloc", "out of memory")
    is_ours = isinstance(error, ValueError) or getattr(error, "filename", None)
    return not is_ours and any(phrase in str(error).lower() for phrase in phrases)
