"""Every decision about tasks and deaths. There is no I/O here, and no clock.

A *seat* is a worker's place in the pool, which one process after another fills. Its tasks wait,
then run in order; a worker answers them in that order, so the oldest running task is the one that
a dying worker was busy with. A death puts the running tasks back in front of the waiting ones.

A task that kills twice is suspected. Before it runs again, *probes* load its samples one by one.
A probe that kills three fresh workers confirms its sample as *poison*. A task that keeps killing
although its probes pass is bad as a whole. Either way the task fails and its seat goes on, if the
`Recovery` allows that. If the policy is to carry on, poison is excluded instead, and its task runs
again without it.

Calls are not probed. One fails once it has killed several workers, or was killed for memory twice:
the second time, it had run alone.
"""

import enum
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sturdyloader.contract.messages import Ending
from sturdyloader.contract.task import Checkpoint, JobSpec, Task
from sturdyloader.policy import Policy
from sturdyloader.processes.status import Phase, Status

DEATHS_TO_SUSPECT = 2
DEATHS_TO_CONFIRM_SAMPLE = 3
DEATHS_TO_CONFIRM_TASK = 5
DEATHS_AT_START = 3
KILLS_AT_START = 8  # SIGKILL comes from outside, so it says less about the start-up code
DEATHS_WITHOUT_PROGRESS = 20
RETRY_DELAYS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.0)  # after the system refused a new process


@dataclass(eq=False)
class Seat:
    """Only the supervisor writes to it."""

    index: int
    generation: int  # how many of its workers may have drawn random numbers
    checkpoint: Checkpoint = field(default_factory=dict)
    ending: Ending = Ending.NONE
    occupied: bool = False
    waiting: deque[Task] = field(default_factory=deque)
    running: deque[Task] = field(default_factory=deque)
    last_answered: Task | None = None  # if it may be loaded again
    latest: int = -1  # the id of the task that it was sent last
    answered: int = 0  # by the present worker
    step: int = 0  # batches in the present pass, for naming a place in a stream
    restarts: deque[float] = field(default_factory=deque)
    deaths_at_start: int = 0
    deaths_without_progress: int = 0
    refusals: int = 0  # of a new process, in a row
    start_at: float = 0

    def current(self, status: Status) -> tuple[Task | None, int | None]:
        """Return the task that a worker with this status is busy with, and the position in it."""
        if status.phase < Phase.LOAD or not self.running:
            return None, None
        task = self.running[0]
        return task, status.position if task.probe is None else task.probe


class Action(enum.Enum):
    RESTART = enum.auto()
    CHANGE_START_METHOD = enum.auto()  # then call `reset_deaths`, or else `on_start_method_kept`
    EXCLUDE = enum.auto()  # call `exclude`
    FAIL_TASK = enum.auto()  # call `fail_task`
    FAIL_POOL = enum.auto()


class Reason(enum.Enum):
    BAD_SAMPLE = enum.auto()
    BAD_TASK = enum.auto()
    TOO_LARGE = enum.auto()  # for the job's memory, even alone
    CANNOT_START = enum.auto()
    NO_PROGRESS = enum.auto()
    OVER_BUDGET = enum.auto()


class Decision(NamedTuple):
    action: Action
    reason: Reason | None = None
    deaths: int = 1  # that the reason rests on
    task: Task | None = None  # that the worker was busy with


