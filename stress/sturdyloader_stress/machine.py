"""What differs between operating systems."""

import contextlib
import ctypes
import os
import platform
import signal
import sys

from sturdyloader.platform import IS_LINUX as IS_LINUX

IS_WINDOWS = sys.platform == "win32"
NAME = platform.system() if IS_LINUX or sys.platform != "linux" else "POSIX"

KILL = 9  # on Windows, `os.kill` makes it the exit code

_PR_SET_PDEATHSIG = 1
_LIMITS = {
    "open_files": "RLIMIT_NOFILE",
    "processes": "RLIMIT_NPROC",
    "file_size": "RLIMIT_FSIZE",
    "address_space": "RLIMIT_AS",
    "locked_memory": "RLIMIT_MEMLOCK",
}

if sys.platform == "win32":

    def limits() -> dict[str, int | None]:
        return dict.fromkeys(_LIMITS)

    def allow_descriptors(count: int) -> None:
        pass

    def crash_quietly() -> None:
        ctypes.windll.kernel32.SetErrorMode(0x0003)  # no dialog, in the children too

    def lead_session() -> None:
        pass

    def ending(code: int) -> tuple[str, int | None]:
        """Return how a process with this exit code ended, and the signal that it stands for."""
        return (
            f"exited with {code:#x}" if code >> 16 else f"exited with {code}",
            KILL if code == KILL else None,
        )

    def commit_room() -> int | None:
        """Return the bytes of RAM and paging file that are not promised to any process."""
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its size
        return status[4] if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else None

else:
    import resource

    def limits() -> dict[str, int | None]:
        found = {
            name: resource.getrlimit(getattr(resource, which))[0] for name, which in _LIMITS.items()
        }
        return {name: None if n == resource.RLIM_INFINITY else n for name, n in found.items()}

    def allow_descriptors(count: int) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if soft < 0 else min(count, soft), hard))

    def crash_quietly() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def lead_session() -> None:
        """On Linux, also end with the parent."""
        os.setsid()
        if IS_LINUX:
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, KILL)

    def ending(code: int) -> tuple[str, int | None]:
        if code < 0:
            return f"was killed by {signal.Signals(-code).name}", -code
        return f"exited with {code}", None

    def commit_room() -> int | None:
        return None
