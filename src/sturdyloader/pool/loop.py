"""The pool's event loop. It runs in a thread of its own, whatever the trainer is doing."""

import contextlib
import threading
import time
from collections.abc import Callable

from sturdyloader.errors import LoaderError
from sturdyloader.platform.channel import Channel
from sturdyloader.platform.memory import error_number, explain_shortage
from sturdyloader.platform.scheduling import WakePolicy
from sturdyloader.policy import Policy
from sturdyloader.pool.dispatcher import Dispatcher
from sturdyloader.pool.fast_path import FastPath
from sturdyloader.pool.mailbox import Mailbox
from sturdyloader.pool.metrics import Metrics
from sturdyloader.pool.monitor import Monitor
from sturdyloader.pool.pinning import Pinner
from sturdyloader.pool.start_method import StartMethodChooser
from sturdyloader.pool.supervisor import Supervisor
from sturdyloader.pool.workers import WorkerManager
from sturdyloader.processes import children
from sturdyloader.processes.spawners import LauncherSpawner
from sturdyloader.transport.ring import Ring
from sturdyloader.worker.job import JobSpec

GRACE = 5.0
"""Seconds that a busy worker gets to finish its sample, as it would from the stock loader."""

SHORT_GRACE = 0.05
"""The same, when the trainer is failing or exiting."""

_REAP_SECONDS = 0.5
_OVERHEAD_SECONDS = 4.0  # the sum of the other bounded waits while stopping
_POLL_SECONDS = 0.005


