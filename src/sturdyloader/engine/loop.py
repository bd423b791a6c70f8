"""The engine's thread. It drives the dispatcher whatever the trainer does, and shuts it down."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from sturdyloader.engine import failures
from sturdyloader.engine.dispatcher import Dispatcher
from sturdyloader.engine.fast_path import FastPath
from sturdyloader.engine.lifecycle import Lifecycle
from sturdyloader.engine.monitor import Monitor
from sturdyloader.errors import LoaderError
from sturdyloader.events import bus
from sturdyloader.events.log_lines import uncaught_error
from sturdyloader.events.types import WorkersStarted, WorkersStopped
from sturdyloader.launch.spawners import LauncherSpawner
from sturdyloader.platform import Channel, exiting, wait
from sturdyloader.platform.scheduling import WakePolicy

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
        self.lifecycle = Lifecycle(dispatcher)
        self._monitor = Monitor(dispatcher, self.lifecycle)
        self._pinner = dispatcher.pinner
        self._on_end = on_end
        self._timer_due = math.inf
        self._thread = threading.Thread(target=self._run, name="sturdyloader", daemon=True)
        self._stopped = threading.Event()  # the workers are gone, and the ring is handed back
        self._ownership = threading.Lock()  # taken by whoever is to shut the workers down
        self._cancel_exit_hook = exiting.call_at_exit(self._stop_at_exit)

    def start(self) -> None:
        """Whether or not this succeeds, `on_end` is called once."""
        try:
            self.dispatcher.emit(WorkersStarted(self.dispatcher.spec.workers))
            if self._pinner:
                self._pinner.start()
            self._thread.start()
        except BaseException:  # the system has refused a thread, or Ctrl-C has come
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
        # Waking must not preempt the caller, because we could then only wait for its GIL.
        WakePolicy().defer(True)
        failure = None
        try:
            self._serve()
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

    @property
    def _is_ending(self) -> bool:
        return self.mailbox.stop_by is not None or self.mailbox.failure is not None

    def _serve(self) -> None:
        dispatcher, mailbox, fast_path = self.dispatcher, self.mailbox, self.fast_path
        ready: list[Channel] = []
        is_pool = dispatcher.spec.workload.is_pool
        while not self._is_ending:
            with dispatcher.lock:
                fast_path.disable()
                self._reap_workers(ready)  # first, because results are named by their worker's pid
                dispatcher.receive_results(ready)
                mailbox.woken = False  # before we look, so that a later request wakes us again
                if mailbox.stop_by is not None:
                    break
                self._check_timers()
                self.lifecycle.start_workers()
                if mailbox.is_draining and self.lifecycle.drain():
                    break
                dispatcher.send_tasks()
                self._set_timer()
                recall_due = dispatcher.recall_parts() if is_pool else math.inf
                fast_path.enable_if_wanted()
            mailbox.announce()
            ready = fast_path.wait_in_loop(min(self._timer_due, recall_due))
            if time.monotonic() > self.lifecycle.relauncher.suspend_at:
                self._suspend()
        with dispatcher.lock:
            fast_path.disable()

    def _reap_workers(self, ready: list[Channel]) -> None:
        dispatcher = self.dispatcher
        has_news = dispatcher.workers.spawner.control in ready or not dispatcher.is_steady
        if has_news or time.monotonic() >= self._timer_due:
            self.lifecycle.reap_workers()

    def _check_timers(self) -> None:
        if time.monotonic() < self._timer_due and not self.mailbox.stack_requests:
            return
        monitor, memory = self._monitor, self.dispatcher.memory
        self.dispatcher.is_steady = False  # a check may kill a worker, and it moves the timer
        while self.mailbox.stack_requests:
            monitor.collect_stacks(self.mailbox.stack_requests.popleft())
        if is_monitors_turn := time.monotonic() >= monitor.next_check:
            monitor.check()
        if is_monitors_turn or time.monotonic() >= memory.next_check:
            memory.check()

    def _set_timer(self) -> None:
        dispatcher = self.dispatcher
        # Holding back may move the next check.
        if dispatcher.is_steady and not dispatcher.memory.holds_back:
            return
        self.lifecycle.check_if_steady()
        polling = time.monotonic() + _POLL_SECONDS if self.lifecycle.needs_polling else math.inf
        self._timer_due = min(polling, self._monitor.next_check, dispatcher.memory.next_check)

    def _suspend(self) -> None:
        """The trainer has sent SIGTERM to its children. End ours, until it needs them again."""
        dispatcher, mailbox = self.dispatcher, self.mailbox
        relauncher = self.lifecycle.relauncher
        with dispatcher.lock:
            self.fast_path.disable()
            if self._is_ending or not relauncher.suspend_unless_needed():
                return
        mailbox.announce()
        mailbox.woken = False
        while not (self._is_ending or relauncher.is_needed):
            wait([], mailbox.waker, _SUSPENDED_SECONDS)
            mailbox.woken = False
        if not self._is_ending:
            with dispatcher.lock:
                relauncher.resume()
                dispatcher.is_steady = False

    def _shut_down(self) -> None:
        dispatcher, spawner = self.dispatcher, self.dispatcher.workers.spawner
        kept, in_order = None, False
        try:
            if self._pinner:
                self._pinner.finish(0)
            with dispatcher.lock:
                self.fast_path.is_enabled = False
                in_order = self.lifecycle.stop_workers()
            if in_order and not dispatcher.chooser.forks and isinstance(spawner, LauncherSpawner):
                kept = spawner
            dispatcher.emit(WorkersStopped(self.mailbox.exiting))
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
