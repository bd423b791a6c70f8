"""Kill workers at random moments, check every batch, and see that nothing grows.

The expected bytes are computed here from the same seeds, with no workers and none of the loader's
code. They depend on the workers' global generators, so an inexact recovery shows.
"""

import argparse
import contextlib
import logging
import os
import random
import signal
import sys
import threading
import time
from typing import NamedTuple

import psutil
import torch

from sturdyloader import DataLoader, Policy

WORKERS, BATCH_SIZE, ELEMENTS = 2, 2, 16_384
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT)
ALLOWED_GROWTH = {"descriptors": 8, "mappings": 40, "megabytes": 16}


def sample(index, python_generator, torch_generator):
    head = [index, python_generator.getrandbits(31)]
    head.append(torch.randint(1 << 31, (), generator=torch_generator).item())
    values = torch.arange(ELEMENTS, dtype=torch.int32) ^ head[2]
    values[:3] = torch.tensor(head)
    return values


class Samples(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sample(index, random, None)


def seed_worker(worker):
    random.seed(worker)
    torch.manual_seed(worker)


def expected_batches():
    generators = [(random.Random(w), torch.Generator().manual_seed(w)) for w in range(WORKERS)]
    for number in range(sys.maxsize):
        indices = range(number * BATCH_SIZE, (number + 1) * BATCH_SIZE)
        yield torch.stack([sample(index, *generators[number % WORKERS]) for index in indices])


class Footprint(NamedTuple):
    """Of the trainer and its launcher, the two processes that live through it all."""

    descriptors: int
    mappings: int
    megabytes: float

    @classmethod
    def of(cls, *pids):
        processes = list(map(psutil.Process, pids))
        return cls(
            sum(process.num_fds() for process in processes),
            sum(len(process.memory_maps(grouped=False)) for process in processes),
            round(sum(process.memory_info().rss for process in processes) / 2**20, 1),
        )


class Killer(threading.Thread):
    """Makes one kill for each permit, a random instant after it is given."""

    def __init__(self, loader, kills, seed):
        super().__init__(daemon=True)
        self.loader, self.kills, self.random = loader, kills, random.Random(seed)
        self.permits, self.done = threading.Semaphore(0), 0

    def run(self):
        victims = set()
        for _ in range(self.kills):
            self.permits.acquire()
            time.sleep(self.random.uniform(0, 0.004))
            while not (pids := {w.pid for w in self.loader.stats().workers} - victims):
                time.sleep(0.001)
            victim = self.random.choice(sorted(pids))
            victims = {w.pid for w in self.loader.stats().workers} & victims | {victim}
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim, self.random.choice(SIGNALS))
            self.done += 1


def soak(batches, kills, seed=0, start_method="auto", report=print):
    """Return the final stats, and the footprints at each tenth of the run."""
    loader = DataLoader(
        Samples(batches * BATCH_SIZE),
        BATCH_SIZE,
        num_workers=WORKERS,
        worker_init_fn=seed_worker,
        persistent_workers=True,
        policy=Policy(max_restarts=kills, start_method=start_method),
    )
    # One moment in each stretch of the run, so that no sample dies often enough to be blamed.
    choose, stretch = random.Random(seed), batches // kills
    moments = {count * stretch + choose.randrange(stretch) for count in range(kills)}
    killer, footprints, delivered = Killer(loader, kills, seed), [], 0
    with loader:
        killer.start()
        for batch, expected in zip(loader, expected_batches(), strict=False):
            if not torch.equal(batch, expected):
                raise AssertionError(f"batch {delivered} is wrong: it begins {batch[:, :3]}")
            if delivered == 0:
                launcher = psutil.Process(loader.stats().workers[0].pid).ppid()
            if delivered in moments:
                killer.permits.release()
            delivered += 1
            if delivered % (batches // 10) == 0:
                footprints.append(Footprint.of(os.getpid(), launcher))
                report(f"{delivered:>7} batches, {killer.done:>5} kills: {footprints[-1]}")
        killer.join()
        deadline = time.monotonic() + 30
        while loader.stats().restarts < kills and time.monotonic() < deadline:
            time.sleep(0.01)
        stats = loader.stats()
    if (delivered, stats.restarts) != (batches, kills):
        raise AssertionError(f"{delivered} batches were delivered with {stats.restarts} restarts")
    return stats, footprints


def growth(footprints):
    """Name what grew by more than the noise of a restart under way."""
    early, late = footprints[1], footprints[-1]
    return [
        name
        for name, allowed in ALLOWED_GROWTH.items()
        if getattr(late, name) - getattr(early, name) > allowed
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=200_000)
    parser.add_argument("--kills", type=int, default=2_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start-method", default="auto")
    options = parser.parse_args()
    if not 0 < 10 * options.kills <= options.batches:
        parser.error("there must be at least one kill, and ten batches for each")
    logging.getLogger("sturdyloader").setLevel(logging.ERROR)
    began = time.monotonic()
    stats, footprints = soak(options.batches, options.kills, options.seed, options.start_method)
    if grown := growth(footprints):
        sys.exit(f"FAILED: {' and '.join(grown)} grew")
    seconds = time.monotonic() - began
    print(f"passed: {stats.batches} exact batches, {stats.restarts} restarts, {seconds:.0f} s")


if __name__ == "__main__":
    main()
