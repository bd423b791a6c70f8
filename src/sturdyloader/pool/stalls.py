"""Finding out whether a worker that does nothing is stuck, or only waits.

In a storage outage, or behind another process's lock, the stock loaders wait and then go on. So a
stalled worker is replaced only on one of these kinds of evidence:

- The kernel shows that all its threads wait for each other.
- A *trial*, a separate process whose results are dropped, gets past the same place.
- Other samples load meanwhile, in the trial or in other workers, and nothing shows a wait for
  storage, for a file lock or for a busy worker.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from sturdyloader.contract.messages import ResultMessage
from sturdyloader.contract.recovery import Reseed
from sturdyloader.contract.task import Task
from sturdyloader.platform import waits
from sturdyloader.policy import SETTINGS
from sturdyloader.pool.dispatcher import Dispatcher
from sturdyloader.pool.workers import WorkerHandle
from sturdyloader.processes.status import Phase, Status

_CATCHING_UP = 0.25  # of `stall_timeout`. After an outage, the trial may be the first to go on


@dataclass(eq=False)
class _Stall:
    worker: WorkerHandle
    status: Status
    answered: dict[WorkerHandle, int]  # by the others, when it began
    patience: float  # for the present step. It doubles with each trial that shows nothing
    waited: float = 0
    trial: WorkerHandle | None = None
    tasks_left: int = 0  # of the trial
    has_loaded_other: bool = False
    has_failed: bool = False  # the trial has raised or died
    is_reported: bool = False


class Stalls:
    """It needs the dispatcher's lock. Only the oldest stall has a trial, as they cost memory."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        on_stuck: Callable[[WorkerHandle, Status], None],
        on_waiting: Callable[[WorkerHandle, Status], None],
    ) -> None:
        self._dispatcher, self._workers = dispatcher, dispatcher.workers
        self._on_stuck, self._on_waiting = on_stuck, on_waiting
        self._limit = dispatcher.policy.stall_timeout or 0
        # A call cannot be tried twice at once. Whoever gives a pool this setting asks for a limit.
        is_given = self._limit != SETTINGS["stall_timeout"].default
        self._is_a_limit = dispatcher.spec.recovery.runs_calls and is_given
        self._stalls: dict[WorkerHandle, _Stall] = {}

    def __contains__(self, worker: WorkerHandle) -> bool:
        return worker in self._stalls

    def add(self, worker: WorkerHandle, status: Status) -> None:
        answered = {each: each.seat.answered for each in self._workers.running.values()}
        self._stalls.setdefault(worker, _Stall(worker, status, answered, self._limit))

    def check(self, elapsed: float) -> None:
        for worker in list(self._stalls):
            if worker.channel not in self._workers.channels or worker.hangs.idle_for < self._limit:
                self._end_trial(self._stalls.pop(worker), is_stuck=False)
        for place, stall in enumerate(list(self._stalls.values())):
            stall.waited += elapsed
            if self._is_stuck(stall):
                self._end_trial(self._stalls.pop(stall.worker), is_stuck=True)
                self._on_stuck(stall.worker, stall.status)
            elif stall.waited > stall.patience:
                self._end_trial(stall, is_stuck=True)
                stall.waited, stall.patience = 0, 2 * stall.patience
                if not stall.is_reported:
                    stall.is_reported = True
                    self._on_waiting(stall.worker, stall.status)
            elif place == 0 and stall.trial is None and not stall.has_failed:
                self._start_trial(stall)

    def _is_stuck(self, stall: _Stall) -> bool:
        if self._is_a_limit or waits.is_deadlocked(stall.worker.process.pid or 0):
            return True
        if stall.trial is not None:
            self._read_trial(stall, stall.trial)
            is_past = not stall.tasks_left and stall.trial.page.read().phase > Phase.START
            if is_past and not stall.has_failed:
                return stall.waited > self._limit * _CATCHING_UP
        is_alone = stall.has_loaded_other and not stall.has_failed and stall.waited > self._limit
        return (is_alone or self._others_go_on(stall)) and not self._is_any_waiting()

    def _others_go_on(self, stall: _Stall) -> bool:
        """Only for an endless source, in which a replacement loses nothing."""
        is_endless = isinstance(stall.worker.recovery, Reseed)
        counts = stall.answered.items()
        return is_endless and any(each.seat.answered > count + 1 for each, count in counts)

    def _is_any_waiting(self) -> bool:
        """Whether a worker that has long been on one sample is at work, or waits for a reason."""
        return any(
            worker.hangs.idle_for < self._limit / 2
            or worker.hangs.is_polling
            or waits.waits_for_storage_or_file_lock(worker.process.pid or 0)
            for worker in self._workers.running.values()
            if worker.hangs.stuck_for >= self._limit
        )

    def _start_trial(self, stall: _Stall) -> None:
        worker, is_starting = stall.worker, stall.status.phase <= Phase.START
        may_repeat = worker.recovery.may_load_twice or is_starting
        if not may_repeat or worker.recovery.runs_calls or self._dispatcher.held_locks.exist():
            stall.has_failed = True
            return
        tasks = [] if is_starting else _trial_tasks(worker, stall.status)
        try:
            stall.trial = self._workers.start_trial(worker.seat, tasks)
        except OSError:
            stall.has_failed = True
        stall.tasks_left, stall.waited = len(tasks), 0

    def _read_trial(self, stall: _Stall, trial: WorkerHandle) -> None:
        trial.channel.flush()
        for message, _ in trial.channel.take_arrived():
            if type(message) is tuple:
                result = ResultMessage._make(message)
                stall.has_failed |= result.outcome is not None or bool(result.skips)
                stall.tasks_left, stall.waited = stall.tasks_left - 1, 0
                stall.has_loaded_other = stall.tasks_left > 0
        stall.has_failed |= trial.channel.ended

    def _end_trial(self, stall: _Stall, *, is_stuck: bool) -> None:
        if stall.trial is not None:
            self._workers.end_trial(stall.trial, kill=is_stuck and stall.tasks_left > 0)
        stall.trial, stall.has_loaded_other, stall.has_failed = None, False, False


def _trial_tasks(worker: WorkerHandle, status: Status) -> list[Task]:
    """Return another task if there is one, and then the worker's own.

    One that is yet to come is the better test of the storage, as no cache holds its samples.
    """
    seat = worker.seat
    own = seat.running[0]
    position = seat.current(status)[1] if worker.recovery.probes_at_once else own.probe
    others = [*seat.running, *seat.waiting, *filter(None, [seat.last_answered])]
    tasks = [task for task in others if task.id != own.id][:1]
    tasks.append(dataclasses.replace(own, probe=position))
    return [dataclasses.replace(task, wanted=False) for task in tasks]
