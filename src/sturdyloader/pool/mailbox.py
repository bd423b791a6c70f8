"""All that the callers' threads and the dispatcher share.

The caller may get a KeyboardInterrupt between any two lines, so it only ever looks at a result
where it lies and removes it afterwards.
"""

import contextlib
import copy
import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

from sturdyloader.call_queue import CallQueue
from sturdyloader.contract.task import Checkpoint, Signal, Task
from sturdyloader.errors import LoaderError
from sturdyloader.platform import Waker, locks
from sturdyloader.pool import thread_errors
from sturdyloader.pool.skip_budget import Skips
from sturdyloader.transport import codec, exceptions
from sturdyloader.transport.ring import Lease

_CLOSED = "the loader was closed. Iterate again to start new workers."


@dataclass(eq=False)
class Result:
    """A finished task. Dropping it, and all that was decoded from it, frees its slot."""

    task_id: int
    worker: int  # -1 if it was cancelled, or the pool has closed
    encoded: codec.Encoded | None = None
    lease: Lease | None = None
    batch: Any = None
    error: BaseException | exceptions.PackedException | None = None
    note: str = ""
    checkpoint: Checkpoint | None = None  # of its worker, just after it
    skips: Skips | None = None
    has_killed: bool = (
        False  # the error is about workers that died on it, and not one that it raised
    )

    @property
    def is_empty(self) -> bool:
        return isinstance(self.batch, Signal)

    @property
    def ends_pass(self) -> bool:
        return self.batch is Signal.END

    def decode(self, then: Callable[[Any], Any] | None = None) -> None:
        """Rebuild the batch or the exception. If this is interrupted it can be called again."""
        if self.encoded is not None:
            try:
                batch = codec.decode(self.encoded, self.lease)
                self.batch = then(batch) if then else batch
            except Exception as error:
                self.error = error
            self.encoded, self.lease = None, None
        elif isinstance(self.error, exceptions.PackedException):
            rebuilt = self.error.rebuild()
            exceptions.add_note(rebuilt, self.note)
            self.error = rebuilt

    def unwrap(self) -> Any:
        """Return the decoded batch, or raise what took its place."""
        if self.error is not None:
            raise self._take_error()
        return self.batch

    def _take_error(self) -> BaseException:
        # Its traceback will refer to this object. A cycle would keep the workers running.
        error, self.error = self.error, None
        assert isinstance(error, BaseException)
        thread_errors.watch(error)
        return exceptions.with_notes_shown(error)


@dataclass(eq=False)
class StackRequest:
    answered: threading.Event = field(default_factory=threading.Event)
    text: str = ""


class Mailbox:
    def __init__(self) -> None:
        self.inbox: deque[Task] = deque()
        self.stack_requests: deque[StackRequest] = deque()
        self.results: dict[int, Result] = {}  # in order of arrival
        self._unsettled: dict[int, Task] = {}
        self.callbacks = CallQueue("sturdyloader-callbacks", linger=0.05)
        self.arrivals = self._announced = 0
        self.failure: LoaderError | None = None
        self.stop_by: float | None = None  # the time at which busy workers are killed
        self.clean_up_by = 0.0  # and those that are running their finalizers
        self.exiting = False
        self._errand: Callable[[], None] | None = None  # for the caller, when it next waits
        self.is_in_demand = False  # the caller has submitted or waited since this was last cleared
        self.waker: Waker | None = Waker()
        self.woken = False
        self.wants_slots = False  # whether tasks may be waiting for one
        self._lock = locks.RLock()
        self._is_yielding = False
        self._wakeup = threading.Lock()

    def wake_loop(self) -> None:
        if not self.woken and (waker := self.waker) is not None:
            self.woken = True
            waker.wake()

    def run_in_caller(self, function: Callable[[], None]) -> None:
        """Wait until the caller, which has had no batch yet, has called it, or the pool ends."""
        self._errand = function
        while self._errand is not None and self.failure is None:
            self._wake_caller()
            time.sleep(0.01)
        self._errand = None

    def run_errand(self) -> bool:
        """For the caller, wherever it waits. Return whether there was one."""
        if (errand := self._errand) is not None:
            errand()
            self._errand = None
        return errand is not None

    def forget_demand(self) -> None:
        self.is_in_demand = False
        self._wake_caller()  # which, if it is waiting, says so again

    def submit(self, task: Task) -> None:
        if task.wanted:
            self._unsettled[task.id] = task
        self.inbox.append(task)
        self.is_in_demand = True
        if self.waker is None:  # checked last, against a racing `close`
            self.close()

    def cancel(self, task_id: int) -> bool:
        if task := self.post(Result(task_id, -1, error=CancelledError())):
            task.cancelled = True
            self.announce()
        return task is not None

    def post(self, result: Result) -> Task | None:
        """Settle its task and return that, unless it has settled already. Call `announce` soon."""
        with self._lock:
            task = self._unsettled.pop(result.task_id, None)
            if task is not None and task.callback is None:
                self.results[result.task_id] = result
            self.arrivals += 1
        if task is not None and task.callback is not None:
            self.callbacks.put(functools.partial(task.callback, result))
        return task

    def announce(self) -> None:
        """Best called just before blocking: the caller wakes up to wait for the GIL."""
        self.callbacks.ensure_progress()
        if self._announced != self.arrivals or self._is_yielding:
            self._announced = self.arrivals
            self._wake_caller()

    def fail(self, error: LoaderError | None) -> None:
        """The first failure counts. None stands for an ordinary close."""
        self.failure = self.failure or error or LoaderError(_CLOSED)
        self._wake_caller()

    def copy_of_failure(self) -> LoaderError:
        # Raising the stored error would let its traceback keep the caller's frames alive.
        assert self.failure is not None
        clone = copy.copy(self.failure)
        if self.failure.__cause__ is not None:
            clone.__cause__ = self.failure.__cause__
        return clone

    def close(self) -> None:
        """The dispatcher has stopped. Whoever waits for a callback gets the failure."""
        self.fail(None)
        self.waker = None
        self.inbox.clear()
        for task in self._unsettled.copy().values():
            if task.callback is not None:
                self.post(Result(task.id, -1, error=self.copy_of_failure()))
        self.announce()

    def oldest(self) -> Result | None:
        with self._lock:
            return next(iter(self.results.values()), None)

    def remove(self, result: Result) -> None:
        with self._lock:
            self.results.pop(result.task_id, None)

    def abandon(self) -> None:
        with self._lock:
            for task in self._unsettled.copy().values():
                if task.callback is None:
                    del self._unsettled[task.id]
            self.results.clear()
        self.wake_loop()

    def yield_to_loop(self) -> None:
        """A caller that keeps the GIL would empty the ring before the loop could refill it."""
        self._is_yielding = True
        self._wakeup.acquire(blocking=False)
        if self.inbox:
            self.sleep(0.002)
        self._is_yielding = False

    def sleep(self, seconds: float) -> None:
        """Return when something may have arrived since the last call, or after `seconds`."""
        self._wakeup.acquire(timeout=seconds)

    def _wake_caller(self) -> None:
        if self._wakeup.locked():
            with contextlib.suppress(RuntimeError):
                self._wakeup.release()