class Loop:
    def __init__(
        self,
        spec: JobSpec,
        policy: Policy,
        metrics: Metrics,
        starter: StartMethodChooser,
        ring: Ring,
        kept_launcher: LauncherSpawner | None,
        on_end: Callable[["Loop", LauncherSpawner | None], None],
    ) -> None:
        self.ring = ring
        self._in_flight = spec.in_flight
        self.mailbox = Mailbox()
        self._metrics = metrics
        self._starter = starter
        self._on_end = on_end
        self._pinner = Pinner(spec.pin, self.mailbox) if spec.pin else None
        self._supervisor = Supervisor(spec.workers, policy, names_cases=bool(spec.cases))
        for seat, checkpoint in zip(self._supervisor.seats, spec.checkpoints, strict=False):
            seat.checkpoint, seat.generation = dict(checkpoint), spec.generation
        post = self._pinner.post if self._pinner else self.mailbox.post
        self._traffic = Dispatcher(spec, self._supervisor, ring, metrics, post)
        spawner = starter.first_spawner(kept_launcher)
        self.staff = WorkerManager(
            spec, policy, self._supervisor, self._traffic, metrics, starter, spawner
        )
        self._watch = Monitor(policy, self.staff, self._traffic, metrics)
        self.routine = FastPath(
            *(self.mailbox, self._supervisor, self.staff, self._traffic, ring),
            is_shared=spec.caller_may_help and not spec.pin,
        )
        self._thread = threading.Thread(target=self._run, name="sturdyloader", daemon=True)
        self._retired = threading.Event()  # the workers are gone, and the ring is handed back
        self._ownership = threading.Lock()  # taken by whoever is to shut the pool down
        self._cancel_exit_hook = children.call_at_exit(self._stop_at_exit)

    @property
    def fill(self) -> float:
        """The share of the batches in flight that are ready for the trainer."""
        return min(1.0, len(self.mailbox.results) / self._in_flight)

    def start(self) -> None:
        """Whether or not this succeeds, `on_end` is called once."""
        try:
            if self._pinner:
                self._pinner.start()
            self._thread.start()
        except BaseException:  # no more threads are allowed, or Ctrl-C
            self.ask_to_stop(0)
            if self._ownership.acquire(blocking=False):
                self._shut_down()
            raise

    def ask_to_stop(self, grace: float) -> None:
        """Safe in a finalizer: it takes no lock and waits for nothing."""
        mailbox, deadline = self.mailbox, time.monotonic() + grace
        mailbox.stop_by = min(deadline, mailbox.stop_by or deadline)
        mailbox.fail(LoaderError("the loader was closed. Iterate again to start new workers."))
        mailbox.wake_loop()

    def join(self, *, launcher_too: bool = True) -> None:
        """After `ask_to_stop`: wait, for a bounded time, until every process has ended.

        The kernel takes as long to dismantle them as a short epoch takes to load. So without
        `launcher_too`, wait only until the workers have cleaned up.
        """
        if self._thread is threading.current_thread() or self.routine.is_held_up_by_this_thread:
            return
        if self._thread.is_alive():
            grace = max((self.mailbox.stop_by or 0) - time.monotonic(), 0)
            (self._thread.join if launcher_too else self._retired.wait)(grace + _OVERHEAD_SECONDS)

    def _stop_at_exit(self) -> None:
        self.mailbox.exiting = True
        self.ask_to_stop(SHORT_GRACE)
        with contextlib.suppress(KeyboardInterrupt):  # the processes end with us anyway
            self.join()

    def _run(self) -> None:
        if not self._ownership.acquire(blocking=False):
            return
        WakePolicy().defer(True)  # it would only interrupt the caller to wait for the caller's GIL
        failure = None
        try:
            ready: list[Channel] = []
            while self.mailbox.stop_by is None:
                ready = self._turn(ready)
            with self.routine.lock:
                self.routine.take_over()
        except LoaderError as error:
            failure = error.with_traceback(None)
        except BaseException as error:
            failure = _unexpected(error)
        try:
            if self._pinner:  # finished batches come before the failure
                self._pinner.finish(1)
            if failure is not None:
                self.mailbox.fail(failure)
                self.ask_to_stop(SHORT_GRACE)
        finally:
            self._shut_down()

    def _turn(self, ready: list[Channel]) -> list[Channel]:
        """Deal with the channels that are `ready`, and wait for the next."""
        mailbox, staff = self.mailbox, self.staff
        with self.routine.lock:
            self.routine.take_over()
            self._hear(ready)
            mailbox.woken = False
            while mailbox.stack_requests:
                self._watch.collect_stacks(mailbox.stack_requests.popleft())
            if mailbox.stop_by is not None:
                return []
            staff.fill_seats()
            self.routine.dispatch()
            self.routine.divide_work()
            until = self._watch.next_round()
            if not staff.is_settled:
                until = min(until, time.monotonic() + _POLL_SECONDS)
        mailbox.announce()
        return self.routine.idle(until)

    def _hear(self, ready: list[Channel]) -> None:
        staff = self.staff
        # The crew first: it tells a worker's pid, which that worker's reports are marked with.
        if staff.spawner.control in ready or staff.awaits_pids or not staff.is_settled:
            staff.hear_crew()
        self.routine.read(ready)
        if self._supervisor.has_produced:
            self._starter.keep_method()
        if time.monotonic() >= self._watch.next_round() and self.mailbox.stop_by is None:
            staff.hear_crew()
            self._watch.make_round()
            staff.enforce_deadlines()

    def _shut_down(self) -> None:
        staff, mailbox, kept, in_order = self.staff, self.mailbox, None, False
        try:
            if self._pinner:
                self._pinner.finish(0)
            if staff.crew_is_ready:
                self._dismiss_workers()
            in_order = staff.crew_is_ready and not staff.links
            if in_order and self._starter.is_clean and isinstance(staff.spawner, LauncherSpawner):
                kept = staff.spawner
            if not in_order:
                staff.spawner.close(grace=0)
            staff.part_with_all()
            if not mailbox.exiting:
                self._metrics.summarise(now=True)
        finally:
            mailbox.waker = None
            if self.routine.is_torn:
                self.ring.close()
            self._on_end(self, kept)
            self._retired.set()
            if in_order and kept is None:
                staff.spawner.close(grace=1)
            self._cancel_exit_hook()

    def _dismiss_workers(self) -> None:
        staff = self.staff
        staff.ask_all_to_leave()
        while staff.links and (left := (self.mailbox.stop_by or 0) - time.monotonic()) > 0:
            staff.see_off(min(left, 0.002))  # in short steps, to read the boards and the deadline
        for link in staff.links.values():
            staff.kill(link)
        deadline = time.monotonic() + _REAP_SECONDS
        while staff.links and (left := deadline - time.monotonic()) > 0:
            staff.see_off(left)


def _unexpected(cause: BaseException) -> LoaderError:
    reason = f"{type(cause).__name__}: {cause}"
    if isinstance(cause, OSError | MemoryError):
        reason = explain_shortage(error_number(cause))
    error = LoaderError(f"the thread that supervises the workers failed. {reason}")
    error.__cause__ = cause
    return error
