"""The same little job on every front end, so that a failure can be tested on all of them.

Sample `i` is filled with `i`, and `accident(i)` runs while it loads. Two workers take turns.
"""

import pytest
import torch
from sources import Filled, firsts, no_accident
from support import slow
from torch.utils.data import IterableDataset, get_worker_info

import sturdyloader

COUNT = 24


class Strided(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        info = get_worker_info()
        return (self.samples[i] for i in range(info.id, len(self.samples), info.num_workers))


class Counting:
    """A batchgenerators source. An endless one cycles, from the start again after a restart."""

    def __init__(self, samples, workers, endless, init):
        self.samples, self.workers, self.endless, self.init = samples, workers, endless, init

    def set_thread_id(self, worker):
        self.first = self.position = worker
        if self.init:
            self.init(worker)

    def __next__(self):
        if self.position >= len(self.samples):
            self.position = self.first
            if not self.endless:
                raise StopIteration
        sample = self.samples[self.position]
        self.position += self.workers
        return {"data": sample[None] if isinstance(sample, torch.Tensor) else sample}


class FrontEnd:
    def __init__(self, name):
        self.name = name
        self.is_loader = name in ("map", "iterable")
        self.is_ordered = name != "endless"

    def __repr__(self):
        return self.name

    def make(self, accident=no_accident, *, samples=None, init=None, workers=2, **settings):
        samples = Filled(COUNT, accident=accident) if samples is None else samples
        policy = sturdyloader.Policy(**settings)
        if self.is_loader:
            dataset = samples if self.name == "map" else Strided(samples)
            return sturdyloader.DataLoader(
                dataset, num_workers=workers, worker_init_fn=init, policy=policy
            )
        source = Counting(samples, workers, not self.is_ordered, init)
        if self.is_ordered:
            return sturdyloader.MultiThreadedAugmenter(source, None, workers, policy=policy)
        return sturdyloader.NonDetMultiThreadedAugmenter(source, None, workers, policy=policy)

    def batches(self, loader):
        """An iterator of tensors, which has started its workers."""
        if self.is_loader:
            return iter(loader)
        loader._start()
        return map(lambda batch: batch["data"], loader)  # noqa: C417 (it survives an exception)

    def check_delivers_all(self, batches, *, start=0, count=COUNT):
        """Every sample arrives whole: once and in order, or for an endless source at some time."""
        if self.is_ordered:
            assert firsts(batches) == list(range(start, count))
            return
        missing = set(range(count))
        while missing:
            missing -= set(firsts([next(batches)]))

    def check(self, loader, count=COUNT):
        with loader:
            self.check_delivers_all(self.batches(loader), count=count)
        return loader.stats()

    def error_from(self, loader, kind):
        with loader, pytest.raises(kind) as caught:
            for _ in self.batches(loader):
                pass
        return caught.value


MAP, ITERABLE, ORDERED, ENDLESS = ALL = [
    FrontEnd(name) for name in ("map", "iterable", "ordered", "endless")
]
every_front_end = pytest.mark.parametrize("front", ALL, ids=repr)


def front_ends(*fronts):
    """For a behaviour of the engine, which all of them share. The others are left to `slow`."""
    cases = [front if front in fronts else slow(front) for front in ALL]
    return pytest.mark.parametrize("front", cases, ids=repr)
