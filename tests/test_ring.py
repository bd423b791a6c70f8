"""The ring under real workers: kept batches, changing sizes, and what it leaves in the system."""

import multiprocessing
import os
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from sources import Calling, Filled, firsts
from support import is_ring, linux_only, ring_mappings, wait_until
from torch.utils.data import default_collate

import sturdyloader
from sturdyloader import DataLoader, LoaderError, Policy
from sturdyloader.platform.posix import memory
from sturdyloader.transport.ring import HELD_LIMIT

MOST_SLOTS = 2 * 2 + HELD_LIMIT  # for a given prefetch_factor, as slow batches deepen the default

VIEWS = {
    "whole": lambda batch: batch,
    "slice": lambda batch: batch[:, 100:200],
    "transposed": lambda batch: batch.t()[::7],
    "detach": lambda batch: batch.detach(),
    "data": lambda batch: batch.data,
    "numpy": lambda batch: batch.numpy()[0, 5:],
    "memoryview": lambda batch: memoryview(batch.numpy()),
    "storage": lambda batch: batch.untyped_storage(),
    "dlpack": lambda batch: np.from_dlpack(batch),
    "parameter": lambda batch: torch.nn.Parameter(batch, requires_grad=False),
}


def values(view):
    if isinstance(view, torch.UntypedStorage):
        view = torch.empty(0, dtype=torch.int32).set_(view)
    return np.unique(np.asarray(view)).tolist()


def in_ring(tensor):
    for region in psutil.Process().memory_maps(grouped=False):
        start, end = (int(part, 16) for part in region.addr.split("-"))
        if start <= tensor.data_ptr() < end:
            return is_ring(region.path)
    return False


@pytest.mark.parametrize(("kind", "times"), [*((kind, 5) for kind in VIEWS), ("whole", 100)])
def test_many_times_more_batches_than_slots_can_be_kept(kind, times):
    count = times * MOST_SLOTS
    with DataLoader(Filled(count), num_workers=2, prefetch_factor=2) as loader:
        kept = [VIEWS[kind](batch) for batch in loader]
        assert loader.stats().ring_slots <= MOST_SLOTS
        assert firsts(loader) == list(range(count))
    assert [values(view) for view in kept] == [[index] for index in range(count)]


def test_batches_are_views_of_the_ring_until_too_many_are_held_and_again_afterwards():
    batches = iter(DataLoader(Filled(100), num_workers=2))
    kept = [next(batches) for _ in range(HELD_LIMIT + 2)]
    assert list(map(in_ring, kept)) == [True] * HELD_LIMIT + [False] * 2
    kept.clear()
    assert in_ring(next(batches))


def test_default_collation_writes_straight_into_the_slot(monkeypatch):
    def no_copy(*arguments):
        raise AssertionError("the batch was copied after collation")

    monkeypatch.setattr("sturdyloader.transport.leaves._copy_extent", no_copy)
    assert firsts(DataLoader(Filled(20), 4, num_workers=2)) == list(range(20))


def test_a_collate_fn_may_keep_what_it_made():
    made = []

    def keeping(samples):
        made.append(default_collate(samples))
        return made[-1], firsts(made)

    for index, (batch, so_far) in enumerate(
        DataLoader(Filled(30), num_workers=1, collate_fn=keeping)
    ):
        assert so_far == list(range(index + 1))
        batch.fill_(-1)


def test_what_another_thread_collates_meanwhile_stays_out_of_the_slot():
    kept = []

    class Meanwhile(dict):
        def __getitem__(self, key):  # which the default collation calls
            sample = self.get("x")
            if key == "x":
                return sample
            thread = threading.Thread(target=lambda: kept.append(default_collate([sample])))
            thread.start()
            thread.join()
            return str(firsts(kept))

    samples = [Meanwhile(kept="", x=sample) for sample in map(Filled(20).__getitem__, range(20))]
    *_, last = DataLoader(samples, num_workers=1)
    assert last.get("kept") == [str(list(range(20)))]


