"""`stats()`: whether the loader keeps up, and if not, why."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from front_ends import MAP, ORDERED, front_ends
from sources import Filled
from support import kill_worker, linux_only, run, take, wait_until, write_script

from sturdyloader import DataLoader, Policy


def sleep(index):
    time.sleep(0.02)


def compute(index):
    until = time.process_time() + 0.02
    while time.process_time() < until:
        pass


def short_of_cpu(*values):
    """Elsewhere the queue for a core is hidden, so other programs' load would decide the test."""
    return pytest.param(*values, "short of CPU", marks=linux_only)


@front_ends(MAP, ORDERED)
@pytest.mark.parametrize(
    ("work", "verdict"), [(sleep, "waiting on storage"), short_of_cpu(compute)]
)
def test_a_sleeping_dataset_and_a_computing_one_get_different_verdicts(front, work, verdict):
    assert front.check(front.make(work)).verdict == verdict


def in_a_subprocess(index):
    subprocess.run([sys.executable, "-Sc", "sum(range(3_000_000))"], check=True)


@pytest.mark.parametrize(
    ("workers", "work", "verdict"),
    [
        (0, sleep, "waiting on storage"),
        short_of_cpu(0, compute),
        short_of_cpu(12, compute),
        short_of_cpu(1, in_a_subprocess),
    ],
)
def test_no_workers_too_many_and_subprocesses(workers, work, verdict):
    loader = DataLoader(Filled(12 + 3 * workers, accident=work), num_workers=workers)
    assert loader.stats().verdict == "too early to tell"
    list(loader)
    assert loader.stats().verdict == verdict


def test_a_loader_that_keeps_up_says_so_and_shows_its_workers():
    def one_slow_sample(index):
        time.sleep(0.5 * (index == 3))

    with DataLoader(Filled(99, accident=one_slow_sample), 2, num_workers=2) as loader:
        batches = iter(loader)
        kill_worker(loader, 1)
        for _ in range(8):
            wait_until(lambda: loader.stats().ring_fill == 1)
            next(batches)
            time.sleep(0.05)  # a step
        stats = loader.stats()
    assert stats.verdict == "keeping up"
    assert [worker.restarts for worker in stats.workers] == [0, 1]
    assert all(worker.cpu_share > 0 for worker in stats.workers)
    assert (stats.slowest_samples[0].sample, len(stats.slowest_samples)) == (3, 5)
    assert stats.slowest_samples[0].seconds >= 0.5
    assert str(stats).startswith("Keeping up: the trainer waits ")
    assert "Slowest: sample 3, " in str(stats)
    numbers = json.loads(json.dumps(stats.as_dict()))
    assert (numbers["batches"], numbers["worker_1/restarts"]) == (8, 1)
    assert all(isinstance(value, int | float) for value in numbers.values())


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_time_between_epochs_is_not_the_loaders(options, monkeypatch):
    with DataLoader(Filled(4, accident=sleep), **options) as loader:
        list(loader)
        later = SimpleNamespace(**vars(time) | {"monotonic": lambda: time.monotonic() + 20})
        monkeypatch.setattr("sturdyloader.events.pace.time", later)
        take(loader, 4)
        assert loader.stats().batches_per_second > 1


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterator_logs_them_after_its_loader_is_gone(workers, caplog):
    batches = iter(DataLoader(Filled(3), num_workers=workers, policy=Policy(stats_interval=1e-9)))
    assert len(list(batches)) == 3
    assert "3 delivered" in caplog.text


@pytest.mark.slow
def test_run_logs_them_at_an_interval_and_keeps_a_run_log(tmp_path):
    script = """
        import multiprocessing, time, torch
        multiprocessing.set_start_method("fork")  # or this script would need a main guard
        class Slow:
            def __len__(self): return 12
            def __getitem__(self, index): return time.sleep(0.05) or index
        list(torch.utils.data.DataLoader(Slow(), num_workers=1))
    """
    command = ["sturdyloader", "run", "--stats-interval", "0.2", "--log-dir", "Logs", "--"]
    errors = run([*command, sys.executable, write_script(tmp_path, script)], cwd=tmp_path).stderr
    (log,) = (tmp_path / "Logs").glob("*.jsonl")
    assert json.loads(log.read_text().splitlines()[-1])["how"] == "exited"
    assert ".py:7): Waiting on storage: the trainer waits" in errors
    assert "Worker 0, pid" in errors
