"""Keeping a `Pool`'s calls within the job's memory: which may start, and which must make room."""

import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from sturdyloader.memory.gauge import MemoryGauge, reserve
from sturdyloader.memory.workers import Worker, Workers
from sturdyloader.platform import procinfo
from sturdyloader.platform.job_memory import Room
from sturdyloader.protocol.tasks import Task

NEGLIGIBLE = 16 << 20
UNKNOWN_NEED = 1 << 30  # about what a call can fill before the next look at the memory
_HISTORY = 32  # calls of one kind, of which the largest counts
_MOST_KINDS = 256


_STEADY_SECONDS = 1.0
_ALONE_SECONDS = 30.0  # that a call which is repeated alone gets to begin growing
WAITING_SECONDS = 60.0  # without growth or work, after which even a large call holds up no other
_WORKING_SHARE = 0.05  # of a core


class Running(NamedTuple):
    kind: str
    added: int  # bytes, when the free memory was measured
    is_steady: bool  # it has not grown for a while


class Admission:
    def __init__(self) -> None:
        self._needs: dict[str, deque[int]] = {}

    def learn(self, kind: str, need: int) -> None:
        """From a call that has finished, or that was killed for memory."""
        if (needs := self._needs.get(kind)) is None:
            if len(self._needs) == _MOST_KINDS:
                del self._needs[next(iter(self._needs))]
            needs = self._needs[kind] = deque(maxlen=_HISTORY)
        needs.append(need)

    def is_negligible(self, kind: str) -> bool:
        return kind in self._needs and max(self._needs[kind]) < NEGLIGIBLE

    def knows_need_of(self, kinds: Iterable[str]) -> bool:
        """Whether a call of any of these kinds has needed much."""
        return any(max(self._needs.get(kind, [0])) >= NEGLIGIBLE for kind in kinds)

    def expects(self, kind: str, added: int) -> bool:
        return added <= max(self._needs.get(kind, [0])) + NEGLIGIBLE

    def fits(self, kind: str, free: int, running: Collection[Running]) -> bool:
        """One call always does. Those that run have a right to what they have yet to take."""
        if not running or (need := self._need(kind, running)) < NEGLIGIBLE:
            return True
        promised = sum(max(self._need(each.kind, running) - each.added, 0) for each in running)
        return need + promised <= free

    def _need(self, kind: str, running: Collection[Running]) -> int:
        alike = [each for each in running if each.kind == kind]
        is_known = kind in self._needs or any(each.is_steady for each in alike)
        seen = [*self._needs.get(kind, ()), *(each.added for each in alike)]
        return max([*seen, 0 if is_known else UNKNOWN_NEED])


@dataclass
class _Use:
    """What a running call has added to its worker."""

    task: Task
    since: float
    rose_at: float
    added: int = 0
    peak: int = 0
    worked_at: float = 0
    _cpu: tuple[float, float] | None = None  # when it was read, and the seconds

    def note_work(self, pid: int, now: float) -> None:
        if now - (self._cpu[0] if self._cpu else self.since) < _STEADY_SECONDS:
            return
        if (activity := procinfo.activity(pid)) is not None:
            then, cpu = self._cpu or (now, activity.cpu_seconds)
            if abs(activity.cpu_seconds - cpu) >= _WORKING_SHARE * (now - then):
                self.worked_at = now
            self._cpu = now, activity.cpu_seconds

    def is_waiting(self, now: float) -> bool:
        return self._cpu is not None and now - max(self.rose_at, self.worked_at) > WAITING_SECONDS

    def is_small_and_steady(self, now: float) -> bool:
        patience = _ALONE_SECONDS if self.task.runs_alone else _STEADY_SECONDS
        return self.peak < NEGLIGIBLE and now - self.rose_at > patience


