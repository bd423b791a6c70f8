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

SAMPLES, STEP = 6000, 0.02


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


class Costly:
    def __len__(self):
        return 16_000

    def __getitem__(self, index):
        return sum(range(100_000))


def seconds(profile):
    policy, began = sturdyloader.Policy(profile=profile), time.perf_counter()
    list(sturdyloader.DataLoader(Costly(), 8, num_workers=2, policy=policy))
    return time.perf_counter() - began


def main():
    warnings.simplefilter("ignore")
    print("| Workload | Stock | Ours | Our most slots | Same bytes |\n" + "|---" * 5 + "|")
    for name, make in WORKLOADS.items():
        kinds = torch.utils.data.DataLoader, sturdyloader.DataLoader
        stock, ours = (apart(train, kind, make()) for kind in kinds)
        same = "yes" if stock[1] == ours[1] else "NO"
        print(f"| {name} | {stock[0]:.0%} | {ours[0]:.0%} | {ours[2]} | {same} |", flush=True)
    ratios = [apart(seconds, "auto") / apart(seconds, "off") for _ in range(11)]
    low, middle, high = statistics.quantiles(ratios)
    print(f"Profiling multiplies loading by {middle:.3f} (quartiles {low:.3f} and {high:.3f}).")


if __name__ == "__main__":
    main()
