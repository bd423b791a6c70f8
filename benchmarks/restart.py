"""Time from a worker's SIGKILL until its replacement runs worker_init_fn."""

import argparse
import logging
import multiprocessing
import os
import signal
import statistics
import time

import torch

from sturdyloader import DataLoader, Policy


class Announce:
    def __init__(self, pipe):
        self.pipe = pipe

    def __call__(self, worker):
        self.pipe.send((os.getpid(), time.monotonic()))


def measure(method, kills):
    reader, writer = multiprocessing.Pipe(duplex=False)
    with DataLoader(
        torch.utils.data.TensorDataset(torch.rand(10_000, 32)),
        batch_size=8,
        num_workers=2,
        worker_init_fn=Announce(writer),
        policy=Policy(start_method=method, max_restarts=kills),
    ) as loader:
        batches, delays = iter(loader), []
        victim, _ = reader.recv()
        reader.recv()
        for _ in range(kills):
            for _ in range(8):
                next(batches)
            killed = time.monotonic()
            os.kill(victim, signal.SIGKILL)
            victim, running = reader.recv()
            delays.append(1000 * (running - killed))
    return delays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    options = parser.parse_args()
    logging.getLogger("sturdyloader").setLevel(logging.ERROR)
    print(f"{'start method':14}{'median ms':>10}{'range':>14}")
    for method in ("fork", "spawn", "forkserver", "clean"):
        delays = measure(method, options.kills)
        spread = f"{min(delays):.1f}-{max(delays):.1f}"
        print(f"{method:14}{statistics.median(delays):10.1f}{spread:>14}")


if __name__ == "__main__":
    main()
