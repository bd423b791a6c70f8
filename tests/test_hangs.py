"""Workers that get stuck, and those that only look it."""

import contextlib
import fcntl
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
from front_ends import ALL, ENDLESS, ITERABLE, MAP, ORDERED, front_ends
from sources import Accident, Calling, Filled, NoisyTogether, block, firsts, kill, spin, stop
from support import (
    each_value,
    exact,
    in_forked_trainer,
    is_running,
    linux_only,
    slow,
    started,
    take,
    wait_until,
    worker_pids,
)
from torch.utils.data import DataLoader as Stock
from torch.utils.data import get_worker_info

from sturdyloader import DataLoader, Policy, WorkerHung
from sturdyloader.platform import IS_LINUX
from sturdyloader.platform.posix import lifetime
from sturdyloader.platform.procinfo import Wait, wait_of_tree

# Limits are scaled down from minutes, but stay long enough for a busy machine to give a healthy
# worker its turn.
QUICK = {"stall_warning": 0.75, "stall_timeout": 1.5}


@pytest.mark.parametrize("front", [MAP, ENDLESS], ids=repr)
def test_a_blocked_worker_is_logged_and_then_replaced(front, tmp_path, warnings_logged):
    stats = front.check(front.make(Accident(tmp_path, block, {7}), **QUICK))
    slow, replaced = (line for line in warnings_logged() if "in block" in line)
    assert "has made no progress while loading" in slow
    assert "hung (no CPU use or I/O)" in replaced
    assert stats.restarts == 1


@front_ends(MAP, ORDERED)
def test_a_stopped_worker_is_replaced(front, tmp_path):
    accident = Accident(tmp_path, lambda: (stop(), block()), {7})
    (fault,) = front.check(front.make(accident, **QUICK)).faults
    assert fault.cause == "stopped by a signal"
    assert "in stop" in fault.stack


@linux_only  # elsewhere nothing shows that it is no outage
@front_ends(ITERABLE, ENDLESS)
def test_a_worker_that_blocks_in_its_set_up_is_replaced(front, tmp_path):
    (fault,) = front.check(front.make(init=Accident(tmp_path, block, {1}), **QUICK)).faults
    assert "in block" in fault.stack


@each_value(front=ALL, way=[block, spin])
def test_hang_timeout_is_a_hard_limit(front, way, tmp_path):
    (fault,) = front.check(front.make(Accident(tmp_path, way, {7}), hang_timeout=1.5)).faults
    assert fault.cause == "over hang_timeout=1.5 s"
    assert f"in {way.__name__}" in fault.stack


BRIEF = {"stall_warning": None, "stall_timeout": 0.4}


class Counting(Filled):
    """A replacement would count from the start again."""

    count = 0

    def __getitem__(self, index):
        self.accident(index)
        self.count += 1
        return index, self.count


def wait_for_file_lock(path):
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_SH)


def poll_for_file_lock(path):
    with open(path) as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            time.sleep(0.05)


def wait_for_program(path):
    subprocess.run(["flock", "--shared", path, "true"], check=True)


@contextlib.contextmanager
def locked_until(path, condition):
    """Another process holds the lock, as a fork would inherit one of ours."""
    holder = ["flock", path, "sh", "-c", "echo; cat"]
    with started(holder, stdin=subprocess.PIPE) as process:
        process.stdout.readline()

        def release():
            try:
                wait_until(condition)
            finally:
                os.killpg(process.pid, signal.SIGKILL)

        (thread := threading.Thread(target=release)).start()
        yield
        thread.join()


needs_wait_reason = pytest.mark.xfail(
    not IS_LINUX, reason="earlier samples still load, and only Linux shows what a worker waits for"
)


