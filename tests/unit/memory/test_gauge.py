"""What the gauge counts, and when it takes the time to measure."""

import os
from types import SimpleNamespace

import pytest

from sturdyloader.memory import gauge
from sturdyloader.platform import job_memory
from sturdyloader.platform.cgroups import MemoryCgroup

MIB = 1 << 20
WORKER, FORK = -1, -2


class Job:
    """Processes of given sizes, and a clock. Measuring one takes 50 ms, and listing all 0.1."""

    def __init__(self):
        self.sizes, self.now, self.faults, self.measured = {os.getpid(): 900 * MIB}, 100.0, 0, 0
        self.mapped = 0
        self.passing = 0  # allocated and freed again during a measurement

    def monotonic(self):
        return self.now

    thread_time = monotonic

    def descendants(self, _):
        self.now += 0.0001
        return list(self.sizes)

    def unevictable_memory(self, pid):
        return self.sizes[pid], self.mapped

    def parent(self, pid):
        return {WORKER: os.getpid(), FORK: WORKER}.get(pid)

    def page_faults(self, _):
        return self.faults

    def proportional_memory(self, pid):
        self.now, self.measured = self.now + 0.05, self.measured + 1
        allocated = self.sizes[pid] - self.mapped + self.passing
        return allocated - 100 * MIB, self.passing, allocated


@pytest.fixture
def job(monkeypatch, tmp_path):
    job = Job()
    monkeypatch.setattr(job_memory, "procinfo", job)
    monkeypatch.setattr(job_memory, "time", job)
    monkeypatch.setattr(gauge, "time", job)
    monkeypatch.setattr(gauge, "ranks_on_node", lambda: 1)
    oom = SimpleNamespace(cgroup=MemoryCgroup(tmp_path / "events"))
    workers = SimpleNamespace(pids={}, running={}, oom=oom, launcher=SimpleNamespace(pid=None))
    job.gauge = gauge.Gauge(900 * MIB, workers, of_calls=False)
    job.now, job.faults = job.now + 5, 1 << 20
    job.gauge.read(0)
    job.faults *= 2
    job.gauge.read(0)
    return job


def test_no_pause_follows_a_slow_measurement(job):
    before = job.measured
    job.now, job.faults = job.now + 5, job.faults * 2
    reading = job.gauge.read(0)
    assert job.measured == before + 1
    assert job.gauge.next_reading - reading.time < 0.02


@pytest.mark.parametrize(("filling", "measurements"), [(1000 * MIB, 0), (100 * MIB, 1)])
def test_nothing_is_measured_just_before_the_limit_is_reached(job, filling, measurements):
    before = job.measured
    job.now, job.faults = job.now + 5, job.faults * 2
    job.gauge.read(filling)
    assert job.measured == before + measurements


def test_a_new_program_counts_at_once(job):
    job.sizes[WORKER], job.now = 5 * MIB, job.now + 0.01
    before = job.gauge.read(1000 * MIB).rooms.hard.free
    job.sizes[WORKER] += 60 * MIB
    assert job.gauge.read(1000 * MIB).rooms.hard.free <= before - 60 * MIB


def test_a_workers_fork_does_not_count_its_pages_again(job):
    job.sizes[WORKER], job.now = 2000 * MIB, job.now + 0.01
    before = job.gauge.read(1000 * MIB).rooms.hard.free
    job.sizes[FORK], job.now = 2000 * MIB, job.now + 0.01
    assert job.gauge.read(1000 * MIB).rooms.hard.free == before


def test_shared_memory_is_measured_before_it_seems_to_pass_the_limit(job):
    before = job.gauge.read(0).rooms.hard.free
    job.mapped = 90 * MIB
    job.sizes[os.getpid()] += job.mapped
    assert job.gauge.read(1000 * MIB).rooms.hard.free == before


def test_a_sample_that_comes_and_goes_during_a_measurement_leaves_no_trace(job):
    before, measured = job.gauge.read(0).rooms.hard.free, job.measured
    job.now, job.faults, job.passing = job.now + 5, job.faults * 2, 40 * MIB
    assert job.gauge.read(0).rooms.hard.free == before and job.measured == measured + 1
    job.sizes[os.getpid()] += 40 * MIB
    assert job.gauge.read(0).rooms.hard.free == before - 40 * MIB
