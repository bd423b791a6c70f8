"""A loader's running totals. They are not a sink, so `stats()` is right at once."""

import os
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from sturdyloader import stats
from sturdyloader.events import bus
from sturdyloader.events.bus import EventBus
from sturdyloader.events.pace import Pace
from sturdyloader.events.repeats import Repeats
from sturdyloader.events.types import (
    Event,
    FirstDraws,
    GeneratorUsed,
    Heartbeat,
    InexactRecovery,
    StatsDue,
    StreamBegan,
)
from sturdyloader.platform.procinfo import allocated_memory

_HEARTBEAT_SECONDS = 2.0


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
        self.restarts: Counter[int] = Counter()  # by worker
        self.faults: deque[stats.Fault] = deque(maxlen=20)
        self.inexact = 0
        self.inexact_recoveries: deque[stats.InexactRecovery] = deque(maxlen=20)
        self.has_dumped_core = False
        self.repeats = Repeats(events)
        self.last_batches: deque[Any] = deque(maxlen=3)  # their indices or names

    def note(self, event: Event, worker: int, workers: int) -> None:
        """Count and pass on what a worker has sent."""
        if isinstance(event, GeneratorUsed | StreamBegan | FirstDraws):
            self.repeats.note(event, worker, workers)
            return
        if isinstance(event, InexactRecovery):
            self.inexact += 1
            record = stats.InexactRecovery(event.time, worker, str(event.cause), event.consequence)
            self.inexact_recoveries.append(record)
        self.events.emit(event)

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
