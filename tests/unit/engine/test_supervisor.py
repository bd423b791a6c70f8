"""The supervisor's decisions, with no processes."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from sturdyloader import Policy
from sturdyloader.engine.supervisor import RETRY_DELAYS, Action, Reason, Supervisor
from sturdyloader.protocol.messages import RetireRequest
from sturdyloader.protocol.status_page import Phase, Status
from sturdyloader.protocol.tasks import JobSpec, Reissue, Replay, Reseed, Task

pytestmark = pytest.mark.portable

WORKERS = 3
workers = st.integers(0, WORKERS - 1)


def make(workers=1, recovery=None, **settings):
    return Supervisor(JobSpec(workers, 2 * workers, recovery or Reissue()), Policy(**settings))


def send(supervisor, most=99):
    """Return the seats that got a task."""
    seats = []
    while len(seats) < most and (seat := supervisor.next_seat()):
        supervisor.on_sent(seat)
        seats.append(seat)
    return seats


class SupervisorMachine(RuleBasedStateMachine):
    """Workers die at random, and always on a poison sample."""

    @initialize(on_error=st.sampled_from(["raise", "skip"]))
    def make(self, on_error):
        self.supervisor = make(WORKERS, max_restarts=10**9, on_error=on_error)
        self.tasks, self.poison, self.settled = [], {}, []
        self.salts = [0] * WORKERS

    @rule(
        worker=st.none() | workers,
        poison=st.sampled_from([None] * 6 + [0, 2]),
        samples=st.sampled_from([3, 3, 0]),
    )
    def submit(self, worker, poison, samples):
        self.tasks.append(task := Task(len(self.tasks), b"", worker, samples))
        self.poison[task.id] = poison
        self.supervisor.submit(task)

    @rule(room=st.integers(0, 9))
    def dispatch(self, room):
        for seat in self.supervisor.seats:
            if not seat.occupied:
                self.supervisor.on_start(seat)
        send(self.supervisor, room)

    @rule(worker=workers)
    def work(self, worker):
        seat = self.supervisor.seats[worker]
        if not seat.running:
            return
        task = seat.running[0]
        poison = self.poison[task.id]
        if poison not in (None, *task.excluded) and task.probe in (None, poison):
            self.die(worker, Phase.LOAD, None)
        elif task.probe is not None:
            self.supervisor.on_result(seat, {}, ends_pass=False)
        else:
            self.salts[worker] = task.id
            self.supervisor.on_result(seat, {"salt": task.id}, ends_pass=False)
            self.settled.append(task.id)

    @rule(worker=workers, phase=st.sampled_from(Phase), position=st.none() | st.integers(0, 2))
    def die(self, worker, phase, position):
        seat = self.supervisor.seats[worker]
        if not seat.occupied:
            return
        status, causes = Status(phase, position, 1, 0), {"from_outside": True}
        decision = self.supervisor.on_death(seat, status, 0, out_of_memory=False, **causes)
        assert not seat.running
        if decision.action is Action.CHANGE_START_METHOD:
            assert not self.supervisor.has_produced
            decision = self.supervisor.on_start_method_kept(decision)
        if decision.action in (Action.EXCLUDE, Action.FAIL_TASK):
            assert decision.deaths >= 3
            assert (decision.reason is Reason.BAD_SAMPLE) == (decision.task.probe is not None)
        if decision.action is Action.EXCLUDE:
            self.supervisor.exclude(seat, decision.task, "poison")
        elif decision.action is Action.FAIL_TASK:
            self.supervisor.fail_task(seat, decision.task)
            self.settled.append(decision.task.id)

    @rule(worker=workers)
    def retire(self, worker):
        if (seat := self.supervisor.seats[worker]).occupied:
            self.supervisor.on_retire(seat, RetireRequest())

    @invariant()
    def no_task_is_lost_or_doubled(self):
        pending = [task.id for task in self.supervisor.tasks() if task.probe is None]
        assert sorted(pending + self.settled) == list(range(len(self.tasks)))

    @invariant()
    def each_worker_keeps_its_order_and_position(self):
        for seat in self.supervisor.seats:
            ids = [number for number in self.settled if self.tasks[number].seat == seat.index]
            assert ids == sorted(ids)
            assert seat.position().salt == self.salts[seat.index]

    def teardown(self):
        if hasattr(self, "tasks"):
            for _ in range(20 * len(self.tasks)):
                self.dispatch(9)
                for worker in range(WORKERS):
                    self.work(worker)
            assert not list(self.supervisor.tasks()), "once the killing stops, all settles"
            self.no_task_is_lost_or_doubled()


TestSupervisor = SupervisorMachine.TestCase
TestSupervisor.settings = settings(max_examples=150, stateful_step_count=80)


def crash(supervisor, now=0.0, phase=Phase.IDLE, *, out_of_memory=False):
    """Start every worker, and have the first die that has a task, or else the first of all."""
    for seat in supervisor.seats:
        supervisor.on_start(seat)
    send(supervisor)
    seat = max(supervisor.seats, key=lambda seat: bool(seat.running))
    status = Status(phase, None, 1, 0)
    return supervisor.on_death(seat, status, now, from_outside=False, out_of_memory=out_of_memory)


def test_the_restart_budget_renews_with_time():
    supervisor = make()
    assert {crash(supervisor, 61.0 * minute).action for minute in range(1000)} == {Action.RESTART}
    supervisor = make()
    reasons = [crash(supervisor, second).reason for second in range(11)]
    assert reasons == [None] * 10 + [Reason.OVER_BUDGET]


def test_slow_deaths_that_never_yield_a_batch_end_too():
    supervisor = make()
    supervisor.submit(Task(0, b"", 0))
    reasons = [crash(supervisor, 1000.0 * count, Phase.REPLAY).reason for count in range(20)]
    assert reasons == [None] * 19 + [Reason.NO_PROGRESS]


@pytest.mark.parametrize("worker", [0, None])
@pytest.mark.parametrize("samples", [0, 1])
def test_tasks_that_fail_alone_use_up_no_restarts(worker, samples):
    supervisor = make()
    supervisor.has_produced = True
    for number in range(9):
        supervisor.submit(Task(number, b"", worker, samples))
        *earlier, last = [crash(supervisor, phase=Phase.LOAD) for _ in range(5)]
        assert {decision.action for decision in earlier} == {Action.RESTART}
        assert (last.action, last.task.id) == (Action.FAIL_TASK, number)
        supervisor.fail_task(supervisor.seats[0], last.task)


def test_no_step_of_a_stream_fails_alone():
    supervisor = make(recovery=Replay())
    supervisor.has_produced = True
    supervisor.submit(Task(0, b"", 0))
    *_, last = [crash(supervisor, phase=Phase.LOAD) for _ in range(5)]
    assert (last.action, last.reason) == (Action.FAIL_GROUP, Reason.BAD_TASK)


@pytest.mark.parametrize(
    ("has_produced", "out_of_memory", "action"),
    [
        (False, False, Action.CHANGE_START_METHOD),
        (True, False, Action.FAIL_GROUP),
        (False, True, Action.FAIL_GROUP),
    ],
)
def test_another_start_method_is_tried_only_where_it_may_help(has_produced, out_of_memory, action):
    supervisor = make()
    supervisor.has_produced = has_produced
    *_, last = [crash(supervisor, 0, Phase.START, out_of_memory=out_of_memory) for _ in range(3)]
    assert (last.action, last.reason) == (action, Reason.CANNOT_START)


@pytest.mark.parametrize(("worker", "last"), [(1, Action.FAIL_GROUP), (None, Action.RESTART)])
def test_a_seat_that_cannot_be_filled_ends_the_pool_only_if_it_is_needed(worker, last):
    supervisor = make(2)
    supervisor.on_start(supervisor.seats[0])
    supervisor.submit(Task(0, b"", worker))
    actions = [supervisor.on_start_refused(supervisor.seats[1], 0) for _ in range(7)]
    assert actions == [Action.RESTART] * len(RETRY_DELAYS) + [last]


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("at_once", [1, 3])
def test_every_worker_has_its_turn_while_few_may_run(at_once, is_tied):
    supervisor, order = make(4), []

    for seat in supervisor.seats:
        supervisor.on_start(seat)
    for number in range(8):
        supervisor.submit(Task(number, b"", number % 4 if is_tied else None))
    for number in range(40):  # as without `in_order`, where a worker that answers gets the next
        order += send(supervisor, at_once - sum(len(seat.running) for seat in supervisor.seats))
        supervisor.on_result(order[number], {}, ends_pass=False)
        supervisor.submit(Task(8 + number, b"", order[number].index if is_tied else None))
    assert [seat.index for seat in order[:40]] == [0, 1, 2, 3] * 10


@pytest.mark.parametrize(("in_flight", "order"), [(5, [0, 1, 2]), (7, [0, 1, 2, 0, 1, 2])])
def test_a_busy_worker_gets_a_task_in_store_only_if_there_is_one_for_each(in_flight, order):
    supervisor = Supervisor(JobSpec(3, in_flight, Reseed()), Policy())
    for seat in supervisor.seats:
        supervisor.on_start(seat)
    for number in range(in_flight):
        supervisor.submit(Task(number, b"", None))
    assert [seat.index for seat in send(supervisor)] == order
    supervisor.on_retire(supervisor.seats[0], RetireRequest())
    assert not supervisor.seats[0].waiting, "the others can take what it had"