class Supervisor:
    def __init__(self, spec: JobSpec, policy: Policy) -> None:
        self.seats = [Seat(index, spec.generation) for index in range(spec.workers)]
        for seat, checkpoint in zip(self.seats, spec.checkpoints, strict=False):
            seat.checkpoint.update(checkpoint)
        self._policy = policy
        self._first_generation = spec.generation
        self._relaunches: deque[float] = deque()
        self._recovery = spec.recovery
        self._unassigned: deque[Task] = deque()
        self.has_produced = False

    def submit(self, task: Task) -> None:
        (self._unassigned if task.seat is None else self.seats[task.seat].waiting).append(task)

    def tasks(self) -> Iterator[Task]:
        yield from self._unassigned
        for seat in self.seats:
            yield from (*seat.running, *seat.waiting)

    def dispatch(
        self, send: Callable[[Seat, Task], bool], admits: Callable[[Task, bool], bool] | None = None
    ) -> bool:
        """Offer `send` each task that could run now. Return whether it held any back.

        `admits` is asked first, and is told whether any task is waiting to run alone.
        """
        if admits:
            return self._dispatch_oldest_first(send, admits)
        held_back = False
        for seat in self.seats:
            while seat.occupied and (seat.waiting or (self._unassigned and not seat.running)):
                if not self._offer_next(seat, send):
                    held_back = True
                    break
        return held_back

    def _dispatch_oldest_first(
        self, send: Callable[[Seat, Task], bool], admits: Callable[[Task, bool], bool]
    ) -> bool:
        """If not all may run, no seat must be left out: its part of a stream would be."""
        held_back, seats = False, [seat for seat in self.seats if seat.occupied]
        while seats := [s for s in seats if s.waiting or (self._unassigned and not s.running)]:
            seat = min(seats, key=lambda s: (0, s.waiting[0].id) if s.waiting else (1, s.latest))
            if not admits((seat.waiting or self._unassigned)[0], self._is_any_alone()):
                if not seat.waiting or not self._is_any_alone():
                    break
                seats.remove(seat)
            elif not self._offer_next(seat, send):
                held_back = True
                seats.remove(seat)
        return held_back

    def _offer_next(self, seat: Seat, send: Callable[[Seat, Task], bool]) -> bool:
        """Return False if `send` has held it back."""
        waiting = seat.waiting
        if not waiting:
            waiting.append(self._unassigned.popleft())
        task = waiting[0]
        if (task.parent or task).cancelled:
            waiting.popleft()
        elif send(seat, task):
            seat.running.append(waiting.popleft())
            seat.latest = task.id
        else:
            return False
        return True

    def on_start(self, seat: Seat) -> None:
        """A worker has been asked for. It can be sent tasks already."""
        seat.occupied, seat.answered = True, 0

    def on_started(self, seat: Seat) -> None:
        seat.refusals, seat.start_at = 0, 0

    def on_start_refused(self, seat: Seat, now: float) -> Action:
        self._requeue(seat)
        seat.start_at = now + RETRY_DELAYS[min(seat.refusals, len(RETRY_DELAYS) - 1)]
        seat.refusals += 1
        is_needed = seat.waiting or not any(other.occupied for other in self.seats)
        gives_up = seat.refusals > len(RETRY_DELAYS) and is_needed
        return Action.FAIL_POOL if gives_up else Action.RESTART

    def on_result(self, seat: Seat, update: Checkpoint, *, ends_pass: bool) -> None:
        """The worker has answered its oldest task."""
        task = seat.running.popleft()
        seat.checkpoint.update(update)
        seat.answered += 1
        seat.deaths_at_start = 0
        if task.wanted and self._recovery.may_load_twice:
            seat.last_answered = task
        if task.wanted:
            seat.deaths_without_progress, self.has_produced = 0, True
        if task.probe is None:
            seat.step = seat.step + 1 if task.wanted and not ends_pass else 0

    def on_retire(self, seat: Seat, update: Checkpoint) -> None:
        """The worker has ended at its own request."""
        self._requeue(seat)
        seat.checkpoint.update(update)
        seat.generation += 1
        seat.ending = max(seat.ending, Ending.RETIRED)

    def on_all_ended(self, phases: dict[int, Phase]) -> None:
        for index, phase in phases.items():
            self._note_death(self.seats[index], phase)

    def on_launcher_lost(self, now: float, phases: dict[int, Phase]) -> Action:
        """Its workers have ended with it, in these `phases`. No task is to blame."""
        self.on_all_ended(phases)
        if not self.has_produced:
            self.reset_deaths()
            return Action.RESTART
        self._count(self._relaunches, now)
        is_allowed = len(self._relaunches) <= self._policy.max_restarts
        return Action.RESTART if is_allowed else Action.FAIL_POOL

    def on_death(
        self, seat: Seat, status: Status, now: float, *, from_outside: bool, out_of_memory: bool
    ) -> Decision:
        task, position = seat.current(status)
        at_once = self._recovery.probes_at_once and position is not None
        if task is not None and (not at_once if task.probe is None else seat.answered == 0):
            task.deaths.append(position)
        self._note_death(seat, status.phase)
        seat.deaths_at_start = seat.deaths_at_start + 1 if status.phase <= Phase.START else 0
        seat.deaths_without_progress += bool(seat.waiting or self._unassigned)
        self._count(seat.restarts, now)
        if task is not None:
            (task.parent or task).restarts += 1
        if task is not None and out_of_memory and self._recovery.runs_calls:
            if task.runs_alone:
                return Decision(Action.FAIL_TASK, Reason.TOO_LARGE, task=task)
            task.runs_alone = True
            self._refund(seat, task)
            return Decision(Action.RESTART)

        if limit := self._limit_reached(seat, task, from_outside):
            decision = Decision(Action.CHANGE_START_METHOD, *limit, task)
            may_help = not self.has_produced and self._policy.max_restarts and not out_of_memory
            return decision if may_help else self.on_start_method_kept(decision)
        if task is not None and task.probe is None:
            positions = ([] if from_outside else [position]) if at_once else _suspects(task)
            seat.waiting.extendleft(
                Task(task.id, task.request, seat.index, 0, False, probe=each, parent=task)
                for each in reversed(positions)
            )
        return Decision(Action.RESTART)

    def on_blameless_death(self, seat: Seat, status: Status) -> Decision:
        """We have ended it to make room. It counts only if that never leads to a batch."""
        self._note_death(seat, status.phase)
        seat.deaths_without_progress += 1
        if seat.deaths_without_progress >= DEATHS_WITHOUT_PROGRESS:
            return Decision(Action.FAIL_POOL, Reason.NO_PROGRESS, seat.deaths_without_progress)
        return Decision(Action.RESTART)

    def on_start_method_kept(self, decision: Decision) -> Decision:
        if decision.reason is Reason.BAD_SAMPLE and self._policy.on_error != "raise":
            return decision._replace(action=Action.EXCLUDE)
        is_bad = decision.reason in (Reason.BAD_SAMPLE, Reason.BAD_TASK)
        fails_alone = is_bad and self._recovery.fails_alone
        return decision._replace(action=Action.FAIL_TASK if fails_alone else Action.FAIL_POOL)

    def exclude(self, seat: Seat, probe: Task, reason: Any) -> None:
        """Have the probe's task run without that sample."""
        assert probe.parent is not None and probe.probe is not None
        self._refund(seat, probe.parent)
        seat.waiting = deque(task for task in seat.waiting if task.probe is None)
        probe.parent.deaths.clear()
        probe.parent.excluded[probe.probe] = reason

    def fail_task(self, seat: Seat, task: Task) -> None:
        """Remove a task and its probes."""
        self._refund(seat, task.parent or task)
        seat.waiting = deque(other for other in seat.waiting if other.id != task.id)

    def reset_deaths(self) -> None:
        """Before any batch: all workers are gone, and the next ones start in another way."""
        for task in self.tasks():
            task.deaths, task.restarts = [], 0
        for seat in self.seats:
            self._requeue(seat)
            seat.waiting = deque(task for task in seat.waiting if task.probe is None)
            seat.restarts.clear()
            seat.generation = self._first_generation
            seat.deaths_at_start = seat.deaths_without_progress = 0

    def _is_any_alone(self) -> bool:
        return any(task.runs_alone for seat in self.seats for task in seat.waiting)

    def _note_death(self, seat: Seat, phase: Phase) -> None:
        self._requeue(seat)
        seat.generation += phase > Phase.START
        if phase is not Phase.BOOT:
            ending = Ending.DIED_IDLE if phase is Phase.IDLE else Ending.DIED_BUSY
            seat.ending = max(seat.ending, ending)

    def _count(self, restarts: deque[float], now: float) -> None:
        while restarts and restarts[0] <= now - self._policy.restart_window:
            restarts.popleft()
        restarts.append(now)

    def _requeue(self, seat: Seat) -> None:
        """The worker is gone. Whatever it had not answered waits for the next one."""
        seat.occupied = False
        while seat.running:
            seat.waiting.appendleft(seat.running.pop())
        if not seat.waiting or (first := seat.waiting[0]).seat is not None:
            return
        # A task that may fail stays where it has killed, so that its deaths can be refunded.
        if not (first.deaths and self._recovery.fails_alone):
            self._unassigned.appendleft(seat.waiting.popleft())

    def _limit_reached(
        self, seat: Seat, task: Task | None, from_outside: bool
    ) -> tuple[Reason, int] | None:
        if seat.deaths_at_start >= (KILLS_AT_START if from_outside else DEATHS_AT_START):
            return Reason.CANNOT_START, seat.deaths_at_start
        if task and task.probe is not None and len(task.deaths) >= DEATHS_TO_CONFIRM_SAMPLE:
            return Reason.BAD_SAMPLE, len(task.deaths)
        if task and self._recovery.runs_calls:
            deaths = task.deaths.count(task.deaths[-1])
            if deaths >= (DEATHS_TO_CONFIRM_TASK if from_outside else DEATHS_TO_CONFIRM_SAMPLE):
                return Reason.BAD_TASK, deaths
        elif task and len(task.deaths) >= DEATHS_TO_CONFIRM_TASK:
            return Reason.BAD_TASK, len(task.deaths)
        if len(seat.restarts) > self._policy.max_restarts:
            return Reason.OVER_BUDGET, len(seat.restarts)
        if seat.deaths_without_progress >= DEATHS_WITHOUT_PROGRESS:
            return Reason.NO_PROGRESS, seat.deaths_without_progress
        return None

    def _refund(self, seat: Seat, task: Task) -> None:
        """Deaths whose cause is found and removed use none of the restart budget."""
        for _ in range(min(task.restarts, len(seat.restarts))):
            seat.restarts.pop()
        task.restarts = 0
        seat.deaths_without_progress = 0


def _suspects(task: Task) -> list[int | None]:
    """The sample that was being loaded goes first, but an earlier one may have done the harm."""
    if len(task.deaths) != DEATHS_TO_SUSPECT or not task.samples:
        return []
    positions = {*range(task.samples), *task.deaths} - {None, *task.excluded}
    return sorted(positions, key=lambda position: (position not in task.deaths, position))
