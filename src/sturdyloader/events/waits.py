"""Why a trainer waits, and what would end that, from the times of one stretch of iterating."""

import math
from dataclasses import dataclass, field

from sturdyloader.platform.scheduling import usable_cpus
from sturdyloader.policy import spelt
from sturdyloader.text.units import counted

STARTING, SAMPLER, SLOW_SAMPLES = "starting epochs", "slow sampler", "slow samples"
CPU, STORAGE = "short of CPU", "waiting on storage"
CAUSES = STARTING, SAMPLER, SLOW_SAMPLES, CPU, STORAGE

TOLERABLE = 0.1  # of the time
_FULL_USE = 0.75  # of the cores, above which more workers cannot help
_MOST_WORKERS = 256


@dataclass
class Span:
    seconds: float = 0
    batches: int = 0
    epochs: int = 0  # that began after another
    waited: float = 0  # of which:
    starting: float = 0
    sampling: float = 0
    stalled: float = 0  # for single batches that took far longer than most
    busy: float = 0  # of all workers, of which:
    computing: float = 0  # on a CPU, or waiting for one
    longest: float = 0  # stall
    cpu: dict[int, float] = field(default_factory=dict)  # by worker

    def __add__(self, other: "Span") -> "Span":
        sums = {
            name: value + vars(other)[name] for name, value in vars(self).items() if name != "cpu"
        }
        first, second = self.cpu.copy(), other.cpu.copy()
        cpu = {worker: first.get(worker, 0) + second.get(worker, 0) for worker in first | second}
        sums["longest"] = max(self.longest, other.longest)
        return Span(**sums, cpu=cpu)

    def per_second(self, amount: float) -> float:
        return amount / self.seconds if self.seconds else 0.0

    @property
    def wait_share(self) -> float:
        return min(1.0, self.per_second(self.waited))

    def by_cause(self, workers: int) -> dict[str, float]:
        """A stall counts as such only as far as workers that never paused would have avoided it."""
        for_batches = max(self.waited - self.starting - self.sampling, 0)
        unavoidable = max(self.busy / max(workers, 1) - (self.seconds - for_batches), 0)
        stalled = min(self.stalled, max(for_batches - unavoidable, 0)) if workers else 0
        # Only Linux tells how long a thread queued for a core. Elsewhere that looks like storage.
        cores = sum(self.cpu.values()) * len(self.cpu)
        is_full = cores >= _FULL_USE * usable_cpus() * self.busy
        computing = 1 if is_full else min(self.computing / self.busy, 1)
        rest = for_batches - stalled
        parts = self.starting, self.sampling, stalled, rest * computing, rest * (1 - computing)
        return dict(zip(CAUSES, parts, strict=True))

    def verdict(self, workers: int) -> str:
        if not self.batches:
            return "too early to tell"
        if self.wait_share < TOLERABLE:
            return "keeping up"
        causes = self.by_cause(workers)
        return max(causes, key=causes.__getitem__)

    def remedy(self, cause: str, workers: int, setting: str) -> str:
        """`setting` is the name by which this user chooses the number of workers."""
        if cause not in CAUSES or not self.batches:
            return ""
        own = max(self.seconds - self.waited, 1e-9)  # the trainer's
        if cause == STARTING:
            return (
                f"Starting and ending an epoch takes {self.starting / max(self.epochs, 1):.2g} s. "
                "persistent_workers=True saves the start of workers, and longer epochs the rest."
            )
        if cause == SAMPLER:
            return (
                f"The sampler takes {1000 * self.sampling / self.batches:.3g} ms for a batch, in "
                "the trainer, where workers cannot help. Compute its indices ahead of time."
            )
        if cause == SLOW_SAMPLES:
            depth = min(math.ceil(2 * self.longest * self.batches / own / workers), 64)
            return (
                f"Single batches hold the trainer up for as long as {self.longest:.2g} s, while "
                f"workers are idle. prefetch_factor={max(depth, 4)} would hide that."
            )
        return self._more_workers(cause, own, workers, setting)

    def _more_workers(self, cause: str, own: float, workers: int, setting: str) -> str:
        cpu, cores = sum(self.cpu.values()), usable_cpus()
        work = self.busy - (self.computing - cpu)  # without the queueing for a core
        needed, busy_cores = max(math.ceil(work / own), workers + 1), math.ceil(cpu / own)
        start = "" if workers else f"There are no workers, as {setting} is 0. "
        otherwise = "Make a sample cheaper"
        if cause == STORAGE:
            otherwise = "Copy the data to a local disk"
            if setting == "num_workers":
                otherwise += f", or for a thread-safe dataset use {spelt('fetch_threads', 16)}"
        if needed > _MOST_WORKERS:
            return (
                f"{start}The loop does so little that no number of workers keeps up. {otherwise}."
            )
        if busy_cores > cores:
            return (
                f"{start}It would take {needed} workers on {counted(busy_cores, 'core')}, and this "
                f"process has {cores}. {otherwise}, or ask for more cores."
            )
        how = spelt("num_workers", needed) if setting == "num_workers" else f"{setting}={needed}"
        how = f"num_workers={needed}" if how.startswith("Policy") else how
        remedy = f"{start}{counted(needed, 'worker')} would end the wait ({how})."
        return f"{remedy} Or {otherwise[0].lower()}{otherwise[1:]}." if cause == STORAGE else remedy
