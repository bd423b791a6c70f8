"""Reading the job's free memory, the more often the less there is."""

import time
import weakref
from collections import deque

from sturdyloader.memory.workers import Workers
from sturdyloader.platform.job_memory import JobMemory, Room
from sturdyloader.platform.ranks import ranks_on_node
from sturdyloader.platform.scheduling import usable_cpus

_FILL_RATE = 4 << 30  # bytes a second, which is more than one worker manages
_TREND_SECONDS = 0.1
_KILL_SECONDS = 0.04  # from one reading until a worker that is killed after the next stops growing
_SHORTEST, _LONGEST = 0.005, 0.3  # the monitor's own checks come sooner than that
_FIRST = 0.02  # so that the shortest epochs pay nothing

_gauges: "weakref.WeakSet[MemoryGauge]" = weakref.WeakSet()


def reserve(room: Room) -> int:
    """Return the bytes that are not planned with."""
    return min(max(room.limit // 16, 64 << 20), 4 << 30)


def _last_reserve(room: Room) -> int:
    """Return the free bytes below which a worker is killed, as the kernel is about to."""
    return min(max(room.limit // 64, 32 << 20), 512 << 20)


class MemoryGauge:
    def __init__(self, limit: int | str, workers: Workers) -> None:
        self._job = JobMemory(limit if isinstance(limit, int) else None, workers.oom.cgroup)
        self._workers = workers
        self._cpus = usable_cpus()
        self.ranks = ranks_on_node()
        self.next_reading = time.monotonic() + _FIRST
        _gauges.add(self)
        self.latest: Room | None = None
        self._readings: deque[tuple[float, int]] = deque()  # times, and what was free

    def read(self) -> Room:
        began, pids = time.monotonic(), self._workers.pids.values()
        room = self.latest = self._job.room(pids, self.ranks)
        fillers = min(max(len(pids), 1), self._cpus)
        pause = (room.free - _last_reserve(room)) / (_FILL_RATE * fillers)
        now = time.monotonic()
        self.next_reading = now + min(max(pause, _SHORTEST, now - began), _LONGEST)
        readings = self._readings
        readings.append((now, room.free))
        while len(readings) > 2 and readings[1][0] < now - _TREND_SECONDS:
            readings.popleft()
        return room

    def rivals(self, room: Room) -> int:
        """Return how many pools draw on this room, with this one."""
        try:
            pools = max(sum(bool(each._workers.pids) for each in _gauges), 1)
        except RuntimeError:  # another thread has just started one
            pools = len(_gauges)
        return pools if room.is_split else pools * self.ranks

    def free_in(self, room: Room, seconds: float) -> float:
        """Return what will be free by then if it goes on falling, given the last reading."""
        (then, before), (now, _) = self._readings[0], self._readings[-1]
        return room.free - max(before - room.free, 0) * seconds / max(now - then, _TREND_SECONDS)

    def is_exhausted(self, room: Room) -> bool:
        return room.is_hard and self.free_in(room, _KILL_SECONDS) < _last_reserve(room)
