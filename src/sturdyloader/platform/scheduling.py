"""Whether a thread that wakes up interrupts the one that woke it."""

import contextlib
import os
import sys

from sturdyloader.platform import IS_LINUX


class WakePolicy:
    """The calling thread's. They change neither its share of the CPU nor a user's own choice."""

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
