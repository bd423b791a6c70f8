"""Measuring where a batch's time goes, cheaply enough to do it for every batch."""

import time

from sturdyloader.platform.observation import HiddenWork

_NOTICEABLE = 0.001  # seconds off the CPU, above which it is worth asking why


Effort = tuple[float, float, float]
"""Seconds that one batch took: in all, on a CPU, and waiting for a CPU."""


class Meter:
    def __init__(self) -> None:
        self._hidden = HiddenWork()
        self.begin()

    def begin(self) -> None:
        self._began, self._cpu = time.perf_counter(), time.process_time()

    def end(self) -> Effort:
        busy, cpu = time.perf_counter() - self._began, time.process_time() - self._cpu
        if busy - cpu < _NOTICEABLE:
            return busy, cpu, 0.0
        children, queued = self._hidden.since_last_time()
        return busy, cpu + children, max(0.0, min(queued, busy - cpu - children))