class CallMemory:
    """It needs the dispatcher's lock. Without a `gauge` it only lets calls run alone."""

    def __init__(self, workers: Workers, gauge: MemoryGauge | None) -> None:
        self._workers, self._gauge = workers, gauge
        self._admission = Admission()
        self._uses: dict[Worker, _Use] = {}
        self._room: Room | None = None  # measured together with the uses

    def admits(self, task: Task, is_any_waiting_to_be_alone: bool) -> bool:
        workers = self._workers.running.values()
        busy = [worker for worker in workers if worker.seat.running]
        if any(worker.abandon_at for worker in workers):  # its memory is about to come free
            return False
        needs_calm = is_any_waiting_to_be_alone or any(w.seat.running[0].runs_alone for w in busy)
        if not needs_calm and (
            not busy or not self._gauge or self._admission.is_negligible(task.kind)
        ):
            return True
        if self._gauge is None:
            self._observe()
        elif self._room is None:
            self.measure(self._gauge)
        room, now = self._room, time.monotonic()
        # A call that goes on and on, such as a listener, may be waiting for this one.
        uses = [self._use(worker, now) for worker in busy]
        working = [use for use in uses if not use.is_waiting(now)]
        counted = [use for use in working if not use.is_small_and_steady(now)]
        if needs_calm and not counted:
            for use in uses:
                use.task.runs_alone = False
        if needs_calm or room is None:
            return not counted and (task.runs_alone or not is_any_waiting_to_be_alone)
        running = [
            Running(use.task.kind, use.added, now - use.rose_at > _STEADY_SECONDS) for use in uses
        ]
        if not counted and not self._admission.knows_need_of(use.task.kind for use in working):
            return True
        return self._admission.fits(task.kind, room.free - reserve(room), running)

    def on_end(self, worker: Worker, task: Task, added: int) -> None:
        """The call has finished, or was killed for memory."""
        use = self._uses.pop(worker, None)
        need = max(added, use.peak if use and use.task is task else 0)
        self._admission.learn(task.kind, need)
        if need >= NEGLIGIBLE:
            self._room = None

    def make_room(self, room: Room) -> None:
        """If memory is about to run out, end the call that loses least by it."""
        assert self._gauge is not None
        uses, now = self._uses, time.monotonic()
        if any(each.abandon_at for each in self._workers.running.values()):
            return
        rising = [use for use in uses.values() if now - use.rose_at < _STEADY_SECONDS]
        if not (rising := [use for use in rising if use.added >= NEGLIGIBLE]):
            return
        largest = max(use.added for use in uses.values())
        large = [worker for worker, use in uses.items() if use.added >= largest / 4]
        if len(large) == 1:  # it may yet fit, and can have no more room than it has
            must_end = self._gauge.is_exhausted(room)
        else:
            is_planned = all(self._admission.expects(use.task.kind, use.added) for use in rising)
            must_end = self._gauge.free_in(room, 0 if is_planned else 0.15) < reserve(room) / 2
        if must_end:
            latest = max(large, key=lambda each: uses[each].since)
            self._workers.kill_for_memory(latest.seat.index, room)

    def measure(self, gauge: MemoryGauge) -> Room:
        self._observe()
        self._room = gauge.read()
        return self._room

    def _observe(self) -> None:
        now = time.monotonic()
        busy = [worker for worker in self._workers.running.values() if worker.seat.running]
        self._uses = {worker: self._use(worker, now) for worker in busy}
        for worker, use in self._uses.items():
            if not (idle := worker.page.idle_memory) or not (pid := worker.process.pid):
                use.rose_at = now  # it is still starting
                continue
            worker.memory = procinfo.allocated_memory(pid) or worker.memory
            use.added = max(worker.memory - idle, 0)
            if use.added > use.peak + (1 << 20):
                use.peak, use.rose_at = use.added, now
            use.note_work(pid, now)

    def _use(self, worker: Worker, now: float) -> _Use:
        task, use = worker.seat.running[0], self._uses.get(worker)
        if use is None or use.task is not task:
            use = self._uses[worker] = _Use(task, now, now)
        return use
