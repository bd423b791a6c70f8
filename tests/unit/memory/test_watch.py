"""When a `Pool`'s call is worth a reading of the memory."""

from types import SimpleNamespace

import pytest

from sturdyloader import Policy
from sturdyloader.memory import watch
from sturdyloader.memory.decision import Reading
from sturdyloader.platform.job_memory import Room, Rooms

MIB = 1 << 20
SMALL, LARGE, UNKNOWN = (SimpleNamespace(kind=kind, runs_alone=False) for kind in "slu")


class Gauge:
    def __init__(self, *_, **__):
        self.free, self.readings, self.rooms, self.next_reading = 900 * MIB, 0, None, 0

    def read(self, _):
        room = Room(1000 * MIB, self.free, "the test")
        self.rooms, self.readings = Rooms(room, room), self.readings + 1
        self.next_reading += 1
        return Reading(0, self.rooms, [], 1)

    def take_peak(self, *_):
        return 0


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setattr(watch, "Gauge", Gauge)
    workload = SimpleNamespace(memory_is_per_task=True)
    worker = SimpleNamespace(
        abandon_at=None, seat=SimpleNamespace(running=[]), page=SimpleNamespace(idle_memory=1)
    )
    memory = watch.MemoryWatch(
        SimpleNamespace(workers=1, workload=workload, recovery=None),
        Policy(),
        SimpleNamespace(running={0: worker}),
        None,
        SimpleNamespace(events=SimpleNamespace(emit=None)),
        pinned=list,
        parts_of_job=dict,
    )
    memory.on_call_end(worker, SMALL, 0)
    memory.on_call_end(worker, LARGE, 400 * MIB)
    assert starts(memory, LARGE)
    return memory


def starts(memory, task):
    memory.on_submit()
    return memory.admits(task, False)


@pytest.mark.parametrize("task", [LARGE, UNKNOWN])
def test_a_call_waits_if_the_caller_has_grown_since_the_last_reading(memory, task):
    memory.gauge.free = 10 * MIB
    assert memory.admits(task, False) and not starts(memory, task)


def test_small_calls_cost_no_reading_when_room_is_short(memory):
    memory.gauge.free = 300 * MIB
    assert not starts(memory, LARGE)
    before = memory.gauge.readings
    assert all(starts(memory, SMALL) for _ in range(3))
    assert memory.gauge.readings == before


def test_a_reading_for_a_call_does_not_put_off_the_next_check(memory):
    due = memory.next_check
    assert starts(memory, LARGE) and memory.next_check == due < memory.gauge.next_reading
