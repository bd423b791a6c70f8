"""What the trainer and a worker say on their private channel.

Tasks and results travel as plain tuples: naming a class is most of the cost of a small pickle.
The result of a task's part, if more follow, travels as a list of one `Encoded`.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from sturdyloader.events.pace import LoadTime, Profile
from sturdyloader.events.types import Event
from sturdyloader.policy import Policy
from sturdyloader.protocol.position import Attempt, Position, Update
from sturdyloader.protocol.samples import Skip
from sturdyloader.protocol.tasks import Recovery, Signal
from sturdyloader.transport.codec import Encoded
from sturdyloader.transport.exceptions import PackedException

HUGE = 16 << 20
"""Bytes of a call's result above which it takes its slot along, so that no idle slot is large."""

QUICK = 0.005
"""Seconds for a batch, below which switching between threads is much of its cost."""


QUICK_PART = 0.002
"""Seconds after which a worker begins no further part of a task."""


class Ending(enum.IntEnum):
    """The most abrupt way in which a seat's workers have ended so far."""

    NONE = 0
    RETIRED = 1
    DIED_IDLE = 2
    DIED_BUSY = 3


class WorkerConfig(NamedTuple):
    """The first message. The handles of the worker's status page and stack log are attached."""

    worker: int
    workers: int
    recovery: type[Recovery]
    runs_calls: bool
    position: Position
    attempt: Attempt
    policy: Policy
    page_handles: int  # how many of the handles belong to the page
    earlier_ending: Ending
    may_dump_core: bool
    identity: tuple[int, ...]  # its number in multiprocessing
    name: str  # there, if it matters
    avoids_openmp: bool


class TaskMessage(NamedTuple):
    """The request's handles are attached, and then a slot that the worker does not know yet.

    None in its place only wakes the worker, to look at its status page.
    """

    request: bytes
    wanted: bool
    slot: tuple[int, int, int] | None  # its number, its size, and what it may grow to
    dropped_slots: list[int]
    probe: int | None  # load only this sample of the request, to see whether it kills
    has_own_draws: bool  # with the draws that it has in its batch
    excluded: dict[int, PackedException]  # by position: samples that are known to kill
    handles: int
    parts: range | None


class ResultMessage(NamedTuple):
    """The answer to the oldest open task."""

    outcome: Encoded | PackedException | Signal | None  # Encoded is a plain tuple
    position: int | None  # of the sample that raised
    slot_size: int | None
    used: int
    needed: int
    shortage: int | None
    update: Update  # of its position or, after a probe, of the attempt
    load_time: LoadTime | None = None
    slowest: tuple[float, int] = (0, 0)  # a sample's seconds and position
    skips: Sequence[Skip] = ()
    suspects: Sequence[int] = ()  # the positions in the batch that raised
    profile: Profile | None = None
    during_start: bool = False  # the outcome is what the worker's set-up raised


class WorkerReady(NamedTuple):
    """A pool's worker has run its initializer."""


class RetireRequest(NamedTuple):
    """The worker asks to be replaced. This is not a crash."""

    attempt: Attempt | None = None  # for its successor
    position: Position | None = None  # if that is to start anew
    memory: int = 0  # if the reason is `max_worker_memory`


class WorkerWarning(NamedTuple):
    event: Event
    position: int | None  # of the sample that it concerns


class CannotGoOn(NamedTuple):
    """The worker cannot take up another's work without risking wrong data."""

    problem: str
    advice: str
    retried: PackedException | None = None  # if a stream had to be restored for a retry


class WorkerExit(BaseException):
    """Ends the worker with a last message to the trainer."""

    def __init__(self, message: RetireRequest | CannotGoOn) -> None:
        self.message = message
