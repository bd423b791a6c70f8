"""What `stats()` returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WorkerStats:
    """A running worker. `memory` is its resident size in bytes."""

    worker: int
    pid: int
    memory: int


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
class Stats:
    """A loader's totals since it was made, and its workers and ring as they are now."""

    batches: int
    restarts: int
    skipped: int
    wait_time: float
    ring_memory: int
    ring_slots: int
    workers: tuple[WorkerStats, ...]
    faults: tuple[Fault, ...]
    skipped_samples: tuple[Skipped, ...]
