"""Datasets and generators for the tests, and the accidents that can befall them."""

import collections
import ctypes
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import torch
from batchgenerators.dataloading.data_loader import DataLoader as BatchSource
from torch.utils.data import Dataset, IterableDataset, get_worker_info

Pair = collections.namedtuple("Pair", "left right")


def kill():
    os.kill(os.getpid(), 9)


def segfault():
    bytes(ctypes.c_char.from_address(8))  # Windows would turn a bad call into an exception


def abort():
    os.abort()


def exit_3():
    os._exit(3)


def exit_0():
    sys.exit(0)


def block():
    threading.Event().wait()


def spin():
    while True:
        pass


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


class Accident:
    """Calls `action` at each of `places`: `times` times in all processes together, or always."""

    def __init__(self, folder, action, places, times=1):
        self.folder, self.action, self.places, self.times = Path(folder), action, places, times

    def __call__(self, place):
        if place not in self.places:
            return
        if self.times is None:
            self.action()
        for count in range(self.times or 0):
            try:
                (self.folder / f"accident-{place}-{count}").touch(exist_ok=False)
            except FileExistsError:
                continue
            self.action()
            return

    @property
    def count(self):
        return len(list(self.folder.glob("accident-*")))


def no_accident(place):
    pass


def noise():
    """Draws from all three global generators, leaving a cached gaussian in two of them."""
    return [random.gauss(0, 1), float(np.random.standard_normal()), torch.randn(1).item()]


class Noisy(Dataset):
    """Large enough to be delivered as views, with small and plain leaves beside."""

    def __init__(self, length=22, accident=no_accident):
        self.length, self.accident = length, accident

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        draws = noise()
        self.accident(index)
        return {
            "image": torch.rand(3, 80, 80),
            "mask": np.random.randint(0, 9, (5, 7)).astype(np.int16),
            "index": index,
            "name": f"case{index}",
            "pair": Pair(draws, np.float32(index)),
        }


class NoisyTogether(Noisy):
    def __getitems__(self, indices):
        shift = random.random()
        return [{**self[index], "shift": shift} for index in indices]


class Tagged(torch.Tensor):
    pass


class Filled(Dataset):
    """Every element of a sample is its index."""

    def __init__(self, length, elements=20_000, accident=no_accident):
        self.length, self.elements, self.accident = length, elements, accident

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.accident(index)
        return torch.full((self.elements,), index, dtype=torch.int32)


class Calling(Dataset):
    def __init__(self, function, length=4):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Shards(IterableDataset):
    """Uneven shards of noisy samples, which differ from pass to pass."""

    def __init__(self, lengths=(13, 4, 9), accident=no_accident):
        self.lengths, self.accident, self.passes = lengths, accident, 0

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        self.passes += 1
        for step in range(self.lengths[worker]):
            index = 1000 * (self.passes - 1) + 100 * worker + step
            draws = noise()
            self.accident(index)
            yield {"index": index, "noise": draws, "image": torch.rand(100, 100)}


class Cases(BatchSource):
    def __init__(self, count, workers, accident=no_accident, **options):
        super().__init__(list(range(count)), 2, workers, seed_for_shuffle=7, **options)
        self.indices, self.accident = list(range(count)), accident

    def generate_train_batch(self):
        keys = [int(index) for index in self.get_indices()]
        data = np.random.rand(len(keys), 1, 100, 100).astype(np.float32)
        for key in keys:
            self.accident(key)
        return {"data": data, "keys": keys, "thread": self.thread_id}


def add_noise(**batch):
    return {**batch, "noise": torch.rand(3), "seg": np.asfortranarray(batch["data"][:, 0] > 0.5)}


def firsts(batches):
    """The indices of batches from `Filled`, after checking that none is torn."""
    indices = []
    for batch in batches:
        assert (batch == batch[:, :1]).all()
        indices += batch[:, 0].tolist()
    return indices
