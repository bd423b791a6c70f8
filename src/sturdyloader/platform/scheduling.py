"""The cores: how many a process may use, how long it queues for one, and who yields on waking."""

import contextlib
import os
import sys

import psutil

from sturdyloader.platform import IS_LINUX
from sturdyloader.platform.procinfo import read_proc


class WakePolicy:
    """Whether the calling thread, when it wakes up, interrupts the thread that woke it.

    This does not change its share of the CPU. A scheduling policy that the user chose is kept.
    """

    def __init__(self) -> None:
        self._asked = self._defers = False

    def defer(self, defers: bool) -> None:
        """Say whether this thread is to wait for a free CPU when it wakes."""
        if defers is self._asked:
            return
        self._asked = defers
        if sys.platform == "linux" and IS_LINUX:
            usual, deferring = os.SCHED_OTHER, os.SCHED_BATCH
            with contextlib.suppress(OSError):
                if os.sched_getscheduler(0) == (deferring if self._defers else usual):
                    os.sched_setscheduler(0, deferring if defers else usual, os.sched_param(0))
                    self._defers = defers


class HiddenWork:
    """Time that looks like waiting but needs CPU: running subprocesses, and queueing for a core."""

    def __init__(self) -> None:
        self._last = self._read()

    def since_last_time(self) -> tuple[float, float]:
        """Return the seconds that finished children computed, and that all queued for a core."""
        then, self._last = self._last, self._read()
        children, queued = self._last[0] - then[0], self._last[1] - then[1]
        # The kernel does not keep the children's queueing, so estimate it from the current load.
        if children and len(load := read_proc("loadavg").split()) > 3:
            runnable = int(load[3].partition("/")[0])
            queued += children * (runnable - 1) / (os.cpu_count() or 1)
        return children, queued

    def _read(self) -> tuple[float, float]:
        times = read_proc("thread-self/schedstat").split()
        return sum(os.times()[2:4]), int(times[1]) / 1e9 if len(times) > 1 else 0.0


def usable_cpus() -> int:
    """Return how many cores this process may run on. Other ranks may share them."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    on_windows: list[int] = getattr(psutil.Process(), "cpu_affinity", list)()
    return len(on_windows) or os.cpu_count() or 1
