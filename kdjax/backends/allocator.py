"""The allocators, which decide how much a step pays for its buffers."""

import ctypes
import functools
import mmap
import os
import platform
from typing import Any

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from malloc.h


def keep_freed_memory() -> None:
    """Or glibc returns each step's buffers to the system, only to fault them in again.

    It is for a process that is ours, and must come before JAX starts.
    """
    if glibc := _glibc():
        # Only the first arena can keep a buffer of over 64 MB, so all threads share it.
        for option, value in ((_TRIM_THRESHOLD, 2**31 - 1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
            glibc.mallopt(option, value)


def leave_room_on_gpus() -> None:
    """Or JAX takes three quarters of each at its start, and a PyTorch teacher has too little."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def unload(array: Any) -> None:
    """If it is a view of a file, lets go of the pages that have been read."""
    while hasattr(array, "base"):
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(array, "madvise") and memoryview(array).readonly:
        array.madvise(mmap.MADV_DONTNEED)


class Trimmer:
    """Returns freed memory to the system whenever the heap has had to grow.

    What compiling leaves free, and a hole that a step's buffer has outgrown, are of no more use.
    """

    GROWTH = 2**24  # bytes

    def __init__(self, always: bool = False) -> None:
        """`always` is for steps so long that taking their memory afresh costs them little."""
        self._end, self._always = 0, always

    def __call__(self) -> None:
        if (glibc := _glibc()) and (
            (end := glibc.sbrk(0)) > self._end + self.GROWTH or self._always
        ):
            glibc.malloc_trim(0)
            self._end = end


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    glibc = ctypes.CDLL(None)
    glibc.sbrk.argtypes, glibc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    return glibc
