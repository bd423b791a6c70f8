"""All that the caller's thread and the loop's thread share.

The caller may get a KeyboardInterrupt between any two lines, so it only ever looks at a result
where it lies and removes it afterwards.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sturdyloader.contract.messages import Checkpoint
from sturdyloader.errors import LoaderError
from sturdyloader.platform import locks
from sturdyloader.platform.channel import Waker
from sturdyloader.pool.supervisor import Task
from sturdyloader.transport import codec, exceptions
from sturdyloader.transport.ring import Lease
from sturdyloader.worker.error_handler import Skip
from sturdyloader.worker.job import Signal


@dataclass(eq=False)
class Result:
    """A finished task. Dropping it, and all that was decoded from it, frees its slot."""

    task_id: int
    worker: int
    encoded: codec.Encoded | None = None
    lease: Lease | None = None
    batch: Any = None
    error: BaseException | exceptions.PackedException | None = None
    note: str = ""
    checkpoint: Checkpoint | None = None  # of its worker, just after it
    skips: Sequence[Skip] = ()
    where: str = ""  # the worker that made the omissions
    shortens_epoch: bool = False  # if they are skipped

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
            raise self._give_up_error()
        return self.batch

    def _give_up_error(self) -> BaseException:
        # Its traceback will refer to this object. A cycle would keep the workers running.
        error, self.error = self.error, None
        assert isinstance(error, BaseException)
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
        self.arrivals = self._announced = 0
        self.failure: LoaderError | None = None
        self.stop_by: float | None = None  # the time at which busy workers are killed
        self.exiting = False
        self.waker: Waker | None = Waker()
        self.woken = False
        self.wants_slots = False  # whether tasks may be waiting for one
        self._lock = locks.RLock()
        self._first_wanted = 0
        self._is_yielding = False
        self._bell = threading.Lock()

    def wake_loop(self) -> None:
        if not self.woken and (waker := self.waker) is not None:
            self.woken = True
            waker.wake()

    def post(self, result: Result) -> None:
        """Call `announce` soon."""
        with self._lock:
            if result.task_id >= self._first_wanted:
                self.results[result.task_id] = result
            self.arrivals += 1

    def announce(self) -> None:
        """Best called just before blocking: the caller wakes up to wait for the GIL."""
        if self._announced != self.arrivals or self._is_yielding:
            self._announced = self.arrivals
            self._ring()

    def fail(self, error: LoaderError) -> None:
        self.failure = self.failure or error
        self._ring()

    def oldest(self) -> Result | None:
        with self._lock:
            return next(iter(self.results.values()), None)

    def remove(self, result: Result) -> None:
        with self._lock:
            self.results.pop(result.task_id, None)

    def abandon_before(self, task_id: int) -> None:
        with self._lock:
            self._first_wanted = task_id
            self.results.clear()
        self.wake_loop()

    def yield_to_loop(self) -> None:
        """A caller that keeps the GIL would empty the ring before the loop could refill it."""
        self._is_yielding = True
        self._bell.acquire(blocking=False)
        if self.inbox:
            self.sleep(0.002)
        self._is_yielding = False

    def sleep(self, seconds: float) -> None:
        """Return when something may have arrived since the last call, or after `seconds`."""
        self._bell.acquire(timeout=seconds)

    def _ring(self) -> None:
        if self._bell.locked():
            with contextlib.suppress(RuntimeError):
                self._bell.release()
