"""Finding out whether a worker that does nothing is stuck, or only waits.

In a storage outage, or behind another process's lock, the stock loaders wait and then go on. So a
stalled worker is replaced only on one of these kinds of evidence:

- The kernel shows that all its threads wait for each other.
- Other samples load meanwhile, and nothing shows a wait for storage, a lock or a busy worker. The
  end of a wait looks the same until the worker's progress is measured, so this has to last.

The others of an ordered loader have nothing to do by then, so a *trial* loads for them: one more
process, whose result is dropped. It must not meet a real worker in a scratch or cache file. So it
has a number of its own, and loads only a batch that has been loaded before.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from sturdyloader.engine.dispatcher import Dispatcher
from sturdyloader.engine.held_locks import HeldLocks
from sturdyloader.engine.processes import WorkerHandle
from sturdyloader.platform import procinfo
from sturdyloader.platform.procinfo import Wait
from sturdyloader.policy import SETTINGS
from sturdyloader.protocol.messages import ResultMessage
from sturdyloader.protocol.status_page import Status
from sturdyloader.protocol.tasks import Reseed

_LASTING = 0.25  # of `stall_timeout`


@dataclass(eq=False)
class _Stall:
    worker: WorkerHandle
    status: Status
    answered: dict[WorkerHandle, int]  # by each worker, when it began
    patience: float  # for a trial. It doubles with each that shows nothing
    waited: float = 0  # since the trial began, or passed
    unexplained_for: float | None = None  # without a break, from the first look
    trial: WorkerHandle | None = None
    has_tried: bool = False
    has_passed: bool = False
    is_reported: bool = False


class Stalls:
    """It needs the dispatcher's lock. Only the oldest stall has a trial, as they cost memory."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        held_locks: HeldLocks,
        on_stuck: Callable[[WorkerHandle, Status], None],
        on_waiting: Callable[[WorkerHandle, Status], None],
    ) -> None:
        self._workers, self._held_locks = dispatcher.workers, held_locks
        self._on_stuck, self._on_waiting = on_stuck, on_waiting
        self._limit = dispatcher.policy.stall_timeout or 0
        # A `Pool`'s task cannot be tried twice at once, so there this setting is a plain limit.
        self._is_a_limit = self._limit != SETTINGS["stall_timeout"].default
        self._stalls: dict[WorkerHandle, _Stall] = {}

    def __contains__(self, worker: WorkerHandle) -> bool:
        return worker in self._stalls

    def add(self, worker: WorkerHandle, status: Status) -> None:
        answered = {each: each.seat.answered for each in self._workers.running.values()}
        self._stalls.setdefault(worker, _Stall(worker, status, answered, self._limit))

    def check(self, elapsed: float) -> None:
        for worker in list(self._stalls):
            if worker.channel not in self._workers.channels or worker.hangs.idle_for < self._limit:
                self._end_trial(self._stalls.pop(worker))
        for place, stall in enumerate(list(self._stalls.values())):
            stall.waited += elapsed
            self._read_trial(stall)
            if not self._is_unexplained(stall):
                stall.unexplained_for = None
            elif stall.unexplained_for is None:
                stall.unexplained_for = 0
            else:
                stall.unexplained_for += elapsed
            if self._is_stuck(stall):
                self._end_trial(self._stalls.pop(stall.worker))
                self._on_stuck(stall.worker, stall.status)
            elif stall.waited > stall.patience:
                self._end_trial(stall)
                stall.waited, stall.patience = 0, 2 * stall.patience
                stall.has_tried = stall.has_passed = False
                if not stall.is_reported:
                    stall.is_reported = True
                    self._on_waiting(stall.worker, stall.status)
            elif place == 0 and not stall.has_tried:
                self._start_trial(stall)

    def _is_stuck(self, stall: _Stall) -> bool:
        if stall.worker.spec.workload.may_be_long:
            return bool(self._is_a_limit)
        has_lasted = (stall.unexplained_for or 0) > self._limit * _LASTING
        return has_lasted or procinfo.is_deadlocked(stall.worker.process.pid or 0)

    def _is_unexplained(self, stall: _Stall) -> bool:
        """Whether other samples load, and nothing shows a reason to wait."""
        worker, pid = stall.worker, stall.worker.process.pid or 0
        is_endless = isinstance(worker.spec.recovery, Reseed)  # then the others need no trial
        others_load = stall.has_passed or (
            is_endless and any(each.seat.answered > n + 1 for each, n in stall.answered.items())
        )
        if not others_load or self._is_any_waiting():
            return False
        # A new connection cures a dead one. If that stalls too, the server may be away while the
        # others load from a cache, so its sample is not to blame.
        task = worker.seat.running[0]
        return not (task.parent or task).killed_in or procinfo.wait_of_tree(pid) is Wait.LOCAL

    def _is_any_waiting(self) -> bool:
        """Whether a worker that has long been on one sample is at work, or waits for a reason."""
        return any(
            worker.hangs.idle_for < self._limit / 2
            or worker.hangs.is_polling
            or procinfo.wait_of_tree(worker.process.pid or 0) >= Wait.STORAGE
            for worker in self._workers.running.values()
            if worker.hangs.stuck_for >= self._limit
        )

    def _start_trial(self, stall: _Stall) -> None:
        stall.has_tried = True
        seats = [worker.seat for worker in self._workers.running.values()]
        loaded = next(filter(None, (seat.last_answered for seat in seats)), None)
        if loaded and stall.worker.spec.recovery.may_load_twice and not self._held_locks.exist():
            with contextlib.suppress(OSError):
                stall.trial = self._workers.start_trial(dataclasses.replace(loaded, wanted=False))
                stall.waited = 0

    def _read_trial(self, stall: _Stall) -> None:
        if stall.trial is None:
            return
        stall.trial.channel.flush()
        for message, _ in stall.trial.channel.take_arrived():
            if type(message) is tuple and ResultMessage._make(message).outcome is None:
                stall.has_passed, stall.waited = True, 0

    def _end_trial(self, stall: _Stall) -> None:
        if stall.trial is not None:
            self._workers.end_trial(stall.trial)
            stall.trial = None
