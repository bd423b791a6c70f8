"""Having a worker's allocator reuse what it frees.

glibc hands large blocks straight back to the kernel, so that every batch pays a page fault for each
page that it touches. For large batches that is most of the work. Blocks that are much larger than a
batch are still handed back: `calloc` has to clear a reused block, which would make all of a sparse
`np.zeros` resident.
"""

import ctypes
import os
import time
from typing import Any

from sturdyloader.platform import IS_LINUX

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MOST_KEPT = 1 << 30  # free bytes at the top of the heap
_LEAST_KEPT = 32 << 20  # glibc itself reuses blocks up to this size
_BATCHES_KEPT = 2
_COUNTING_SHARE = 0.01  # of a worker's time

_libc: Any = ctypes.CDLL(None) if IS_LINUX else None


def _is_ours_to_tune() -> bool:
    """Only glibc's, and not if the user has tuned or replaced it."""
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


class _HeapInfo(ctypes.Structure):
    _fields_ = (("others", ctypes.c_uint * 8), ("free", ctypes.c_uint), ("top", ctypes.c_uint))


class Reuse:
    """Call `tick` after each batch. A worker keeps only two batches' worth of free memory."""

    def __init__(self, wanted: bool) -> None:
        self._is_on = wanted and _is_ours_to_tune()
        self._due = 0.0
        if self._is_on:
            _libc.mallinfo.restype = _HeapInfo  # mallinfo2 is too new for many clusters
            self._inherited = _libc.mallinfo().free
            self._largest = _LEAST_KEPT
            _libc.mallopt(_M_MMAP_THRESHOLD, self._largest)
            _libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)

    def tick(self, batch_size: int) -> None:
        if self._is_on and (began := time.monotonic()) > self._due:
            cpu, free = time.thread_time(), _libc.mallinfo().free
            # Counting walks the heap, which takes long if the trainer left it in pieces. A wait for
            # a core must not put off the next count: until then, free memory passes for a leak.
            self._due = began + max(0.01, (time.thread_time() - cpu) / _COUNTING_SHARE)
            kept = max(_LEAST_KEPT, _BATCHES_KEPT * batch_size)
            if kept > self._largest:
                self._largest = kept
                _libc.mallopt(_M_MMAP_THRESHOLD, min(kept, _MOST_KEPT))  # old releases refuse it
            if free > self._inherited + kept:
                release_free_memory()
