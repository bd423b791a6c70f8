"""Events, and the thread in which they become log lines."""

import logging
import os
import threading

import pytest
from front_ends import COUNT, MAP, every_front_end
from sources import Accident, Filled, kill
from support import in_forked_trainer, kill_worker, take, wait_until, worker_pids

from sturdyloader.events import types as events
from sturdyloader.pool.runtime import runtime_of


@pytest.fixture
def handle(monkeypatch):
    """Returns a function that makes its argument the logger's only handler."""

    def install(function):
        handler = logging.Handler()
        handler.emit = lambda record: function(record.getMessage())
        monkeypatch.setattr(logging.getLogger("sturdyloader"), "handlers", [handler])

    return install


@every_front_end
def test_a_blocked_log_handler_delays_no_restart_and_loses_no_line(front, handle):
    entered, release, lines = threading.Event(), threading.Event(), []
    handle(lambda line: (entered.set(), release.wait(), lines.append(line)))
    try:
        with front.make() as loader:
            batches = front.batches(loader)
            take(batches, 4)
            for worker in (0, 1, 0):
                before = set(worker_pids(loader, 2))
                kill_worker(loader, worker)
                assert entered.wait(60)
                assert len(set(worker_pids(loader, 2)) - before) == 1
            front.check_delivers_all(batches, start=4)
        assert (loader.stats().restarts, lines) == (3, [])
    finally:
        release.set()
    wait_until(lambda: len(lines) == 3)
    assert [line.split()[2] for line in lines] == ["0,", "1,", "0,"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_handlers_line_still_precedes_its_batch(workers, handle, tmp_path):
    lines, accident = [], Accident(tmp_path, kill if workers else lambda: 1 / 0, {3})
    handle(lambda line: (threading.Event().wait(0.1), lines.append(line)))
    with MAP.make(accident, workers=workers, retries=1, retry_delay=0.001) as loader:
        take(loader, 4)
        assert len(lines) == 1


def test_a_handler_may_read_the_statistics_and_close_the_loader(handle, tmp_path):
    loader, seen = MAP.make(samples=Filled(999)), []
    handle(lambda line: (loader.close(), seen.append(loader.stats())))
    batches = iter(loader)
    next(batches)
    kill_worker(loader, 0)
    (stats,) = wait_until(lambda: seen)
    assert (stats.restarts, stats.workers) == (1, ())


def test_a_fork_neither_repeats_nor_waits_for_its_parents_lines(handle):
    release, parent, lines = threading.Event(), os.getpid(), []
    handle(lambda line: (os.getpid() == parent and release.wait(), lines.append(line)))

    def child():
        with MAP.make() as own:
            batches = iter(own)
            kill_worker(own, 1)
            list(batches)
        return [line.split()[2] for line in lines]

    try:
        with MAP.make() as loader:
            batches = iter(loader)
            for _ in range(2):
                kill_worker(loader, 0)
            assert in_forked_trainer(child) == ["1,"]
            del batches
    finally:
        release.set()


class Recording(list):
    write = list.append

    def wants(self, event):
        return not isinstance(event, events.Heartbeat)


def test_a_sink_hears_of_every_death_although_the_log_is_throttled(tmp_path, warnings_logged):
    loader = MAP.make(Accident(tmp_path, kill, set(range(COUNT))), workers=1, max_restarts=99)
    runtime_of(loader).metrics.events.sinks.append(heard := Recording())
    MAP.check(loader)
    assert [type(event) for event in heard] == [
        *(events.PoolStarted, events.WorkerStarted),
        *(events.WorkerDied, events.WorkerStarted) * COUNT,
        events.PoolClosed,
    ]
    deaths = [(event.cause, event.activity, event.process) for event in heard[2:-1:2]]
    assert deaths == [
        ("SIGKILL", f"while loading sample {index}", start.process)
        for index, start in enumerate(heard[1:-2:2])
    ]
    assert len(warnings_logged()) == 6


def test_a_run_in_which_nothing_goes_wrong_starts_only_the_pools_own_thread(monkeypatch):
    def start(thread, start=threading.Thread.start):
        names.append(thread.name)
        start(thread)

    names = []
    monkeypatch.setattr(threading.Thread, "start", start)
    MAP.check(MAP.make())
    assert names == ["sturdyloader"]
