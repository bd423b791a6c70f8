"""The pool's thread. It drives the dispatcher whatever the trainer is doing, and shuts it down."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from sturdyloader.errors import LoaderError
from sturdyloader.events import bus
from sturdyloader.events.text import uncaught_error
from sturdyloader.events.types import PoolClosed, PoolStarted
from sturdyloader.platform import Channel
from sturdyloader.platform.scheduling import WakePolicy
from sturdyloader.pool import failures
from sturdyloader.pool.dispatcher import Dispatcher
from sturdyloader.pool.fast_path import FastPath
from sturdyloader.pool.monitor import Monitor
from sturdyloader.processes import children
from sturdyloader.processes.spawners import LauncherSpawner

GRACE = 5.0
"""Seconds that a busy worker gets to finish its sample, as it would from the stock loader."""

SHORT_GRACE = 0.05
"""The same, when the trainer is failing or exiting. Finalizers still get `GRACE`."""

_OVERHEAD_SECONDS = 4.0  # the sum of the other bounded waits while stopping
_POLL_SECONDS = 0.005
_SUSPENDED_SECONDS = 0.1


class Loop:
    def __init__(
        self, dispatcher: Dispatcher, on_end: Callable[["Loop", LauncherSpawner | None], None]
    ) -> None:
        self.dispatcher = dispatcher
        self.mailbox = dispatcher.mailbox
        self.fast_path = FastPath(dispatcher)
        self._monitor = Monitor(dispatcher)
        self._pinner = dispatcher.pinner
        self._on_end = on_end
        self._thread = threading.Thread(target=self._run, name="sturdyloader", daemon=True)
        self._stopped = threading.Event()  # the workers are gone, and the ring is handed back
        self._ownership = threading.Lock()  # taken by whoever is to shut the pool down
        self._cancel_exit_hook = children.call_at_exit(self._stop_at_exit)

    def start(self) -> None:
        """Whether or not this succeeds, `on_end` is called once."""
        try:
            self.dispatcher.emit(PoolStarted(self.dispatcher.spec.workers))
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
        cleaning = deadline + (GRACE - grace if grace == SHORT_GRACE else 0)
        mailbox.clean_up_by = min(cleaning, mailbox.clean_up_by or cleaning)
        mailbox.stop_by = min(deadline, mailbox.stop_by or deadline)
        mailbox.fail(None)
        mailbox.wake_loop()

    def join(self, *, launcher_too: bool = True) -> None:
        """After `ask_to_stop`: wait, for a bounded time, until every process has ended.

        The kernel takes as long to dismantle them as a short epoch takes to load. So without
        `launcher_too`, wait only until the workers have cleaned up.
        """
        if self._is_in_the_way():
            return
        if self._thread.is_alive():
            grace = max(self.mailbox.clean_up_by - time.monotonic(), 0)
            (self._thread.join if launcher_too else self._stopped.wait)(grace + _OVERHEAD_SECONDS)
        bus.flush()
        self.mailbox.callbacks.flush()

    def wait_until_stopped(self, seconds: float) -> bool:
        return self._stopped.is_set() or (not self._is_in_the_way() and self._stopped.wait(seconds))

    def _is_in_the_way(self) -> bool:
        """Whether the loop would have to wait for this thread."""
        return self._thread is threading.current_thread() or self.fast_path.is_held_by_this_thread

    def _stop_at_exit(self) -> None:
        self.mailbox.exiting = True
        # A loop that was left in good order has given its workers their time already.
        was_left = self.mailbox.stop_by is not None and uncaught_error() is None
        self.ask_to_stop(GRACE if was_left else SHORT_GRACE)
        with contextlib.suppress(KeyboardInterrupt):  # the processes end with us anyway
            self.join()

    def _run(self) -> None:
        if not self._ownership.acquire(blocking=False):
            return
        WakePolicy().defer(True)  # it would only interrupt the caller to wait for the caller's GIL
        failure = None
        try:
            ready: list[Channel] = []
            while self.mailbox.stop_by is None and self.mailbox.failure is None:
                ready = self._turn(ready)
            with self.dispatcher.lock:
                self.fast_path.disable()
        except LoaderError as error:
            failure = error.with_traceback(None)
        except BaseException as error:
            failure = failures.unexpected(error)
        try:
            if self._pinner:  # finished batches come before the failure
                self._pinner.finish(1)
            if failure is not None:
                self.mailbox.fail(failure)
            if failure is not None or self.mailbox.stop_by is None:
                self.ask_to_stop(SHORT_GRACE)
        finally:
            self._shut_down()

    def _turn(self, ready: list[Channel]) -> list[Channel]:
        """Deal with the channels that are `ready`, and wait for the next."""
        mailbox, dispatcher = self.mailbox, self.dispatcher
        with dispatcher.lock:
            self.fast_path.disable()
            if dispatcher.relauncher.is_suspended:
                dispatcher.relauncher.resume()
            self._observe(ready)
            mailbox.woken = False
            while mailbox.stack_requests:
                self._monitor.collect_stacks(mailbox.stack_requests.popleft())
            if mailbox.stop_by is not None:
                return []
            until = (
                time.monotonic() + _SUSPENDED_SECONDS
                if dispatcher.relauncher.is_suspended
                else self._act()
            )
        mailbox.announce()
        return self.fast_path.wait_in_loop(until)

    def _observe(self, ready: list[Channel]) -> None:
        dispatcher, workers = self.dispatcher, self.dispatcher.workers
        gauge, now = dispatcher.memory.gauge, time.monotonic()
        is_due = now >= self._monitor.next_check and self.mailbox.stop_by is None
        has_news = (
            workers.spawner.control in ready or workers.awaits_pids or dispatcher.needs_polling
        )
        # The spawner first: it tells the pid that a worker's results are marked with.
        if (has_news or is_due) and not dispatcher.relauncher.is_suspended:
            dispatcher.poll_spawner()
        dispatcher.relauncher.check()
        if dispatcher.relauncher.is_suspended:
            return
        dispatcher.receive(ready)
        if is_due:
            self._monitor.check()
        if gauge and (is_due or now >= gauge.next_reading):
            dispatcher.memory.check()

    def _act(self) -> float:
        """Return the time by which there is more to do."""
        dispatcher, gauge = self.dispatcher, self.dispatcher.memory.gauge
        dispatcher.start_missing()
        dispatcher.dispatch()
        self.fast_path.enable_if_wanted()
        until = min(self._monitor.next_check, gauge.next_reading if gauge else math.inf)
        return min(until, time.monotonic() + _POLL_SECONDS) if dispatcher.needs_polling else until

    def _shut_down(self) -> None:
        dispatcher, spawner = self.dispatcher, self.dispatcher.workers.spawner
        kept, in_order = None, False
        try:
            if self._pinner:
                self._pinner.finish(0)
            with dispatcher.lock:
                self.fast_path.is_enabled = False
                in_order = dispatcher.stop_workers()
            if in_order and not dispatcher.chooser.forks and isinstance(spawner, LauncherSpawner):
                kept = spawner
            dispatcher.emit(PoolClosed(self.mailbox.exiting))
        finally:
            self.mailbox.close()
            dispatcher.chooser.forget_job()
            if self.fast_path.is_interrupted:
                dispatcher.ring.close()
            self._on_end(self, kept)
            self._stopped.set()
            if in_order and kept is None:
                spawner.close(grace=1)
            self._cancel_exit_hook()
