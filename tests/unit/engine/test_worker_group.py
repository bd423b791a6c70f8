"""The engine by itself, with real workers and tasks that have nothing to do with loading."""

import gc
import os
import queue
import threading

import numpy as np
import pytest
from sources import Accident, block, kill

from sturdyloader import LoaderError, Policy, WorkerCrashed
from sturdyloader.engine.runtime import Runtime
from sturdyloader.protocol.samples import SampleRef
from sturdyloader.protocol.tasks import JobSpec, Reissue
from sturdyloader.worker.job import Job


class Calls(Job):
    """A request is a function and its arguments."""

    def open(self, worker, salt):
        pass

    def load(self, request, arena):
        return request[0](*request[1:])


@pytest.fixture
def start_workers():
    runtime = Runtime("test")

    def open_one(workers=2, spec=(), job=None, **settings):
        spec = JobSpec(workers, 2 * workers, Reissue(), **dict(spec))
        return runtime.start_workers(job or Calls(), spec, Policy(**settings))

    yield open_one
    runtime.close(0)


def filled(number, accident=int):
    accident(number)
    return np.full(20_000, number)


def test_many_threads_submit_and_each_task_settles_once(start_workers, tmp_path):
    def submit(first):
        for number in range(first, 800, 8):
            worker = None if number % 3 else number % 2
            task = group.submit((filled, number, accident), worker, callback=results.put)
            outcomes[task] = number

    group = start_workers(spec={"caller_may_help": True})  # which must not keep callbacks waiting
    accident = Accident(tmp_path, kill, {100, 300, 500})
    results, outcomes = queue.SimpleQueue(), {}
    threads = [threading.Thread(target=submit, args=(first,)) for first in range(8)]
    for thread in threads:
        thread.start()
    settled = [results.get(timeout=60) for _ in range(800)]  # and kept, which must stall nothing
    for thread in threads:
        thread.join()
    group.close()
    assert (sorted(each.task_id for each in settled), results.empty()) == (list(range(800)), True)
    for result in settled:
        assert (result.unwrap() == outcomes[result.task_id]).all()
    assert accident.count == 3


def test_tasks_for_any_worker_that_kill_fail_alone_under_their_names(start_workers):
    group = start_workers(max_restarts=5)
    assert group.peek(group.submit((abs, -1), None)).unwrap() == 1
    names = [lambda _, number=number: SampleRef(f"file {number}") for number in range(6)]
    bad = [group.submit((os._exit, 3), None, name=name) for name in names]
    good = group.submit((abs, -2), None)
    for number, task in enumerate(bad):
        with pytest.raises(WorkerCrashed, match=rf"^5 workers .* while loading file {number}\."):
            group.peek(task).unwrap()
    assert group.peek(good).unwrap() == 2


def test_a_callback_that_blocks_delays_no_restart_and_may_use_the_pool(start_workers):
    def callback(result):
        entered.set()
        release.wait()
        group.submit((abs, -5), None, callback=results.put)

    group, results = start_workers(1), queue.SimpleQueue()
    entered, release = threading.Event(), threading.Event()
    group.submit((abs, -1), None, callback=callback)
    assert entered.wait(60)
    os.kill(victim := group.pid_of(0), 9)
    assert group.peek(group.submit((os.getpid,), None)).unwrap() != victim
    release.set()
    assert results.get(timeout=60).unwrap() == 5


@pytest.mark.parametrize("ending", ["closed", "dropped", "failed"])
def test_every_callback_hears_of_the_groups_end(start_workers, ending, monkeypatch):
    monkeypatch.setattr("sturdyloader.engine.worker_group._stop.__defaults__", (0,))
    group, results = start_workers(1, max_restarts=0), queue.SimpleQueue()
    for _ in range(3):
        group.submit((kill if ending == "failed" else block,), None, callback=results.put)
    group.abandon_results()
    if ending == "closed":
        group.close(0)
        assert results.qsize() == 3
        group.submit((abs, 1), None, callback=results.put)
    elif ending == "dropped":
        del group
        gc.collect()
    for _ in range(3 + (ending == "closed")):
        with pytest.raises(LoaderError, match="SIGKILL" if ending == "failed" else "was closed"):
            results.get(timeout=60).unwrap()


def test_callbacks_hear_of_a_pinning_thread_that_has_failed(start_workers, monkeypatch):
    monkeypatch.setattr("sturdyloader.engine.pinning.current_device_binder", lambda: lambda: 1 / 0)
    group, results = start_workers(1, {"pin": abs}), queue.SimpleQueue()
    group.submit((abs, 1), None, callback=results.put)
    with pytest.raises(LoaderError, match="pins memory failed"):
        results.get(timeout=60).unwrap()


def test_results_for_callbacks_count_against_the_budget_for_skips(start_workers):
    class Skipping(Calls):
        def load(self, request, arena):
            return self.errors.try_skip(OSError(request), SampleRef.of_sample(request))

    group = start_workers(1, job=Skipping(), on_error="skip", max_skipped=1)
    results = queue.SimpleQueue()
    for number in range(2):
        group.submit(number, 0, callback=results.put)
    assert results.get(timeout=60).unwrap() is True
    assert "max_skipped=1" in results.get(timeout=60).error.__notes__[-1]
