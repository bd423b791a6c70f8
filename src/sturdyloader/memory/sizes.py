"""A worker's size: how the trainer follows it, and how the worker keeps `max_worker_memory`."""

from collections.abc import Callable
from dataclasses import dataclass

from sturdyloader.events.types import Event, Notice
from sturdyloader.platform import allocator
from sturdyloader.platform.procinfo import OwnMemory
from sturdyloader.protocol.messages import RetireRequest, WorkerExit
from sturdyloader.text.units import size_text

_LEAST = 64 << 20
_FIRST_TASKS = 3
_RISES = 3  # each by an eighth of the growth so far, so that one jump or a plateau says nothing


@dataclass
class Sizes:
    """One worker's size between its tasks, over time."""

    first: int = 0  # after its first task
    latest: int = 0
    step: int = 0  # the last rise above all earlier sizes, for one task
    copied: int = 0  # of the pages that it shared with the launcher
    first_copied: int = 0  # if that was measured during its first tasks
    _highest: int = 0
    _answered: int = 0

    def observe(self, size: int, answered: int) -> None:
        """`size` is from after that many tasks, or one fewer."""
        if answered == self._answered and size == self.latest:
            return
        self.first = self.first or size
        tasks = max(answered - self._answered, 1)
        self.step = max(size - (self._highest or size), 0) // tasks
        self.latest, self._highest, self._answered = size, max(size, self._highest), answered

    def note_copied(self, size: int) -> None:
        self.copied = size
        if self._answered <= _FIRST_TASKS:
            self.first_copied = size

    def is_smaller_than(self, before: "Sizes | None") -> bool:
        """Whether it began smaller than its predecessor ended. A replayed stream may not."""
        if before is None or before is self:
            return True
        if before.copied > before.grown / 2:
            return self.copied > self.first_copied + before.copied / 4
        return self.first < before.latest - before.grown / 4

    @property
    def grown(self) -> int:
        """What a replacement would not have."""
        return self.latest - self.first + self.copied


@dataclass
class Growth:
    """One worker's sizes since its first batch."""

    first_private: int
    first_allocated: int
    grown: int = 0
    allocates: bool = False  # or else it copies pages that it shared
    _at_last_rise: int = 0
    _rises: int = 0
    _is_rising: bool = False

    def observe(self, private: int, allocated: int) -> None:
        self.grown, last = private - self.first_private, self._at_last_rise
        self.allocates = allocated - self.first_allocated > self.grown / 2
        self._is_rising = self.grown > max(last * 9 // 8, last + (1 << 20))
        if self._is_rising:
            self._at_last_rise = self.grown
            self._rises += 1

    def is_alarming(self, all_workers_grown: int, headroom: int) -> bool:
        """That is once the workers have used a quarter of the room that the job had."""
        is_steady = self._is_rising and self._rises >= _RISES and self.grown >= _LEAST
        return is_steady and all_workers_grown >= headroom / 3


class MemoryLimit:
    """Make it once the worker has started."""

    def __init__(self, limit: int, notify: Callable[[Event], None]) -> None:
        self._limit = limit
        self._memory = OwnMemory()
        size = self._excess()
        self._started_too_large = size is not None
        if size is not None:
            text = (
                f"it has {size_text(size)} before its first batch, so replacing it would not help, "
                "and max_worker_memory is not enforced for it. Raise the limit or, for a stream "
                "that leaks as it is replayed, give that a state_dict()"
            )
            notify(Notice(text, "over max_worker_memory"))

    def enforce(self) -> None:
        """Call it between batches."""
        if not self._started_too_large and (size := self._excess()) is not None:
            raise WorkerExit(RetireRequest(memory=size))

    def _excess(self) -> int | None:
        if self._memory.upper_bound() <= self._limit or self._memory.measure() <= self._limit:
            return None
        allocator.release_free_memory()
        return size if (size := self._memory.measure_exactly()) > self._limit else None
