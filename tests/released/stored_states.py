"""Loaders of every kind, saved at several moments, with the batches that came next.

`python tests/released/stored_states.py FILE`, with a release installed, writes its fixture. A
change to a dataset here would spoil the existing fixtures, so add new ones instead.
"""

import hashlib
import io
import itertools
import lzma
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from sturdyloader import Policy, StatefulDataLoader


def sample(index):
    draws = [random.getrandbits(30), np.random.randint(1 << 30), torch.randint(1 << 20, ()).item()]
    return torch.tensor([index, *draws])


class Drawing:
    def __init__(self, bad=()):
        self.bad = bad

    def __len__(self):
        return 23

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(index)
        return sample(index)


class Stream(IterableDataset):
    """The second worker's shard is short."""

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        return (sample(100 * worker + step) for step in range(3 if worker else 15))


class StreamWithState(IterableDataset):
    passes = place = 0

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        while self.place < (3 if worker else 15):
            self.place += 1
            yield sample(1000 * self.passes + 100 * worker + self.place)
        self.passes, self.place = self.passes + 1, 0

    def state_dict(self):
        return {"place": np.array([self.passes, self.place]), "name": b"stream"}

    def load_state_dict(self, state):
        self.passes, self.place = state["place"].tolist()


class OwnGenerators:
    def __init__(self):
        self.python, self.torch = random.Random(1), torch.Generator().manual_seed(2)
        self.legacy, self.numpy = np.random.RandomState(3), np.random.default_rng(4)

    def __iter__(self):
        shift = torch.randint(23, (), generator=self.torch).item() + self.python.getrandbits(5)
        shift += int(self.numpy.bit_generator.random_raw() % 23)
        return iter(((self.legacy.permutation(23) + shift) % 23).tolist())


KINDS = {
    "shuffled": lambda: {"dataset": Drawing(), "shuffle": True},
    "own generators": lambda: {"dataset": Drawing(), "sampler": OwnGenerators()},
    "replacing": lambda: {
        "dataset": Drawing(bad=range(3, 23, 4)),
        "shuffle": True,
        "policy": Policy(on_error="replace"),
    },
    "stream": lambda: {"dataset": Stream()},
    "stream with state": lambda: {"dataset": StreamWithState()},
}
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}
# Whole epochs, and then batches. After six batches the short shard of a stream has ended.
MOMENTS = {"early": (0, 2), "late in the second epoch": (1, 6), "between epochs": (1, 0)}
STATES = [", ".join(parts) for parts in itertools.product(KINDS, WORKERS, MOMENTS)]


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def stateful_loader(name):
    kind, workers, _ = name.split(", ")
    return StatefulDataLoader(batch_size=2, **KINDS[kind](), **WORKERS[workers])


def digests(*epochs):
    return [hashlib.sha256(batch.numpy().tobytes()).hexdigest()[:16] for e in epochs for batch in e]


def state_and_rest(name):
    """Return a state, and the batches of an undisturbed run from there to the next epoch's end."""
    epochs, batches = MOMENTS[name.rpartition(", ")[2]]
    seed(1)
    with stateful_loader(name) as loader:
        digests(*[loader] * epochs)
        iterator = iter(loader) if batches else loader
        for _ in range(batches):
            next(iterator)
        return {"state": loader.state_dict(), "rest": digests(iterator, loader)}


if __name__ == "__main__":
    torch.save({name: state_and_rest(name) for name in STATES}, file := io.BytesIO())
    Path(sys.argv[1]).write_bytes(lzma.compress(file.getvalue()))
