"""Every decision about tasks and deaths. There is no I/O here, and no clock.

A *seat* is a worker's place, which one process after another fills. Its tasks wait, then run in
order. A worker answers them in that order, so the oldest running task is the one that a dying
worker was busy with. A death puts the running tasks back in front of the waiting ones.

Each death is counted under every `Reason` that might explain it, and the worker is replaced until
one of those counts reaches its entry in `LIMITS`. Then the task fails and its seat goes on, if the
job's `Recovery` allows that. Otherwise all workers end.

A task that has killed twice is first run as *probes*, which load its samples one by one: the
suspect with other random draws, and then each with the draws that it has in the batch. If the
policy is to carry on, a sample whose probe keeps killing is excluded, and its task runs without it.
"""

import enum
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sturdyloader.policy import Policy
from sturdyloader.protocol.messages import Ending, RetireRequest
from sturdyloader.protocol.position import Attempt, Journal, Position, Record, Update
from sturdyloader.protocol.status_page import Phase, Status
from sturdyloader.protocol.tasks import JobSpec, Task


class Reason(enum.Enum):
    CANNOT_START = enum.auto()  # deaths in a row while starting
    BAD_SAMPLE = enum.auto()  # deaths of new workers on one probe
    BAD_ITEM = enum.auto()  # deaths on one item of a task whose items fail alone
    BAD_TASK = enum.auto()  # deaths on one task
    OVER_BUDGET = enum.auto()  # deaths in one seat within `restart_window`
    NO_PROGRESS = enum.auto()  # deaths in one seat since its last result
    TOO_LARGE = enum.auto()  # a kill for memory of a task that ran alone


class Limit(NamedTuple):
    """A SIGKILL from outside says less about the user's code than a crash does."""

    crashes: int
    kills: int


LIMITS = {
    Reason.CANNOT_START: Limit(crashes=3, kills=8),
    Reason.BAD_SAMPLE: Limit(crashes=3, kills=3),
    Reason.BAD_ITEM: Limit(crashes=3, kills=5),
    Reason.BAD_TASK: Limit(crashes=5, kills=5),
    Reason.NO_PROGRESS: Limit(crashes=20, kills=20),
}
"""The limit for `OVER_BUDGET` follows from `max_restarts`."""

DEATHS_TO_PROBE = 2
_NO_ATTEMPT = Attempt()
RETRY_DELAYS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.0)  # after the system refused a new process


@dataclass(eq=False)
class Seat:
    """Only the supervisor writes to it."""

    index: int
    generation: int = 0  # how many of its workers may have drawn random numbers
    record: Record | None = None  # if the job keeps a position
    attempt: Attempt = _NO_ATTEMPT
    ending: Ending = Ending.NONE
    occupied: bool = False
    is_ready: bool = False  # for tasks. A pool's worker is not while it runs its initializer
    waiting: deque[Task] = field(default_factory=deque)
    running: deque[Task] = field(default_factory=deque)
    last_answered: Task | None = None  # kept only if it is safe to load again
    latest: int = -1  # the id of the task that it was sent last
    answered: int = 0  # tasks that the present worker has answered
    step: int = 0  # batches in the present pass, for naming a place in a stream
    restarts: deque[float] = field(default_factory=deque)
    deaths_at_start: int = 0
    deaths_without_progress: int = 0
    refusals: int = 0  # how often in a row the system has refused a new process
    start_at: float = 0

    def position(self) -> Position:
        return self.record.position() if self.record else Position(Journal(), salt=self.generation)

    def current(self, status: Status) -> tuple[Task | None, int | None]:
        """Return the task that a worker with this status is busy with, and the position in it."""
        if status.phase < Phase.LOAD or not self.running:
            return None, None
        task = self.running[0]
        if task.parts is not None:
            return task, task.parts.start
        return task, status.position if task.probe is None else task.probe


