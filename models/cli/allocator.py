"""Has glibc keep the memory that one pass frees for the next."""

import ctypes
import platform

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
LARGEST_INT = 2**31 - 1


def keep_freed_memory() -> None:
    """By default large tensors go back to the system when freed, and every step faults them in
    afresh. This affects the whole process, so only the command does it, never the library."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, LARGEST_INT)
        mallopt(M_ARENA_MAX, 1)  # Other threads' arenas would give memory back all the same.
