"""A unit of work, and the facts about a job that its pool needs."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sturdyloader.contract.recovery import Recovery
from sturdyloader.contract.samples import SampleRef
from sturdyloader.platform.handles import Handle

Checkpoint = dict[str, bytes]
"""What a replacement needs to carry on. Only workers read it; the trainer merges the updates."""


class Signal(enum.Enum):
    """Stored checksums depend on this class's name and on the order of its members."""

    END = enum.auto()  # a stream's pass is over
    NOTHING = enum.auto()  # every sample of the batch was skipped


class NewPass(NamedTuple):
    """The request that makes a stream start over. It yields no batch."""

    seed: int | None


@dataclass(eq=False)
class Task:
    """It waits, runs, and settles once: with a result or an error, or by being cancelled."""

    id: int
    request: bytes
    seat: int | None  # None lets the first idle worker take it
    samples: int = 0  # how many could be loaded alone
    wanted: bool = True  # an unwanted task still runs, as it may draw random numbers
    name: Callable[[int | None], SampleRef] | None = None  # of a position, if not by its request
    handles: Sequence[Handle] = ()  # that the request refers to
    kind: str = ""  # tasks of one kind need about the same memory
    runs_alone: bool = False  # since it was killed for memory
    callback: Callable[[Any], None] | None = None
    cancelled: bool = False
    probe: int | None = None  # load only this position of the `parent` task
    parent: "Task | None" = None
    deaths: list[int | None] = field(default_factory=list)  # the position at each
    restarts: int = 0  # that it and its probes have cost
    excluded: dict[int, Any] = field(default_factory=dict)  # by position: the reason


@dataclass(frozen=True)
class JobSpec:
    workers: int
    in_flight: int
    recovery: Recovery
    caller_may_help: bool = False  # if it names each task's worker, and an interrupt may end it
    pin: Callable[[Any], Any] | None = None
    has_device: Callable[[], bool] = lambda: True  # to pin for. It is asked after the fork
    checkpoints: Sequence[Checkpoint] = ()  # for the first workers to go on from
    generation: int = 0  # of the first workers
