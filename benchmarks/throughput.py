"""Batches per second from torch's DataLoader and from sturdyloader's, on the same work.

Each batch is stacked afresh in a worker from samples in memory, and the consumer reads every page.
The contenders take turns, and the clock starts once a run has delivered its first batches.
"""

import argparse
import statistics
import time

import torch

import sturdyloader

CONTENDERS = {"torch": torch.utils.data.DataLoader, "sturdyloader": sturdyloader.DataLoader}
WORKLOADS = {  # batch size, shape of a sample
    "images": (64, (3, 224, 224)),
    "signals": (32, (12, 512)),
}
WARM_UP = 10
FLOATS_PER_PAGE = 1024


class Samples(torch.utils.data.Dataset):
    def __init__(self, shape):
        self.samples = list(torch.rand(128, *shape))

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return self.samples[index % len(self.samples)]


def measure(cls, dataset, batch_size, workers, seconds):
    """Return batches per second, and the trainer's CPU milliseconds per batch."""
    for count, batch in enumerate(cls(dataset, batch_size, num_workers=workers), 1 - WARM_UP):
        batch.numpy().reshape(-1)[::FLOATS_PER_PAGE].sum()
        if count == 0:
            began, cpu = time.perf_counter(), time.process_time()
        elif count > 0 and (elapsed := time.perf_counter() - began) > seconds:
            return count / elapsed, 1000 * (time.process_time() - cpu) / count
    raise AssertionError("the dataset ran out")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="length of one run")
    options = parser.parse_args()
    print(f"{'workload':10}{'loader':14}{'batches/s':>10}{'range':>16}{'ratio':>8}{'CPU ms':>8}")
    for workload, (batch_size, shape) in WORKLOADS.items():
        dataset, runs = Samples(shape), {name: [] for name in CONTENDERS}
        for _ in range(options.rounds):
            for name, cls in CONTENDERS.items():
                runs[name].append(
                    measure(cls, dataset, batch_size, options.workers, options.seconds)
                )
        stock = statistics.median(rate for rate, _ in runs["torch"])
        for name, results in runs.items():
            rates, cpu = zip(*results, strict=True)
            rate, spread = statistics.median(rates), f"{min(rates):.1f}-{max(rates):.1f}"
            print(
                f"{workload:10}{name:14}{rate:10.1f}{spread:>16}"
                f"{rate / stock:7.1f}x{statistics.median(cpu):8.2f}"
            )


if __name__ == "__main__":
    main()
