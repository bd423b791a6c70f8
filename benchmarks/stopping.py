"""Time from a trainer's end until its launcher and workers are gone, with both workers stuck."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time

import psutil

TRAINER = """
import sys, threading
from sturdyloader import DataLoader

class Stuck:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return index if index < 2 else threading.Event().wait()

batches = iter(DataLoader(Stuck(), num_workers=int(sys.argv[1])))
print(next(batches), next(batches), flush=True)
raise ValueError(sys.stdin.read())
"""
ENDINGS = {  # workers, and how the trainer is ended
    "exception, no workers": (0, lambda trainer: trainer.stdin.close()),
    "exception": (2, lambda trainer: trainer.stdin.close()),
    "kill -9": (2, subprocess.Popen.kill),
}


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def measure(workers, end):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", TRAINER, str(workers)], **pipes) as trainer:
        trainer.stdout.readline()
        family = psutil.Process(trainer.pid).children(recursive=True)
        began = time.monotonic()
        end(trainer)
        while any(map(is_running, family)):
            time.sleep(0.001)
        gone = time.monotonic()
    return 1000 * (gone - began), 1000 * (time.monotonic() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"{'ending':24}{'workers gone, ms':>18}{'trainer gone, ms':>18}")
    for name, case in ENDINGS.items():
        workers, trainer = zip(*(measure(*case) for _ in range(options.rounds)), strict=True)
        print(f"{name:24}{statistics.median(workers):18.0f}{statistics.median(trainer):18.0f}")


if __name__ == "__main__":
    main()