class Action(enum.Enum):
    RESTART = enum.auto()
    CHANGE_START_METHOD = enum.auto()  # then call `reset_deaths`, or else `on_start_method_kept`
    EXCLUDE = enum.auto()  # call `exclude`
    FAIL_TASK = enum.auto()  # call `fail_task`
    FAIL_GROUP = enum.auto()


class Decision(NamedTuple):
    action: Action
    reason: Reason | None = None
    deaths: int = 1  # the count that has reached its limit
    task: Task | None = None  # what the worker was busy with


class Supervisor:
    def __init__(self, spec: JobSpec, policy: Policy) -> None:
        self.seats = [Seat(index, attempt=spec.attempt) for index in range(spec.workers)]
        for seat in self.seats if spec.recovery.keeps_position else ():
            position = spec.positions[seat.index] if spec.positions else Position(Journal())
            seat.record = Record(position, policy.replay_timeout)
        self._policy = policy
        self._relaunches: deque[float] = deque()
        self._recovery, self._workload = spec.recovery, spec.workload
        over_budget = Limit(crashes=policy.max_restarts + 1, kills=policy.max_restarts + 1)
        self._limits = LIMITS | {Reason.OVER_BUDGET: over_budget}
        # With its next task already sent, a worker need not wait for the trainer's GIL.
        self._most_running = 2 if spec.in_flight >= 2 * spec.workers else 1
        self._unassigned: deque[Task] = deque()
        self.has_produced = False

    def submit(self, task: Task) -> None:
        (self._unassigned if task.seat is None else self.seats[task.seat].waiting).append(task)

    def tasks(self) -> Iterator[Task]:
        yield from self._unassigned
        for seat in self.seats:
            yield from (*seat.running, *seat.waiting)

    def next_seat(self, passed_over: Container[Seat] = ()) -> Seat | None:
        """Return the seat whose task is oldest. If memory lets few run, none is thus left out."""
        unassigned = bool(self._unassigned)
        ready = [
            seat
            for seat in self.seats
            if (seat.waiting or (unassigned and len(seat.running) < self._most_running))
            and seat.is_ready
            and seat not in passed_over
        ]
        return min(ready, key=_urgency) if ready else None

    def next_task(self, seat: Seat) -> Task:
        return (seat.waiting or self._unassigned)[0]

    def reassign(self) -> None:
        """Give a task that waits for its seat's new worker to one that is ready and idle."""
        idle = [seat for seat in self.seats if seat.is_ready and not (seat.running or seat.waiting)]
        for seat in self.seats if idle else ():
            if idle and not seat.is_ready and seat.waiting and seat.waiting[0].seat is None:
                idle.pop().waiting.append(seat.waiting.popleft())

    @property
    def lacks_ready_worker(self) -> bool:
        return any(self.tasks()) and not any(seat.is_ready for seat in self.seats)

    def on_sent(self, seat: Seat) -> None:
        seat.running.append(task := (seat.waiting or self._unassigned).popleft())
        seat.latest = task.id

    def is_any_waiting_to_be_alone(self) -> bool:
        return any(task.runs_alone for seat in self.seats for task in seat.waiting)

    def on_start(self, seat: Seat) -> None:
        """A worker has been asked for. A loader's can be sent tasks already."""
        seat.occupied, seat.is_ready, seat.answered = True, not self._workload.is_pool, 0

    def on_ready(self, seat: Seat) -> None:
        seat.is_ready, seat.deaths_at_start = True, 0

    def on_started(self, seat: Seat) -> None:
        seat.refusals, seat.start_at = 0, 0

    def on_start_refused(self, seat: Seat, now: float) -> Action:
        self._requeue(seat)
        seat.start_at = now + RETRY_DELAYS[min(seat.refusals, len(RETRY_DELAYS) - 1)]
        seat.refusals += 1
        is_needed = seat.waiting or not any(other.occupied for other in self.seats)
        gives_up = seat.refusals > len(RETRY_DELAYS) and is_needed
        return Action.FAIL_GROUP if gives_up else Action.RESTART

    def on_result(self, seat: Seat, update: Update | None, *, ends_pass: bool) -> None:
        """The worker has answered its oldest task. Without an `update`, it could not start."""
        task = seat.running.popleft()
        if update is None or seat.record is None:
            pass
        elif task.probe is not None:
            seat.attempt = seat.attempt._replace(**update)
        elif update or task.excluded:  # a worker's first result always has an update
            seat.record.add(task.request, task.excluded, update)
            seat.attempt = _NO_ATTEMPT
        else:
            seat.record.plain.append(task.request)
        seat.answered += 1
        seat.deaths_at_start = 0
        if task.wanted and self._recovery.may_load_twice:
            seat.last_answered = task
        if task.wanted:
            seat.deaths_without_progress, self.has_produced = 0, True
        if task.probe is None:
            seat.step = seat.step + 1 if task.wanted and not ends_pass else 0

    def on_parts(self, seat: Seat, answered: int, last: int | None) -> None:
        """The worker has answered that many, and will begin none after the `last`."""
        task = seat.running[0]
        assert task.parts is not None
        stop = task.parts.stop if last is None else last + 1
        task.parts = range(task.parts.start + answered, stop)
        if answered:
            task.runs_alone, seat.deaths_without_progress = False, 0

    def on_retire(self, seat: Seat, request: RetireRequest) -> None:
        """The worker has ended at its own request."""
        self._requeue(seat)
        seat.attempt = request.attempt or seat.attempt
        if request.position is not None:
            seat.record, seat.step = Record(request.position, self._policy.replay_timeout), 0
        seat.generation += 1
        seat.ending = max(seat.ending, Ending.RETIRED)

    def on_replay_overdue(self, seat: Seat) -> None:
        """Call it before `on_death`. The successor has no time left for a replay."""
        seat.attempt = seat.attempt._replace(
            tried=seat.attempt.tried + 1, seconds=self._policy.replay_timeout, why=""
        )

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
        return Action.RESTART if is_allowed else Action.FAIL_GROUP

    def on_death(
        self, seat: Seat, status: Status, now: float, *, from_outside: bool, out_of_memory: bool
    ) -> Decision:
        task, position = seat.current(status)
        if task is not None:
            self._blame(seat, task, position)
        self._note_death(seat, status.phase)
        seat.deaths_at_start = seat.deaths_at_start + 1 if status.phase <= Phase.START else 0
        seat.deaths_without_progress += bool(seat.waiting or self._unassigned)
        self._count(seat.restarts, now)
        if task is not None and out_of_memory and self._workload.memory_is_per_task:
            return self._run_alone(seat, task)
        for reason, deaths in self._deaths_by_reason(seat, task, position).items():
            limit = self._limits[reason]
            if deaths >= (limit.kills if from_outside else limit.crashes):
                decision = Decision(Action.CHANGE_START_METHOD, reason, deaths, task)
                may_help = not self.has_produced and self._policy.max_restarts and not out_of_memory
                return decision if may_help else self.on_start_method_kept(decision)
        if task is not None and task.probe is None:
            probe = Task(task.id, task.request, seat.index, wanted=False, parent=task)
            seat.waiting.extendleft(
                replace(
                    probe,
                    probe=each,
                    has_own_draws=own,
                    deaths=[],
                    killed_in=[],
                    excluded=task.excluded,
                )
                for each, own in reversed(self._probes(task, position, from_outside))
            )
            seat.attempt = seat.attempt._replace(draws=None)
        return Decision(Action.RESTART)

    def on_blameless_death(self, seat: Seat, status: Status) -> Decision:
        """We have ended it to make room. It counts only if that never leads to a batch."""
        self._note_death(seat, status.phase)
        seat.deaths_without_progress += 1
        if seat.deaths_without_progress >= LIMITS[Reason.NO_PROGRESS].kills:
            return Decision(Action.FAIL_GROUP, Reason.NO_PROGRESS, seat.deaths_without_progress)
        return Decision(Action.RESTART)

    def on_start_method_kept(self, decision: Decision) -> Decision:
        if decision.reason is Reason.BAD_SAMPLE and self._policy.on_error != "raise":
            return decision._replace(action=Action.EXCLUDE)
        is_bad = decision.reason in (Reason.BAD_SAMPLE, Reason.BAD_ITEM, Reason.BAD_TASK)
        fails_alone = is_bad and self._recovery.fails_alone
        return decision._replace(action=Action.FAIL_TASK if fails_alone else Action.FAIL_GROUP)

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
            task.deaths, task.killed_in = [], []
        for seat in self.seats:
            self._requeue(seat)
            seat.waiting = deque(task for task in seat.waiting if task.probe is None)
            seat.restarts.clear()
            seat.generation = 0
            seat.deaths_at_start = seat.deaths_without_progress = 0

    def _blame(self, seat: Seat, task: Task, position: int | None) -> None:
        (task.parent or task).killed_in.append(seat.index)
        if task.probe is not None:
            is_to_blame = seat.answered == 0  # or an earlier task may have damaged the worker
        else:
            is_to_blame = not self._probes_at_once(position)  # then the probe is judged instead
        if is_to_blame:
            task.deaths.append(position)

    def _probes_at_once(self, position: int | None) -> bool:
        return self._recovery.probes_at_once and position is not None

    def _run_alone(self, seat: Seat, task: Task) -> Decision:
        if task.runs_alone:
            return Decision(Action.FAIL_TASK, Reason.TOO_LARGE, task=task)
        task.runs_alone = True
        self._refund(seat, task)
        return Decision(Action.RESTART)

    def _deaths_by_reason(
        self, seat: Seat, task: Task | None, position: int | None
    ) -> dict[Reason, int]:
        """The most specific reason comes first."""
        deaths = {Reason.CANNOT_START: seat.deaths_at_start}
        if task is not None and task.probe is not None:
            deaths[Reason.BAD_SAMPLE] = len(task.deaths)
        elif task is not None and self._workload.items_fail_alone:
            deaths[Reason.BAD_ITEM] = task.deaths.count(position)
        elif task is not None:
            deaths[Reason.BAD_TASK] = len(task.deaths)
        deaths[Reason.OVER_BUDGET] = len(seat.restarts)
        deaths[Reason.NO_PROGRESS] = seat.deaths_without_progress
        return deaths

    def _probes(self, task: Task, position: int | None, from_outside: bool) -> list[Any]:
        """Return each probe's position, and whether it has its own draws."""
        if self._probes_at_once(position):
            return [] if from_outside else [(position, False)]
        if len(task.deaths) != DEATHS_TO_PROBE or not task.samples:
            return []
        # The sample that was being loaded goes first, but an earlier one may have done the harm.
        suspects = {each for each in task.deaths if each is not None}
        in_order = sorted({*range(task.samples), *suspects} - task.excluded.keys())
        first = [each for each in in_order if each in suspects or not suspects]
        return [(each, False) for each in first] + [(each, True) for each in in_order]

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
        seat.occupied = seat.is_ready = False
        tasks, seat.waiting = [*seat.running, *seat.waiting], deque()
        seat.running.clear()
        for task in reversed(tasks):
            # One that has killed stays, so that the decision about it finds it here.
            stays = task.seat is not None or (task.deaths and self._recovery.fails_alone)
            (seat.waiting if stays else self._unassigned).appendleft(task)

    def _refund(self, seat: Seat, task: Task) -> None:
        """Deaths whose cause is found and removed use none of the restart budget."""
        for index in task.killed_in:
            if restarts := self.seats[index].restarts:
                restarts.pop()
        task.killed_in.clear()
        seat.deaths_without_progress = 0


def _urgency(seat: Seat) -> tuple[int, int]:
    """Tasks for this very seat come first, then idle seats, by how long they have had nothing."""
    return (-1, seat.waiting[0].id) if seat.waiting else (len(seat.running), seat.latest)
