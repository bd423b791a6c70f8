"""Seeded property tests of the ring and of the supervisor, with no processes."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from sturdyloader import Policy
from sturdyloader.platform.memory import Segment
from sturdyloader.pool.supervisor import Reason, Supervisor, Task
from sturdyloader.processes.status import Phase, Status
from sturdyloader.transport import codec, ring
from sturdyloader.transport.arena import Arena, SlotWriter

WORKERS, IN_FLIGHT = 3, 4
workers = st.integers(0, WORKERS - 1)
picks = st.integers(0, 100)


def pop_any(items, pick):
    return items.pop(pick % len(items))


class RingMachine(RuleBasedStateMachine):
    """Every batch is filled with its own number, so any reuse of a held slot shows."""

    @initialize(limit=st.sampled_from([None, None, 500_000]), grows=st.booleans())
    def make(self, limit, grows):
        self.could_grow, Segment.GROWS = Segment.GROWS, Segment.GROWS and grows
        self.ring, self.limit = ring.Ring(IN_FLIGHT, limit), limit
        self.lent, self.published, self.kept, self.number = [], [], [], 0

    @precondition(lambda self: len(self.lent) + len(self.published) < IN_FLIGHT)
    @rule(worker=workers, urgent=st.booleans())
    def lend(self, worker, urgent):
        self.ring.collect()
        slot = self.ring.lend(worker, idle=urgent, urgent=urgent)
        if slot is None:
            assert not urgent or self.limit, "the batch that is due must get a slot"
            return
        assert slot not in [each for each, _ in self.lent]
        writer = SlotWriter(Segment(slot.segment.handle.duplicate()))
        writer.size = slot.size
        if writer.size:
            writer.span(0, writer.size)[:] = 255
        self.lent.append((slot, writer))

    @precondition(lambda self: self.lent)
    @rule(pick=picks, size=st.sampled_from([10, 1000, 20_000, 50_000, 400_000]))
    def publish(self, pick, size):
        slot, writer = pop_any(self.lent, pick)
        self.number += 1
        arena = Arena(writer, slot.allowance)
        encoded = codec.encode(np.full(size, self.number, np.int32), arena)
        self.ring.record_need(arena.wanted)
        self.published.append(
            (self.number, encoded, self.ring.publish(slot, writer.size, arena.used))
        )

    @precondition(lambda self: self.lent)
    @rule(pick=picks, surely_dead=st.booleans())
    def writer_dies(self, pick, surely_dead):
        slot, _ = pop_any(self.lent, pick)
        (self.ring.reclaim if surely_dead else self.ring.drop)(slot)
        assert (slot.number in self.ring.slots) == surely_dead

    @precondition(lambda self: self.published)
    @rule(pick=picks, keep=st.booleans())
    def deliver(self, pick, keep):
        number, encoded, lease = pop_any(self.published, pick)
        batch = codec.decode(encoded, lease)
        assert (batch == number).all()
        if keep:
            self.kept.append((number, batch[1::2]))

    @precondition(lambda self: self.published)
    @rule(pick=picks)
    def abandon(self, pick):
        pop_any(self.published, pick)

    @precondition(lambda self: self.kept)
    @rule(pick=picks)
    def let_go(self, pick):
        pop_any(self.kept, pick)

    @rule()
    def trainer_forks(self):
        self.ring._detach_held()

    @invariant()
    def kept_batches_are_intact(self):
        assert all((view == number).all() for number, view in self.kept)

    @invariant()
    def the_ring_is_bounded(self):
        assert len(self.ring.slots) <= IN_FLIGHT + ring.HELD_LIMIT
        assert self.limit is None or self.ring.memory <= self.limit

    def teardown(self):
        if hasattr(self, "ring"):
            Segment.GROWS = self.could_grow
            self.ring.close()
            assert not self.ring.slots
            self.kept_batches_are_intact()


class SupervisorMachine(RuleBasedStateMachine):
    """Workers die at random, and always on a poison sample."""

    def __init__(self):
        super().__init__()
        self.supervisor = Supervisor(WORKERS, Policy(max_restarts=10**9))
        self.submitted, self.poison, self.settled = {}, {}, []
        self.checkpoints = [{} for _ in range(WORKERS)]

    @rule(worker=st.none() | workers, poison=st.sampled_from([None] * 6 + [0, 2]))
    def submit(self, worker, poison):
        task_id = len(self.submitted)
        self.submitted[task_id] = worker
        if poison is not None and worker is not None:
            self.poison[task_id] = poison
        self.supervisor.submit(Task(task_id, b"", worker, samples=0 if worker is None else 3))

    @rule(room=st.integers(0, 9))
    def dispatch(self, room):
        for seat in self.supervisor.seats:
            if not seat.occupied:
                self.supervisor.on_start(seat)
        offers = iter(range(room))
        self.supervisor.dispatch(lambda seat, task: next(offers, None) is not None)

    @rule(worker=workers)
    def work(self, worker):
        seat = self.supervisor.seats[worker]
        if not seat.running:
            return
        task = seat.running[0]
        poison = self.poison.get(task.task_id)
        if poison is not None and task.probe in (None, poison):
            self.die(worker, Phase.LOAD, None)
        elif task.probe is not None:
            assert self.supervisor.finish(seat, {}) is task
        else:
            self.checkpoints[worker] = {"last": bytes([task.task_id % 256])}
            self.settled.append(self.supervisor.finish(seat, self.checkpoints[worker]).task_id)

    @rule(worker=workers, phase=st.sampled_from(Phase), position=st.none() | st.integers(0, 2))
    def die(self, worker, phase, position):
        seat = self.supervisor.seats[worker]
        if not seat.occupied:
            return
        verdict = self.supervisor.on_death(
            seat, Status(phase, position, 1, 0), 0, from_outside=True
        )
        assert not seat.running
        if verdict.convicts:
            assert verdict.deaths >= 3
            assert (verdict.reason is Reason.BAD_SAMPLE) == (verdict.task.probe is not None)
            if verdict.task.seat is not None:
                task = self.supervisor.fail_task(seat, verdict.task.task_id)
                assert task.wanted
                self.settled.append(task.task_id)

    @invariant()
    def no_task_is_lost_or_doubled(self):
        pending = [task.task_id for task in self.supervisor.tasks() if task.probe is None]
        assert sorted(pending + self.settled) == list(self.submitted)

    @invariant()
    def each_worker_keeps_its_order_and_checkpoint(self):
        for seat in self.supervisor.seats:
            tickets = [task_id for task_id in self.settled if self.submitted[task_id] == seat.index]
            assert tickets == sorted(tickets)
            assert seat.checkpoint == self.checkpoints[seat.index]

    def teardown(self):
        for _ in range(20 * len(self.submitted)):
            self.dispatch(9)
            for worker in range(WORKERS):
                self.work(worker)
        assert sorted(self.settled) == list(self.submitted), "once the killing stops, all settles"


TestRing = RingMachine.TestCase
TestRing.settings = settings(max_examples=100, stateful_step_count=80)
TestSupervisor = SupervisorMachine.TestCase
TestSupervisor.settings = settings(max_examples=150, stateful_step_count=80)


def crash(supervisor, now=0.0, phase=Phase.IDLE):
    seat = supervisor.seats[0]
    supervisor.on_start(seat)
    supervisor.dispatch(lambda seat, task: True)
    return supervisor.on_death(seat, Status(phase, None, 1, 0), now, from_outside=False).reason


def test_the_restart_budget_renews_with_time():
    supervisor = Supervisor(1, Policy())
    assert {crash(supervisor, 61.0 * minute) for minute in range(1000)} == {Reason.REPLACE}
    supervisor = Supervisor(1, Policy())
    rulings = [crash(supervisor, second) for second in range(11)]
    assert rulings == [Reason.REPLACE] * 10 + [Reason.OVER_BUDGET]


def test_slow_deaths_that_never_yield_a_batch_end_too():
    supervisor = Supervisor(1, Policy())
    supervisor.submit(Task(0, b"", 0))
    rulings = [crash(supervisor, 1000.0 * count, Phase.REPLAY) for count in range(20)]
    assert rulings == [Reason.REPLACE] * 19 + [Reason.NO_PROGRESS]
