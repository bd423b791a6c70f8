"""Inside a worker: `max_worker_memory`."""

from collections.abc import Callable

from sturdyloader.contract.messages import RetireRequest
from sturdyloader.events.types import JobEvent, MemoryLimitIgnored
from sturdyloader.platform import allocator
from sturdyloader.platform.procinfo import OwnMemory
from sturdyloader.worker.recorders import WorkerExit


class MemoryLimit:
    """Make it once the worker has started."""

    def __init__(self, limit: int, notify: Callable[[JobEvent], None]) -> None:
        self._limit = limit
        self._memory = OwnMemory()
        size = self._excess()
        self._started_too_large = size is not None
        if size is not None:
            notify(MemoryLimitIgnored(size))

    def enforce(self) -> None:
        """Call it between batches."""
        if not self._started_too_large and (size := self._excess()) is not None:
            raise WorkerExit(RetireRequest({}, size))

    def _excess(self) -> int | None:
        if self._memory.upper_bound() <= self._limit or self._memory.measure() <= self._limit:
            return None
        allocator.release_free_memory()
        return size if (size := self._memory.measure()) > self._limit else None
