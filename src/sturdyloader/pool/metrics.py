"""A loader's running totals, and its warnings."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable

from sturdyloader.log import say
from sturdyloader.pool.failures import Death
from sturdyloader.pool.pace import Pace
from sturdyloader.pool.skip_budget import SkipBudget
from sturdyloader.stats import Fault
from sturdyloader.units import counted

logger = logging.getLogger("sturdyloader")

_BURST = 5  # warnings written in full before the rest are summarised
_SUMMARY_INTERVAL = 60.0
_QUIET_SPELL = 600.0  # after which warnings are written in full again

_announced: set[str] = set()


def warn_once(text: str) -> None:
    if text not in _announced:
        _announced.add(text)
        logger.warning("sturdyloader: %s", text)


class Metrics:
    def __init__(self, describe: Callable[[], str]) -> None:
        self._describe = describe
        self._described_at: float | None = None
        self.pace = Pace()
        self.has_warned_of_growth = False
        self.echo: Callable[[str], None] | None = None  # gets each warning too
        self.skips = SkipBudget(self.write, lambda: self.batches)
        self.batches = 0
        self.restarts = 0
        self.restarts_by_worker: Counter[int] = Counter()
        self.wait_time = 0.0
        self.faults: deque[Fault] = deque(maxlen=20)
        self._in_full = 0
        self._last_warning = self._last_written = 0.0
        self._withheld: Counter[str] = Counter()

    def count_wait(self, seconds: float) -> None:
        self.wait_time += seconds
        self.pace.note_wait(seconds)

    def count_batch(self, stats_interval: float | None) -> None:
        self.batches += 1
        now = self.pace.note_delivery()
        if stats_interval is None or self._described_at is None:
            self._described_at = now
        elif now - self._described_at >= stats_interval:
            self._described_at = now
            say(text := f"sturdyloader: {self._describe()}")
            if self.echo is not None:
                self.echo(text)

    def count_restart(self, worker: int) -> None:
        self.restarts_by_worker[worker] += 1
        self.restarts += 1

    def record(self, death: Death) -> None:
        sample = death.ref.sample if death.ref else None
        fault = Fault(time.time(), death.worker, death.pid, death.cause, sample, death.stack)
        self.faults.append(fault)

    def warn(self, kind: str, text: str) -> None:
        """Log `text`, or in a flood count it under `kind` for the next summary."""
        now = time.monotonic()
        if now - self._last_warning > _QUIET_SPELL:
            self._in_full = 0
        self._last_warning = now
        if self._in_full >= _BURST:
            self._withheld[kind] += 1
            return
        self._in_full += 1
        self._last_written = now
        if self._in_full == _BURST:
            text += "\nFurther warnings will be summarised once a minute."
        self.write(text)

    def summarise(self, *, now: bool = False) -> None:
        """Write the summary, if there is one and it is due."""
        if self._withheld and (now or time.monotonic() - self._last_written > _SUMMARY_INTERVAL):
            withheld, self._withheld = self._withheld, Counter()
            self._last_written = time.monotonic()
            kinds = ", ".join(f"{kind}: {count}" for kind, count in withheld.most_common())
            self.write(
                f"{counted(withheld.total(), 'more warning')} about workers: {kinds}. "
                "stats().faults has the latest faults."
            )

    def write(self, text: str) -> None:
        logger.warning("sturdyloader: %s", text)
        if self.echo is not None:
            self.echo(f"sturdyloader: {text}")
