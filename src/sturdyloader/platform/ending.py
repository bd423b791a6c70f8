"""Which signal has ended a process that is not our child. Only Linux tells."""

import contextlib
import os
import signal
import struct
import sys
import time

from sturdyloader.platform.handles import Handle
from sturdyloader.platform.procinfo import read_proc, stat_fields

# PIDFD_GET_INFO, whose answer has the exit status since Linux 6.15.
_GET_INFO, _INFO, _WITH_EXIT = 0xC040FF0B, struct.Struct("Q52xi"), 8
_EXIT_CODE = 49  # among the fields of /proc/PID/stat that follow the name


class Ending:
    """Make it while the process lives."""

    def __init__(self, pid: int) -> None:
        self._pid, self._handle = pid, None
        if sys.platform == "linux":
            with contextlib.suppress(OSError, AttributeError):
                self._handle = Handle(os.pidfd_open(pid))

    def signal(self) -> str | None:
        """Its parent may or may not have reaped it, and may be just about to."""
        for _ in range(5):
            with contextlib.suppress(OSError, LookupError, ValueError):
                if number := self._status() & 0x7F:
                    return signal.Signals(number).name
            time.sleep(0.01)
        return None

    def _status(self) -> int:
        if sys.platform != "linux":
            return 0
        import fcntl

        if fields := stat_fields(read_proc(f"{self._pid}/stat")):
            return int(fields[_EXIT_CODE])
        if self._handle is None:
            return 0
        has, status = _INFO.unpack(
            fcntl.ioctl(self._handle.fileno(), _GET_INFO, _INFO.pack(_WITH_EXIT, 0))
        )
        return int(status) if has & _WITH_EXIT else 0
