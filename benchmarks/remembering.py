"""Sources that remember something in every way we know of, for `exactness`."""

import collections
import ctypes
import functools
import itertools
import os
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

SIZE = 24
LIBC = ctypes.CDLL(None)


def seed_native(worker):
    LIBC.srand(worker + 1)


def row(*values):
    return torch.tensor(values, dtype=torch.float64)


class Pure:
    def __init__(self, folder):
        pass

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return row(index, self.value(index))

    def value(self, index):
        return index**2


class Drawing(Pure):
    def value(self, index):
        return random.gauss(0, 1) + np.random.randn() + torch.rand(()).item()


class Cached(Drawing):
    def __init__(self, folder):
        self.cache, self.hits = {}, 0

    def value(self, index):
        self.hits += index in self.cache
        return self.cache.setdefault(index, index**2) + super().value(index)


class OwnGenerators(Pure):
    def __init__(self, folder):
        self.python, self.bits = random.Random(1), np.random.PCG64(2)
        self.seeds = np.random.SeedSequence(3)

    def value(self, index):
        child = np.random.default_rng(self.seeds.spawn(1)[0])
        return self.python.random() + np.random.Generator(self.bits).random() + child.random()


class LateGenerators(Pure):
    def __init__(self, folder):
        self.by_class = collections.defaultdict()

    def value(self, index):
        if index % 7 not in self.by_class:
            self.by_class[index % 7] = np.random.default_rng(random.getrandbits(30))
        return self.by_class[index % 7].random()


class LateAtRandom(LateGenerators):
    """Which generator a sample needs is itself drawn."""

    def value(self, index):
        return super().value(random.randrange(7))


class LateAndCounting(LateGenerators):
    seen = 0

    def value(self, index):
        self.seen += 1
        return super().value(index) + self.seen


class LateAttribute(Pure):
    own = None

    def value(self, index):
        if self.own is None and index % 5 == 0:
            self.own = random.Random(random.getrandbits(30))
        return self.own.random() if index % 5 == 0 else random.random()


class Counting(Pure):
    seen = 0

    def value(self, index):
        self.seen += 1
        return self.seen


class CountingWithState(Counting):
    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class LateWithState(LateAndCounting, CountingWithState):
    pass


class WarmingUp(Pure):
    """For a long time its counter shows in no batch."""

    seen = 0

    def value(self, index):
        self.seen += 1
        return float(self.seen > 10)


class CountingClasses(Pure):
    def __init__(self, folder):
        self.seen, self.strength = collections.Counter(), 0.0

    def value(self, index):
        self.seen[index % 3] += 1
        self.strength += 1 / 30
        return self.seen[index % 3] // 4 + int(self.strength)


class CountingManyKeys(Pure):
    """Its dict soon grows too long to be followed."""

    def __init__(self, folder):
        self.seen = collections.Counter()

    def value(self, index):
        self.seen.update(keys := random.sample(range(120), 8))
        return sum(self.seen[key] for key in keys)


class CountingInManyDicts(Pure):
    """Together they pass the limit on numbers that are followed."""

    def __init__(self, folder):
        self.seen = [collections.Counter() for _ in range(7)]

    def value(self, index):
        for counts in self.seen:
            counts.update(keys := random.sample(range(60), 8))
        return sum(counts[key] for counts in self.seen for key in keys)


class LateAndCountingClasses(LateAtRandom):
    def __init__(self, folder):
        self.by_class, self.seen = {}, collections.Counter()

    def value(self, index):
        drawn = super().value(index)
        self.seen[key := int(drawn * 20)] += 1
        return drawn + self.seen[key]


class CountingInTensor(Pure):
    seen = None

    def value(self, index):
        self.seen = torch.zeros(()) if self.seen is None else self.seen + 1
        return float(self.seen > 20)


class Mixing(Pure):
    def __init__(self, folder):
        self.latest = collections.deque(maxlen=5)

    def value(self, index):
        other = random.choice(self.latest) if self.latest and random.random() < 0.5 else -1
        self.latest.append(index)
        return other


class Previous(Pure):
    last = -1

    def value(self, index):
        last, self.last = self.last, index
        return last


class Native(Pure):
    def value(self, index):
        return LIBC.rand()


class BehindCache(Pure):
    made = None

    def value(self, index):
        self.made = self.made or functools.lru_cache(np.random.default_rng)
        return self.made(index % 2).random()


