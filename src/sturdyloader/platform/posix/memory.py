"""Shared memory as a memfd, or as an unlinked file."""

import contextlib
import ctypes
import errno
import mmap
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from typing import IO

from sturdyloader.platform import IS_LINUX
from sturdyloader.platform.handles import Handle, Region
from sturdyloader.text.units import size_text

# The mmap module keeps a descriptor per mapping and cannot remap in place; libc can.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value
_MAP_FIXED = 0x10
_MAP_POPULATE = getattr(mmap, "MAP_POPULATE", 0) if IS_LINUX else 0
_MFD_CLOEXEC = 1
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_ZEROS = 1 << 20


class Segment:
    """A piece of shared memory. Other processes reach it through `handle`."""

    GROWS = True

    def __init__(self, handle: Handle | None = None, size: int = 0) -> None:
        self.handle = handle or Handle(create_file())
        if size:
            self.reserve(0, size)

    @classmethod
    def holding(cls, write: Callable[[IO[bytes]], None]) -> tuple["Segment", int]:
        """Return a segment with what `write` puts into a file, and its size."""
        segment = cls()
        with open(segment.handle.fileno(), "wb", closefd=False) as file:
            write(file)
        return segment, segment.size

    @property
    def size(self) -> int:
        return os.fstat(self.handle.fileno()).st_size

    def reserve(self, start: int, end: int) -> None:
        """Grow to `end` bytes with real pages, so that a shortage is an error and not SIGBUS."""
        if end > resource.getrlimit(resource.RLIMIT_FSIZE)[0] >= 0:
            # Trying would also raise SIGXFSZ, which not every program ignores.
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        descriptor = self.handle.fileno()
        if sys.platform == "linux" and IS_LINUX:
            try:
                os.posix_fallocate(descriptor, start, end - start)
                return
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
        zeros, start = memoryview(bytes(_ZEROS)), max(start, self.size)
        while start < end:
            start += os.pwrite(descriptor, zeros[: end - start], start)

    def discard(self) -> None:
        """Free the pages at once, whoever else still maps them."""
        with contextlib.suppress(OSError):
            os.ftruncate(self.handle.fileno(), 0)
        self.handle.close()


class Mapping(Region):
    def __init__(
        self, segment: Segment, size: int, *, private: bool = False, read_only: bool = False
    ) -> None:
        """What is written to a `private` one stays in this process."""
        self.size = size
        self._unmap = _libc.munmap
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED | _MAP_POPULATE
        self._access = mmap.PROT_READ | (0 if read_only else mmap.PROT_WRITE)
        self.address = self._map(segment, None, flags)

    def make_private(self, segment: Segment) -> None:
        """Keep address and content, but make later writes copy-on-write like ordinary memory."""
        self._map(segment, self.address, mmap.MAP_PRIVATE | _MAP_FIXED)

    def _map(self, segment: Segment, address: int | None, flags: int) -> int:
        descriptor = segment.handle.fileno()
        result: int = _libc.mmap(address, self.size, self._access, flags, descriptor, 0)
        if result == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        return result

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)


def _memfd_create(name: str) -> int:
    """For a Python that was built against a glibc without it, as conda's are."""
    arguments = name.encode(), ctypes.c_ulong(_MFD_CLOEXEC)
    if hasattr(_libc, "memfd_create"):
        descriptor = _libc.memfd_create(*arguments)
    else:  # before glibc 2.27; a call with the number -1 just fails
        number = _SYS_MEMFD_CREATE.get(os.uname().machine, -1)
        descriptor = _libc.syscall(ctypes.c_long(number), *arguments)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return int(descriptor)


def create_file() -> int:
    if IS_LINUX:
        with contextlib.suppress(OSError):
            return int(getattr(os, "memfd_create", _memfd_create)("sturdyloader"))
    # Some sandboxes refuse memfd too. macOS's shm_open would not do: it is sized only once.
    try:
        return _unlinked_file(None)
    except OSError:  # Python checks TMPDIR only once, and a long run can outlive the folder
        return _unlinked_file("/tmp")


def _unlinked_file(folder: str | None) -> int:
    with tempfile.TemporaryFile(prefix="sturdyloader", dir=folder) as file:
        return os.dup(file.fileno())


_LIMITS = {
    errno.EFBIG: (resource.RLIMIT_FSIZE, "file size", "-f"),
    errno.ENOMEM: (resource.RLIMIT_AS, "address space", "-v"),
    errno.EMFILE: (resource.RLIMIT_NOFILE, "open files", "-n"),
    errno.EAGAIN: (resource.RLIMIT_NPROC, "processes", "-u"),
}


def error_number(error: BaseException) -> int | None:
    """Return what `explain_shortage` takes, if `error` has it."""
    return errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)


def explain_exception(error: BaseException) -> str:
    """Return what a worker's exception fails to say about its cause. Here they all say enough."""
    return ""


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
    if code == errno.ENOSPC and not IS_LINUX:
        return f"{reason}. Free some space in {tempfile.gettempdir()}, or point TMPDIR elsewhere."
    if code in (errno.ENOMEM, errno.ENOSPC):
        return f"{reason}. Give the job more memory, or use fewer workers or smaller batches."
    return f"{reason}."
