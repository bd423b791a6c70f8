"""Workers that leak, in a job that has to stay under a limit."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from sturdyloader.text.units import MIB, size_text
from sturdyloader_stress import machine
from sturdyloader_stress.scenarios.data import RandomPattern, draws_of
from sturdyloader_stress.scenarios.stage import Failed, Skipped, Stage, scenario

_ROOM = 512 * MIB  # over what an undisturbed run takes
_LEAK = 2 * MIB  # for each sample
_RANK_VARIABLES = "SLURM_", "OMPI_", "LOCAL_WORLD_SIZE"

_leaked: list[bytes] = []


def _leak(index: int) -> None:
    _leaked.append(b"x" * _LEAK)


def _job_memory() -> int:
    """Pages that processes share count once, and the page cache does not count."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(OSError):
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text))) << 10
    return total


class MemoryPeak:
    """It is sampled in a thread, since workers grow while the trainer waits for a batch."""

    def __enter__(self) -> "MemoryPeak":
        self.size, self._done = _job_memory(), threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._done.wait(0.01):
            # A fork or an exit between two processes' readings counts their pages twice.
            if (found := _job_memory()) > self.size:
                self.size = max(self.size, min(found, _job_memory()))


@scenario(120)
def memory_pressure(stage: Stage) -> str:
    """Workers leak several times the memory_limit. The job has to stay under it, and exact."""
    if not (machine.IS_LINUX and _job_memory()):
        raise Skipped("it needs Pss_Anon in /proc/self/smaps_rollup, which came with Linux 5.3.")
    if stage.options.memory < 2 * _ROOM:
        raise Skipped(f"it needs {size_text(2 * _ROOM)} of memory to spare.")
    # The limit is for this process and its workers, and must not be split between a node's ranks.
    for name in [name for name in os.environ if name.startswith(_RANK_VARIABLES)]:
        del os.environ[name]
    samples, seed = stage.scaled(1200), stage.options.seed

    def batches(pattern: RandomPattern, limit: int | None) -> Iterator[Any]:
        policy = {"memory_limit": limit, "max_worker_memory": None}
        return pattern.checked(stage.loader(pattern, 4, policy, generator=stage.generator()), 4)

    with MemoryPeak() as undisturbed:
        expected = draws_of(batches(RandomPattern(samples, seed=seed), None))
    limit, draws = undisturbed.size + _ROOM, []
    with MemoryPeak() as peak:
        for batch in batches(RandomPattern(samples, seed=seed, accident=_leak), limit):
            draws += draws_of([batch])
            if peak.size > limit:  # before the stock loader takes the node's memory
                break
    if peak.size > limit:
        raise Failed(
            f"the job reached {size_text(peak.size)}, over its limit of {size_text(limit)}."
        )
    if draws != expected:
        raise Failed("the random draws are not those of an undisturbed run.")
    leaked = size_text(samples * _LEAK)
    return f"{leaked} leaked, with a peak of {size_text(peak.size)} under {size_text(limit)}"