@pytest.mark.parametrize("collate_fn", [None, lambda samples: default_collate(samples)])
def test_the_data_path_uses_no_queue_no_torch_reduction_and_no_shm_file(collate_fn, monkeypatch):
    def forbidden(*args, **kwargs):
        raise AssertionError("used")

    monkeypatch.setattr("multiprocessing.queues.Queue.__init__", forbidden)
    monkeypatch.setattr("multiprocessing.synchronize.SemLock.__init__", forbidden)
    for name in ("_new_using_fd_cpu", "_new_using_filename_cpu", "_share_fd_cpu_"):
        monkeypatch.setattr(torch.UntypedStorage, name, forbidden)
    assert firsts(DataLoader(Filled(20), 4, num_workers=2, collate_fn=collate_fn)) == list(
        range(20)
    )


def test_batches_held_across_a_fork_are_private_to_each_side():
    batches = iter(DataLoader(Filled(300), num_workers=2))
    first, second = next(batches), next(batches)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        second.fill_(-2)
        theirs.send("written")
        theirs.recv()
        with pytest.raises(LoaderError, match="forked from"):
            next(batches)
        theirs.send(values(first))

    process = context.Process(target=child)
    process.start()
    assert ours.recv() == "written"
    assert values(second) == [1]
    first.fill_(-1)
    first = second = None
    assert firsts(next(batches) for _ in range(100)) == list(range(2, 102))
    ours.send("look")
    assert ours.recv() == [0]
    process.join()
    assert firsts(batches) == list(range(102, 300))


def test_slots_grow_to_fit_and_give_memory_back():
    sizes = [20_000] * 10 + [2_000_000] * 6 + [20_000] * 200
    dataset = Calling(lambda index: torch.full((sizes[index],), index), len(sizes))
    loader, memory = DataLoader(dataset, num_workers=2, prefetch_factor=2), []
    for index, batch in enumerate(loader):
        assert batch.shape == (1, sizes[index])
        assert values(batch) == [index]
        memory.append(loader.stats().ring_memory)
    assert max(memory) >= 16_000_000
    assert memory[-1] <= MOST_SLOTS * 160_000


def test_the_ring_stays_warm_between_epochs_and_is_freed_on_close():
    before = ring_mappings(), psutil.Process().num_fds()
    loader = DataLoader(Filled(20), num_workers=2)
    assert firsts(loader) == list(range(20))
    assert loader.stats().ring_memory >= 2 * 80_000
    loader.close()
    assert loader.stats().ring_memory == 0
    wait_until(lambda: (ring_mappings(), psutil.Process().num_fds()) <= before)


def test_many_idle_loaders_do_not_all_stay_warm():
    loaders = [DataLoader(Filled(2), num_workers=1) for _ in range(6)]
    for loader in loaders:
        assert firsts(loader) == [0, 1]
    assert [loader.stats().ring_memory > 0 for loader in loaders] == [False] * 2 + [True] * 4


def test_a_batch_outlives_its_loader_without_a_descriptor():
    descriptors = psutil.Process().num_fds()
    kept = [next(iter(DataLoader(Filled(9), num_workers=1, sampler=[i]))) for i in range(5)]
    wait_until(lambda: psutil.Process().num_fds() <= descriptors)
    assert firsts(kept) == list(range(5))


def test_a_tight_ring_memory_is_kept_and_loses_nothing():
    loader = DataLoader(Filled(200), num_workers=3, policy=Policy(ring_memory=200_000))
    kept = []
    for batch in loader:
        kept.append(batch)
        assert loader.stats().ring_memory <= 200_000
    assert firsts(kept) == list(range(200))


def test_a_batch_larger_than_ring_memory_names_the_setting():
    loader = DataLoader(Filled(8), 4, num_workers=1, policy=Policy(ring_memory="100K"))
    with pytest.raises(LoaderError, match=r"312.5 KiB .*ring_memory.* 100 KiB. Raise that limit"):
        next(iter(loader))


@linux_only
@pytest.mark.parametrize("old_glibc", [False, True])
def test_a_python_without_memfd_create_still_gets_a_memfd(old_glibc, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if old_glibc:
        monkeypatch.setattr(memory, "_libc", SimpleNamespace(syscall=memory._libc.syscall))
    with open(memory.create_file(), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:sturdyloader")
        assert not os.get_inheritable(file.fileno())


def test_without_memfd_an_unlinked_file_serves(monkeypatch, tmp_path):
    def refuse(name):
        raise PermissionError

    monkeypatch.setattr(os, "memfd_create", refuse, raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    loader = sturdyloader.DataLoader(Filled(40), 2, num_workers=2)
    assert firsts(loader) == list(range(40))
    assert loader.stats().ring_memory > 0
    assert not list(tmp_path.iterdir())
