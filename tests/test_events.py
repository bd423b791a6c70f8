"""Events, and the thread in which they become log lines."""

import logging
import os
import threading

import pytest
from front_ends import MAP, front_ends
from sources import Accident, Filled, kill
from support import (
    in_forked_trainer,
    kill_worker,
    run_forked_script,
    take,
    wait_until,
    worker_pids,
)

from sturdyloader.engine.runtime import runtime_of
from sturdyloader.events import types as events


@pytest.fixture
def handle(monkeypatch):
    """Returns a function that makes its argument the logger's only handler."""

    def install(function):
        handler = logging.Handler()
        handler.emit = lambda record: function(record.getMessage())
        monkeypatch.setattr(logging.getLogger("sturdyloader"), "handlers", [handler])

    return install


@front_ends(MAP)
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


SLOW_HANDLER = """
    import logging, time
    from sources import Calling
    from sturdyloader import DataLoader, Policy

    class Slow(logging.Handler):
        def emit(self, record):
            time.sleep(1.2)
            print(record.getMessage()[14:34])

    logging.getLogger("sturdyloader").addHandler(Slow())
    list(DataLoader(Calling(lambda index: 1 / index), policy=Policy(on_error="skip")))
"""


@pytest.mark.slow
def test_lines_that_a_very_slow_handler_has_not_written_are_waited_for_at_exit(tmp_path):
    lines = run_forked_script(tmp_path, SLOW_HANDLER).stdout.splitlines()
    assert lines == ["this loader skips ba", "leaving out sample 0"]


def test_without_a_thread_for_it_a_warning_comes_while_the_caller_waits(handle, tmp_path):
    def trainer():
        def refuse(thread):
            raise RuntimeError("can't start new thread")

        handle(lambda line: (tmp_path / "warned").touch())
        wait = Accident(tmp_path, lambda: wait_until((tmp_path / "warned").exists), {3})
        with MAP.make(wait, stall_warning=0.2) as loader:
            batches, threading.Thread.start = iter(loader), refuse
            MAP.check_delivers_all(batches)

    in_forked_trainer(trainer)


class Recording(list):
    write = list.append

    def wants(self, event):
        return not isinstance(event, events.Heartbeat)


def test_a_sink_hears_of_every_death_although_the_log_is_throttled(tmp_path, warnings_logged):
    loader = MAP.make(Accident(tmp_path, kill, range(8)), workers=1, max_restarts=99)
    runtime_of(loader).events.sinks.append(heard := Recording())
    MAP.check(loader)
    started, *deaths, stopped = heard
    assert (type(started), type(stopped)) == (events.WorkersStarted, events.WorkersStopped)
    assert [(death.cause, death.activity) for death in deaths] == [
        ("SIGKILL", f"while loading sample {index}") for index in range(8)
    ]
    assert len({death.process.pid for death in deaths} - {None}) == 8
    assert len(warnings_logged()) == 6


def test_a_run_in_which_nothing_goes_wrong_starts_only_the_engines_own_thread(monkeypatch):
    def start(thread, start=threading.Thread.start):
        names.append(thread.name)
        start(thread)

    names = []
    monkeypatch.setattr(threading.Thread, "start", start)
    MAP.check(MAP.make())
    assert names == ["sturdyloader"]
