"""The share of the time that a trainer is busy, with uneven samples and with a stream that pauses.

Four workers load batches of four, and a step takes 20 ms. All times are sleeps.
"""

import functools
import hashlib
import random
import statistics
import time
import warnings

import torch
from measuring import apart

import sturdyloader
from sturdyloader.events.pace import FIRST_RATE, LAST_RATE
from sturdyloader.worker.profiling import Profiler

SAMPLES, STEP = 6000, 0.02
IDLE = 0.01  # samples a second. Merely having a thread changes a short run by a few per cent


class Uneven:
    """One sample in a hundred takes 0.6 s, and the rest 4 ms."""

    def __init__(self, share=0.01):
        self.slow = set(random.Random(0).sample(range(SAMPLES), int(SAMPLES * share)))

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        time.sleep(0.6 if index in self.slow else 0.004)
        return index + random.random()


class Pausing(torch.utils.data.IterableDataset):
    """Each worker takes 1 s to open a shard of 250 samples."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        for index in range(SAMPLES // 4):
            time.sleep(1 if index % 250 == 60 * worker + 30 else 0.004)
            yield index + random.random()


WORKLOADS = {"Uneven": Uneven, "Pausing": Pausing, "Even": functools.partial(Uneven, 0)}


def train(kind, dataset):
    torch.manual_seed(0)
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    loader = kind(dataset, 4, shuffle=not is_stream, num_workers=4)
    began, busy, digest, slots = time.perf_counter(), 0, hashlib.sha1(), 0
    for number, batch in enumerate(loader):
        start = time.perf_counter()
        digest.update(batch.numpy())
        if number % 50 == 0 and hasattr(loader, "stats"):
            slots = max(slots, loader.stats().ring_slots)
        time.sleep(STEP)
        busy += time.perf_counter() - start
    return busy / (time.perf_counter() - began), digest.digest(), slots


def seconds_profiled(rate):
    """Pure Python suffers most, as each sample takes the GIL from it."""
    Profiler(in_worker=True).begin(rate)
    began = time.perf_counter()
    for _ in range(30_000):
        sum(range(1000))
    return time.perf_counter() - began


def main():
    warnings.simplefilter("ignore")
    print("| Workload | Stock | Ours | Our most slots | Same bytes |\n" + "|---" * 5 + "|")
    for name, make in WORKLOADS.items():
        kinds = torch.utils.data.DataLoader, sturdyloader.DataLoader
        stock, ours = (apart(train, kind, make()) for kind in kinds)
        same = "yes" if stock[1] == ours[1] else "NO"
        print(f"| {name} | {stock[0]:.0%} | {ours[0]:.0%} | {ours[2]} | {same} |", flush=True)
    for rate in FIRST_RATE, LAST_RATE:
        ratios = [apart(seconds_profiled, rate) / apart(seconds_profiled, IDLE) for _ in range(61)]
        low, middle, high = (f"{each - 1:.1%}" for each in statistics.quantiles(ratios))
        print(f"Sampling {rate} times a second costs {middle} (quartiles {low} and {high}).")


if __name__ == "__main__":
    main()
