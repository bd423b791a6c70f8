"""Noticing that a dead worker has taken one of the dataset's locks with it.

Releasing it is no remedy, as what it guards may be half written.
"""

import contextlib
from collections.abc import Callable, Collection
from multiprocessing import managers, queues, sharedctypes, synchronize
from typing import Any

from sturdyloader.engine.processes import WorkerHandle
from sturdyloader.errors import LoaderError
from sturdyloader.objects import graph
from sturdyloader.platform import procinfo
from sturdyloader.policy import Policy

_PATIENCE = 10.0  # seconds for which all work must have stopped
_IDLE_CPU_SHARE = 0.05
# The attribute in which each keeps its lock. Their other semaphores are often taken, by design.
_OWNERS: dict[Any, str] = {
    sharedctypes.SynchronizedBase: "_lock",
    synchronize.Condition: "_lock",
    synchronize.Event: "_cond",
    synchronize.Barrier: "_cond",
    queues.Queue: "_rlock",
    queues.SimpleQueue: "_rlock",
}
_PROXY: Any = vars(managers)["AcquirerProxy"]
_KINDS = (synchronize.SemLock, _PROXY, *_OWNERS)


class HeldLocks:
    def __init__(self, parts: Callable[[], dict[str, Any]], policy: Policy) -> None:
        limits = policy.stall_timeout, policy.hang_timeout, policy.replay_timeout
        self._patience = min(_PATIENCE, *(limit / 2 for limit in limits if limit))
        self._parts = parts
        self._error: Callable[[str, str], LoaderError] | None = None
        self._suspects: dict[str, Any] | None = {}  # locks that have been taken ever since a death
        self._cpu_seconds: float | None = None
        self._idle_since = 0.0

    def suspect(self, error: Callable[[str, str], LoaderError]) -> None:
        """A worker has died. `error` words that, given the problem and the advice."""
        self._error = self._error if self._suspects else error
        self._suspects = None

    def exist(self) -> bool:
        """Whether the job has anything of multiprocessing's that all its workers share."""
        kinds = (*_KINDS, managers.BaseProxy)
        return any(graph.find(self._parts(), lambda value: issubclass(type(value), kinds)))

    def check(self, workers: Collection[WorkerHandle]) -> None:
        """Call it periodically. It raises if the workers wait for such a lock."""
        if self._suspects is None:
            found = graph.find(self._parts(), lambda value: issubclass(type(value), _KINDS))
            self._suspects = {path: node.value for path, node in graph.by_path(found).items()}
        self._suspects = {path: each for path, each in self._suspects.items() if _is_taken(each)}
        blocking = [path for path, each in self._suspects.items() if _blocks(each)]
        busy = [worker for worker in workers if worker.seat.running]
        if not self._have_stopped(busy if blocking else []):
            return
        assert self._error is not None
        raise self._error(
            f"the lock of {blocking[0]} has been held ever since, so the workers wait for ever.",
            "Do without that lock, or use one that ends with its holder, such as a file lock.",
        )

    def _have_stopped(self, busy: list[WorkerHandle]) -> bool:
        if not (stuck_for := min((worker.hangs.stuck_for for worker in busy), default=0)):
            self._cpu_seconds = None
            return False
        activities = (procinfo.activity(worker.process.pid or 0) for worker in busy)
        cpu_seconds = sum(each.cpu_seconds for each in activities if each)
        most = self._patience * _IDLE_CPU_SHARE
        if self._cpu_seconds is None or abs(cpu_seconds - self._cpu_seconds) > most:
            self._cpu_seconds, self._idle_since = cpu_seconds, stuck_for
        return stuck_for - self._idle_since >= self._patience


def _is_taken(owner: Any) -> bool:
    if isinstance(owner, _PROXY):
        with contextlib.suppress(OSError, EOFError):  # its manager has ended
            if not owner.acquire(False):
                return True
            owner.release()
        return False
    for kind, attribute in _OWNERS.items():
        if isinstance(owner, kind):
            return _is_taken(getattr(owner, attribute))
    return isinstance(owner, synchronize.SemLock) and bool(vars(owner)["_semlock"]._is_zero())


def _blocks(owner: Any) -> bool:
    """A live reader holds a queue's lock for as long as the queue is empty."""
    with contextlib.suppress(OSError, ValueError):
        return not isinstance(owner, queues.Queue | queues.SimpleQueue) or not owner.empty()
    return False
