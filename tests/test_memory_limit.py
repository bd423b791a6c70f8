"""Loaders keep the job under `Policy.memory_limit`."""

import itertools
import logging
import multiprocessing
import os
import random
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from schedulers import launch_with, slurm_variables
from sources import Calling, Noisy, Shards
from support import (
    in_forked_trainer,
    linux_only,
    own_memory,
    seed_everything,
    slow,
    take,
    wait_until,
    worker_pids,
)
from torch.utils.data import IterableDataset, get_worker_info

from sturdyloader import DataLoader, NonDetMultiThreadedAugmenter, Policy, WorkerCrashed
from sturdyloader.platform.cgroups import MemoryCgroup
from sturdyloader_stress.scenarios.memory import MemoryPeak

pytestmark = linux_only

MIB = 1 << 20
HOARD = []


def fill(size):
    """At about the pace of real work."""
    pieces = []
    for _ in range(size // 5):
        pieces.append(np.ones(5 * MIB, "u1"))
        time.sleep(0.002)
    return pieces


def leak(_):
    HOARD.append(fill(5))


def checksums(loader):
    return [zlib.crc32(batch["image"].numpy()) for batch in loader]


def limited(room, work):
    """Return what `work(policy)` does with `room` MiB to spare, and the lines that it logged."""

    def trainer():
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("sturdyloader").addHandler(handler)
        limit = own_memory() + room * MIB
        seed_everything()
        with MemoryPeak() as peak:
            result = work(Policy(memory_limit=limit, max_restarts=5))
        assert peak.size <= limit, lines
        return result, "\n".join(lines)

    return in_forked_trainer(trainer)


@pytest.mark.parametrize(("samples", "room"), [(160, 450), slow(1640, 1700)])
def test_leaking_workers_stay_under_the_limit_and_change_no_batch(samples, room):
    def work(policy):
        return checksums(DataLoader(Noisy(samples, leak), 2, num_workers=4, policy=policy))

    batches, log = limited(room, work)
    seed_everything()
    assert batches == checksums(DataLoader(Noisy(samples), 2, num_workers=4))
    assert "has grown by" in log and "close to its memory limit" in log


class Leaking:
    def set_thread_id(self, _):
        pass

    def __next__(self):
        leak(None)
        return {"data": np.zeros(3)}


@pytest.mark.slow
def test_a_loader_and_an_augmenter_share_the_limit():
    def work(policy):
        loader = DataLoader(Noisy(200, leak), 1, num_workers=2, policy=policy)
        with NonDetMultiThreadedAugmenter(Leaking(), None, 2, policy=policy) as augmenter:
            count = sum(1 for _ in zip(loader, augmenter, strict=False))
        return count, loader.stats().restarts > 0, augmenter.stats().restarts > 0

    assert limited(600, work)[0] == (200, True, True)


@pytest.mark.slow
def test_ranks_on_one_node_share_the_limit(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")

    def rank(policy):
        assert len(checksums(DataLoader(Noisy(200, leak), 1, num_workers=2, policy=policy))) == 200

    def work(policy):
        (other := multiprocessing.Process(target=rank, args=(policy,))).start()
        (this := multiprocessing.Process(target=rank, args=(policy,))).start()
        this.join(), other.join()
        return this.exitcode, other.exitcode

    def trainer():
        # The third process, which only measures, has its part of the pages that all share.
        limit = own_memory() + 1000 * MIB
        with MemoryPeak() as peak:
            codes = work(Policy(memory_limit=limit - own_memory() // 3))
        return codes, peak.size <= limit

    assert in_forked_trainer(trainer) == ((0, 0), True)


@pytest.mark.slow
def test_workers_that_copy_a_large_list_are_replaced():
    def trainer():
        table = [os.urandom(2000) for _ in range(150_000)]

        def read(index):
            time.sleep(0.004)
            start = 500 * (index // 2)
            sum(map(len, table[start : start + 500]))

        def work(policy):
            return len(checksums(DataLoader(Noisy(600, read), 1, num_workers=2, policy=policy)))

        return limited(400, work)

    count, log = in_forked_trainer(trainer)
    assert count == 600 and "has grown by" in log


def test_a_job_that_is_close_to_its_limit_and_steady_is_left_alone():
    def work(policy):
        loader = DataLoader(Noisy(120, lambda _: fill(5)), 2, num_workers=2, policy=policy)
        return len(checksums(loader)), loader.stats().restarts

    assert limited(130, work) == ((60, 0), "")


@pytest.mark.slow
def test_a_tensor_in_shared_memory_counts_once():
    def work(policy):
        table = torch.empty(600 * MIB, dtype=torch.uint8).share_memory_().fill_(1)

        def read(index):
            return len(fill(80)), table[: index * 75 * MIB : 4096].sum()

        loader = DataLoader(Noisy(12, read), 1, num_workers=2, policy=policy)
        return len(checksums(loader)), loader.stats().restarts

    assert limited(1000, work)[0] == (12, 0)


@pytest.mark.slow
def test_a_large_worker_may_fork():
    def fork(_):
        pieces = fill(400)
        if not (pid := os.fork()):
            time.sleep(0.15)
            os._exit(0)
        return os.waitpid(pid, 0), len(pieces)

    def work(policy):
        loader = DataLoader(Noisy(4, fork), 1, num_workers=1, policy=policy)
        return len(checksums(loader)), loader.stats().restarts

    assert limited(700, work)[0] == (4, 0)


def test_a_stream_that_loads_one_large_shard_is_left_alone():
    def load_shard(index):
        time.sleep(0.02)
        HOARD.extend([np.ones(150 * MIB, "u1")] if index == 8 else [])
        time.sleep(0.3 * (index == 9))

    def work(policy):
        loader = DataLoader(Shards([20], load_shard), 1, num_workers=1, policy=policy)
        return len(checksums(loader)), loader.stats().restarts

    assert limited(500, work) == ((20, 0), "")


def test_fewer_workers_load_at_once_if_their_batches_do_not_fit_together():
    def hold(_):
        pieces = fill(250)
        time.sleep(0.05)
        return len(pieces)

    def work(policy):
        return checksums(DataLoader(Noisy(8, hold), 1, num_workers=4, policy=policy))

    batches, log = limited(750, work)
    seed_everything()
    assert batches == checksums(DataLoader(Noisy(8), 1, num_workers=4))
    assert "of 4 workers load at a time" in log


def test_a_sample_that_cannot_fit_is_named():
    def work(policy):
        samples = Noisy(8, lambda index: fill(3000 * (index == 5)))
        with pytest.raises(WorkerCrashed, match="memory was running out") as caught:
            checksums(DataLoader(samples, 2, num_workers=2, policy=policy))
        return caught.value.sample, caught.value.out_of_memory

    assert limited(350, work)[0] == (5, True)


def test_workers_under_a_limit_inherit_no_memory_that_the_trainer_has_freed():
    """Filling that would copy its pages, and pass the limit with no size growing."""

    def trainer():
        np.ones(30 * MIB, "u1")  # from now on, glibc takes smaller blocks from its heap
        kept = [np.ones(6 * MIB, "u1") for _ in range(40)][9::10]
        before, sizes = own_memory(), Calling(lambda _: own_memory(), 1)
        (inherited,) = DataLoader(sizes, None, num_workers=1, policy=Policy(memory_limit="100G"))
        return before - inherited, len(kept)

    assert in_forked_trainer(trainer)[0] > 150 * MIB


def test_a_trainer_that_grows_is_named_once_and_no_worker_is_replaced():
    def trainer():
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("sturdyloader").addHandler(handler)
        policy = Policy(memory_limit=own_memory() + 300 * MIB)
        loader = DataLoader(Noisy(100), 1, num_workers=2, policy=policy)
        for _ in loader:
            leak(None)
            time.sleep(0.005)
        return lines, loader.stats().restarts

    (line,), restarts = in_forked_trainer(trainer)
    assert "the trainer's own process has grown" in line and restarts == 0


def test_the_limit_of_a_cgroup_is_found_and_spare_slots_go_first(
    tmp_path, monkeypatch, warnings_logged
):
    def use(size):
        (tmp_path / "new").write_text(f"anon {size * MIB}\nfile {900 * MIB}\nshmem 0")
        (tmp_path / "new").replace(tmp_path / "memory.stat")

    use(100)
    (tmp_path / "memory.max").write_text(str(1000 * MIB))
    cgroup = MemoryCgroup(tmp_path / "memory.events", (tmp_path / "memory.max",))
    monkeypatch.setattr(MemoryCgroup, "find", lambda: cgroup)
    samples = [np.zeros(10 * MIB, "u1")] * 100_000
    with DataLoader(samples, 1, num_workers=1, prefetch_factor=8) as loader:
        batches = iter(loader)
        while loader.stats().ring_slots < 7:
            wait_until(lambda: loader.stats().ring_fill > 0 and next(batches) is not None)
            time.sleep(0.02)
        use(980)
        wait_until(warnings_logged)
        wait_until(lambda: take(batches, 1) and loader.stats().ring_slots <= 3)
        assert loader.stats().restarts == 0
    (line,) = warnings_logged()
    assert "limit of 1000 MiB, so the loader prefetches less" in line


def test_the_kernel_would_kill_a_worker_before_its_trainer_but_only_just():
    def read(pid, name):
        return int(Path(f"/proc/{pid}/{name}").read_text())

    own = read(os.getpid(), "oom_score_adj")
    with DataLoader(range(9), num_workers=1) as loader:
        batches = iter(loader)
        (worker,) = worker_pids(loader, 1)
        wait_until(lambda: read(worker, "oom_score") > read(os.getpid(), "oom_score"))
        assert own < read(worker, "oom_score_adj") < own + 200
        assert read(os.getpid(), "oom_score_adj") == own and len(list(batches)) == 9


class Unrepeatable(IterableDataset):
    """No replacement could go on with it. It fills a cache that it keeps."""

    def __init__(self, count, cache):
        self.count, self.cache = count, cache

    def __iter__(self):
        info = get_worker_info()
        order = list(range(info.id, self.count, info.num_workers))
        random.SystemRandom().shuffle(order)
        for place, number in enumerate(order):
            HOARD.extend(fill(5) if place < self.cache // 5 else ())
            time.sleep(0.003)
            yield number


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 20))])
def test_near_a_limit_and_without_a_fault_the_data_are_the_same(seed):
    draws = random.Random(seed)
    workers, cache = draws.randint(1, 3), draws.choice([40, 80, 120])
    room = workers * (cache + 30) + draws.randint(90, 140)

    def cached(index):
        HOARD.extend(fill(5) if len(HOARD) < cache // 5 else ())

    def work(policy):
        stream = DataLoader(Unrepeatable(120, cache), None, num_workers=workers, policy=policy)
        numbers = sorted(stream)
        seed_everything()
        loader = DataLoader(Noisy(120, cached), 1, num_workers=workers, policy=policy)
        return numbers, checksums(loader), stream.stats().restarts + loader.stats().restarts

    seed_everything()
    expected = checksums(torch.utils.data.DataLoader(Noisy(120), 1, num_workers=workers))
    assert limited(room, work)[0] == (list(range(120)), expected, 0)


@pytest.mark.parametrize("limit", ["the machine", "Slurm", "a rank's share"])
def test_a_limit_that_nothing_enforces_costs_no_worker(limit, monkeypatch):
    real, policy = psutil.virtual_memory(), Policy()
    if limit == "Slurm":
        launch_with(monkeypatch, slurm_variables(MEM_PER_NODE=own_memory() // MIB + 50))
    elif limit == "the machine":
        free = itertools.count(100 * MIB, -MIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: real._replace(available=next(free)))
    else:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
        policy = Policy(memory_limit=8 * (own_memory() + 50 * MIB))
    loader = DataLoader(Unrepeatable(60, 200), None, num_workers=1, policy=policy)
    assert (sorted(loader), loader.stats().restarts) == (list(range(60)), 0)
