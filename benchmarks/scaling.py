"""How time and memory grow, how soon spawned workers deliver, and what nnU-Net's checks cost."""

import functools
import statistics
import tempfile
import time
import warnings

import threadpoolctl
import torch
import workloads
from contenders import CONTENDERS
from measuring import apart, memory, speed

import sturdyloader

OURS = CONTENDERS["sturdyloader"]
SERIES = {
    "batches": [(count, workloads.images, 2, count) for count in (100, 1000)],
    "batch size": [(n, functools.partial(workloads.images, n), 2, 100) for n in (16, 64, 256)],
    "leaves": [(n, functools.partial(workloads.leaves, n), 2, 200) for n in (10, 100, 1000)],
    "workers": [(count, workloads.signals, count, 3000) for count in (2, 8, 32)],
}


def growth(make, workers, count):
    arguments = OURS, make(), workers, None, count
    rate = statistics.median(apart(speed, *arguments)["rate"] for _ in range(3))
    return 1000 / rate, memory(*arguments)[0]


def first_batches(cls):
    """Seconds until each of eight spawned workers has delivered."""
    began = time.perf_counter()
    batches = iter(cls(range(64), num_workers=8, multiprocessing_context="spawn"))
    for _ in range(8):
        next(batches)
    return time.perf_counter() - began


def share_of_checks(name):
    """Timed inside one process, as it is far smaller than the differences between runs."""
    from nnunet_pipelines import PIPELINES  # only now, as it would weigh on the other figures

    from sturdyloader.bad_samples import checking

    spent, inspect = [], checking.inspect

    def timed(*arguments):
        began = time.perf_counter()
        inspect(*arguments)
        spent.append(time.perf_counter() - began)

    checking.inspect = timed
    with tempfile.TemporaryDirectory() as folder:
        PIPELINES[name].write_cases(folder)
        policy = sturdyloader.Policy(fast_augmentation="on")
        source = PIPELINES[name].source(folder)
        augmenter = sturdyloader.NonDetMultiThreadedAugmenter(source, None, 0, policy=policy)
        for _ in range(60):
            next(augmenter)
    return sum(spent) / augmenter.stats().wait_time


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    for name, points in SERIES.items():
        for value, *arguments in points:
            milliseconds, peak = apart(growth, *arguments)
            print(f"{name} {value}: {milliseconds:.3g} ms a batch, {peak:,.0f} MiB", flush=True)
    for name, cls in (("stock", torch.utils.data.DataLoader), ("ours", sturdyloader.DataLoader)):
        seconds = statistics.median(apart(first_batches, cls) for _ in range(3))
        print(f"eight spawned workers, {name}: {seconds:.2f} s", flush=True)
    for name in "3 labels", "validation":
        print(f"nnU-Net's checks, {name}: {apart(share_of_checks, name):.1%} of loading")


if __name__ == "__main__":
    main()
