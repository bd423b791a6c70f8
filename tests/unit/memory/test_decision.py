"""What is decided from a series of readings."""

import pytest

from sturdyloader.memory.decision import Decider, Reading, Use
from sturdyloader.platform.job_memory import Room, Rooms

pytestmark = pytest.mark.portable

MIB = 1 << 20
LIMIT = 4096 * MIB


def decide(decider, frees, uses, *, is_hard=True, start=0):
    """Return the decisions at these free MiB, ten a second."""
    for tick, free in enumerate(frees, start):
        room = Room(LIMIT, free * MIB, "")
        yield decider.decide(Reading(tick / 10, Rooms(room, room if is_hard else None), uses(free)))


def leaking(free):
    return [Use(0, grown=(3000 - free) * MIB, step=10 * MIB), Use(1, grown=MIB)]


def two_large_batches(free):
    return [Use(seat, added=(3000 - free) * MIB // 2, since=seat) for seat in range(2)]


def test_only_the_worker_that_has_grown_is_replaced_and_only_at_the_last_moment():
    frees = range(3000, 60, -10)
    decisions = zip(frees, decide(Decider(2), frees, leaking), strict=True)
    free, first = next((free, each) for free, each in decisions if each.replace)
    assert first.replace == [0] and first.kill is None and free < 150


@pytest.mark.parametrize("uses", [leaking, two_large_batches])
def test_a_soft_limit_only_holds_back(uses):
    decisions = list(decide(Decider(2), range(3000, -500, -10), uses, is_hard=False))
    assert any(each.prefetches_less for each in decisions)
    assert not any(each.replace or each.kill is not None for each in decisions)


def test_a_job_that_settles_close_to_its_limit_is_left_alone():
    frees = [*range(3000, 150, -10), *[150, 148, 151] * 100]
    assert not any(
        each.replace or each.kill is not None for each in decide(Decider(2), frees, leaking)
    )


def test_of_two_large_batches_the_later_is_ended_without_blame_and_then_fewer_run():
    decider = Decider(2)
    *_, last = decide(decider, range(3000, 0, -50), two_large_batches)
    assert (last.kill, last.is_blameless, decider.at_once) == (1, True, 1)
    list(decide(decider, [3000] * 100, lambda _: [], start=100))
    assert decider.at_once == 2


def test_no_worker_is_ended_for_the_trainers_own_memory():
    decisions = decide(Decider(2), range(3000, 0, -10), lambda _: [Use(0, MIB, 0), Use(1)])
    assert not any(each.replace or each.kill is not None for each in decisions)


@pytest.mark.parametrize(
    ("frees", "uses", "rate"),
    [
        ([1200, 1100, 1000], two_large_batches, 1000),
        ([900, 1000], two_large_batches, 0),
        ([1200, 1100, 1000], lambda _: [Use(0)], 0),
    ],
)
def test_only_what_tasks_allocate_counts_as_filling(frees, uses, rate):
    list(decide(decider := Decider(2), frees, uses))
    assert decider.filling == pytest.approx(rate * MIB)
