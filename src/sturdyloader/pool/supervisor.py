"""Decisions about tasks and deaths. There is no I/O here, and no clock.

A *seat* is a worker's place in the pool, which one process after another fills. Its tasks wait,
then run in order; a worker answers them in that order, so the oldest running task is the one that
a dying worker was busy with. A death puts the running tasks back in front of the waiting ones.

A task that kills twice is suspected. Before it runs again, *probes* load its samples one by one.
A probe that kills three fresh workers convicts its sample. A task that keeps killing although its
probes pass is convicted as a whole. Either way the task fails and its seat goes on, except in a
stream, where no step can be left out. If the policy is to carry on, a convicted sample is barred
instead, and its task runs again without it.

An endless source that names its cases never draws the same batch again. There a single death has
the case probed.
"""

import enum
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sturdyloader.contract.messages import Checkpoint
from sturdyloader.policy import Policy
from sturdyloader.processes.status import Phase, Status

DEATHS_TO_SUSPECT = 2
DEATHS_TO_CONVICT_SAMPLE = 3
DEATHS_TO_CONVICT_TASK = 5
DEATHS_AT_START = 3
KILLS_AT_START = 8  # SIGKILL comes from outside, so it says less about the start-up code
DEATHS_WITHOUT_PROGRESS = 20


@dataclass(eq=False)
class Task:
    task_id: int
    request: bytes
    seat: int | None  # None lets the first idle worker take it
    samples: int = 0  # how many could be loaded alone
    wanted: bool = True  # an unwanted task still runs, as it may draw random numbers
    probe: int | None = None
    deaths: list[int | None] = field(default_factory=list)  # the position at each
    slot: Any = None
    excluded: dict[int, Any] = field(default_factory=dict)  # by position: the reason


@dataclass(eq=False)
class Seat:
    index: int
    occupied: bool = False
    generation: int = 0  # how many of its workers may have drawn random numbers
    waiting: deque[Task] = field(default_factory=deque)
    running: deque[Task] = field(default_factory=deque)
    checkpoint: Checkpoint = field(default_factory=dict)
    answered: int = 0  # by the present worker
    restarts: deque[float] = field(default_factory=deque)
    deaths_at_start: int = 0
    deaths_without_progress: int = 0


class Reason(enum.Enum):
    REPLACE = enum.auto()
    BAD_SAMPLE = enum.auto()
    BAD_TASK = enum.auto()
    CANNOT_START = enum.auto()
    NO_PROGRESS = enum.auto()
    OVER_BUDGET = enum.auto()


@dataclass(frozen=True)
class Decision:
    reason: Reason
    deaths: int  # that the ruling rests on
    task: Task | None  # that the worker was busy with
    position: int | None

    @property
    def convicts(self) -> bool:
        return self.reason in (Reason.BAD_SAMPLE, Reason.BAD_TASK)


