"""The verdict on whether a loader keeps up, from given times."""

import itertools
import types

import pytest

from sturdyloader.events.pace import Pace

pytestmark = pytest.mark.portable


@pytest.mark.parametrize(
    ("workers", "cpu", "verdict"),
    [(2, 0.9, "short of CPU"), (12, 0.3, "short of CPU"), (12, 0.1, "waiting on storage")],
)
def test_the_verdict_on_four_cores_that_hide_their_queue(workers, cpu, verdict, monkeypatch):
    monkeypatch.setattr("sturdyloader.events.waits.usable_cpus", lambda: 4)
    clock = types.SimpleNamespace(monotonic=itertools.count(1).__next__)
    monkeypatch.setattr("sturdyloader.events.pace.time", clock)
    pace = Pace()
    for worker in range(workers):
        pace.note_load_time(worker, (workers, workers * cpu, 0.0))
        pace.note_wait(1.0)
        pace.note_delivery()
    assert pace.recent.verdict(workers) == verdict