@pytest.mark.parametrize(
    ("wait", "affected"),
    [
        (wait_for_file_lock, range(24)),
        pytest.param(wait_for_file_lock, range(9, 24), marks=needs_wait_reason),
        pytest.param(wait_for_file_lock, {9}, marks=linux_only),
        pytest.param(poll_for_file_lock, {9}, marks=linux_only),
        pytest.param(wait_for_program, {9}, marks=linux_only),
    ],
    ids=["from the start", "all storage", "one lock", "polled lock", "lock in a program"],
)
def test_an_outage_changes_nothing(wait, affected, tmp_path, warnings_logged):
    (path := tmp_path / "server").touch()
    dataset = Counting(24, accident=Accident(tmp_path, lambda: wait(path), affected, times=None))
    expected = exact(list(Stock(dataset, 2, num_workers=2)))
    with locked_until(path, lambda: any("it is left to" in line for line in warnings_logged())):
        loader = DataLoader(dataset, 2, num_workers=2, policy=Policy(**BRIEF))
        assert exact(list(loader)) == expected
    assert loader.stats().restarts == 0
    assert f"in {wait.__name__}" in warnings_logged()[0]


@linux_only
@front_ends(MAP, ENDLESS)
def test_the_end_of_a_wait_is_no_hang(front, tmp_path, warnings_logged):
    def load():
        wait_for_file_lock(path)
        time.sleep(0.3)  # a check falls in here, and sees neither a lock nor any work

    (path := tmp_path / "server").touch()
    # By the warning, other samples have been seen to load.
    loader = front.make(Accident(tmp_path, load, {7}), stall_timeout=3, stall_warning=5)
    with locked_until(path, warnings_logged):
        assert front.check(loader).restarts == 0


@linux_only
def test_a_process_that_needs_a_core_has_a_reason_to_wait():
    with started(["sh", "-c", "read line; while :; do :; done"], stdin=subprocess.PIPE) as process:
        wait_until(lambda: wait_of_tree(process.pid) is Wait.INPUT)
        process.stdin.close()
        assert wait_of_tree(process.pid) is Wait.CPU


@pytest.mark.parametrize("front", [MAP, ITERABLE, ENDLESS], ids=repr)
def test_an_outage_while_workers_start_changes_nothing(front, tmp_path, warnings_logged):
    (path := tmp_path / "server").touch()
    loader = front.make(init=lambda worker: wait_for_file_lock(path), **BRIEF)
    with locked_until(path, warnings_logged):
        assert front.check(loader).restarts == 0
    assert all("it is left to" in line for line in warnings_logged())


