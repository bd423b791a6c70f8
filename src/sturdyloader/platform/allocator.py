"""Having a worker's allocator reuse what it frees.

glibc hands large blocks straight back to the kernel, so that every batch pays a page fault for each
page that it touches. For large batches that is most of the work.
"""

import ctypes
import os
import time

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_MOST_KEPT = 1 << 30  # free bytes at the top of the heap
_RELEASE_SECONDS = 20.0

_libc = ctypes.CDLL(None)


def _is_ours_to_tune() -> bool:
    """Not if the user has tuned glibc's allocator, or replaced it."""
    names = [name for name in os.environ if name.startswith("MALLOC_") and name.endswith("_")]
    if names or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", ""):
        return False
    try:
        in_use, glibcs = _libc.malloc, ctypes.CDLL("libc.so.6").malloc
    except (OSError, AttributeError):
        return False
    address, own = (ctypes.cast(function, ctypes.c_void_p).value for function in (in_use, glibcs))
    return address == own and hasattr(_libc, "gnu_get_libc_version")


def release_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


class Reuse:
    """Call `tick` after each batch. Freed memory that is no longer reused goes back in time."""

    def __init__(self, wanted: bool) -> None:
        self._is_on = wanted and _is_ours_to_tune()
        self._due = time.monotonic() + _RELEASE_SECONDS
        if self._is_on:
            _libc.mallopt(_M_MMAP_MAX, 0)
            _libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)

    def tick(self) -> None:
        if self._is_on and time.monotonic() > self._due:
            release_free_memory()
            self._due = time.monotonic() + _RELEASE_SECONDS
