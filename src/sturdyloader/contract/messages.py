"""What the trainer and a worker say on their private channel.

`TaskMessage` and `ResultMessage` travel as plain tuples: naming a class is most of the cost of a small pickle.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sturdyloader.policy import Policy
from sturdyloader.transport.codec import Encoded
from sturdyloader.transport.exceptions import PackedException
from sturdyloader.worker.error_handler import Skip
from sturdyloader.worker.job import Recovery, Signal
from sturdyloader.worker.meter import LoadTime

Checkpoint = dict[str, bytes]
"""What a replacement needs to carry on. Only workers read it; the trainer merges the updates."""


class WorkerConfig(NamedTuple):
    """The first message. The handles of the worker's board and stack log are attached."""

    worker: int
    generation: int
    recovery: Recovery
    checkpoint: Checkpoint
    policy: Policy
    page_handles: int  # how many of them are the board's
    replay_hung: bool  # the worker before this one was killed for `replay_timeout`


class TaskMessage(NamedTuple):
    """A slot that the worker does not know yet is attached."""

    request: bytes
    wanted: bool
    slot: int | None
    slot_size: int
    allowance: int
    dropped_slots: list[int]
    probe: int | None  # load only this sample of the request, to see whether it kills
    excluded: dict[int, PackedException]  # by position: samples that are known to kill


class ResultMessage(NamedTuple):
    """The answer to the oldest open order."""

    outcome: Encoded | PackedException | Signal | None  # Encoded is a plain tuple
    position: int | None  # of the sample that raised
    slot_size: int | None
    used: int
    needed: int
    shortage: int | None
    checkpoint: Checkpoint
    load_time: LoadTime | None = None
    slowest: tuple[float, int] = (0, 0)  # a sample's seconds and position
    skips: Sequence[Skip] = ()
    suspects: Sequence[int] = ()  # the cases of the batch that raised
    during_start: bool = False  # the outcome is what the worker's set-up raised


class RetireRequest(NamedTuple):
    """The worker asks to be replaced. This is not a crash."""

    checkpoint: Checkpoint
    reason: str = ""  # if the user should hear of it


class WorkerWarning(NamedTuple):
    kind: str
    text: str
    position: int | None  # of the sample that it concerns


class ReplayFailed(NamedTuple):
    reason: str
    retried: PackedException | None  # if the stream had to be restored for a retry
