"""Code that works with torch's loader keeps working: at a loop's end, in tools, and in clean-up."""

import bdb
import fcntl
import gc
import io
import multiprocessing
import os
import pdb
import signal
import sys
import threading
import time
import warnings

import pytest
import torch
from sources import Accident, Calling, Filled, Noisy, kill
from support import (
    exact,
    in_forked_trainer,
    is_running,
    linux_only,
    own_children,
    run,
    run_forked_script,
    seed_everything,
    take,
    wait_until,
    worker_pids,
)
from torch.utils.data import ConcatDataset, Subset

import sturdyloader
from sturdyloader import DataLoader, Policy, StatefulDataLoader
from sturdyloader.engine.monitor import Monitor

KEPT = []


@pytest.mark.parametrize("opener", ["worker", "trainer"])
@pytest.mark.parametrize("leaves_early", [False, True])
def test_files_are_closed_when_a_loop_ends(opener, leaves_early, tmp_path):
    def lock(_=None):
        KEPT.append(open(tmp_path / "data", "a"))  # noqa: SIM115
        fcntl.flock(KEPT[-1], fcntl.LOCK_SH)

    for _ in range(3):
        if opener == "trainer":
            lock()
        for _ in DataLoader(
            range(8), num_workers=2, worker_init_fn=lock if opener == "worker" else None
        ):
            if leaves_early:
                break
        while KEPT:
            KEPT.pop().close()
        with open(tmp_path / "data") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("ending", ["break", "persistent"])
@pytest.mark.slow
def test_finalizers_get_their_time_at_exit(ending, tmp_path):
    source = """
        import multiprocessing.util, sys, time, sturdyloader
        def flush(worker):
            time.sleep(1.3)
            open(f"flushed{worker}", "w").close()
        def start(worker):
            multiprocessing.util.Finalize(None, flush, (worker,), exitpriority=1)
        options = {"persistent_workers": sys.argv[1] == "persistent"}
        multiprocessing.set_start_method("fork")
        loader = sturdyloader.DataLoader(range(40), num_workers=2, worker_init_fn=start, **options)
        for step, _ in enumerate(loader):
            if step == 5:
                break
    """
    run_forked_script(tmp_path, source, ending, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("flushed*")) == ["flushed0", "flushed1"]


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
def test_a_kept_interrupt_keeps_no_workers(cls):
    def interrupt(index):
        os.kill(trainer, signal.SIGINT)
        wait_until(lambda: False, 0.3)

    trainer = os.getpid()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # the runner may ignore it
    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt) as kept:
            for _ in cls(Calling(lambda index: index < 4 or interrupt(index), 5), num_workers=1):
                pass
        wait_until(lambda: not own_children(), 20)
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, handler)
    assert kept.value.__traceback__


@pytest.mark.parametrize("method", ["terminate", "kill"])
def test_workers_can_be_ended_through_the_iterator(method):
    loader = DataLoader(range(8), num_workers=2, persistent_workers=True)
    workers = iter(loader)._workers
    pids = [worker.pid for worker in workers]
    assert pids == worker_pids(loader, 2)
    workers[0].join(0.01)
    assert [(worker.is_alive(), worker.exitcode) for worker in workers] == [(True, None)] * 2
    for worker in workers:
        getattr(worker, method)()
        worker.join()
    assert not any(worker.is_alive() for worker in workers) and not any(map(is_running, pids))
    assert len(list(loader)) == 8 and loader.stats().restarts == 0


@linux_only
def test_children_that_the_trainer_terminates_end_and_come_back_only_if_needed(warnings_logged):
    seed_everything()
    expected = exact(list(DataLoader(Noisy(40), 2, num_workers=2)))
    seed_everything()
    batches = iter(DataLoader(Noisy(40), 2, num_workers=2))
    first = take(batches, 5)
    children = own_children()
    for child in children:
        child.terminate()
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    wait_until(lambda: not own_children())
    assert exact([*first, *batches]) == expected and not warnings_logged()


@linux_only
def test_terminated_children_stay_while_the_trainer_waits_for_a_batch():
    def slow(index):
        time.sleep(1.5)
        return os.getpid()

    loader = DataLoader(Calling(slow, 1), None, num_workers=1)
    batches, pids = iter(loader), worker_pids(loader, 1)
    (timer := threading.Timer(0.1, own_children()[0].terminate)).start()
    assert list(batches) == pids
    timer.join()


def test_workers_have_identities_of_their_own():
    def identity(_):
        return str(multiprocessing.current_process()._identity)

    assert len(set(DataLoader(Calling(identity, 3), None, num_workers=3))) == 3


@pytest.mark.slow
def test_a_clean_start_keeps_the_scripts_plain_settings(tmp_path):
    source = """
        import csv, json, numpy as np, torch, sturdyloader
        from json import JSONEncoder
        torch.set_default_dtype(torch.float64)
        np.seterr(divide="raise")
        csv.QUOTE_ALL = 40 + 2
        JSONEncoder.item_separator = ";"
        def look(_):
            assigned = csv.QUOTE_ALL, json.JSONEncoder.item_separator
            return str((torch.tensor(0.1).dtype, np.geterr(), assigned))
        policy = sturdyloader.Policy(start_method="clean")
        loader = sturdyloader.DataLoader([0], num_workers=1, collate_fn=look, policy=policy)
        assert list(loader) == [look(0)]
    """
    run_forked_script(tmp_path, source)


