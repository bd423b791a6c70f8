"""Acting before memory runs out: spare slots go first, then workers that have grown.

What is left to do after that depends on the tasks, and is up to `call_memory` or `batch_memory`.
A job that is close to its limit and gets no closer is left alone.
"""

import os
import time

from sturdyloader.contract.recovery import Replay
from sturdyloader.contract.task import JobSpec
from sturdyloader.events import types as events
from sturdyloader.platform import procinfo
from sturdyloader.platform.job_memory import Room
from sturdyloader.pool.admission import NEGLIGIBLE
from sturdyloader.pool.batch_memory import BatchMemory
from sturdyloader.pool.call_memory import CallMemory
from sturdyloader.pool.memory_gauge import MemoryGauge, reserve
from sturdyloader.pool.metrics import Metrics
from sturdyloader.pool.pinning import Pinner
from sturdyloader.pool.sizes import Sizes
from sturdyloader.pool.workers import WorkerHandle, WorkerManager
from sturdyloader.transport.ring import Ring

_LEAST_GROWTH = 32 << 20
_LEAST_FALL = 4 << 20
_RETIRING_SECONDS = 0.1  # from a reading until a worker that is asked to has ended, at least
_RETIRING_TASKS = 3
_MEASURING_SHARE = 0.15  # of the loop's time, close to the limit


class MemoryWatch:
    """It needs the dispatcher's lock."""

    def __init__(
        self,
        limit: int | str | None,
        spec: JobSpec,
        workers: WorkerManager,
        ring: Ring,
        metrics: Metrics,
        pinner: Pinner | None,
    ) -> None:
        self._pinner = pinner
        self._workers, self._ring, self._metrics = workers, ring, metrics
        self._emit, self._seats = metrics.events.emit, spec.workers
        self.gauge = None if limit is None else MemoryGauge(limit, workers)
        self.calls = CallMemory(workers, self.gauge) if spec.recovery.runs_calls else None
        self.batches = BatchMemory(workers, spec.workers, self._emit)
        # A stream may not be replayable, and its size jumps with each shard that it loads.
        self._tasks_ahead = 0 if isinstance(spec.recovery, Replay) else _RETIRING_TASKS
        self._lowest = self._reported = float("inf")  # free bytes
        self._retired: dict[int, Sizes] = {}  # by seat
        self._measuring_due = 0.0

    def note_size(self, worker: WorkerHandle) -> None:
        """The worker may have measured itself again."""
        if worker.seat.answered > 1 or (worker.seat.answered and not worker.seat.running):
            worker.sizes.observe(worker.page.idle_memory, worker.seat.answered)

    def check(self) -> None:
        assert self.gauge is not None
        room = self.calls.measure(self.gauge) if self.calls else self.gauge.read()
        workers = list(self._workers.running.values())
        for worker in workers:
            self.note_size(worker)
        # Other loaders and ranks may be about to take as much again.
        growth = self._tasks_ahead * sum(worker.sizes.step for worker in workers)
        wanted = reserve(room) + growth * self.gauge.rivals(room)
        deficit = wanted - self.gauge.free_in(room, _RETIRING_SECONDS)
        is_falling = self._note_free(room)
        if deficit > 0 and is_falling:
            self._make_room(room, workers, deficit + reserve(room))
        if self.calls is not None:
            self.calls.make_room(room)
        else:
            self.batches.check(room, self.gauge, is_falling)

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

    def _make_room(self, room: Room, workers: list[WorkerHandle], wanted: float) -> None:
        self._measure_copied_pages(workers)
        least = _LEAST_GROWTH + 2 * self._ring.largest_batch  # which the allocator may keep
        grown = [each for each in workers if each.sizes.grown >= least and self._would_help(each)]
        if grown or room.free < reserve(room) / 2:
            pinned = len(self._pinner.undelivered()) if self._pinner else 0
            if (spare := self._ring.keep_fewer(self._seats + 2, NEGLIGIBLE, pinned)) > 0:
                self._emit(events.SlotsReleased(spare, room.limit))
                wanted -= spare
            self._look_at_trainer(room, workers)
        wanted -= sum(worker.sizes.grown for worker in workers if worker.retires_for)
        for worker in sorted(grown, key=lambda worker: -worker.sizes.grown):
            if wanted > 0 and not (worker.retires_for or worker.abandon_at):
                wanted -= worker.sizes.grown
                self._retired[worker.seat.index] = worker.sizes
                self._workers.retire(worker, room)

    def _would_help(self, worker: WorkerHandle) -> bool:
        """Not if it came back as large as the one before, as a replayed stream may."""
        before = self._retired.get(worker.seat.index)
        if before is None or before is worker.sizes:
            return True
        if before.copied > before.grown / 2:
            return worker.sizes.copied > worker.sizes.first_copied + before.copied / 4
        return worker.sizes.first < before.latest - before.grown / 4

    def _measure_copied_pages(self, workers: list[WorkerHandle]) -> None:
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

    def _look_at_trainer(self, room: Room, workers: list[WorkerHandle]) -> None:
        metrics = self._metrics
        grown = procinfo.allocated_memory(os.getpid()) - metrics.trainers_first_size
        least = max(2 * _LEAST_GROWTH, sum(worker.sizes.grown for worker in workers))
        if metrics.trainers_first_size and grown > least and not metrics.has_warned_of_trainer:
            metrics.has_warned_of_trainer = True
            self._emit(events.TrainerGrowing(grown, max(room.free, 0), room.limit))