class Supervisor:
    def __init__(self, workers: int, policy: Policy, *, names_cases: bool = False) -> None:
        self.seats = [Seat(index) for index in range(workers)]
        self._policy = policy
        self._names_cases = names_cases
        self._unassigned: deque[Task] = deque()
        self.has_produced = False

    def submit(self, task: Task) -> None:
        (self._unassigned if task.seat is None else self.seats[task.seat].waiting).append(task)

    def tasks(self) -> Iterator[Task]:
        yield from self._unassigned
        for seat in self.seats:
            yield from seat.running
            yield from seat.waiting

    def on_start(self, seat: Seat) -> None:
        seat.occupied, seat.answered = True, 0

    def dispatch(self, send: Callable[[Seat, Task], bool]) -> bool:
        """Offer `send` each task that could run now. Return whether it held any back."""
        held_back = False
        for seat in self.seats:
            if not seat.occupied:
                continue
            if self._unassigned and not seat.running and not seat.waiting:
                seat.waiting.append(self._unassigned.popleft())
            while seat.waiting and send(seat, seat.waiting[0]):
                seat.running.append(seat.waiting.popleft())
            held_back = held_back or bool(seat.waiting)
        return held_back

    def finish(self, seat: Seat, update: Checkpoint) -> Task:
        """The worker has answered its oldest task."""
        task = seat.running.popleft()
        seat.checkpoint.update(update)
        seat.answered += 1
        seat.deaths_at_start = 0
        if task.wanted:
            seat.deaths_without_progress = 0
            self.has_produced = True
        return task

    def requeue(self, seat: Seat) -> None:
        """The worker is gone. Whatever it had not answered waits for the next one."""
        seat.occupied = False
        while seat.running:
            seat.waiting.appendleft(seat.running.pop())
        if seat.waiting and seat.waiting[0].seat is None:
            self._unassigned.appendleft(seat.waiting.popleft())

    def on_retire(self, seat: Seat) -> None:
        self.requeue(seat)
        seat.generation += 1

    def on_death(self, seat: Seat, place: Status, now: float, *, from_outside: bool) -> Decision:
        """Vacate the seat of a worker that died at `place`, and say what follows."""
        busy = place.phase >= Phase.LOAD and bool(seat.running)
        task = seat.running[0] if busy else None
        position = place.position if task is None or task.probe is None else task.probe
        fresh = seat.answered == 0
        self.requeue(seat)
        seat.generation += place.phase > Phase.START

        seat.deaths_at_start = seat.deaths_at_start + 1 if place.phase <= Phase.START else 0
        seat.deaths_without_progress += bool(seat.waiting or self._unassigned)
        while seat.restarts and seat.restarts[0] <= now - self._policy.restart_window:
            seat.restarts.popleft()
        seat.restarts.append(now)
        at_case = self._names_cases and position is not None
        if task is not None and (not at_case if task.probe is None else fresh):
            task.deaths.append(position)

        reason, deaths = self._rule(seat, task, from_outside)
        if task is not None and reason is Reason.REPLACE:
            if not at_case:
                self._probe_if_suspect(seat, task)
            elif task.probe is None and not from_outside:
                seat.waiting.appendleft(_probe(task, seat, position))
        return Decision(reason, deaths, task, position if task else None)

    def _rule(self, seat: Seat, task: Task | None, from_outside: bool) -> tuple[Reason, int]:
        if seat.deaths_at_start >= (KILLS_AT_START if from_outside else DEATHS_AT_START):
            return Reason.CANNOT_START, seat.deaths_at_start
        if task is not None:
            if task.probe is not None and len(task.deaths) >= DEATHS_TO_CONVICT_SAMPLE:
                return Reason.BAD_SAMPLE, len(task.deaths)
            if len(task.deaths) >= DEATHS_TO_CONVICT_TASK:
                return Reason.BAD_TASK, len(task.deaths)
        if len(seat.restarts) > self._policy.max_restarts:
            return Reason.OVER_BUDGET, len(seat.restarts)
        if seat.deaths_without_progress >= DEATHS_WITHOUT_PROGRESS:
            return Reason.NO_PROGRESS, seat.deaths_without_progress
        return Reason.REPLACE, 1

    def _probe_if_suspect(self, seat: Seat, task: Task) -> None:
        if task.probe is not None or len(task.deaths) != DEATHS_TO_SUSPECT or not task.samples:
            return
        # The sample that was being loaded goes first, but an earlier one may have done the harm.
        suspects = {*range(task.samples), *task.deaths} - {None, *task.excluded}
        order = sorted(suspects, key=lambda position: (position not in task.deaths, position))
        seat.waiting.extendleft(_probe(task, seat, position) for position in reversed(order))

    def exclude(self, seat: Seat, probe: Task, reason: Any) -> None:
        """Have a convicted probe's task run without that sample. Its deaths use no budget."""
        assert probe.probe is not None
        deaths = len(probe.deaths) + (1 if self._names_cases else DEATHS_TO_SUSPECT)
        for _ in range(min(deaths, len(seat.restarts))):
            seat.restarts.pop()
        seat.deaths_without_progress = 0
        seat.waiting = deque(task for task in seat.waiting if task.probe is None)
        for task in self.tasks():
            if task.task_id == probe.task_id:
                task.deaths.clear()
                task.excluded[probe.probe] = reason

    def fail_task(self, seat: Seat, task_id: int) -> Task:
        """Remove a convicted task and its probes, and return the task."""
        convicted = [task for task in seat.waiting if task.task_id == task_id]
        seat.waiting = deque(task for task in seat.waiting if task.task_id != task_id)
        seat.deaths_without_progress = 0
        return convicted[-1]

    def reset_deaths(self) -> None:
        """Forget all deaths, because workers will start in a different way from now on."""
        for seat in self.seats:
            self.requeue(seat)
            seat.waiting = deque(task for task in seat.waiting if task.probe is None)
            seat.restarts.clear()
            seat.generation = seat.deaths_at_start = seat.deaths_without_progress = 0
        for task in self.tasks():
            task.deaths.clear()


def _probe(task: Task, seat: Seat, position: int | None) -> Task:
    return Task(task.task_id, task.request, seat.index, wanted=False, probe=position)
