"""Letting the caller's thread drive the dispatcher while batches are quick.

Usually the loop's thread does, at the price of two wake-ups and two hand-overs of the GIL for each
batch. A small batch costs less than that. So while the caller takes batches in quick succession,
the fast path is enabled: the caller sends and receives, and the loop leaves the workers' channels
alone. Any death, start or pause disables it. So does an interrupt in
the middle of a step, which also ends the workers: see `interrupts`.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from sturdyloader.engine.dispatcher import Dispatcher
from sturdyloader.engine.interrupts import interrupted
from sturdyloader.errors import LoaderError
from sturdyloader.platform import Channel, error_number, wait
from sturdyloader.protocol.messages import QUICK


class FastPath:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._mailbox = dispatcher.mailbox
        spec = dispatcher.spec
        self._is_allowed = spec.caller_may_help and not spec.pin and Channel.SERVES_ANY_THREAD
        self._last_submission = 0.0
        self._wanted_until = 0.0
        self._holder: int | None = None  # the caller's thread, during a step
        self._fault: BaseException | None = None
        self.is_enabled = False
        self.is_interrupted = False  # the caller has begun a step and not finished it

    # For the loop's thread. The first two need the lock.

    def disable(self) -> None:
        """Raise what went wrong in the caller's thread."""
        self.is_enabled = False
        if self.is_interrupted:
            raise self._fault or interrupted()

    def enable_if_wanted(self) -> None:
        self.is_enabled = self._wanted_until > time.monotonic() and self._dispatcher.is_steady

    def wait_in_loop(self, until: float) -> list[Channel]:
        """Wait until the loop has something to do, and return the channels that are ready."""
        mailbox, workers = self._mailbox, self._dispatcher.workers
        control = [workers.spawner.control] if workers.spawner.control else []
        if not self.is_enabled:
            channels = [*workers.channels, *control]
            return wait(channels, mailbox.waker, until - time.monotonic())
        ready: list[Channel] = []
        while self.is_enabled and not ready and not mailbox.woken:
            if (left := min(until, self._wanted_until) - time.monotonic()) <= 0:
                break
            ready = wait(control, mailbox.waker, left)
        return ready

    # For the caller's thread.

    @property
    def is_held_by_this_thread(self) -> bool:
        """Whether a signal handler asks, in the middle of a step. It must not wait for the loop."""
        return self._holder == threading.get_ident()

    def dispatch(self) -> None:
        """Have the tasks in the mailbox sent, by whichever thread."""
        if self._is_allowed:
            now = time.monotonic()
            if now - self._last_submission < QUICK:
                self._wanted_until = now + 2 * QUICK
            self._last_submission = now
        if not self._step(self._dispatcher.send_tasks):
            self._mailbox.wake_loop()

    def wait(self, seconds: float) -> None:
        """Return when something may have arrived, or after `seconds`."""
        mailbox, dispatcher = self._mailbox, self._dispatcher
        left = min(seconds, self._wanted_until - time.monotonic()) if self.is_enabled else 0
        if left > 0 and (not mailbox.wants_slots or self._step(dispatcher.send_tasks)):
            ready = wait(dispatcher.workers.channels, None, left)
            if self._step(dispatcher.receive_results, ready):
                return
        if self.is_held_by_this_thread:
            raise interrupted()
        if self._wanted_until:
            self._wanted_until = 0
            mailbox.wake_loop()
        self.offer_slots()
        mailbox.sleep(seconds)

    def offer_slots(self) -> None:
        """A slot that has come free wakes nobody by itself."""
        if self._mailbox.wants_slots and not self.is_enabled:
            self._mailbox.wake_loop()

    def _step(self, work: Callable[..., bool | None], *arguments: Any) -> bool:
        """Do `work`, which says if it needs the loop. Return whether the path is still enabled."""
        lock = self._dispatcher.lock
        if not self.is_enabled or lock.locked():
            return False
        with lock:
            if self.is_enabled:
                try:
                    self._holder, self.is_interrupted = threading.get_ident(), True
                    self.is_enabled = not work(*arguments)
                    self.is_interrupted = False
                except BaseException as error:
                    self.is_enabled, self.is_interrupted = False, True
                    if not isinstance(error, LoaderError) and error_number(error) is None:
                        self._mailbox.fail(interrupted())
                        raise
                    self._fault = error.with_traceback(None)  # the loop raises it on its next turn
                finally:
                    self._holder = None
            return self.is_enabled