@pytest.mark.parametrize("front", [MAP, slow(ENDLESS)], ids=repr)
@pytest.mark.parametrize("work", [pytest.param("sleeps", marks=linux_only), "computes"])
def test_a_wait_for_a_siblings_file_lock_is_no_hang(front, work, tmp_path):
    def use_cache():
        with open(tmp_path / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (tmp_path / "cache").exists():
                time.sleep(2) if work == "sleeps" else compute(2)
                (tmp_path / "cache").touch()

    accident = Accident(tmp_path, use_cache, {6, 7}, times=None)
    assert front.check(front.make(accident, **BRIEF)).restarts == 0


def test_a_map_style_dataset_that_waits_for_a_queue_loses_no_item(warnings_logged):
    def feed():
        wait_until(warnings_logged)
        for item in range(4):
            items.put(item)

    items = multiprocessing.SimpleQueue()
    loader = DataLoader(Calling(lambda _: items.get()), None, num_workers=1, policy=Policy(**BRIEF))
    batches = iter(loader)
    (thread := threading.Thread(target=feed)).start()
    assert list(batches) == [0, 1, 2, 3]
    thread.join()


def read_dead_connection():
    near, _far = socket.socketpair()
    near.recv(1)


@pytest.mark.parametrize(("front", "workers"), [(MAP, 1), (MAP, 2), (ENDLESS, 2)], ids=repr)
def test_a_worker_that_waits_for_ever_where_others_do_not_is_replaced(front, workers, tmp_path):
    loader = front.make(Accident(tmp_path, read_dead_connection, {7}), workers=workers, **BRIEF)
    (fault,) = front.check(loader).faults
    assert "in read_dead_connection" in fault.stack


def test_a_server_that_is_away_blames_no_sample_while_others_come_from_a_cache(warnings_logged):
    def download(index):
        if index == 5:
            select.select([descriptor], [], [])

    def come_back():
        try:
            wait_until(lambda: any("it is left to" in line for line in warnings_logged()))
        finally:
            far.send(b"x")

    near, far = socket.socketpair()
    descriptor = near.fileno()
    with near, far, MAP.make(download, workers=1, **BRIEF) as loader:
        batches = iter(loader)
        (thread := threading.Thread(target=come_back)).start()
        MAP.check_delivers_all(batches)
        thread.join()
    assert loader.stats().restarts == 1


@linux_only
def test_a_trial_meets_no_worker_in_its_files(tmp_path, warnings_logged):
    def load(index):
        (scratch := tmp_path / f"scratch{get_worker_info().id}").write_text(str(index))
        with open(tmp_path / f"loads{index}", "a") as log:
            log.write("x")
        if index == 2:
            wait_for_file_lock(path)
        return int(scratch.read_text())

    (path := tmp_path / "server").touch()
    with locked_until(path, warnings_logged):
        loader = DataLoader(Calling(load, 5), None, num_workers=1, policy=Policy(**BRIEF))
        assert list(loader) == list(range(5))
    assert [(tmp_path / f"loads{index}").read_text() for index in range(2, 5)] == ["x"] * 3


@linux_only
@pytest.mark.parametrize("way", [block, lambda: subprocess.run(["sleep", "1000"])])
def test_a_sample_that_always_stalls_while_others_load_is_named(way, tmp_path):
    dataset = Filled(12, accident=Accident(tmp_path, way, {5}, times=None))
    with pytest.raises(WorkerHung, match="sample 5 hung 3 workers in a row"):
        list(DataLoader(dataset, 2, num_workers=1, policy=Policy(**BRIEF)))


def test_a_sample_that_always_hangs_is_named(tmp_path):
    dataset = Filled(6, accident=Accident(tmp_path, block, {5}, times=None))
    with pytest.raises(WorkerHung, match="sample 5 hung 3 workers in a row") as caught:
        list(DataLoader(dataset, 2, num_workers=1, policy=Policy(hang_timeout=0.75)))
    assert (caught.value.sample, caught.value.signal) == (5, None)
    assert "in block" in caught.value.stack


@pytest.mark.parametrize("together", [False, True])
def test_hang_timeout_counts_each_sample_and_not_the_batch(together):
    def dawdle(index):
        time.sleep(0.1)

    dataset = NoisyTogether(25, dawdle) if together else Filled(25, accident=dawdle)
    loader = DataLoader(dataset, 25, num_workers=1, policy=Policy(hang_timeout=1.5))
    assert len(list(loader)) == 1
    assert loader.stats().restarts == 0


def compute(seconds=1.5):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def compute_in_a_subprocess():
    program = "import time\nend = time.monotonic() + 1.5\nwhile time.monotonic() < end: pass"
    subprocess.run([sys.executable, "-S", "-c", program], check=True)


def trickle():
    with open("/dev/zero", "rb", buffering=0) as file:
        for _ in range(30):
            file.read(1)
            time.sleep(0.05)


@pytest.mark.parametrize("work", [compute, compute_in_a_subprocess, trickle])
def test_a_slow_sample_that_makes_progress_is_left_alone(work, tmp_path):
    loader = MAP.make(Accident(tmp_path, work, {7}), stall_warning=0.4, stall_timeout=0.75)
    assert MAP.check(loader).restarts == 0


@pytest.mark.parametrize("front", [ITERABLE, ORDERED], ids=repr)
def test_a_source_that_waits_for_input_is_logged_but_left_alone(front, tmp_path, warnings_logged):
    accident = Accident(tmp_path, lambda: time.sleep(3), {7})
    assert front.check(front.make(accident, **QUICK)).restarts == 0
    assert any("no progress while loading" in line for line in warnings_logged())


@pytest.mark.parametrize("front", [MAP, ENDLESS], ids=repr)
def test_back_pressure_is_no_hang(front):
    with front.make(hang_timeout=1.5, **QUICK) as loader:
        batches = front.batches(loader)
        next(batches)
        time.sleep(3)  # a long training step
        front.check_delivers_all(batches, start=1)
    assert loader.stats().restarts == 0


def test_a_suspended_job_is_no_hang(tmp_path):
    def suspend_everything():
        subprocess.Popen(  # from outside the group, which stops
            [
                "sh",
                "-c",
                f"kill -STOP -{os.getpgid(0)}; sleep 4; kill -CONT -{os.getpgid(0)}; echo",
            ],
            start_new_session=True,
            stdout=subprocess.PIPE,
        ).communicate()

    def trainer():
        accident = Accident(tmp_path, suspend_everything, {7})
        return MAP.check(MAP.make(accident, hang_timeout=3, **QUICK)).restarts

    assert in_forked_trainer(trainer) == 0


def test_what_a_hung_worker_started_ends_with_it(tmp_path):
    def wait_for_a_program():
        program = subprocess.Popen(["sleep", "1000"])
        (tmp_path / "pid").write_text(str(program.pid))
        program.wait()

    with MAP.make(Accident(tmp_path, wait_for_a_program, {7}), **QUICK) as loader:
        batches = iter(loader)
        take(batches, 9)
        wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_worker_that_cannot_be_killed_loses_its_slots_and_is_replaced(tmp_path, monkeypatch):
    # No test can park a process in the kernel, so here the launcher's first kill has no effect.
    kill_tree, spared = lifetime.kill_tree, []
    monkeypatch.setattr(
        lifetime, "kill_tree", lambda pid: kill_tree(pid) if spared else spared.append(pid)
    )
    monkeypatch.setattr("sturdyloader.engine.processes.KILL_SECONDS", 0.2)
    with MAP.make(Accident(tmp_path, block, {7}), hang_timeout=1.5) as loader:
        batches = iter(loader)
        assert firsts(take(batches, 20)) == list(range(20))
        assert is_running(loader.stats().faults[0].pid)


def test_a_stopped_launcher_is_replaced(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setattr("sturdyloader.engine.processes.KILL_SECONDS", 0.2)
    accident = Accident(tmp_path, lambda: (psutil.Process().parent().suspend(), kill()), {7})
    MAP.check(MAP.make(accident, **QUICK))
    assert any("the launcher" in line and "hung" in line for line in warnings_logged())


def test_torchs_timeout_keeps_its_meaning_and_shows_the_stacks():
    release = multiprocessing.Event()

    def read_from_slow_disk(index):
        return index if index != 2 or release.wait() else None

    loader = DataLoader(Calling(read_from_slow_disk), None, num_workers=1, timeout=2)
    batches = iter(loader)
    assert take(batches, 2) == [0, 1]
    (pid,) = worker_pids(loader, 1)
    with pytest.raises(RuntimeError, match=r"^DataLoader timed out after 2 seconds\n") as caught:
        next(batches)
    assert f"worker 0, pid {pid} " in str(caught.value)
    assert "while loading sample 2" in str(caught.value)
    assert "in read_from_slow_disk" in str(caught.value)
    release.set()
    assert list(batches) == [2, 3]


def test_a_stack_that_was_logged_is_not_given_to_a_later_death(tmp_path):
    def dawdle_or_die(index):
        Accident(tmp_path, lambda: time.sleep(1.5), {1})(index)
        Accident(tmp_path, kill, {9})(index)

    (fault,) = MAP.check(MAP.make(dawdle_or_die, stall_warning=0.2)).faults
    assert (fault.sample, fault.stack) == (9, "")
