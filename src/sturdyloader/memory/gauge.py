"""Reading the job's free memory and each worker's size, the more often the less is free."""

import time
import weakref
from dataclasses import dataclass

from sturdyloader.memory.decision import LEAST, Reading, Use, last_reserve, reserve
from sturdyloader.memory.sizes import Sizes
from sturdyloader.memory.workers import Worker, Workers
from sturdyloader.platform import procinfo
from sturdyloader.platform.job_memory import JobMemory, Rooms, has_time_to_measure
from sturdyloader.platform.ranks import ranks_on_node
from sturdyloader.platform.scheduling import usable_cpus
from sturdyloader.protocol.tasks import Task

STEADY_SECONDS = 1.0
_FILL_RATE = 4 << 30  # bytes a second, which is more than one worker manages
_SHORTEST, _LONGEST = 0.005, 0.3  # the monitor's own checks come sooner than that
_FIRST = 0.02  # so that the shortest epochs pay nothing
_WORKING_SHARE = 0.05  # of a core
_MEASURING_SHARE = 0.15  # of the loop's time, close to the limit

_gauges: "weakref.WeakSet[Gauge]" = weakref.WeakSet()


@dataclass
class TaskSize:
    """What a running task has added to its worker."""

    task: Task
    since: float
    rose_at: float
    worked_at: float
    added: int = 0
    peak: int = 0
    _cpu: tuple[float, float] | None = None  # when it was read, and the seconds

    def measure(self, worker: Worker, now: float, *, with_cpu: bool) -> None:
        if not (idle := worker.page.idle_memory) or not (pid := worker.process.pid):
            self.rose_at = now  # it is still starting
            return
        worker.memory = procinfo.allocated_memory(pid) or worker.memory
        self.added = max(worker.memory - idle, 0)
        if self.added > self.peak + (1 << 20):
            self.peak, self.rose_at = self.added, now
        is_due = with_cpu and now - (self._cpu[0] if self._cpu else self.since) >= STEADY_SECONDS
        if is_due and (activity := procinfo.activity(pid)) is not None:
            then, cpu = self._cpu or (now, activity.cpu_seconds)
            if abs(activity.cpu_seconds - cpu) >= _WORKING_SHARE * (now - then):
                self.worked_at = now
            self._cpu = now, activity.cpu_seconds


class Gauge:
    """Without a `limit` it measures only tasks."""

    def __init__(self, limit: int | str | None, workers: Workers, *, of_calls: bool) -> None:
        own = limit if isinstance(limit, int) else None
        self._job = None if limit is None else JobMemory(own, workers.oom.cgroup)
        self._workers, self._of_calls = workers, of_calls
        self._cpus, self._ranks = usable_cpus(), ranks_on_node()
        self._tasks: dict[Worker, TaskSize] = {}
        self._costs = 0.0, 0.0  # of the last readings, in CPU seconds
        self._measured_at = self._measuring_cost = 0.0
        self.retired: dict[int, Sizes] = {}  # by seat
        self.next_reading = time.monotonic() + _FIRST if self._job else float("inf")
        self.rooms: Rooms | None = None
        _gauges.add(self)

    def read(self, filling: float) -> Reading | None:
        """`filling` is the bytes a second that tasks are allocating."""
        if (hard := self.rooms and self.rooms.hard) and hard.free < 2 * reserve(hard):
            self._measure_copied_pages(hard.free, filling)  # first, so that the rest is fresh
        began, cpu, pids = time.monotonic(), time.thread_time(), self._workers.pids.values()
        # Far from any limit, a loader's batches are not worth measuring.
        is_close = self.rooms is None or self.rooms.soft.free < self.rooms.soft.limit / 2
        busy = [worker for worker in self._workers.running.values() if worker.seat.running]
        self._tasks = {worker: self.task_of(worker, began) for worker in busy}
        for worker, size in self._tasks.items() if self._of_calls or is_close else ():
            size.measure(worker, began, with_cpu=self._of_calls)
        if self._job is None:
            return None
        soft, hard = self.rooms = self._job.rooms(pids, self._ranks, filling=filling)
        # A soft limit that has been passed says nothing about how soon to look again.
        room = soft if soft.free > 0 or hard is None else hard
        pause = (room.free - last_reserve(room)) / (_FILL_RATE * min(max(len(pids), 1), self._cpus))
        # Reading gets half of a core at most. A single slow one is no reason to look away.
        self._costs = self._costs[1], time.thread_time() - cpu
        pause = _LONGEST if room.free <= 0 and not hard else max(pause, _SHORTEST, min(self._costs))
        now = time.monotonic()
        self.next_reading = now + min(pause, _LONGEST)
        uses = [self._use_of(worker) for worker in self._workers.running.values()]
        return Reading(now, self.rooms, uses, self._rivals())

    def task_of(self, worker: Worker, now: float) -> TaskSize:
        task, size = worker.seat.running[0], self._tasks.get(worker)
        if size is None or size.task is not task:
            size = self._tasks[worker] = TaskSize(task, now, now, now)
        return size

    def take_peak(self, worker: Worker, task: Task) -> int:
        size = self._tasks.pop(worker, None)
        return size.peak if size and size.task is task else 0

    def note_size(self, worker: Worker) -> None:
        """The worker may have measured itself again."""
        if worker.seat.answered > 1 or (worker.seat.answered and not worker.seat.running):
            worker.sizes.observe(worker.page.idle_memory, worker.seat.answered)

    def _use_of(self, worker: Worker) -> Use:
        self.note_size(worker)
        task, sizes = self._tasks.get(worker), worker.sizes
        return Use(
            worker.seat.index,
            task.added if task else 0,
            task.since if task else None,
            sizes.grown,
            sizes.step,
            sizes.is_smaller_than(self.retired.get(worker.seat.index)),
            is_retiring=worker.retires_for is not None,
            is_dying=worker.abandon_at is not None,
        )

    def _rivals(self) -> int:
        try:
            return max(sum(bool(each._workers.pids) for each in _gauges), 1) * self._ranks
        except RuntimeError:  # another thread has just started one
            return len(_gauges) * self._ranks

    def _measure_copied_pages(self, free: int, filling: float) -> None:
        """Reading a Python object copies its page, which changes no size that is quick to read."""
        began, launcher = time.monotonic(), self._workers.launcher.pid
        is_due = began >= self._measured_at + self._measuring_cost / _MEASURING_SHARE
        if launcher is None or not (
            is_due and has_time_to_measure(self._measuring_cost, free, filling)
        ):
            return
        inherited = procinfo.allocated_memory(launcher)
        for worker in self._workers.running.values():
            if (pid := worker.process.pid) and worker.sizes.first:
                before, private = procinfo.allocated_memory(pid), procinfo.private_memory(pid)
                own = max(before, procinfo.allocated_memory(pid)) - inherited
                worker.sizes.note_copied(max(private - max(own, 0) - LEAST, 0))
        self._measured_at, self._measuring_cost = began, time.monotonic() - began
