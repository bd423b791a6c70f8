"""The descriptors that a launcher's workers inherit, and with them one position in each file."""

import contextlib
import os
import stat
import sys
from typing import NamedTuple

from sturdyloader.platform import IS_LINUX


class _Inherited(NamedTuple):
    identity: tuple[int, int]
    position: int | None  # in a regular file, before any worker had moved it


Record = dict[int, _Inherited]

_inherited: Record = {}


def record(earlier: Record | None = None) -> Record:
    """In the launcher, before it forks. An `earlier` one's workers may have moved in the files."""
    _inherited.clear()
    for descriptor in _open_descriptors():
        with contextlib.suppress(OSError):
            is_regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
            position = os.lseek(descriptor, 0, os.SEEK_CUR) if is_regular else None
            known = _Inherited(_identity(descriptor), position)
            before = (earlier or {}).get(descriptor, known)
            _inherited[descriptor] = before if before.identity == known.identity else known
    return dict(_inherited)


def close_all() -> None:
    """In a worker that is about to exit."""
    os.closerange(3, max(_open_descriptors(), default=0) + 1)


def _open_descriptors() -> list[int]:
    try:
        return list(map(int, os.listdir("/proc/self/fd" if IS_LINUX else "/dev/fd")))
    except OSError:
        return []


def let_go() -> None:
    """In the launcher: close those files, but keep their numbers from being used again."""
    with contextlib.suppress(OSError), open(os.devnull) as nothing:
        for descriptor, known in _inherited.items():
            if known.position is not None and is_shared(descriptor):
                os.dup2(nothing.fileno(), descriptor)


def has_launcher() -> bool:
    return bool(_inherited)


def is_shared(descriptor: int) -> bool:
    known = _inherited.get(descriptor)
    with contextlib.suppress(OSError):
        return descriptor > 2 and known is not None and known.identity == _identity(descriptor)
    return False


def readers() -> list[int]:
    """List the files that `separate` may be used on in any worker.

    One that is also open for writing may be a log, and a new opening would not hold a lock.
    """
    found = []
    for descriptor, known in _inherited.items() if sys.platform != "win32" else ():
        is_file = known.position is not None and is_shared(descriptor)
        if is_file and _flags(descriptor) & vars(os)["O_ACCMODE"] == os.O_RDONLY:
            with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{descriptor}") as facts:
                found += [descriptor] * ("lock:" not in facts.read())
    return found


def first_position(descriptor: int) -> int | None:
    """Return where the first workers found a regular file that is still shared."""
    return _inherited[descriptor].position if is_shared(descriptor) else None


def separate_all() -> None:
    """In a fork that must not move its parent's place in any file."""
    record()
    for descriptor in list(_inherited):
        separate(descriptor)


def separate(descriptor: int, position: int | None = None) -> bool:
    """Give this process its own position in a shared file: by default, where workers found it."""
    if sys.platform == "win32" or not is_shared(descriptor):
        return True
    if not IS_LINUX or (first := _inherited[descriptor].position) is None:
        return False
    flags = _flags(descriptor)
    flags &= os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | vars(os)["O_DIRECT"]
    try:
        own = os.open(f"/proc/self/fd/{descriptor}", flags)
        try:
            os.lseek(own, first if position is None else position, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
        finally:
            os.close(own)
    except OSError:
        return False
    del _inherited[descriptor]
    return True


def _flags(descriptor: int) -> int:
    if sys.platform == "win32":
        return 0
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL)


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino
