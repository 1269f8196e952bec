"""Has glibc keep the memory that one pass frees for the next."""

import ctypes
import platform

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8


def keep_freed_memory(one_arena: bool = False) -> bool:
    """Returns whether glibc agreed. It affects the whole process, so the library never calls it.

    By default large tensors go back to the system when freed, and every step faults them in afresh.
    Other threads' arenas do that all the same, unless they share `one_arena`.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    if one_arena:
        mallopt(M_ARENA_MAX, 1)
    return bool(mallopt(M_MMAP_MAX, 0) and mallopt(M_TRIM_THRESHOLD, -1))