def test_a_debuggers_prompt_is_not_a_hang(monkeypatch, warnings_logged):
    keyboard, keys = os.pipe()
    alarms, examine = [], Monitor._examine
    monkeypatch.setattr(Monitor, "_examine", lambda *args: alarms.append(examine(*args)))

    def debug(index):
        with open(keyboard, closefd=False) as stdin:
            pdb.Pdb(stdin=stdin, stdout=io.StringIO(), nosigint=True).set_trace()
            return index

    policy = Policy(stall_warning=0.8, stall_timeout=1)
    loader = DataLoader(Calling(debug, 1), None, num_workers=1, policy=policy)
    batches = iter(loader)
    wait_until(lambda: len(alarms) > 1)
    os.write(keys, b"continue\n")
    assert list(batches) == [0] and loader.stats().restarts == 0 and not warnings_logged()
    os.close(keys), os.close(keyboard)


@pytest.mark.parametrize("workers", [0, 1])
def test_quitting_a_debugger_is_neither_retried_nor_skipped(workers, warnings_logged):
    def leave(index):
        raise bdb.BdbQuit

    policy = Policy(on_error="skip", retries=3)
    with pytest.raises(bdb.BdbQuit):
        list(DataLoader(Filled(4, accident=leave), 2, num_workers=workers, policy=policy))
    assert not warnings_logged()


@pytest.mark.slow
def test_a_profile_shows_only_the_users_calls():
    def trainer():
        sturdyloader.torch_private.base_iterators.require_known_behaviour.cache_clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            list(DataLoader(range(4), num_workers=1))
        return [row.count for row in profile.key_averages() if "DataLoader" in row.key]

    assert in_forked_trainer(trainer) == [5]


def test_the_version():
    assert f"version {sturdyloader.__version__}" in run(["sturdyloader", "--version"]).stdout


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--fresh-workers true --reuse-memory False --", "True False None"),
        ("--hang-timeout 2m --fresh-workers=no --no-reuse-memory off", "False True 120.0"),
        ("--fresh-workers --no-reuse-memory --hang-timeout=1h", "True False 3600.0"),
    ],
)
def test_flags_as_people_type_them(flags, expected):
    program = "from sturdyloader import Policy; p = Policy()"
    program += "; print(p.fresh_workers, p.reuse_memory, p.hang_timeout)"
    command = ["sturdyloader", "run", *flags.split(), sys.executable, "-c", program]
    assert run(command).stdout.strip() == expected


class Understated(torch.utils.data.IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_warnings_come_from_the_same_modules(workers, monkeypatch):
    def origins(kind):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loader = kind(Understated(), num_workers=workers, pin_memory=True)
            assert len(loader) < len(list(loader))
        shown = [each for each in caught if each.category is UserWarning]
        return sorted((str(each.message)[:20], each.filename) for each in shown)

    def trainer():
        stock, ours = origins(torch.utils.data.DataLoader), origins(DataLoader)
        sturdyloader.install()
        return stock, ours, origins(torch.utils.data.DataLoader)

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    stock, ours, installed = in_forked_trainer(trainer)
    assert stock
    assert stock == ours == installed


CALLERS = set()


def note_caller():
    CALLERS.add((os.getpid(), threading.get_ident()))


class Watched:
    """Stands for a path, an index and an argument."""

    def __fspath__(self):
        return note_caller() or "scan.png"

    def __repr__(self):
        return note_caller() or "Watched()"


class Locked:
    def __init__(self, accident):
        self.files, self.lock = [["a.png", Watched()] for _ in range(12)], threading.RLock()
        self.accident = accident

    def __len__(self):
        note_caller()
        with self.lock:
            return len(self.files)

    def __getitem__(self, index):
        self.accident(index if type(index) is int else 5)
        return 0


@pytest.mark.parametrize(
    "wrap", [lambda same: same, lambda each: Subset(ConcatDataset([each]), range(12))]
)
@pytest.mark.parametrize("indices", [range(12), [Watched()] * 12], ids=["numbers", "objects"])
def test_only_the_callers_thread_runs_the_users_code(wrap, indices, tmp_path, warnings_logged):
    CALLERS.clear()
    dataset = Locked(Accident(tmp_path, kill, {5}))
    with dataset.lock:
        loader = DataLoader(
            wrap(dataset) if indices[0] == 0 else dataset,
            2,
            sampler=indices,
            num_workers=2,
            timeout=60,
        )
        assert len(list(loader)) == 6
    assert ("(a.png)" if indices[0] == 0 else "sample <Watched>") in warnings_logged()[0]
    assert {(os.getpid(), threading.get_ident())} >= CALLERS


def kill_once(folder, argument):
    Accident(folder, kill, {0})(0)


def test_a_pool_does_not_call_the_repr_of_an_argument(tmp_path, warnings_logged):
    CALLERS.clear()
    with sturdyloader.Pool(1) as pool:
        pool.apply(kill_once, (tmp_path, Watched()))
    assert "<Watched>" in warnings_logged()[0]
    assert not CALLERS
