"""Waking a thread, and making calls in one.

Ctrl-C can leave a lock taken in `threading`'s events and conditions, so these use neither.
"""

import contextlib
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

_LONGEST_WAIT = 0.5  # so that nothing depends on a single wake-up


PATIENCE = 1.0
"""Seconds for one call, after which it counts as blocked."""


class Wakeup:
    def __init__(self) -> None:
        self._no_news = threading.Lock()

    def notify(self) -> None:
        if self._no_news.locked():
            with contextlib.suppress(RuntimeError):
                self._no_news.release()

    def wait(self, seconds: float) -> bool:
        """Return whether there has been a `notify` since the last call, by then."""
        return self._no_news.acquire(timeout=seconds)

    def wait_until(
        self,
        is_done: Callable[[], object],
        timeout: float | None = None,
        step: float = _LONGEST_WAIT,
    ) -> bool:
        """Return False if `timeout` passes first."""
        if is_done():
            return True
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not is_done():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self.wait(min(left, step))
        self.notify()  # another thread may be waiting too
        return True


class CallQueue:
    """Runs log handlers or callbacks in order, in a thread that exists only while it has some.

    It waits `linger` seconds for more, since a new thread costs more than a quick call.
    """

    def __init__(self, thread_name: str, linger: float = 0) -> None:
        self._thread_name, self._linger = thread_name, linger
        self.reset()

    def reset(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()  # the first may be running
        self._running = threading.Lock()  # never waited for
        self._wakeup = Wakeup()  # for a thread that lingers
        self._runner: int | None = None
        self._finished = 0
        self._given_up = -1, 0.0  # at which call, and after how long

    def put(self, call: Callable[[], object]) -> bool:
        """Safe under a lock: it never makes the call itself. Return whether a thread will."""
        self._calls.append(call)
        return self._start_thread()

    def ensure_progress(self) -> None:
        """Make the calls here if the system refuses a thread."""
        if self._calls and not self._start_thread():
            self._run()

    def flush(self, patience: float = PATIENCE) -> None:
        if self._calls:
            self.ensure_progress()
            self.wait(patience)

    def wait(self, patience: float = PATIENCE) -> None:
        """Wait for the calls so far. One that blocks is waited for only once."""
        is_in_vain = (self._finished, patience) <= self._given_up
        if not self._calls or is_in_vain or self._runner == threading.get_ident():
            return
        (reached := threading.Lock()).acquire()
        self._calls.append(reached.release)
        if self._start_thread():
            seen = -1
            while seen != (seen := self._finished):
                if reached.acquire(timeout=patience):
                    return
            self._given_up = seen, patience

    def _start_thread(self) -> bool:
        try:
            if not self._running.locked():
                linger, name = (self._linger,), self._thread_name
                threading.Thread(target=self._run, args=linger, name=name, daemon=True).start()
            else:
                self._wakeup.notify()
        except RuntimeError as error:
            if "new thread" not in str(error):  # raised by a signal handler
                raise
            return False
        return True

    def _run(self, linger: float = 0) -> None:
        # Checked again after the release, as a `put` just before it has started no thread.
        while self._calls and self._running.acquire(blocking=False):
            try:
                self._runner = threading.get_ident()
                while self._calls or (linger and self._wakeup.wait(linger)):
                    if self._calls:
                        self._call_first()
            finally:
                self._runner = None
                self._running.release()

    def _call_first(self) -> None:
        try:
            self._calls[0]()
        except (Exception, SystemExit):
            traceback.print_exc()
        finally:
            self._calls.popleft()
            self._finished += 1
