"""A loader's running totals. They are not a sink, so `stats()` is right at once."""

import os
from collections import Counter, deque
from collections.abc import Callable

from sturdyloader import stats
from sturdyloader.events import bus
from sturdyloader.events.bus import EventBus
from sturdyloader.events.pace import Pace
from sturdyloader.events.types import (
    Event,
    GeneratorUsed,
    Heartbeat,
    InexactRecovery,
    Notice,
    StatsDue,
)
from sturdyloader.platform.procinfo import allocated_memory
from sturdyloader.text import private_text

_HEARTBEAT_SECONDS = 2.0
_SAME_DRAWS = (
    "all workers draw the same random numbers from {path}, of which each has a copy. Seed it in "
    "worker_init_fn, from get_worker_info().seed."
)


class Totals:
    def __init__(self, events: EventBus, stats_event: Callable[[], StatsDue]) -> None:
        self.events = events
        self._stats_event = stats_event
        self._reported_at: float | None = None
        self._heartbeat_due = 0.0
        self.pace = Pace()
        self.has_warned_of_growth = False
        self.has_warned_of_trainer = False
        self.trainers_first_size = 0
        self.batches = 0
        self.wait_time = 0.0
        self.restarts: Counter[int] = Counter()  # by worker
        self.faults: deque[stats.Fault] = deque(maxlen=20)
        self.inexact = 0
        self.inexact_recoveries: deque[stats.InexactRecovery] = deque(maxlen=20)
        self.has_dumped_core = False
        self._draws: dict[str, dict[int, int]] | None = {}  # by path and worker, until it warns

    def note(self, event: Event, worker: int, workers: int) -> None:
        """Count and pass on what a worker has sent."""
        if isinstance(event, GeneratorUsed):
            self._compare_draws(event, worker, workers)
            return
        if isinstance(event, InexactRecovery):
            self.inexact += 1
            record = stats.InexactRecovery(event.time, worker, str(event.cause), event.consequence)
            self.inexact_recoveries.append(record)
        self.events.emit(event)

    def _compare_draws(self, event: GeneratorUsed, worker: int, workers: int) -> None:
        if self._draws is not None and workers > 1:
            checksums = self._draws.setdefault(event.path, {})
            checksums[worker] = event.checksum
            if len(checksums) == workers and len({*self._draws.pop(event.path).values()}) == 1:
                self._draws = None
                text = private_text.formatted(_SAME_DRAWS, path=private_text.of_path(event.path))
                self.events.emit(Notice(text, once=True))

    def count_wait(self, seconds: float) -> None:
        self.wait_time += seconds
        self.pace.note_wait(seconds)

    def count_batch(self, stats_interval: float | None) -> None:
        self.batches += 1
        if self.batches == 1:
            self.trainers_first_size = allocated_memory(os.getpid())
        now = self.pace.note_delivery()
        if now >= self._heartbeat_due:  # short epochs end before the engine's timer sends one
            self._heartbeat_due = now + _HEARTBEAT_SECONDS
            self.events.emit(Heartbeat())
        if stats_interval is None or self._reported_at is None:
            self._reported_at = now
        elif now - self._reported_at >= stats_interval:
            self._reported_at = now
            self.events.emit(self._stats_event())
            bus.flush()
