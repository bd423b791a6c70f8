"""The events: frozen records of plain data. None is throttled, and none comes with every batch.

A field that may show arguments or values of samples holds a `PrivateText`.
"""

import enum
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from sturdyloader.private_text import PrivateText
from sturdyloader.stats import Stats


class ProcessRef(NamedTuple):
    name: int | str  # a worker's number, or another process's role
    pid: int | None
    host: str
    rank: int | None

    def __str__(self) -> str:
        parts = [f"worker {self.name}" if isinstance(self.name, int) else self.name]
        parts += [f"pid {self.pid}"] if self.pid else []
        parts += [f"rank {self.rank}"] if self.rank is not None else []
        return f"{', '.join(parts)} on {self.host}"


@dataclass(frozen=True, kw_only=True)
class Event:
    process: ProcessRef | None = None  # that it is about, if any
    time: float = field(default_factory=time.time)


_Event = TypeVar("_Event", bound=Event)


def without_data(event: _Event) -> _Event:
    values = vars(event).items()
    texts: Any = {name: each.public for name, each in values if isinstance(each, PrivateText)}
    return replace(event, **texts)


@dataclass(frozen=True)
class PoolStarted(Event):
    workers: int


@dataclass(frozen=True)
class PoolClosed(Event):
    at_exit: bool


class Heartbeat(Event):
    """Comes every few seconds while a pool runs, for sinks that do something periodically."""


class WorkerStarted(Event):
    """Its process exists. It may still be setting up."""


@dataclass(frozen=True)
class WorkerDied(Event):
    cause: str
    activity: str  # such as "while loading sample 7"
    stack: str
    explanation: str
    hung: bool  # and was killed for that
    out_of_memory: bool
    is_final: bool = False  # it ends a sample, a task, a start method or the pool


@dataclass(frozen=True)
class WorkerRetired(Event):
    memory: int
    limit: int
    is_for_job: bool = False  # the limit is the job's, and `memory` is what the worker has grown by


@dataclass(frozen=True)
class SlotsReleased(Event):
    memory: int
    limit: int


@dataclass(frozen=True)
class ConcurrencyChanged(Event):
    at_once: int
    workers: int
    limit: int


@dataclass(frozen=True)
class TrainerGrowing(Event):
    grown: int
    free: int
    limit: int


@dataclass(frozen=True)
class WorkerSlow(Event):
    activity: str
    seconds: float
    stack: str
    is_left: bool = False  # to wait, although it is past `stall_timeout`


@dataclass(frozen=True)
class WorkerGrowing(Event):
    grown: int
    headroom: int
    allocates: bool  # or else it copies pages that it shared
    largest: str = ""  # the path of the dataset's longest list or dict


@dataclass(frozen=True)
class StartRefused(Event):
    explanation: str


@dataclass(frozen=True)
class StartMethodChanged(Event):
    method: str  # "clean" or "fresh", or still "fork" if there is an obstacle
    reason: str
    obstacle: str = ""


@dataclass(frozen=True)
class LauncherSlow(Event):
    seconds: float


@dataclass(frozen=True)
class LauncherDied(Event):
    cause: str
    hung: bool
    is_final: bool
    is_certain: bool = True  # that a new one has the same dataset


@dataclass(frozen=True)
class SampleSkipped(Event):
    sample: str
    cause: str
    on_error: str
    is_first: bool


@dataclass(frozen=True)
class SampleReturned(Event):
    sample: str


@dataclass(frozen=True)
class TaskFailed(Event):
    task: str
    cause: str


@dataclass(frozen=True)
class SameDraws(Event):
    path: str  # of the generator


@dataclass(frozen=True)
class RingShort(Event):
    needed: int
    explanation: str


@dataclass(frozen=True)
class StatsDue(Event):
    loader: str
    stats: Stats


@dataclass(frozen=True, kw_only=True)
class JobEvent(Event):
    """Made where the job runs. For a worker, the dispatcher fills in `process` and `sample`."""

    sample: str | None = None


@dataclass(frozen=True)
class SampleRetried(JobEvent):
    cause: str
    retry: int
    retries: int
    pause: float


@dataclass(frozen=True)
class StorageOutage(JobEvent):
    cause: str
    patience: float | None  # seconds


class Inexact(enum.Enum):
    """How a worker goes on that cannot do so exactly, and what that costs."""

    NEW_SEEDS = "it goes on with new seeds. No sample is lost or repeated"
    NEW_PASS = (
        "it begins its next pass unchecked. That pass is whole, but what the source carries over "
        "from pass to pass may differ"
    )
    STATE = (
        "it goes on from the source's own state_dict(), unchecked. If the source's order is "
        "random too, some samples of this pass may be lost and others repeated"
    )
    STATE_WITHOUT_BUFFER = (
        "it goes on from the source's own state_dict(), unchecked. Samples that the source had "
        "read ahead, as into a shuffle buffer, may be lost, and this pass shorter"
    )
    SKIPPED_AHEAD = (
        "it skips as many batches as were delivered, unchecked. If the source's order is random, "
        "some samples of this pass may be lost and others repeated"
    )
    STARTED_OVER = (
        "it starts over with a new seed. What it had delivered of this pass may be repeated, and "
        "what it had taken from a live feed is lost"
    )
    QUEUE = "it reads on from there. The items that the other had taken are lost"


@dataclass(frozen=True)
class InexactRecovery(JobEvent):
    cause: str
    way: Inexact


@dataclass(frozen=True)
class GeneratorUsed(JobEvent):
    """Only for the dispatcher. Workers with equal checksums have drawn the same numbers."""

    path: str
    checksum: int


@dataclass(frozen=True)
class MemoryLimitIgnored(JobEvent):
    memory: int
