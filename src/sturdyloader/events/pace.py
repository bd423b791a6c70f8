"""Where a loader's time goes, and how it has kept up over the last minute or so of iterating."""

import time
from dataclasses import dataclass, field
from typing import Any

from sturdyloader.platform.scheduling import HiddenWork, usable_cpus
from sturdyloader.stats import SlowSample

_NOTICEABLE = 0.001  # seconds off the CPU, above which it is worth asking why
_WORTH_REPORTING = 0.01


_SPAN = 30.0  # seconds; the figures cover the present span and the one before
_TOLERABLE_WAIT = 0.1
_FULL_USE = 0.75  # of the cores, above which more workers cannot help
_SLOWEST = 5

LoadTime = tuple[float, float, float]
"""Seconds of loading: in all, on a CPU, and waiting for a CPU."""


class Meter:
    """A worker does nothing but load, so it can add up short batches and ask the system seldom."""

    def __init__(self, *, in_worker: bool) -> None:
        self._in_worker = in_worker
        self._hidden = HiddenWork()
        self._busy = self._began = 0.0
        self.latest = 0.0  # the seconds that the last batch took
        self._cpu = time.process_time()
        self._due = 0.0

    def begin(self) -> None:
        self._began = time.perf_counter()
        if not self._in_worker:
            self._cpu = time.process_time()

    def end(self) -> LoadTime | None:
        """Return the load time since the last time that this returned one."""
        now = time.perf_counter()
        self.latest = now - self._began
        self._busy += self.latest
        if now < self._due and self._in_worker:
            return None
        busy, then, self._cpu = self._busy, self._cpu, time.process_time()
        cpu, self._busy, self._due = self._cpu - then, 0.0, now + _WORTH_REPORTING
        if busy - cpu < _NOTICEABLE:
            return busy, cpu, 0.0
        children, queued = self._hidden.since_last_time()
        return busy, cpu + children, max(0.0, min(queued, busy - cpu - children))


@dataclass
class _Span:
    seconds: float = 0
    waited: float = 0
    batches: int = 0
    busy: float = 0
    computing: float = 0  # on a CPU, or waiting for one
    cpu: dict[int, float] = field(default_factory=dict)  # by worker


class Pace:
    """The caller's thread reports deliveries, and the dispatcher load times."""

    def __init__(self) -> None:
        self._previous, self._present = _Span(), _Span()
        self._mark: float | None = None  # None until the first batch, which includes the start
        self.slowest: list[SlowSample] = []
        self.slow_enough = 0.0

    def resume(self) -> None:
        """An epoch begins. The time since the last one was not the loader's."""
        self._mark = self._mark and time.monotonic()

    def note_wait(self, seconds: float) -> None:
        if self._mark is not None:
            self._present.waited += seconds

    def note_delivery(self) -> float:
        now, span = time.monotonic(), self._present
        if self._mark is not None:
            span.seconds += now - self._mark
            span.batches += 1
            if span.seconds > _SPAN:
                self._previous, self._present = span, _Span()
        self._mark = now
        return now

    def note_load_time(self, worker: int, load_time: LoadTime) -> None:
        span, (busy, cpu, queued) = self._present, load_time
        span.busy += busy
        span.computing += cpu + queued
        span.cpu[worker] = span.cpu.get(worker, 0) + cpu

    def note_slow(self, sample: Any, description: str, seconds: float) -> None:
        samples = [*self.slowest, SlowSample(sample, str(description), seconds)]
        samples.sort(key=lambda sample: sample.seconds)
        distinct = {sample.description: sample for sample in samples}.values()
        self.slowest = sorted(distinct, key=lambda sample: -sample.seconds)[:_SLOWEST]
        self.slow_enough = self.slowest[-1].seconds if len(self.slowest) == _SLOWEST else 0

    @property
    def wait_share(self) -> float:
        return min(1.0, self._per_second(self._previous.waited + self._present.waited))

    @property
    def batches_per_second(self) -> float:
        return self._per_second(self._previous.batches + self._present.batches)

    def cpu_share(self, worker: int) -> float:
        return self._per_second(
            self._previous.cpu.get(worker, 0) + self._present.cpu.get(worker, 0)
        )

    @property
    def verdict(self) -> str:
        spans = self._previous, self._present
        if not any(span.batches for span in spans):
            return "too early to tell"
        if self.wait_share < _TOLERABLE_WAIT:
            return "keeping up"
        busy = sum(span.busy for span in spans)
        computes = sum(span.computing for span in spans) >= busy / 2
        # Only Linux tells how long a thread queued for a core. Elsewhere that looks like storage.
        cpu = sum(seconds for span in spans for seconds in span.cpu.values())
        workers = len(self._previous.cpu | self._present.cpu)
        fills_the_cores = cpu * workers >= _FULL_USE * usable_cpus() * busy
        return "short of CPU" if computes or fills_the_cores else "waiting on storage"

    def _per_second(self, amount: float) -> float:
        seconds = self._previous.seconds + self._present.seconds
        return amount / seconds if seconds else 0.0
