"""`Pool` does not run out of memory by being parallel."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support import in_forked_trainer, linux_only, own_memory, slow, wait_until
from test_mp_pool import is_first

from sturdyloader import Policy, Pool, WorkerCrashed
from sturdyloader.platform.cgroups import MemoryCgroup
from sturdyloader_stress.scenarios.memory import MemoryPeak

pytestmark = linux_only

MIB = 1 << 20


def fill(size, seconds=0.2):
    """Return when it ran. It fills its memory at about the pace of real work."""
    began, kept = time.monotonic(), []
    for _ in range(size // 10):
        kept.append(np.ones(10 * MIB, "u1"))
        time.sleep(0.005)
    time.sleep(seconds)
    return began, time.monotonic()


def most_at_once(spans):
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def run_limited(room, work, processes=4):
    """Return what `work(pool)` does with `room` MiB to spare, and check the job's peak."""

    def trainer():
        limit = own_memory() + room * MIB
        with MemoryPeak() as peak, Pool(processes, policy=Policy(memory_limit=limit)) as pool:
            result = work(pool)
            assert peak.size <= limit
            return result, pool.stats().restarts

    return in_forked_trainer(trainer)


def test_as_many_tasks_run_as_fit():
    spans, restarts = run_limited(720, lambda pool: pool.map(fill, [250] * 5, 1))
    assert (most_at_once(spans), restarts) == (2, 0)


def test_small_tasks_all_run_at_once_close_to_the_limit():
    spans, _ = run_limited(250, lambda pool: pool.map(fill, [0] * 9, 1))
    assert most_at_once(spans) == 4


@pytest.mark.slow
def test_tasks_that_turn_out_larger_make_room_for_each_other():
    spans, restarts = run_limited(700, lambda pool: pool.map(fill, [0, 400, 400, 400], 1), 3)
    assert restarts > 0 and most_at_once(spans[1:]) == 1


def test_a_task_that_cannot_fit_fails_with_its_need_and_the_limit():
    def work(pool):
        results = [pool.apply_async(fill, (size,)) for size in (20, 2000, 20)]
        with pytest.raises(WorkerCrashed) as caught:
            results[1].get()
        assert results[0].get() and results[2].get() and caught.value.out_of_memory
        return str(caught.value)

    text, restarts = run_limited(400, work)
    assert "fill(2000) needs more memory than the job has, even when it runs alone" in text
    assert "limit is" in text and "from Policy.memory_limit; the worker had reached" in text
    assert restarts == 2


def killed_by_the_kernel(folder, name, times):
    """Count a kill where the pool looks for it, as the kernel would."""
    began = time.monotonic()
    if any(is_first(folder / f"{name}{time}") for time in range(times)):
        kills = int((folder / "events").read_text().split()[1])
        (folder / "events").write_text(f"oom_kill {kills + 1}")
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.2)
    return began, time.monotonic()


@pytest.mark.parametrize("limit", ["auto", None])
def test_a_task_that_the_kernel_killed_is_repeated_alone(limit, tmp_path, monkeypatch):
    (tmp_path / "events").write_text("oom_kill 0")
    (tmp_path / "limit").write_text(str(64 << 30))
    cgroup = MemoryCgroup(tmp_path / "events", (tmp_path / "limit",))
    monkeypatch.setattr(MemoryCgroup, "find", lambda: cgroup)
    with Pool(3, policy=Policy(memory_limit=limit, max_restarts=1)) as pool:
        tasks = [(tmp_path, f"case{n}-", n == 1) for n in range(7)]
        spans = pool.starmap(killed_by_the_kernel, tasks, 1)
        start, end = spans.pop(1)
        assert all(other_end < start or end < other_start for other_start, other_end in spans)
        assert most_at_once(spans) > 1
        with pytest.raises(
            WorkerCrashed, match=r"(?s)'huge', 9\) needs more.*limit is 64.*reached"
        ):
            pool.apply(killed_by_the_kernel, (tmp_path, "huge", 9))
        assert pool.stats().restarts == 3


def listen(marker, size):
    kept = np.ones(size * MIB, "u1")
    while not marker.exists():
        time.sleep(0.05)
    del kept


@pytest.mark.parametrize("size", [0, slow(50)])
def test_a_task_that_waits_for_the_others_holds_none_of_them_up(size, tmp_path, monkeypatch):
    if size:
        monkeypatch.setattr("sturdyloader.memory.watch.WAITING_SECONDS", 1.5)

    def work(pool):
        listener = pool.apply_async(listen, (tmp_path / "done", size))
        pool.apply(fill, (20,))
        with pytest.raises(WorkerCrashed):
            pool.apply(fill, (2000,))
        (tmp_path / "done").touch()
        return listener.get()

    assert run_limited(300, work, 2) == (None, 2)


def make_result(number):
    return np.full(8 * MIB, number, "u1")


def test_imap_holds_back_for_a_consumer_that_pauses():
    def work(pool):
        results, counts = pool.imap(make_result, range(80)), []

        def has_stopped():
            time.sleep(0.1)
            counts.append(pool.stats().batches)
            return counts[-5:] == [max(counts[-1], 1)] * 5

        wait_until(has_stopped)
        return counts[-1] < 80, [int(each[-1]) for each in results]

    assert run_limited(400, work, 2) == ((True, list(range(80))), 0)


@pytest.mark.parametrize("between_readings", [False, True])
def test_no_task_waits_for_memory_that_the_caller_has_freed(between_readings, monkeypatch):
    def work(pool):
        pool.apply(fill, (100,))
        if between_readings:  # they become rare, and this call brings the last
            monkeypatch.setattr("sturdyloader.memory.gauge._FILL_RATE", 1)
            pool.apply(fill, (0, 0))
        blocks, full = [], own_memory() + 300 * MIB
        while own_memory() < full:
            blocks += [b"x" * (50_000 + n) for n in range(200)]
        blocks = blocks[::20]  # these keep the heap from shrinking
        assert pool.apply_async(fill, (100,)).get(30)
        has_made_room = own_memory() < full - 200 * MIB
        return [has_made_room, bool(pool.apply_async(fill, (100,)).get(30))]

    assert run_limited(430, work, 1) == ([True, True], 0)


def test_tasks_wait_while_a_neighbour_holds_the_memory():
    neighbour = "import time; held = b'x' * (420 << 20); print(flush=True); time.sleep(1.5)"

    def work(pool):
        pool.map(fill, [80, 80], 1)
        with subprocess.Popen([sys.executable, "-c", neighbour], stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            return len(pool.starmap(fill, [(80, 0)] * 6, 1))

    assert run_limited(520, work, 2)[0] == 6


def read_mapped(path):
    began = time.monotonic()
    volume = np.memmap(path, mode="r")
    volume[::4096].sum()
    time.sleep(0.3)
    return began, time.monotonic()


def test_a_mapped_file_does_not_count(tmp_path):
    np.ones(200 * MIB, "u1").tofile(tmp_path / "volume")
    spans, restarts = run_limited(
        350, lambda pool: pool.map(read_mapped, [tmp_path / "volume"] * 9, 1)
    )
    assert (most_at_once(spans), restarts) == (4, 0)
