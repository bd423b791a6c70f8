"""All that the callers' threads and the dispatcher share."""

import copy
import functools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from sturdyloader.engine.delivery import Result
from sturdyloader.errors import LoaderError
from sturdyloader.platform import Waker, locks
from sturdyloader.platform.threads import CallQueue, Wakeup
from sturdyloader.protocol.tasks import Task
from sturdyloader.transport.codec import Encoded

_CLOSED = "the loader was closed. Iterate again to start new workers."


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
        self.has_unseen_failure = False
        self.stop_by: float | None = None  # the time at which busy workers are killed
        self.clean_up_by = 0.0  # the same, for workers that are running their finalizers
        self.exiting = False
        self.is_draining = False  # no task will come, and the workers may take their time to end
        self._errand: Callable[[], None] | None = None  # the caller runs it when it next waits
        self.is_in_demand = False  # the caller has submitted or waited since this was last cleared
        self.waker: Waker | None = Waker()
        self.woken = False
        self.wants_slots = False  # whether a task may be waiting for a free slot
        self._lock = locks.RLock()
        self._is_yielding = False
        self._caller, self._errand_done = Wakeup(), Wakeup()

    def wake_loop(self) -> None:
        if not self.woken and (waker := self.waker) is not None:
            self.woken = True
            waker.wake()

    def run_in_caller(self, function: Callable[[], None]) -> None:
        """Wait until the caller, which has had no batch yet, has called it, or the workers end."""
        self._errand = function
        self._caller.notify()
        self._errand_done.wait_until(lambda: self._errand is None or self.failure)
        self._errand = None

    def run_errand(self) -> bool:
        """For the caller, wherever it waits. Return whether there was one."""
        if (errand := self._errand) is not None:
            errand()
            self._errand = None
            self._errand_done.notify()
        return errand is not None

    def forget_demand(self) -> None:
        self.is_in_demand = False
        self._caller.notify()  # a caller that is waiting then sets it again

    def submit(self, task: Task) -> None:
        if task.wanted:
            self._unsettled[task.id] = task
        self.inbox.append(task)
        self.is_in_demand = True
        if self.waker is None:  # checked last, in case another thread has just closed the mailbox
            self.close()

    def post(self, result: Result) -> None:
        """Settle its task, unless that has settled already. Call `announce` soon."""
        with self._lock:
            task = self._unsettled.pop(result.task_id, None)
            if task is not None and task.callback is None:
                self.results[result.task_id] = result
            self.arrivals += 1
        if task is not None and task.callback is not None:
            self.callbacks.put(functools.partial(task.callback, result))

    def post_parts(self, task: Task, worker: int, parts: list[Encoded]) -> None:
        """Give the task's callback the results of some parts, and tell it which are left."""
        assert task.callback is not None
        result = Result(task.id, worker, batch=parts, parts_left=task.parts)
        self.callbacks.put(functools.partial(task.callback, result))

    def announce(self) -> None:
        """Best called just before blocking: the caller wakes up to wait for the GIL."""
        self.callbacks.ensure_progress()
        if self._announced != self.arrivals or self._is_yielding:
            self._announced = self.arrivals
            self._caller.notify()

    def fail(self, error: LoaderError | None) -> None:
        """The first failure counts. None stands for an ordinary close."""
        self.has_unseen_failure |= self.failure is None and error is not None
        self.failure = self.failure or error or LoaderError(_CLOSED)
        self._errand_done.notify()
        self._caller.notify()

    def copy_of_failure(self) -> LoaderError:
        # Raising the stored error would let its traceback keep the caller's frames alive.
        assert self.failure is not None
        clone, self.has_unseen_failure = copy.copy(self.failure), False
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
        self._caller.wait(0)
        if self.inbox:
            self.sleep(0.002)
        self._is_yielding = False

    def sleep(self, seconds: float) -> None:
        """Return when something may have arrived since the last call, or after `seconds`."""
        self._caller.wait(seconds)
