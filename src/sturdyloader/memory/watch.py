"""Keeping a group's workers within the job's memory: read the gauge, and carry out the decision."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Sized
from typing import Any

from sturdyloader.events import types as events
from sturdyloader.events.totals import Totals
from sturdyloader.memory import notices
from sturdyloader.memory.admission import NEGLIGIBLE, Admission, Running
from sturdyloader.memory.decision import LEAST, Decider, Decision, Reading
from sturdyloader.memory.gauge import STEADY_SECONDS, Gauge, TaskSize
from sturdyloader.memory.sizes import Growth
from sturdyloader.memory.workers import Worker, Workers
from sturdyloader.objects import graph
from sturdyloader.platform import allocator, procinfo
from sturdyloader.platform.job_memory import Room
from sturdyloader.policy import Policy
from sturdyloader.protocol.tasks import JobSpec, Replay, Task
from sturdyloader.transport.ring import Ring

WAITING_SECONDS = 60.0  # without growth or work, after which even a large call holds up no other
_ALONE_SECONDS = 30.0  # that a call which is repeated alone gets to begin growing
_GROWTH_SHARE = 0.005  # of the loop's time, to look for growth far from the limit
_RELEASE_SHARE = 0.05  # to hand free memory back while calls are short of room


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
        self.of_calls = spec.workload.memory_is_per_task
        self._is_stream = isinstance(spec.recovery, Replay)
        self.gauge = Gauge(policy.memory_limit, workers, of_calls=self.of_calls)
        self._decider, self._admission = Decider(spec.workers), Admission()
        self._is_outdated = True  # the latest reading, as a large call has ended since
        self._has_new_calls = False  # since that reading
        self._growth_due, self._release_due, self._reported = 0.0, 0.0, math.inf
        self.next_check = self.gauge.next_reading

    @property
    def holds_back(self) -> bool:
        """Whether `admits` has to be asked."""
        return self.of_calls or self._decider.at_once < self._seats

    def explain_retirement(self, worker: Worker, size: int) -> events.Notice | None:
        """Return None unless it retires for memory. `size` is what it has reported, or 0."""
        if size and (limit := self._policy.max_worker_memory):
            return notices.worker_over_limit(worker.process, size, limit)
        if (room := worker.retires_for) is not None:
            return notices.worker_too_large(worker.process, worker.sizes.grown, room.limit)
        return None

    def check(self) -> None:
        reading = self._read()
        self.next_check = self.gauge.next_reading
        if reading is None:
            return
        if self._is_stream:  # its size jumps with each shard that it loads
            reading = reading._replace(uses=[use._replace(step=0) for use in reading.uses])
        at_once, (soft, hard) = self._decider.at_once, reading.rooms
        decision = self._decider.decide(reading._replace(batch=self._ring.largest_batch))
        if abs(soft.free - self._reported) > soft.limit / 20:
            self._reported = soft.free
            self._emit(events.Heartbeat())
        if decision.prefetches_less:
            self._prefetch_less(soft)
        if hard is not None:
            self._end_workers(decision, hard)
        if self._decider.at_once != at_once and not self.of_calls:
            self._emit(notices.workers_at_once(self._decider.at_once, self._seats, soft.limit))

    def on_submit(self) -> None:
        """The caller may have grown just before, as by making the arguments."""
        self._has_new_calls = True

    def admits(self, task: Task, is_any_waiting_to_be_alone: bool) -> bool:
        workers = self._workers.running.values()
        if not self.of_calls:
            return sum(len(worker.seat.running) for worker in workers) < self._decider.at_once
        if any(worker.abandon_at for worker in workers):  # its memory is about to come free
            return False
        busy, admission = [worker for worker in workers if worker.seat.running], self._admission
        needs_calm = is_any_waiting_to_be_alone or any(w.seat.running[0].runs_alone for w in busy)
        need = admission.need_of(task.kind)
        is_small = need is not None and need < NEGLIGIBLE
        if is_small and not (needs_calm or admission.is_crowded):
            return True
        # A reading takes longer than a small call.
        is_outdated = self._is_outdated or (self._has_new_calls and not is_small)
        if is_outdated or (needs_calm and self.gauge.rooms is None):
            self._read()  # nothing acts on this reading, so it must not put off a check
            self.next_check = min(self.next_check, self.gauge.next_reading)
        rooms, now = self.gauge.rooms, time.monotonic()
        must_wait = admission.must_wait(task.kind, now)
        # A call that only just fits may be killed all the same, for the pace at which it fills.
        if must_wait or (admission.is_crowded and (need or 0) >= NEGLIGIBLE):
            self._release_own_memory(now)
        if must_wait:
            return False
        # A call that goes on and on, such as a listener, may be waiting for this one.
        sizes = [self.gauge.task_of(worker, now) for worker in busy]
        working = [s for s in sizes if now - max(s.rose_at, s.worked_at) <= WAITING_SECONDS]
        counted = [size for size in working if not _is_small_and_steady(size, now)]
        if needs_calm:
            for size in () if counted else sizes:
                size.task.runs_alone = False
            return not counted and (task.runs_alone or not is_any_waiting_to_be_alone)
        may_grow = any((admission.need_of(s.task.kind) or 0) >= NEGLIGIBLE for s in working)
        if rooms is None or not (counted or may_grow):
            return True
        running = [Running(s.task.kind, s.added, now - s.rose_at > STEADY_SECONDS) for s in sizes]
        return admission.fits(task.kind, rooms.soft, running)

    def on_call_end(self, worker: Worker, task: Task, at_least: int) -> None:
        """The call has finished, or was killed for memory."""
        need = max(at_least, self.gauge.take_peak(worker, task))
        self._admission.learn(task.kind, need)
        self._is_outdated |= need >= NEGLIGIBLE

    def lacked_room(self, added: int) -> bool:
        """Whether a call that was killed at this size cannot be blamed for that."""
        return self._admission.lacked_room(added)

    def check_growth(self) -> None:
        """Warn once if the workers keep growing. The memory of calls comes and goes."""
        began, totals = time.monotonic(), self._totals
        is_pointless = (
            self.of_calls or self._policy.max_worker_memory or totals.has_warned_of_growth
        )
        if not is_pointless and began >= self._growth_due:
            with contextlib.suppress(OSError):  # no descriptor is free just now
                self._look_at_workers()
            self._growth_due = began + (time.monotonic() - began) / _GROWTH_SHARE

    def _look_at_workers(self) -> None:
        workers = [worker for worker in self._workers.running.values() if worker.seat.answered]
        for worker in workers:
            if (pid := worker.process.pid) and (private := procinfo.private_memory(pid)):
                allocated = procinfo.allocated_memory(pid)  # the RSS also grows with the ring
                worker.growth = worker.growth or Growth(private, allocated)
                worker.growth.observe(private, allocated)
        grown = sum(worker.growth.grown for worker in workers if worker.growth)
        free = self._workers.oom.cgroup.headroom()
        if self.gauge.rooms:
            free = min(free, max(self.gauge.rooms.soft.free, 0))
        for worker in workers:
            if worker.growth and worker.growth.is_alarming(grown, free):
                self._totals.has_warned_of_growth = True
                longest = graph.longest_container(self._parts_of_job())
                self._emit(notices.worker_growing(worker.process, worker.growth, free, longest))
                return

    def _read(self) -> Reading | None:
        reading = self.gauge.read(self._decider.filling)
        self._is_outdated = self._has_new_calls = False
        if reading is not None and self.of_calls:
            added = sum(use.added for use in reading.uses)
            workers = self._workers.running.values()
            ready = sum(bool(each.page.idle_memory) and each.abandon_at is None for each in workers)
            is_whole = ready == self._seats
            self._admission.note_room(
                reading.rooms.hard, added, reading.time, has_all_workers=is_whole
            )
        return reading

    def _release_own_memory(self, now: float) -> None:
        """The room that a call lacks may be results that the caller has read and freed."""
        if now >= self._release_due:
            allocator.release_free_memory()
            self._release_due = now + max((time.monotonic() - now) / _RELEASE_SHARE, 0.5)

    def _prefetch_less(self, room: Room) -> None:
        if (spare := self._ring.keep_fewer(self._seats + 2, NEGLIGIBLE, len(self._pinned()))) > 0:
            self._emit(notices.prefetching_less(spare, room.limit))
        self._look_at_trainer(room, list(self._workers.running.values()))

    def _end_workers(self, decision: Decision, room: Room) -> None:
        for seat in decision.replace:
            self.gauge.retired[seat] = self._workers.running[seat].sizes
            self._workers.retire(seat, room)
        if decision.kill is not None:
            # A call that is not to blame is repeated alone all the same.
            victim = self._workers.running[decision.kill]
            victim.is_blameless = decision.is_blameless and not self.of_calls
            self._workers.kill_for_memory(decision.kill, room)

    def _look_at_trainer(self, room: Room, workers: list[Worker]) -> None:
        totals = self._totals
        grown = procinfo.allocated_memory(os.getpid()) - totals.trainers_first_size
        least = max(2 * LEAST, sum(worker.sizes.grown for worker in workers))
        if totals.trainers_first_size and grown > least and not totals.has_warned_of_trainer:
            totals.has_warned_of_trainer = True
            self._emit(notices.trainer_growing(grown, max(room.free, 0), room.limit))


def _is_small_and_steady(size: TaskSize, now: float) -> bool:
    patience = _ALONE_SECONDS if size.task.runs_alone else STEADY_SECONDS
    return size.peak < NEGLIGIBLE and now - size.rose_at > patience
