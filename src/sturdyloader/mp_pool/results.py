"""What `Pool`'s methods return. Outcomes arrive in any order, each for a run of items."""

import abc
import contextlib
import multiprocessing
import multiprocessing.pool
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from sturdyloader.errors import WorkerCrashed, WorkerHung
from sturdyloader.memory.admission import waiting_readers
from sturdyloader.platform.threads import Wakeup
from sturdyloader.transport.exceptions import add_note, summary, with_notes_shown

Callback = Callable[[Any], object] | None

_MOST_LISTED = 20


class Collector(abc.ABC):
    """Its methods are called one at a time, except for `set_length`."""

    @abc.abstractmethod
    def add(self, start: int, values: list[Any]) -> None: ...

    @abc.abstractmethod
    def fail(self, start: int, count: int, error: BaseException) -> None: ...

    @abc.abstractmethod
    def set_length(self, length: int) -> None:
        """All items have been read."""

    @abc.abstractmethod
    def abandon(self, error: BaseException, *, calls_back: bool) -> None:
        """Nothing more will come."""


class MapResult(Collector, multiprocessing.pool.AsyncResult):  # type: ignore[type-arg]
    """It is ready once every item has had its turn, even if one has failed."""

    def __init__(
        self, length: int, chunksize: int, callback: Callback, error_callback: Callback
    ) -> None:
        self._values: Any = [None] * length
        self._chunksize = chunksize
        self._left = length
        self._errors: list[BaseException] = []
        self._callbacks = callback, error_callback
        self._is_ready, self._wakeup = not length, Wakeup()

    @property
    def _number_left(self) -> int:
        """Chunks. Progress bars read this and `_chunksize` from the standard class."""
        return self._left and -(-self._left // self._chunksize)

    def ready(self) -> bool:
        return self._is_ready

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return not self._errors

    def wait(self, timeout: float | None = None) -> None:
        _wait(self._wakeup, self.ready, timeout)

    def get(self, timeout: float | None = None) -> Any:
        if not _wait(self._wakeup, self.ready, timeout):
            raise multiprocessing.TimeoutError
        if self._errors:
            raise self._errors[0]
        return self._value()

    def add(self, start: int, values: list[Any]) -> None:
        if not self._errors:
            self._values[start : start + len(values)] = values
        self._count(len(values))

    def fail(self, start: int, count: int, error: BaseException) -> None:
        self._values = None
        if len(self._errors) < _MOST_LISTED:
            self._errors.append(error)
        self._count(count)

    def set_length(self, length: int) -> None:
        """It was known from the start."""

    def abandon(self, error: BaseException, *, calls_back: bool) -> None:
        if self._left:
            self._callbacks = self._callbacks if calls_back else (None, None)
            self.fail(0, self._left, error)

    def _value(self) -> Any:
        return self._values

    def _count(self, items: int) -> None:
        self._left -= items
        if self._left:
            return
        for other in self._errors[1:]:
            if isinstance(other, WorkerCrashed | WorkerHung):  # or nothing would name its call
                add_note(self._errors[0], f"sturdyloader: also, {summary(other).splitlines()[0]}")
        try:
            if callback := self._callbacks[bool(self._errors)]:
                callback(self._errors[0] if self._errors else self._value())
        except BaseException:  # it would leave the standard pool hanging
            traceback.print_exc()
        finally:
            self._errors[:1] = map(with_notes_shown, self._errors[:1])
            self._is_ready = True
            self._wakeup.notify()


class ApplyResult(MapResult):
    def __init__(self, callback: Callback, error_callback: Callback) -> None:
        super().__init__(1, 1, callback, error_callback)

    def _value(self) -> Any:
        return self._values[0]


class IMapIterator(Collector, multiprocessing.pool.IMapIterator):  # type: ignore[type-arg]
    """A failure is raised in its item's place, and the iteration may go on after it.

    As in the standard pool, an exception in a chunk of several items ends it instead.
    """

    def __init__(self, *, ordered: bool, chunked: bool) -> None:
        self._ordered, self._chunked = ordered, chunked
        self._wakeup = Wakeup()
        self._due: deque[tuple[bool, Any]] = deque()
        self._early: dict[int, tuple[int, list[tuple[bool, Any]]]] = {}
        self._arrived = 0  # items that are due, or have been taken
        self._total: int | None = None
        self._has_ended = self._is_abandoned = False

    def __iter__(self) -> "IMapIterator":
        return self

    def __next__(self, timeout: float | None = None) -> Any:
        while True:
            if not _wait(self._wakeup, lambda: self._due or self._is_complete(), timeout):
                raise multiprocessing.TimeoutError
            is_complete = self._is_complete()  # read first: the last items are due before it
            with contextlib.suppress(IndexError):  # another thread has taken it
                succeeded, value = self._due.popleft()
                break
            if is_complete:
                raise StopIteration
        if self._has_ended:
            raise StopIteration
        if succeeded:
            return value
        self._has_ended = self._chunked and not isinstance(value, WorkerCrashed | WorkerHung)
        if isinstance(value, StopIteration):  # which would cut the results short without a word
            raise RuntimeError("a task raised StopIteration") from value
        raise with_notes_shown(value)

    next = __next__

    def add(self, start: int, values: list[Any]) -> None:
        self._arrive(start, len(values), [(True, value) for value in values])

    def fail(self, start: int, count: int, error: BaseException) -> None:
        self._arrive(start, count, [(False, error)])

    def set_length(self, length: int) -> None:
        self._total = length
        self._wakeup.notify()

    def abandon(self, error: BaseException, *, calls_back: bool) -> None:
        if not self._is_complete():
            self._due.append((False, error))
            self._is_abandoned = True
            self._wakeup.notify()

    def _is_complete(self) -> bool:
        return self._has_ended or self._is_abandoned or self._arrived == self._total

    def _arrive(self, start: int, count: int, outcomes: list[tuple[bool, Any]]) -> None:
        self._early[start if self._ordered else self._arrived] = count, outcomes
        while self._arrived in self._early:
            count, outcomes = self._early.pop(self._arrived)
            self._due.extend(() if self._has_ended else outcomes)
            self._arrived += count
        self._wakeup.notify()


def _wait(wakeup: Wakeup, is_there: Callable[[], Any], timeout: float | None) -> bool:
    waiting_readers.add(is_there)
    try:
        return wakeup.wait_until(is_there, timeout)
    finally:
        waiting_readers.discard(is_there)
