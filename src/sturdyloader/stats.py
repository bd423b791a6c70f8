"""What `stats()` returns."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

from sturdyloader.text.units import counted, size_text


@dataclass(frozen=True)
class WorkerStats:
    """A running worker. `memory` is its resident size in bytes. A `cpu_share` of 1 is a core."""

    worker: int
    pid: int
    memory: int
    cpu_share: float
    restarts: int


@dataclass(frozen=True)
class SlowSample:
    sample: Any
    description: str
    seconds: float


@dataclass(frozen=True)
class Transform:
    """A step of loading, where it is defined, and its share of the workers' time."""

    name: str
    file: str
    line: int
    share: float

    def __str__(self) -> str:
        place = f" ({os.path.basename(self.file)}:{self.line})" if self.line else ""
        return f"{self.name} {self.share:.0%}{place}"


@dataclass(frozen=True)
class Fault:
    """A worker that crashed or hung. `time` is in seconds since the Unix epoch."""

    time: float
    worker: int
    pid: int | None
    cause: str
    sample: Any
    stack: str


@dataclass(frozen=True)
class Skipped:
    """A sample that was left out. `sample` is its index or name, where it has one."""

    sample: Any
    description: str
    cause: str


@dataclass(frozen=True)
class InexactRecovery:
    """A worker that could not go on exactly. `consequence` says what may be lost or repeated."""

    time: float
    worker: int
    cause: str
    consequence: str


@dataclass(frozen=True)
class Stats:
    """A loader's totals since it was made, its pace of late, and its workers and ring now."""

    verdict: str
    batches: int
    restarts: int
    skipped: int
    wait_time: float
    wait_share: float
    batches_per_second: float
    ring_memory: int
    ring_slots: int
    ring_fill: float
    workers: tuple[WorkerStats, ...]
    faults: tuple[Fault, ...]
    skipped_samples: tuple[Skipped, ...]
    slowest_samples: tuple[SlowSample, ...]
    inexact: int = 0
    inexact_recoveries: tuple[InexactRecovery, ...] = ()
    waits: dict[str, float] = field(default_factory=dict, hash=False)
    remedy: str = ""
    transforms: tuple[Transform, ...] = ()

    def as_dict(self) -> dict[str, float]:
        """Return the numbers under flat names, for TensorBoard and the like."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        for worker in self.workers:
            for name in ("cpu_share", "memory", "restarts"):
                values[f"worker_{worker.worker}/{name}"] = getattr(worker, name)
        return {name: value for name, value in values.items() if isinstance(value, int | float)}

    def __str__(self) -> str:
        lines = [
            f"{self.verdict.capitalize().replace('cpu', 'CPU')}: the trainer waits "
            f"{self.wait_share:.0%} of the time, at {self.batches_per_second:,.1f} batches/s."
            + (self.remedy and f" {self.remedy}"),
            f"  {self.batches:,} delivered, {counted(self.restarts, 'restart')}, {self.skipped} "
            f"left out. Ring: {size_text(self.ring_memory)}, {self.ring_fill:.0%} full.",
        ]
        lines += [
            f"  Worker {each.worker}, pid {each.pid}: {each.cpu_share:.0%} CPU, "
            f"{size_text(each.memory)}, {counted(each.restarts, 'restart')}."
            for each in self.workers
        ]
        if self.transforms:
            lines.append(f"  Loading goes to: {'; '.join(map(str, self.transforms[:5]))}.")
        if slow := [f"{s.description}, {s.seconds:.3g} s" for s in self.slowest_samples[:3]]:
            lines.append(f"  Slowest: {'; '.join(slow)}.")
        for latest in self.inexact_recoveries[-1:]:
            lines.append(
                f"  Inexact recoveries: {self.inexact}. The last was of worker {latest.worker}: "
                f"{latest.consequence}."
            )
        return "\n".join(lines)
