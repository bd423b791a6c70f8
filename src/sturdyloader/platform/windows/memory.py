"""Shared memory as nameless sections of the paging file."""

import ctypes
import errno
import os
import tempfile
from collections.abc import Callable
from typing import IO

from sturdyloader.platform.handles import Handle, Region
from sturdyloader.platform.windows import api

PAGING_FILE_ADVICE = (
    "Windows reserves RAM or paging file for all that a process may use, which is gigabytes for "
    "each one that loads a CUDA build of torch. Use fewer workers, or enlarge the paging file "
    "under System > Advanced system settings > Performance > Advanced > Virtual memory."
)

_PAGING_FILE = -1
_READ_WRITE = 4
_MAP_COPY, _MAP_WRITE, _MAP_READ = 1, 2, 4
_PAGING_FILE_TOO_SMALL = 1455
_NO_MEMORY = (8, 14, 1450)


class Segment:
    """A piece of shared memory, committed whole. Other processes reach it through `handle`."""

    GROWS = False

    def __init__(self, handle: Handle | None = None, size: int = 0) -> None:
        self.size = size
        self.handle = handle or Handle(
            api.CreateFileMapping(_PAGING_FILE, None, _READ_WRITE, *divmod(size, 1 << 32), None)
        )

    @classmethod
    def holding(cls, write: Callable[[IO[bytes]], None]) -> tuple["Segment", int]:
        """Return a segment with what `write` puts into a file, and its size."""
        with tempfile.TemporaryFile() as file:  # as the size must be known first
            write(file)
            size = file.tell()
            file.seek(0)
            segment = cls(size=size)
            mapping = Mapping(segment, size)
            file.readinto((ctypes.c_char * size).from_address(mapping.address))
        return segment, size

    def reserve(self, start: int, end: int) -> None:
        raise OSError(errno.EFBIG, "a section cannot grow")

    def discard(self) -> None:
        """Its pages are freed once no process maps them."""
        self.handle.close()


class Mapping(Region):
    def __init__(
        self, segment: Segment, size: int, *, private: bool = False, read_only: bool = False
    ) -> None:
        """What is written to a `private` one stays in this process."""
        self.size = size
        self._unmap = api.UnmapViewOfFile
        access = _MAP_COPY if private else _MAP_READ if read_only else _MAP_WRITE
        self.address = api.MapViewOfFile(segment.handle.fileno(), access, 0, 0, size)

    def make_private(self, segment: Segment) -> None:
        """Nothing to do: only a fork would share this view with its holder."""

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address)


def error_number(error: BaseException) -> int | None:
    """Return what `explain_shortage` takes, if `error` has it."""
    code = getattr(error, "winerror", None)
    if code == _PAGING_FILE_TOO_SMALL:
        return _PAGING_FILE_TOO_SMALL
    if code in _NO_MEMORY or isinstance(error, MemoryError):
        return errno.ENOMEM
    return getattr(error, "errno", None)


def explain_shortage(code: int | None) -> str:
    """Name the limit behind the error number `code`, and how to lift it."""
    if code == _PAGING_FILE_TOO_SMALL:
        return f"The paging file is too small (error 1455). {PAGING_FILE_ADVICE}"
    if code in (errno.ENOMEM, errno.EAGAIN):
        return f"There is not enough memory. {PAGING_FILE_ADVICE}"
    return f"{os.strerror(code) if code else 'Unknown error'}."


def explain_exception(error: BaseException) -> str:
    """Return what a worker's exception fails to say about its cause, if anything."""
    is_known = error_number(error) == _PAGING_FILE_TOO_SMALL or "code: <1455>" in repr(error.args)
    return explain_shortage(_PAGING_FILE_TOO_SMALL) if is_known else ""
