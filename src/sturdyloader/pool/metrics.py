"""A loader's running totals. They are no event sink, so `stats()` is right at once."""

from collections import Counter, deque
from collections.abc import Callable

from sturdyloader.events import bus
from sturdyloader.events.bus import EventBus
from sturdyloader.events.types import StatsDue
from sturdyloader.pool.pace import Pace
from sturdyloader.pool.skip_budget import SkipBudget
from sturdyloader.stats import Fault


class Metrics:
    def __init__(self, events: EventBus, stats_event: Callable[[], StatsDue]) -> None:
        self.events = events
        self._stats_event = stats_event
        self._reported_at: float | None = None
        self.pace = Pace()
        self.skips = SkipBudget(events, lambda: self.batches)
        self.has_warned_of_growth = False
        self.batches = 0
        self.wait_time = 0.0
        self.restarts: Counter[int] = Counter()  # by worker
        self.faults: deque[Fault] = deque(maxlen=20)

    def count_wait(self, seconds: float) -> None:
        self.wait_time += seconds
        self.pace.note_wait(seconds)

    def count_batch(self, stats_interval: float | None) -> None:
        self.batches += 1
        now = self.pace.note_delivery()
        if stats_interval is None or self._reported_at is None:
            self._reported_at = now
        elif now - self._reported_at >= stats_interval:
            self._reported_at = now
            self.events.emit(self._stats_event())
            bus.flush()
