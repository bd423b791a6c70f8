"""Measuring where a batch's time goes, cheaply enough to do it for every batch."""

import time

from sturdyloader.contract.messages import LoadTime
from sturdyloader.platform.procinfo import HiddenWork

_NOTICEABLE = 0.001  # seconds off the CPU, above which it is worth asking why
_WORTH_REPORTING = 0.01


class Meter:
    """A worker does nothing but load, so it can add up short batches and ask the system seldom."""

    def __init__(self, *, in_worker: bool) -> None:
        self._in_worker = in_worker
        self._hidden = HiddenWork()
        self._busy = self._began = 0.0
        self.latest = 0.0  # the seconds that the last batch took
        self._cpu = time.process_time()
        self._due = 0.0

    def begin(self) -> None:
        self._began = time.perf_counter()
        if not self._in_worker:
            self._cpu = time.process_time()

    def end(self) -> LoadTime | None:
        """Return the load time since the last time that this returned one."""
        now = time.perf_counter()
        self.latest = now - self._began
        self._busy += self.latest
        if now < self._due and self._in_worker:
            return None
        busy, then, self._cpu = self._busy, self._cpu, time.process_time()
        cpu, self._busy, self._due = self._cpu - then, 0.0, now + _WORTH_REPORTING
        if busy - cpu < _NOTICEABLE:
            return busy, cpu, 0.0
        children, queued = self._hidden.since_last_time()
        return busy, cpu + children, max(0.0, min(queued, busy - cpu - children))
