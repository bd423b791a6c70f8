"""Timing and weighing one contender on one workload, each time in a new process."""

import itertools
import multiprocessing
import os
import re
import statistics
import time
from pathlib import Path

import psutil
import torch

PAGE = 4096
ENDLESS = 10**7


def consume(batch):
    """Read every page."""
    if isinstance(batch, torch.Tensor):
        if batch.nbytes <= PAGE:
            batch.numpy().item(0)
        else:
            batch.numpy().ravel("K")[:: PAGE // batch.itemsize].max()
    elif isinstance(batch, dict | list | tuple):
        for part in batch.values() if isinstance(batch, dict) else batch:
            consume(part)


def apart(function, *arguments, watch=None):
    """Return `function(*arguments)` from a fork, calling `watch` until it is there."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=lambda: writer.send(function(*arguments)))
    process.start()
    writer.close()
    while watch and not reader.poll(0.03):
        watch()
    result = reader.recv()
    process.join()
    return result


def batches_of(contender, workload, workers):
    with contender(workload, workers, workload.epoch or ENDLESS) as loader:
        while True:
            yield from loader


def speed(contender, workload, workers, seconds, count=None):
    """Batches per second, and milliseconds of trainer CPU per batch and to the first batch."""
    called = time.perf_counter()
    batches = batches_of(contender, workload, workers)
    consume(next(batches))
    first = time.perf_counter() - called
    for batch in itertools.islice(batches, 5 * workers - 1):
        consume(batch)
    began, cpu = time.perf_counter(), time.process_time()
    for done, batch in enumerate(batches, 1):
        consume(batch)
        elapsed = time.perf_counter() - began
        if (done == count if count else elapsed > seconds) and done % (workload.epoch or 1) == 0:
            break
    cpu = time.process_time() - cpu
    batches.close()
    return {"rate": done / elapsed, "cpu": 1000 * cpu / done, "first": 1000 * first, "count": done}


def epoch_gap(contender, workload, workers):
    """Milliseconds from the last batch of an epoch to the first of the next."""
    gaps, last = [], None
    with contender(workload, workers, 10) as loader:
        for _ in range(4):
            for number, batch in enumerate(loader):
                if number == 0 and last:
                    gaps.append(time.perf_counter() - last)
                consume(batch)
                last = time.perf_counter()
    return 1000 * statistics.median(gaps)


def _kibibytes(path, name):
    return int(re.search(rf"^{name}: +(\d+)", Path(path).read_text(), re.MULTILINE)[1])


def memory(*arguments):
    """The MiB that `speed(*arguments)` holds at its peak, and on average in its second half.

    That is the PSS of this process and all below it, with shared memory counted apart and in full,
    since the stock loader's batches in flight are mapped by nobody.
    """
    shared_before, totals = _kibibytes("/proc/meminfo", "Shmem"), []

    def weigh():
        try:
            family = [os.getpid(), *(each.pid for each in psutil.Process().children(True))]
            paths = [f"/proc/{pid}/smaps_rollup" for pid in family]
            total = sum(_kibibytes(path, "Pss_Anon") for path in paths)
            total += sum(_kibibytes(path, "Pss_File") for path in paths)
        except (OSError, TypeError):  # a process has just ended
            return
        totals.append(total + _kibibytes("/proc/meminfo", "Shmem") - shared_before)

    apart(speed, *arguments, watch=weigh)
    return max(totals) / 1024, statistics.median(totals[len(totals) // 2 :]) / 1024
