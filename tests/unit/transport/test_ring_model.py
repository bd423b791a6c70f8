"""A seeded property test of the ring, with no processes."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from sturdyloader.platform import Segment
from sturdyloader.transport import codec, ring
from sturdyloader.transport.arena import Arena, SlotWriter

pytestmark = pytest.mark.portable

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


TestRing = RingMachine.TestCase
TestRing.settings = settings(max_examples=100, stateful_step_count=80)
