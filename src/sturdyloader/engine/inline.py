"""Running a job in the caller's own thread, for loaders without workers."""

from collections.abc import Callable
from typing import Any

from sturdyloader.bad_samples.budget import Skips
from sturdyloader.bad_samples.error_handler import ErrorHandler
from sturdyloader.engine.runtime import Runtime
from sturdyloader.events import bus
from sturdyloader.events.pace import Meter
from sturdyloader.platform.ranks import this_process
from sturdyloader.policy import Policy
from sturdyloader.protocol.status_page import Phase, StatusPage
from sturdyloader.protocol.tasks import Recovery, Signal
from sturdyloader.recovery.runner import Request
from sturdyloader.transport.arena import Arena
from sturdyloader.transport.exceptions import add_note, with_notes_shown
from sturdyloader.worker.job import Job
from sturdyloader.worker.profiling import Profiler


class Inline:
    """Checks, retries and `on_error` apply. Nothing survives a crash or a hang."""

    def __init__(self, job: Job, recovery: Recovery, policy: Policy, runtime: Runtime) -> None:
        self._job = job
        self._recovery = recovery
        self._pace, self._skips = runtime.totals.pace, runtime.skips
        self._page, totals = StatusPage(), runtime.totals
        self._errors = ErrorHandler(policy, self._page, lambda event: totals.note(event, 0, 1))
        job.attach(self._page, self._errors)

    def run(self, request: Request, arena: Arena) -> Any:
        return self._errors.with_retries(lambda: self._job.load(request(), arena), Signal.END)

    def load(self, request: Any, run: Callable[[Request, Arena], Any] | None = None) -> Any:
        """Return a batch or a `Signal`. `run` may take the place of the method of that name."""
        errors, page, recovery = self._errors, self._page, self._recovery
        errors.begin(retries=not recovery.retry_needs_replay)  # which needs a new copy, in a worker
        page.slowest = 0, 0
        try:
            batch = (run or self.run)(lambda: request, Arena())
        except Exception as error:
            if ref := recovery.name(request, page.read().position, page.suspects()):
                add_note(error, ref.note(this_process()))
            self._finish(recovery.skip_shortens_epoch)
            raise with_notes_shown(error)  # noqa: B904 (it is the same error)
        if self._skips.samples and recovery.skip_shortens_epoch:
            self._skips.note_step(0, ends_pass=batch is Signal.END)
        elif self._skips.samples:
            self._skips.note_loaded(request, Skips(errors.skips, this_process(), False), recovery)
        refused = self._finish(recovery.skip_shortens_epoch or batch is Signal.NOTHING)
        (seconds, position), pace = page.slowest, self._pace
        if seconds > pace.slow_enough and (slow := recovery.name(request, position, ())):
            pace.note_slow(slow.sample, slow.text, seconds)
        if refused:
            raise with_notes_shown(refused)
        return batch

    def _finish(self, shortens_epoch: bool) -> BaseException | None:
        """Return the error to raise in place of the batch, if its skips are refused."""
        self._page.enter(Phase.IDLE)
        left_out, self._errors.skips, refused = self._errors.skips, [], None
        if left_out:
            skips = Skips(left_out, this_process(), shortens_epoch)
            refused = self._skips.charge(skips, self._errors.policy, self._recovery)
        bus.flush()
        return refused


class InlineTotals:
    """Counts the batches that the caller loads itself. All of that time is waiting."""

    def __init__(self, runtime: Runtime, policy: Policy) -> None:
        self._runtime = runtime  # held so that statistics still work if the loader is dropped
        self._totals = runtime.totals
        self._interval = policy.stats_interval
        self._meter = Meter(in_worker=False)
        self._profiler = Profiler(in_worker=False) if policy.profile == "on" else None
        self.last_batches = runtime.totals.last_batches
        runtime.begin_epoch(policy, workers=0)

    def begin(self) -> None:
        self._meter.begin()
        if self._profiler:
            self._profiler.begin(self._totals.pace.profile_rate("on"))

    def count(self, in_sampler: float = 0) -> None:
        load_time = self._meter.end()
        assert load_time is not None
        if self._profiler:
            self._profiler.end()
            self._totals.pace.note_profile(self._profiler.take())
        self._totals.pace.note_load_time(0, load_time)
        self._totals.pace.note_wait(load_time[0], in_sampler)
        self._totals.count_batch(self._interval)
