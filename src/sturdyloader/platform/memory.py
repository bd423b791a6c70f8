"""Nameless shared memory, which the system frees when its last user ends."""

import contextlib
import ctypes
import errno
import mmap
import os
import resource
import tempfile
from typing import Any

from sturdyloader.platform.handles import Handle
from sturdyloader.units import size_text

# The mmap module keeps a descriptor per mapping and cannot remap in place; libc can.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value
_MAP_FIXED = 0x10
_MAP_POPULATE = getattr(mmap, "MAP_POPULATE", 0)


class Segment:
    """A growable piece of shared memory. Other processes reach it through `handle`."""

    def __init__(self, handle: Handle | None = None) -> None:
        self.handle = handle or Handle(_create_file())

    @property
    def size(self) -> int:
        return os.fstat(self.handle.fileno()).st_size

    def reserve(self, start: int, end: int) -> None:
        """Grow to `end` bytes with real pages, so that a shortage is an error and not SIGBUS."""
        if end > resource.getrlimit(resource.RLIMIT_FSIZE)[0] >= 0:
            # Trying would also raise SIGXFSZ, which not every program ignores.
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.handle.fileno(), start, end - start)
        else:
            os.ftruncate(self.handle.fileno(), end)

    def discard(self) -> None:
        """Free the pages at once, whoever else still maps them."""
        with contextlib.suppress(OSError):
            os.ftruncate(self.handle.fileno(), 0)
        self.handle.close()


class Mapping:
    """A segment in this process's address space, for as long as this object lives."""

    address = 0

    def __init__(self, segment: Segment, size: int) -> None:
        self.size = size
        self._unmap = _libc.munmap
        self.address = self._map(segment, None, mmap.MAP_SHARED | _MAP_POPULATE)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.size,),
            "data": (self.address, False),
        }

    def make_private(self, segment: Segment) -> None:
        """Keep address and content, but make later writes copy-on-write like ordinary memory."""
        self._map(segment, self.address, mmap.MAP_PRIVATE | _MAP_FIXED)

    def _map(self, segment: Segment, address: int | None, flags: int) -> int:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        result: int = _libc.mmap(address, self.size, access, flags, segment.handle.fileno(), 0)
        if result == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        return result

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)


def _create_file() -> int:
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create("sturdyloader")
    # Some sandboxes refuse memfd. An unlinked file also leaves nothing behind.
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


_LIMITS = {
    errno.EFBIG: (resource.RLIMIT_FSIZE, "file size", "-f"),
    errno.ENOMEM: (resource.RLIMIT_AS, "address space", "-v"),
    errno.EMFILE: (resource.RLIMIT_NOFILE, "open files", "-n"),
    errno.EAGAIN: (resource.RLIMIT_NPROC, "processes", "-u"),
}


def explain_shortage(code: int | None) -> str:
    """Name the limit behind the error number `code`, and how to lift it."""
    reason = os.strerror(code) if code else "Unknown error"
    if code in _LIMITS:
        which, name, flag = _LIMITS[code]
        limit = resource.getrlimit(which)[0]
        if limit != resource.RLIM_INFINITY:
            amount = size_text(limit) if flag in ("-f", "-v") else str(limit)
            return f"{reason}: the limit on {name} is {amount}. Raise it with `ulimit {flag}`."
    if code == errno.EAGAIN:
        return f"{reason}: the job has too many processes. Raise its limit or use fewer workers."
    if code in (errno.ENOMEM, errno.ENOSPC):
        return f"{reason}. Give the job more memory, or use fewer workers or smaller batches."
    return f"{reason}."
