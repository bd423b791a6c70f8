"""Workers that grow."""

import os
import random
import time

import numpy as np
import pytest
import torch
from front_ends import ORDERED, every_front_end
from sources import Accident, Calling, Filled, Noisy
from support import linux_only, seed_everything, slow

from sturdyloader import DataLoader, Policy
from sturdyloader.platform import IS_LINUX
from sturdyloader.platform.cgroups import MemoryCgroup
from sturdyloader.platform.procinfo import private_memory

MIB = 1 << 20
HOARD = []


def leak(index):
    HOARD.append(b"x" * 10_000_000)


@pytest.mark.parametrize(
    ("samples", "limit", "restarts"), [(104, 210, range(4, 8)), slow(600, 500, range(9, 16))]
)
def test_ten_megabytes_a_sample_stay_within_the_limit_and_change_no_batch(
    samples, limit, restarts, tmp_path
):
    def weigh_and_leak(index):
        """Not in the batch, where a size would be state that no replacement can have."""
        if index % 4 == 0:  # as each batch begins
            with open(tmp_path / "sizes", "a") as log:
                log.write(f"{private_memory(os.getpid())} ")
        leak(index)

    def run(accident, **settings):
        seed_everything()
        loader = DataLoader(Noisy(samples, accident), 4, num_workers=2, policy=Policy(**settings))
        return [hash(batch["image"].numpy().tobytes()) for batch in loader], loader.stats()

    batches, stats = run(weigh_and_leak, max_worker_memory=limit * MIB, max_restarts=0)
    sizes = map(int, (tmp_path / "sizes").read_text().split())
    assert batches == run(int)[0]
    assert 0.8 * limit * MIB < max(sizes) <= limit * MIB
    assert stats.restarts in restarts
    assert stats.faults == ()


@every_front_end
def test_every_front_end_goes_on_through_it(front, warnings_logged, tmp_path):
    times = None if front.is_ordered else 1  # the endless source starts over with each worker
    cache = Accident(tmp_path, lambda: HOARD.append(b"x" * 60 * MIB), {4, 5}, times)
    samples = Filled(24, accident=cache)
    stats = front.check(front.make(samples=samples, max_worker_memory="55M", max_restarts=0))
    assert "over max_worker_memory=55 MiB" in warnings_logged()[0]
    if front.name in ("iterable", ORDERED.name):  # the replay fills the cache again
        assert stats.restarts == 2
        assert any("is not enforced" in line for line in warnings_logged())


COPYING = [pytest.mark.slow, linux_only]  # macOS does not show another process's private pages


@pytest.mark.parametrize(
    "cause", ["leak", *(pytest.param(name, marks=COPYING) for name in ("list", "list and ring"))]
)
def test_without_a_limit_one_warning_names_the_likely_cause(cause, monkeypatch, warnings_logged):
    monkeypatch.setattr("sturdyloader.engine.monitor._RSS_CHECK_SECONDS", 0)
    monkeypatch.setattr("sturdyloader.memory.watch._GROWTH_SHARE", 0.3)
    monkeypatch.setattr("sturdyloader.engine.monitor.tick_length", lambda policy: 0.01)
    monkeypatch.setattr(MemoryCgroup, "headroom", lambda self: 300 * MIB)
    table = [random.randbytes(400) for _ in range(400_000)]
    sample = np.ones(800_000, "u1")  # new ones may fragment the heap, which is growth too

    def grow(index):
        if cause == "leak":
            HOARD.append(b"x" * 170_000)
        else:
            sum(map(len, table[400 * index : 400 * (index + 1)]))
        return sample

    samples = Calling(grow, 1000)
    samples.table = table
    depth = 200 if cause == "list and ring" else None
    for _ in DataLoader(samples, None, num_workers=1, prefetch_factor=depth):
        if depth:
            time.sleep(0.005)  # a step that is slower than the worker, which fills more slots
    (warning,) = warnings_logged()
    assert (
        "probably leaks"
        if cause == "leak"
        else "dataset.table = sturdyloader.SharedList(dataset.table)"
    ) in warning


@pytest.mark.parametrize(
    ("settings", "variables", "reuses"),
    [
        ({}, {}, IS_LINUX),
        ({"reuse_memory": False}, {}, False),
        ({}, {"MALLOC_TOP_PAD_": "1"}, False),
    ],
)
def test_freed_memory_is_reused_unless_the_user_objects(settings, variables, reuses, monkeypatch):
    class Churning(Filled):
        def __getitem__(self, index):
            before = private_memory(os.getpid())
            assert b"x" * (30 * MIB + index)
            return private_memory(os.getpid()) - before

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (kept,) = DataLoader(Churning(1), None, num_workers=1, policy=Policy(**settings))
    assert (kept > 27 * MIB) == reuses


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, DataLoader])
def test_a_large_array_of_zeros_takes_only_the_pages_that_are_written(kind):
    def patch(index):
        before = private_memory(os.getpid())
        mask = np.zeros((200 << 10, 1024), np.uint8)
        mask[:64, :64] = 1
        return mask[:64, :64].copy(), private_memory(os.getpid()) - before

    loader = kind(Calling(patch, 6), 3, num_workers=1)
    assert max(int(grown.max()) for _, grown in loader) < 30 * MIB