class InGenerator(Pure):
    draws = None

    def value(self, index):
        self.draws = self.draws or itertools.cycle([0, 0, 0, 1, 2])
        return next(self.draws)


def shard(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items


class Stream(IterableDataset):
    def __init__(self, folder):
        self.order, self.epoch, self.own = list(range(SIZE)), 0, random.Random(1)

    def __iter__(self):
        return (row(index, random.random(), self.own.random()) for index in shard(self.order))


class CountsEpochs(Stream):
    def __iter__(self):
        self.epoch += 1
        return map(row, shard(random.Random(self.epoch).sample(self.order, SIZE)))


class CountsAtTheEnd(Stream):
    def __init__(self, folder):
        self.count, self.counts = 0, {"epoch": 0, "seen": 0}

    def __iter__(self):
        if not self.count:
            self.order, self.count = list(range(SIZE)), SIZE
        for index in shard(self.order):
            self.counts["seen"] += 1
            yield row(index, self.counts["epoch"] // 2)
        self.counts["epoch"] += 1


class ShufflesInPlace(Stream):
    def __iter__(self):
        self.own.shuffle(self.order)
        return map(row, shard(self.order))


class ShufflesAtTheEnd(Stream):
    def __iter__(self):
        yield from map(row, shard(self.order))
        self.own.shuffle(self.order)


class NativeStream(Stream):
    def __iter__(self):
        return (row(index, LIBC.rand()) for index in shard(self.order))


class WithState(Stream):
    place = 0

    def __iter__(self):
        while self.place < len(items := shard(self.order)):
            self.place += 1
            yield row(items[self.place - 1], self.epoch, random.random())
        self.place, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class HoldsBack(WithState):
    """Its state leaves out its shuffle buffer."""

    def __iter__(self):
        buffer = []
        for item in super().__iter__():
            buffer.append(item)
            if len(buffer) > 4:
                yield buffer.pop(self.own.randrange(4))
        yield from buffer


def webdataset(folder):
    import webdataset as wds

    shards = [str(folder / f"{number}.tar") for number in range(4)]
    for number, path in enumerate(() if os.path.exists(shards[0]) else shards):
        with wds.TarWriter(path) as writer:
            for index in range(number, SIZE, 4):
                writer.write({"__key__": str(index), "cls": index})
    rows = wds.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=1)
    return rows.compose(wds.detshuffle(5, 5, seed=1)).decode().to_tuple("cls")


def hugging_face(folder):
    import datasets

    table = datasets.Dataset.from_dict({"id": range(SIZE)})
    return table.to_iterable_dataset(4).shuffle(seed=1, buffer_size=5)


def litdata(folder):
    import litdata
    from litdata.streaming.cache import Cache

    if not (path := folder / "litdata").exists():
        cache = Cache(str(path), chunk_size=5)
        for index in range(SIZE):
            cache[index] = row(index)
        cache.done()
        cache.merge()
    return litdata.StreamingDataset(str(path), shuffle=True)


ALWAYS = {
    "pure": Pure,
    "global generators": Drawing,
    "cache": Cached,
    "own generators": OwnGenerators,
    "generators made late": LateGenerators,
    "late generators and state_dict": LateWithState,
    "one generator made late": LateAttribute,
    "counter": Counting,
    "counter that shows late": WarmingUp,
    "counts for each class": CountingClasses,
    "counts in many dicts": CountingInManyDicts,
    "counter with state_dict": CountingWithState,
}
LIBRARIES = {"webdataset": webdataset, "datasets": hugging_face, "litdata": litdata}
IF_REPLAYED = {
    "generators made at random": LateAtRandom,
    "late generators and a counter": LateAndCounting,
    "late generators and counts": LateAndCountingClasses,
    "counts for many keys": CountingManyKeys,
    "counter in a tensor": CountingInTensor,
    "buffer": Mixing,
    "previous sample": Previous,
    "native generator": Native,
    "generator behind a cache": BehindCache,
    "iterator": InGenerator,
    "stream": Stream,
    "stream, counts epochs": CountsEpochs,
    "stream, counts at the end": CountsAtTheEnd,
    "stream, shuffles in place": ShufflesInPlace,
    "stream, shuffles at the end": ShufflesAtTheEnd,
    "stream, native generator": NativeStream,
    "stream with state_dict": WithState,
    "stream, state omits a buffer": HoldsBack,
    **LIBRARIES,
}
KINDS = ALWAYS | IF_REPLAYED
