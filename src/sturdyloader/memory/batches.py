"""A loader's last two ways to stay within memory: fewer batches at once, and killing a worker."""

import time
from collections.abc import Callable

from sturdyloader.events.types import Event
from sturdyloader.memory import notices
from sturdyloader.memory.gauge import MemoryGauge, reserve
from sturdyloader.memory.workers import Worker, Workers
from sturdyloader.platform import procinfo
from sturdyloader.platform.job_memory import Room
from sturdyloader.protocol.tasks import Task

_LEAST = 32 << 20  # of a worker's own, below which neither helps
_CALM_SECONDS = 5.0  # with room for one more batch, after which one more may run
_EFFECT_SECONDS = 0.5


class BatchMemory:
    """It needs the dispatcher's lock."""

    def __init__(self, workers: Workers, seats: int, emit: Callable[[Event], None]) -> None:
        self._workers, self._seats, self._emit = workers, seats, emit
        self._at_once = seats
        self._need = 0  # of one batch, the most seen since memory was last short
        self._changed_at = self._calm_since = 0.0
        self._patience = _CALM_SECONDS

    @property
    def holds_back(self) -> bool:
        return self._at_once < self._seats

    def admits(self, task: Task, is_any_waiting_to_be_alone: bool) -> bool:
        sent = sum(len(worker.seat.running) for worker in self._workers.running.values())
        return sent < self._at_once

    def check(self, room: Room, gauge: MemoryGauge, is_falling: bool) -> None:
        is_short = is_falling and gauge.free_in(room, 0.05) < reserve(room) / 2
        if not (is_short or self.holds_back):
            return
        now, workers = time.monotonic(), self._workers.running.values()
        added = {worker: _added_by_task(worker) for worker in workers if worker.seat.running}
        self._need = max([self._need, *added.values()])
        if not is_short:
            self._allow_more(room, now)
            return
        self._calm_since = now
        if any(worker.abandon_at for worker in workers):  # its memory is about to come free
            return
        large = [worker for worker, size in added.items() if size >= _LEAST]
        is_waiting = now < self._changed_at + _EFFECT_SECONDS or any(w.retires_for for w in workers)
        if gauge.is_exhausted(room) and (victim := self._victim(added, room)):
            is_crowded = victim in large and len(large) > 1
            # Its sample is to blame only if it had all the room that there is.
            victim.is_blameless = is_crowded or added.get(victim, 0) < victim.sizes.grown
            self._workers.kill_for_memory(victim.seat.index, room)
            if is_crowded:
                self._allow(min(len(large) - 1, self._at_once), room)
        elif len(large) > 1 and not is_waiting:
            self._allow(max(min(len(added), self._at_once) - 1, 1), room)

    def _victim(self, added: dict[Worker, int], room: Room) -> Worker | None:
        sizes = {
            each: added.get(each, 0) + each.sizes.grown for each in self._workers.running.values()
        }
        victim = max(sizes, key=sizes.__getitem__, default=None)
        # If the trainer alone is over the limit, no kill would mend that.
        helps = victim and sizes[victim] >= _LEAST and room.free + sum(sizes.values()) > _LEAST
        return victim if helps else None

    def _allow_more(self, room: Room, now: float) -> None:
        if room.free < self._need + reserve(room):
            self._calm_since = now
        elif now > self._calm_since + self._patience:
            self._calm_since, self._patience = now, min(2 * self._patience, 600)
            self._allow(self._at_once + 1, room)
            self._need = self._need if self.holds_back else 0

    def _allow(self, count: int, room: Room) -> None:
        if count != self._at_once:
            self._at_once, self._changed_at = count, time.monotonic()
            self._emit(notices.workers_at_once(count, self._seats, room.limit))


def _added_by_task(worker: Worker) -> int:
    if not (pid := worker.process.pid) or not (idle := worker.page.idle_memory):
        return 0
    worker.memory = procinfo.allocated_memory(pid) or worker.memory
    return max(worker.memory - idle, 0)
