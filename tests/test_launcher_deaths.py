"""The process that forks the workers may die too."""

import array
import os
import random
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from front_ends import MAP, every_front_end
from sources import Accident, Calling, Filled, Noisy, Shards, block, firsts, no_accident
from support import exact, is_running, linux_only, seed_everything, take, wait_until, worker_pids
from torch.utils.data import DataLoader as Stock

from sturdyloader import DataLoader, Policy, Pool, WorkerCrashed


def kill_launcher(loader, workers=2):
    pids = worker_pids(loader, workers)
    launcher = psutil.Process(pids[0]).parent()
    assert launcher.ppid() == os.getpid()
    launcher.kill()
    wait_until(lambda: not any(map(is_running, pids)))


def kill_own_launcher():
    psutil.Process().parent().kill()
    block()


@every_front_end
def test_it_is_replaced(front, tmp_path, warnings_logged):
    front.check(front.make(Accident(tmp_path, kill_own_launcher, {15})))
    (line,) = warnings_logged()
    assert "the launcher" in line
    assert "died (SIGKILL). Starting it again" in line


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (Noisy, "fork"),
        (Shards, "fork"),
        pytest.param(Noisy, "clean", marks=[linux_only, pytest.mark.slow]),
        pytest.param(Shards, "clean", marks=[linux_only, pytest.mark.slow]),
    ],
)
def test_the_bytes_are_those_of_an_undisturbed_run(make, method):
    def run(loader, disturb):
        seed_everything()
        batches = take(iterator := iter(loader), 3)
        disturb(loader)
        return exact([*batches, *iterator, *loader])

    options = {"batch_size": 2, "num_workers": 2, "persistent_workers": True}
    with DataLoader(make(), policy=Policy(start_method=method), **options) as loader:
        assert run(loader, kill_launcher) == run(Stock(make(), **options), no_accident)


class Scaled(Filled):
    def __init__(self):
        super().__init__(60, 4)
        self.factor, self.names, self.own = 1, list("abc") * 99, random.Random(1)
        self.array, self.tensor = np.zeros(9), torch.zeros(9)
        self.view, self.packed = torch.arange(9).numpy(), array.array("i", range(9))
        self.labels, self.opaque = dict.fromkeys(range(99), 0), slice(1)
        self.mask = 1 << 20_000
        self.shared = torch.zeros(9).share_memory_()


CHANGES = {
    "factor": lambda dataset: setattr(dataset, "factor", 2),
    "names": lambda dataset: random.Random(0).shuffle(dataset.names),
    "array": lambda dataset: dataset.array.fill(1),
    "tensor": lambda dataset: dataset.tensor.numpy().fill(1),
    "view": lambda dataset: dataset.view.fill(1),
    "packed": lambda dataset: dataset.packed.reverse(),
    "labels": lambda dataset: dataset.labels.update({-1: dataset.labels.pop(5)}),
    "opaque": lambda dataset: setattr(dataset, "opaque", slice(2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_dataset_that_has_changed_since_is_an_error_that_names_the_attribute(name):
    with DataLoader(dataset := Scaled(), num_workers=2) as loader:
        take(batches := iter(loader), 3)
        CHANGES[name](dataset)
        kill_launcher(loader)
        with pytest.raises(WorkerCrashed, match=rf"dataset\.{name} has changed in the trainer"):
            list(batches)
        assert firsts(loader) == list(range(60))


def test_shared_memory_and_generators_may_change():
    with DataLoader(dataset := Scaled(), num_workers=2) as loader:
        take(batches := iter(loader), 3)
        dataset.shared.add_(dataset.own.random())
        kill_launcher(loader)
        assert firsts(batches) == list(range(3, 60))


def test_one_that_keeps_dying_is_an_error(tmp_path):
    loader = MAP.make(Accident(tmp_path, kill_own_launcher, {15}, times=None), max_restarts=2)
    assert "max_restarts=2) allows no more" in str(MAP.error_from(loader, WorkerCrashed))


@linux_only
@pytest.mark.parametrize("in_own_group", [False, True])
def test_what_a_sample_has_started_ends_with_it(in_own_group, tmp_path):
    def start_helper():
        command = [sys.executable, "-S", "-c", "import signal; signal.pause()"]
        helper = subprocess.Popen(command, preexec_fn=os.setpgrp if in_own_group else None)
        (tmp_path / "helper").write_text(str(helper.pid))
        kill_own_launcher()

    MAP.check(MAP.make(Accident(tmp_path, start_helper, {15})))
    helper = int((tmp_path / "helper").read_text())
    try:
        wait_until(lambda: not is_running(helper), seconds=20)
    except TimeoutError:
        os.kill(helper, 9)
        raise


def test_the_new_one_has_the_modes_of_the_thread_that_began_the_epoch():
    dataset = Calling(lambda _: (torch.is_grad_enabled(), torch.is_inference_mode_enabled()), 30)
    with DataLoader(dataset, None, num_workers=2) as loader, torch.inference_mode():
        take(batches := iter(loader), 3)
        kill_launcher(loader)
        assert list(batches) == [[False, True]] * 27


@pytest.mark.parametrize("for_long", [False, True])
def test_the_new_one_does_not_inherit_a_lock_that_the_trainer_holds(for_long, monkeypatch):
    def read(index):
        with lock:
            return index

    lock = threading.Lock()
    monkeypatch.setattr("sturdyloader.launch.spawners._SECONDS", 0.1 if for_long else 60)
    with DataLoader(Calling(read, 30), None, num_workers=2) as loader:
        take(batches := iter(loader), 3)
        with lock:
            kill_launcher(loader)
            if for_long:
                with pytest.raises(WorkerCrashed, match="-> lock, which the trainer holds"):
                    list(batches)
                return
        assert list(batches) == list(range(3, 30))


def test_what_the_dataset_keeps_for_each_thread_is_not_dropped_silently():
    (dataset := Scaled()).local = threading.local()
    dataset.local.factor = 2
    with DataLoader(dataset, num_workers=2) as loader:
        take(batches := iter(loader), 3)
        kill_launcher(loader)
        with pytest.raises(WorkerCrashed, match=r"dataset\.local"):
            list(batches)


SCALE, PROGRESS = 1, []


def scaled(item):
    return SCALE * item


@pytest.mark.parametrize("changes_scale", [False, True])
def test_a_pool_stops_if_a_global_that_its_tasks_read_has_changed(changes_scale, monkeypatch):
    with Pool(2) as pool:
        monkeypatch.setitem(globals(), "PROGRESS", [1])
        monkeypatch.setitem(globals(), "SCALE", 1 + changes_scale)
        assert pool.map(scaled, range(4)) == [0, 1, 2, 3]
        kill_launcher(pool)
        if changes_scale:
            with pytest.raises(WorkerCrashed, match=r"test_launcher_deaths\.SCALE has changed"):
                pool.map(scaled, range(4))
        else:
            assert pool.map(scaled, range(4)) == [0, 1, 2, 3]
