"""The loaders that are compared. Each function returns a context manager for an iterable.

One pass over the iterable is an epoch of `batches` batches.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import multiprocessing
import os

import torch
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess
from torch.utils._pytree import tree_leaves

import sturdyloader
from sturdyloader import DataLoader
from sturdyloader import NonDetMultiThreadedAugmenter as OurAugmenter

SLOTS_PER_WORKER = 3  # as the stock loader has two in flight for each, and the trainer holds one


class Epochs:
    def __init__(self, one_pass):
        self.one_pass = one_pass

    def __iter__(self):
        return iter(self.one_pass())


@contextlib.contextmanager
def _drop_in(loader_class, augmenter_class, workload, workers, batches, **options):
    if workload.source is None:
        indices = range(batches * workload.batch_size)
        options |= {"sampler": indices, "num_workers": workers, "collate_fn": workload.collate}
        yield loader_class(workload.dataset, workload.batch_size, **options)
        return
    # With the arguments that nnU-Net gives it, and the same augmentations for every contender.
    seeds = list(range(1, workers + 1))
    augmenter = augmenter_class(workload.source, None, workers, 6, seeds, False, 0.002, **options)
    try:
        yield Epochs(lambda: itertools.islice(augmenter, batches))
    finally:
        augmenter._finish()


def stock(workload, workers, batches, **options):
    classes = torch.utils.data.DataLoader, NonDetMultiThreadedAugmenter
    return _drop_in(*classes, workload, workers, batches, **options)


def ours(workload, workers, batches, **settings):
    classes = DataLoader, OurAugmenter
    return _drop_in(*classes, workload, workers, batches, policy=sturdyloader.Policy(**settings))


def _samples(workload, number):
    first = number * workload.batch_size
    return [workload.dataset[index] for index in range(first, first + workload.batch_size)]


def _whole_batch(workload, number):
    return (
        next(workload.source) if workload.source else workload.collate(_samples(workload, number))
    )


@contextlib.contextmanager
def spdl(workload, workers, batches):
    os.dup2(
        os.open(os.devnull, os.O_WRONLY), 2
    )  # its clean-up is noisy; this process is for one run

    def shard(worker):
        return Epochs(lambda: (_whole_batch(workload, n) for n in range(worker, batches, workers)))

    size = sum(leaf.nbytes + 4096 for leaf in tree_leaves(_whole_batch(workload, 0)))
    shards = [
        iterate_in_subprocess(
            functools.partial(shard, worker),
            buffer_size=2,
            mp_context="fork",
            arena=SharedMemorySegmentPool(size, SLOTS_PER_WORKER + 1),
        )
        for worker in range(workers)
    ]
    yield Epochs(lambda: map(next, itertools.islice(itertools.cycle(map(iter, shards)), batches)))
    shards.clear()


def _slot_like(leaves):
    memory = torch.frombuffer(mmap.mmap(-1, sum(leaf.nbytes for leaf in leaves)), dtype=torch.uint8)
    parts = memory.split([leaf.nbytes for leaf in leaves])
    return [
        part.view(leaf.dtype).view(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)
    ]


def flatten(batch):
    if isinstance(batch, dict):
        return [batch["data"], *batch["target"]]
    return batch if isinstance(batch, list) else [batch]


@contextlib.contextmanager
def bare(workload, workers, batches, *, reuse=False):
    """The limit: fixed slots, a byte down a pipe each way, no pickling and no safety."""

    def work(worker, slots, free, full):
        if reuse:
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(-4, 0), mallopt(-1, 2**31 - 1)  # M_MMAP_MAX, M_TRIM_THRESHOLD
        for number, slot in zip(itertools.count(worker, workers), itertools.cycle(slots)):
            os.read(free, 1)
            if workload.source:
                for out, leaf in zip(slot, flatten(next(workload.source)), strict=True):
                    ctypes.memmove(out.data_ptr(), leaf.data_ptr(), leaf.nbytes)
            else:
                columns = zip(*map(flatten, _samples(workload, number)), strict=True)
                for out, column in zip(slot, columns, strict=True):
                    torch.stack(column, out=out)
            os.write(full, b".")

    def deliver():
        for turn in itertools.count():
            slots, free, full = lines[turn % workers]
            os.read(full, 1)
            yield slots[turn // workers % SLOTS_PER_WORKER]
            os.write(free, b".")

    leaves, lines, processes = flatten(_whole_batch(workload, 0)), [], []
    for worker in range(workers):
        slots = [_slot_like(leaves) for _ in range(SLOTS_PER_WORKER)]
        free, full = os.pipe(), os.pipe()
        os.write(free[1], b"." * SLOTS_PER_WORKER)
        lines.append((slots, free[1], full[0]))
        arguments = worker, slots, free[0], full[1]
        processes.append(multiprocessing.get_context("fork").Process(target=work, args=arguments))
        processes[-1].start()
    del leaves
    stream = deliver()
    try:
        yield Epochs(lambda: itertools.islice(stream, batches))
    finally:
        for process in processes:
            process.kill()
            process.join()


CONTENDERS = {
    "stock": stock,
    "SPDL": spdl,
    "bare ring": bare,
    "bare, reusing": functools.partial(bare, reuse=True),
    "sturdyloader": ours,
    "no reuse": functools.partial(ours, reuse_memory=False),
}
