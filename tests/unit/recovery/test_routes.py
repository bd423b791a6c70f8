"""The choice of anchors, and what the trainer keeps for them, with no processes."""

import math

import pytest

from sturdyloader.protocol.position import Anchor, Journal, Position, Progress, Record
from sturdyloader.recovery.routes import Way, for_dataset, for_stream

pytestmark = pytest.mark.portable


def at(seconds):
    return None if seconds is None else Anchor(Progress(steps=seconds, seconds=seconds))


def chosen(now, start=None, state=None, edge=None, *, has_copies=True, reseeds=False):
    anchors = {"origin": at(0), "pass_start": at(start), "witness": at(state), "edge": at(edge)}
    position = Position(Journal(), at(now).before, **anchors)
    routes = for_stream(position, 300, has_copies=has_copies, uses_state=True, reseeds=reseeds)
    return [(way, anchor.before.seconds, until) for way, anchor, until in routes]


def test_the_earliest_anchor_comes_first_and_leaves_time_for_the_others():
    assert chosen(200, 150, 190) == [
        (Way.REPLAY, 0, 240),
        (Way.REPLAY, 150, 290),
        (Way.WITNESS, 190, 300),
    ]


def test_an_anchor_that_would_use_up_the_time_is_passed_over():
    assert chosen(280, 200) == [(Way.REPLAY, 200, 300)]
    assert chosen(900, 100, 890) == [(Way.WITNESS, 890, 300)]


def test_the_only_way_is_tried_unless_it_is_hopeless():
    assert chosen(500, 0) == [(Way.REPLAY, 0, 300)]
    assert chosen(700, 0) == []
    assert chosen(700, 0, has_copies=False) == [(Way.REPLAY, 0, math.inf)]


def test_only_reseeding_takes_a_state_on_trust_and_never_between_passes():
    assert chosen(900, 0, 890, reseeds=True)[-1][0] is Way.UNCHECKED
    assert chosen(900, 0, 890, 900, reseeds=True)[-1][0] is Way.EDGE


def test_a_dataset_is_replayed_only_after_its_witness_has_failed():
    position = Position(Journal(), at(50).before, origin=at(0), witness=at(49))
    ways = [route.way for route in for_dataset(position, 300, has_copies=True)]
    assert ways == [Way.WITNESS, Way.WITNESS, Way.REPLAY, Way.WITNESS]


@pytest.mark.parametrize(("timeout", "size"), [(10, 8), (10**6, 100_000)], ids=["time", "memory"])
def test_the_trainer_forgets_requests_that_no_replay_can_use(timeout, size):
    record = Record(Position(Journal(), origin=at(0)), timeout)
    requests = [str(step).encode().ljust(size) for step in range(100)]
    for step, request in enumerate(requests):
        update = {"witness": at(step), "progress": at(step).before} if step % 10 == 0 else {}
        record.add(request, {}, update)
        if step == 15:
            early = record.position()
    assert [run[1] for run in early.journal.steps(0, 16)] == requests[:16]
    late = record.position()
    assert (late.origin, [run[1] for run in late.journal.runs]) == (None, requests[90:])
