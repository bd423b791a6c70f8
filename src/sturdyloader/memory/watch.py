"""Acting before memory runs out: spare slots go first, then workers that have grown.

What is left to do after that depends on the tasks, and is up to `calls` or `batches`.
A job that is close to its limit and gets no closer is left alone.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Sized
from typing import Any

from sturdyloader.events import types as events
from sturdyloader.events.totals import Totals
from sturdyloader.memory import notices
from sturdyloader.memory.batches import BatchMemory
from sturdyloader.memory.calls import NEGLIGIBLE, CallMemory
from sturdyloader.memory.gauge import MemoryGauge, reserve
from sturdyloader.memory.sizes import Growth, Sizes
from sturdyloader.memory.workers import Worker, Workers
from sturdyloader.objects import graph
from sturdyloader.platform import procinfo
from sturdyloader.platform.job_memory import Room
from sturdyloader.policy import Policy
from sturdyloader.protocol.tasks import JobSpec, Replay
from sturdyloader.transport.ring import Ring

_LEAST_GROWTH = 32 << 20
_LEAST_FALL = 4 << 20
_RETIRING_SECONDS = 0.1  # from a reading until a worker that is asked to has ended, at least
_RETIRING_TASKS = 3
_MEASURING_SHARE = 0.15  # of the loop's time, close to the limit
_GROWTH_SHARE = 0.005  # of the loop's time, to look for growth far from it


class MemoryWatch:
    """It needs the dispatcher's lock."""

    def __init__(
        self,
        spec: JobSpec,
        policy: Policy,
        workers: Workers,
        ring: Ring,
        totals: Totals,
        *,
        pinned: Callable[[], Sized],
        parts_of_job: Callable[[], dict[str, Any]],
    ) -> None:
        self._policy, self._pinned, self._parts_of_job = policy, pinned, parts_of_job
        self._workers, self._ring, self._totals = workers, ring, totals
        self._emit, self._seats = totals.events.emit, spec.workers
        limit = policy.memory_limit
        self._gauge = None if limit is None else MemoryGauge(limit, workers)
        self.calls = CallMemory(workers, self._gauge) if spec.workload.memory_is_per_task else None
        self._batches = BatchMemory(workers, spec.workers, self._emit)
        # Asked before a task is sent. It is None while every task may be.
        self.admits = self.calls.admits if self.calls else None
        self._growth_due = 0.0
        # A stream may not be replayable, and its size jumps with each shard that it loads.
        self._tasks_ahead = 0 if isinstance(spec.recovery, Replay) else _RETIRING_TASKS
        self._lowest = self._reported = float("inf")  # free bytes
        self._retired: dict[int, Sizes] = {}  # by seat
        self._measuring_due = 0.0

    @property
    def next_check(self) -> float:
        return self._gauge.next_reading if self._gauge else math.inf

    def explain_retirement(self, worker: Worker, size: int) -> events.Notice | None:
        """Return None unless it retires for memory. `size` is what it has reported, or 0."""
        if size and (limit := self._policy.max_worker_memory):
            return notices.worker_over_limit(worker.process, size, limit)
        if (room := worker.retires_for) is not None:
            return notices.worker_too_large(worker.process, worker.sizes.grown, room.limit)
        return None

    def note_size(self, worker: Worker) -> None:
        """The worker may have measured itself again."""
        if worker.seat.answered > 1 or (worker.seat.answered and not worker.seat.running):
            worker.sizes.observe(worker.page.idle_memory, worker.seat.answered)

    def check(self) -> None:
        if self._gauge is None:
            return
        room = self.calls.measure(self._gauge) if self.calls else self._gauge.read()
        workers = list(self._workers.running.values())
        for worker in workers:
            self.note_size(worker)
        # Other loaders and ranks may be about to take as much again.
        growth = self._tasks_ahead * sum(worker.sizes.step for worker in workers)
        wanted = reserve(room) + growth * self._gauge.rivals(room)
        deficit = wanted - self._gauge.free_in(room, _RETIRING_SECONDS)
        is_falling = self._note_free(room)
        if deficit > 0 and is_falling:
            self._make_room(room, workers, deficit + reserve(room))
        if self.calls is not None:
            self.calls.make_room(room)
        else:
            self._batches.check(room, self._gauge, is_falling)
            self.admits = self._batches.admits if self._batches.holds_back else None

    def check_growth(self) -> None:
        """Warn once if the workers keep growing. The memory of calls comes and goes."""
        began, totals = time.monotonic(), self._totals
        is_pointless = self.calls or self._policy.max_worker_memory or totals.has_warned_of_growth
        if not is_pointless and began >= self._growth_due:
            with contextlib.suppress(OSError):  # no descriptor is free just now
                self._look_at_workers()
            self._growth_due = began + (time.monotonic() - began) / _GROWTH_SHARE

    def _look_at_workers(self) -> None:
        workers = [worker for worker in self._workers.running.values() if worker.seat.answered]
        for worker in workers:
            if private := worker.process.pid and procinfo.private_memory(worker.process.pid):
                worker.growth = worker.growth or Growth(private, worker.memory)
                worker.growth.observe(private, worker.memory)
        grown = sum(worker.growth.grown for worker in workers if worker.growth)
        free = self._workers.oom.cgroup.headroom()
        if self._gauge and self._gauge.latest:
            free = min(free, max(self._gauge.latest.free, 0))
        for worker in workers:
            if worker.growth and worker.growth.is_alarming(grown, free):
                self._totals.has_warned_of_growth = True
                longest = graph.longest_container(self._parts_of_job())
                self._emit(notices.worker_growing(worker.process, worker.growth, free, longest))
                return

    def _note_free(self, room: Room) -> bool:
        """Return whether less is free than ever since memory was last given back."""
        if abs(room.free - self._reported) > room.limit / 20:
            self._reported = room.free
            self._emit(events.Heartbeat())
        if any(worker.retires_for or worker.lacked for worker in self._workers.running.values()):
            self._lowest = float("inf")
        if is_falling := room.free < self._lowest - _LEAST_FALL:
            self._lowest = room.free
        return is_falling

    def _make_room(self, room: Room, workers: list[Worker], wanted: float) -> None:
        self._measure_copied_pages(workers)
        least = _LEAST_GROWTH + 2 * self._ring.largest_batch  # which the allocator may keep
        grown = [each for each in workers if each.sizes.grown >= least and self._would_help(each)]
        if grown or room.free < reserve(room) / 2:
            pinned = len(self._pinned())
            if (spare := self._ring.keep_fewer(self._seats + 2, NEGLIGIBLE, pinned)) > 0:
                self._emit(notices.prefetching_less(spare, room.limit))
                wanted -= spare
            self._look_at_trainer(room, workers)
        wanted -= sum(worker.sizes.grown for worker in workers if worker.retires_for)
        for worker in sorted(grown, key=lambda worker: -worker.sizes.grown):
            if wanted > 0 and not (worker.retires_for or worker.abandon_at):
                wanted -= worker.sizes.grown
                self._retired[worker.seat.index] = worker.sizes
                self._workers.retire(worker.seat.index, room)

    def _would_help(self, worker: Worker) -> bool:
        """Not if it came back as large as the one before, as a replayed stream may."""
        before = self._retired.get(worker.seat.index)
        if before is None or before is worker.sizes:
            return True
        if before.copied > before.grown / 2:
            return worker.sizes.copied > worker.sizes.first_copied + before.copied / 4
        return worker.sizes.first < before.latest - before.grown / 4

    def _measure_copied_pages(self, workers: list[Worker]) -> None:
        """Reading a Python object copies its page, which changes no size that is quick to read."""
        began, launcher = time.monotonic(), self._workers.launcher.pid
        if launcher is None or began < self._measuring_due:
            return
        inherited = procinfo.allocated_memory(launcher)
        for worker in workers:
            if (pid := worker.process.pid) and worker.sizes.first:
                before, private = procinfo.allocated_memory(pid), procinfo.private_memory(pid)
                own = max(before, procinfo.allocated_memory(pid)) - inherited
                worker.sizes.copied = max(private - max(own, 0) - _LEAST_GROWTH, 0)
                if worker.seat.answered <= _RETIRING_TASKS:
                    worker.sizes.first_copied = worker.sizes.copied
        self._measuring_due = began + (time.monotonic() - began) / _MEASURING_SHARE

    def _look_at_trainer(self, room: Room, workers: list[Worker]) -> None:
        totals = self._totals
        grown = procinfo.allocated_memory(os.getpid()) - totals.trainers_first_size
        least = max(2 * _LEAST_GROWTH, sum(worker.sizes.grown for worker in workers))
        if totals.trainers_first_size and grown > least and not totals.has_warned_of_trainer:
            totals.has_warned_of_trainer = True
            self._emit(notices.trainer_growing(grown, max(room.free, 0), room.limit))
