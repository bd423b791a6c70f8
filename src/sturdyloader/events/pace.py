"""Where a loader's time goes, and how it has kept up over the last minute or so of iterating."""

import time
from collections import defaultdict
from typing import Any

from sturdyloader.events import waits
from sturdyloader.events.waits import Span
from sturdyloader.platform.scheduling import HiddenWork
from sturdyloader.stats import SlowSample, Transform

_NOTICEABLE = 0.001  # seconds off the CPU, above which it is worth asking why
_WORTH_REPORTING = 0.01


_SPAN = 30.0  # seconds; the figures cover the present span and the one before
_SLOWEST, _MOST_TRANSFORMS = 5, 200
FIRST_RATE, LAST_RATE = 100, 10
_WELL_PROFILED = 8.0  # seconds of all workers. Their samples give a share to within 3.5 points
_ENOUGH_TO_PROFILE = 0.5  # seconds of waiting for workers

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


Profile = dict[tuple[str, str, int], float]
"""Seconds, by a transform's name, file and line."""


class Pace:
    """The caller's thread reports waits and deliveries, and the dispatcher load times."""

    def __init__(self) -> None:
        self._previous, self._present = Span(), Span()
        self._mark: float | None = None  # None until the first batch, which includes the start
        self._earlier_waits: dict[str, float] = defaultdict(float)
        self._profile: Profile = {}
        self._profiled = 0.0
        self.is_starting = True  # an epoch, which has no batch yet
        self.workers = 0
        self.setting = "num_workers"  # by which this user chooses them
        self.waited = self.first_start = 0.0
        self.longest_load = 0.0  # of one batch, since its reader last set this to 0
        self.busy = 0.0  # the seconds that workers have loaded for
        self.slowest: list[SlowSample] = []
        self.slow_enough = 0.0

    @property
    def waited_later(self) -> float:
        """The seconds of waiting without the first start."""
        return self.waited - self.first_start

    def resume(self) -> None:
        """An epoch begins. The time since the last one was not the loader's."""
        if not self.is_starting:
            self._mark, self.is_starting = time.monotonic(), True
            self._present.epochs += 1

    def note_start(self, seconds: float, in_sampler: float) -> None:
        """Of `iter()`. The time until the first `next()` is the trainer's own."""
        self.note_wait(seconds, in_sampler)
        self._mark = self._mark and time.monotonic() - seconds

    def note_wait(self, seconds: float, in_sampler: float = 0) -> None:
        """`seconds` were spent in `iter()` or `next()`, and of those some `in_sampler`."""
        span, rest = self._present, seconds - in_sampler
        self.waited += seconds
        if self._mark is None:
            self.first_start += seconds
            return
        span.waited += seconds
        span.sampling += in_sampler
        if self.is_starting and self.workers:
            span.starting += rest
        elif rest > _NOTICEABLE and rest * (span.batches + self._previous.batches) > 2 * (
            span.busy + self._previous.busy
        ):
            span.stalled, span.longest = span.stalled + rest, max(span.longest, rest)

    def note_end(self, seconds: float) -> None:
        """Of the call that ends an epoch, and with it perhaps the workers."""
        self.waited += seconds
        if self._mark is not None:
            span, now = self._present, time.monotonic()
            span.waited, span.seconds, self._mark = (
                span.waited + seconds,
                span.seconds + now - self._mark,
                now,
            )
            span.starting += seconds * bool(self.workers)

    def note_delivery(self) -> float:
        now, span = time.monotonic(), self._present
        if self._mark is not None:
            span.seconds += now - self._mark
            span.batches += 1
            if span.seconds > _SPAN:
                for cause, seconds in self._previous.by_cause(self.workers).items():
                    self._earlier_waits[cause] += seconds
                self._previous, self._present = span, Span()
        self._mark, self.is_starting = now, False
        return now

    def note_load_time(self, worker: int, load_time: LoadTime) -> None:
        span, (busy, cpu, queued) = self._present, load_time
        self.busy += busy
        self.longest_load = max(self.longest_load, busy - queued)
        span.busy += busy
        span.computing += cpu + queued
        span.cpu[worker] = span.cpu.get(worker, 0) + cpu

    def note_slow(self, sample: Any, description: str, seconds: float) -> None:
        samples = [*self.slowest, SlowSample(sample, str(description), seconds)]
        samples.sort(key=lambda sample: sample.seconds)
        distinct = {sample.description: sample for sample in samples}.values()
        self.slowest = sorted(distinct, key=lambda sample: -sample.seconds)[:_SLOWEST]
        self.slow_enough = self.slowest[-1].seconds if len(self.slowest) == _SLOWEST else 0

    def note_profile(self, profile: Profile) -> None:
        for place, seconds in profile.items():
            self._profiled += seconds
            if place in self._profile or len(self._profile) < _MOST_TRANSFORMS:
                self._profile[place] = self._profile.get(place, 0) + seconds

    @property
    def transforms(self) -> tuple[Transform, ...]:
        places = sorted(self._profile.copy().items(), key=lambda each: -each[1])
        total = sum(seconds for _, seconds in places)
        return tuple(Transform(*place, seconds / total) for place, seconds in places)

    def profile_rate(self, setting: str) -> int:
        """Return the samples a second. The first rate costs about 2%, so it does not last."""
        if setting == "off" or (setting == "auto" and not self._waits_for_workers()):
            return 0
        # Samples count by their pauses, so a sudden drop would let a few late ones sway the shares.
        return max(int(FIRST_RATE / max(self._profiled / _WELL_PROFILED, 1)), LAST_RATE)

    def _waits_for_workers(self) -> bool:
        spans = self._previous, self._present
        waited = sum(each.waited - each.starting - each.sampling for each in spans)
        return waited > max(
            _ENOUGH_TO_PROFILE, waits.TOLERABLE * (spans[0].seconds + spans[1].seconds)
        )

    @property
    def recent(self) -> Span:
        return self._previous + self._present

    @property
    def waits(self) -> dict[str, float]:
        """All seconds so far, by cause."""
        later = self.later_waits
        return later | {waits.STARTING: later[waits.STARTING] + self.first_start}

    @property
    def later_waits(self) -> dict[str, float]:
        """Without the first start, which no setting saves."""
        causes = self.recent.by_cause(self.workers)
        return {
            name: self._earlier_waits.get(name, 0) + seconds for name, seconds in causes.items()
        }
