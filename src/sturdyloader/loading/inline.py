"""Running a job in the caller's own thread, for loaders without workers."""

import os
from typing import Any

from sturdyloader.policy import Policy
from sturdyloader.pool.failures import Site
from sturdyloader.pool.metrics import Metrics
from sturdyloader.pool.runtime import Runtime
from sturdyloader.processes.status import Phase, StatusPage
from sturdyloader.transport.arena import Arena
from sturdyloader.transport.exceptions import add_note, with_notes_shown
from sturdyloader.worker.error_handler import ErrorHandler
from sturdyloader.worker.job import Job, JobSpec, Recovery, Signal
from sturdyloader.worker.meter import Meter


class Inline:
    """Checks, retries and `on_error` apply. Nothing survives a crash or a hang."""

    def __init__(self, job: Job, spec: JobSpec, policy: Policy, metrics: Metrics) -> None:
        self._job = job
        self._spec = spec
        self._metrics = metrics
        self._page = StatusPage()
        self._errors = ErrorHandler(policy, self._page, metrics.warn)
        self._is_stream = spec.recovery is Recovery.REPLAY
        job.attach(self._page, self._errors)

    def load(self, request: Any) -> Any:
        """Return a batch or a `Signal`."""
        errors = self._errors
        errors.begin()
        self._page.slowest = 0, 0
        if self._is_stream:
            errors.retries_left = 0  # a retry would need a fresh copy of the stream
        try:
            batch = errors.with_retries(lambda: self._job.load(request, Arena()), Signal.END)
        except Exception as error:
            place, suspects = self._page.read(), self._page.suspects()
            if ref := self._spec.ref(request, place.position, suspects):
                add_note(error, ref.note(_here()))
            self._page.enter(Phase.IDLE)
            self._admit(self._is_stream)
            raise with_notes_shown(error)  # noqa: B904 (it is the same error)
        self._page.enter(Phase.IDLE)
        seconds, position = self._page.slowest
        pace = self._metrics.pace
        if seconds > pace.slow_enough and (slow := self._spec.ref(request, position, ())):
            pace.note_slow(seconds, slow)
        if refused := self._admit(self._is_stream or batch is Signal.NOTHING):
            raise with_notes_shown(refused)
        return batch

    def _admit(self, shortens_epoch: bool) -> BaseException | None:
        skips, self._errors.skips = self._errors.skips, []
        if not skips:
            return None
        budget, policy = self._metrics.skips, self._errors.policy
        return budget.charge(skips, policy, _here(), shortens_epoch=shortens_epoch)


class InlineMetrics:
    """Counts the batches that the caller loads itself. All of that time is waiting."""

    def __init__(self, runtime: Runtime, policy: Policy) -> None:
        self._runtime = runtime  # which makes the statistics, and would go with a dropped loader
        self._metrics = metrics = runtime.metrics
        self._interval = policy.stats_interval
        self._meter = Meter(in_worker=False)
        self.begin = self._meter.begin
        metrics.pace.resume()

    def count(self) -> None:
        load_time = self._meter.end()
        assert load_time is not None
        self._metrics.pace.note_load_time(0, load_time)
        self._metrics.count_wait(load_time[0])
        self._metrics.count_batch(self._interval)


def _here() -> str:
    return Site.here().of("the trainer's process", os.getpid())
