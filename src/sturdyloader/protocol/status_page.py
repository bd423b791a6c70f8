"""The status page: what a worker is doing, which the trainer can read even after its death."""

import enum
import errno
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sturdyloader.platform import Mapping, Segment
from sturdyloader.platform.handles import Handle

_PHASE, _POSITION, _SAMPLES, _BEAT, _STOP, _EXITED = range(6)
_RETIRE, _IDLE_MEMORY, _HANDLES_SIGTERM, _CLAIMED, _RECALLED = range(6, 11)
_PROFILE, _SUSPECT_COUNT, _SUSPECTS = range(11, 14)
_CLEANING_UP, _CLEANED_UP = 1, 2
_MOST_SUSPECTS = 9
_SIZE = 256


class Phase(enum.IntEnum):
    BOOT = 0  # before any of our code runs in the worker
    START = 1
    REPLAY = 2
    IDLE = 3
    LOAD = 4
    COLLATE = 5
    WRITE = 6


class Status(NamedTuple):
    phase: Phase
    position: int | None  # of the sample within its batch
    samples: int  # how many this step covers
    beat: int  # changes with every step


class Stopped(BaseException):
    """Raised in a worker, between samples, once the trainer wants no more."""


class StatusPage:
    """Written by one worker and read by the trainer."""

    replaying = False
    slowest = 0.0, 0  # seconds and position of a sample, since this was last reset
    _entered = 0.0

    def __init__(self, segment: Segment | None = None) -> None:
        """Without a `segment` it is private, as for a job that runs in the trainer."""
        memory = np.asarray(Mapping(segment, _SIZE)) if segment else np.zeros(_SIZE, np.uint8)
        self._fields = memory.data.cast("q")

    @classmethod
    def create(cls) -> tuple["StatusPage", list[Handle]]:
        """Return a page to share, and the handles from which a worker can `open` it."""
        try:
            segment = Segment(size=_SIZE)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            return cls(), []  # under `ulimit -f 0` loading works, but a death names no sample
        return cls(segment), [segment.handle]

    @classmethod
    def open(cls, handles: Sequence[Handle]) -> "StatusPage":
        return cls(*map(Segment, handles))

    def enter(self, phase: Phase, position: int = -1, samples: int = 1) -> None:
        """Note the worker's next step. Within one batch `position` says which sample it loads."""
        fields = self._fields
        if fields[_STOP]:
            raise Stopped
        now = time.perf_counter()
        if fields[_POSITION] and now - self._entered > self.slowest[0]:
            self.slowest = now - self._entered, fields[_POSITION] - 1
        self._entered = now
        fields[_POSITION] = position + 1
        if samples:  # 0 keeps the number of the step before
            fields[_SAMPLES] = samples
        fields[_PHASE] = Phase.REPLAY if self.replaying else phase
        fields[_BEAT] += 1

    def each(self, indices: Iterable[Any]) -> Iterator[Any]:
        """Yield each index once its position is entered, more cheaply than `enter` would."""
        self.enter(Phase.LOAD)
        fields, clock = self._fields, time.perf_counter
        then, longest = self._entered, self.slowest[0]
        for position, index in enumerate(indices, 1):
            if fields[_STOP]:
                raise Stopped
            fields[_POSITION] = position
            yield index
            if (now := clock()) - then > longest:
                longest = now - then
                self.slowest = longest, position - 1
            then = now
        self._entered = then

    def set_suspects(self, positions: Iterable[int]) -> None:
        """Note the first few positions in the batch, for the steps that concern all of it."""
        listed = list(dict.fromkeys(positions))[:_MOST_SUSPECTS]
        for field, position in enumerate(listed, _SUSPECTS):
            self._fields[field] = position
        self._fields[_SUSPECT_COUNT] = len(listed)

    def suspects(self) -> tuple[int, ...]:
        return tuple(self._fields[_SUSPECTS : _SUSPECTS + self._fields[_SUSPECT_COUNT]])

    def read(self) -> Status:
        phase, position, samples, beat = self._fields[:_STOP]
        step = beat << 32 | position
        return Status(Phase(phase), position - 1 if position else None, max(samples, 1), step)

    @property
    def idle_memory(self) -> int:
        """What the worker had allocated when it last looked between tasks, or 0 before that."""
        return self._fields[_IDLE_MEMORY]

    @idle_memory.setter
    def idle_memory(self, size: int) -> None:
        self._fields[_IDLE_MEMORY] = size

    @property
    def profile_rate(self) -> int:
        """The samples a second that the trainer asks for."""
        return self._fields[_PROFILE]

    @profile_rate.setter
    def profile_rate(self, rate: int) -> None:
        self._fields[_PROFILE] = rate

    def mark_cleaning_up(self) -> None:
        self._fields[_EXITED] = _CLEANING_UP

    @property
    def is_cleaning_up(self) -> bool:
        return self._fields[_EXITED] == _CLEANING_UP

    def mark_exited(self) -> None:
        """The worker has cleaned up. All that remains is for the kernel to take it apart."""
        self._fields[_EXITED] = _CLEANED_UP

    @property
    def has_exited(self) -> bool:
        return self._fields[_EXITED] == _CLEANED_UP

    def note_sigterm_handler(self, is_set: bool) -> None:
        self._fields[_HANDLES_SIGTERM] = is_set

    @property
    def handles_sigterm(self) -> bool:
        """Whether the user's code has set a handler in the worker."""
        return bool(self._fields[_HANDLES_SIGTERM])

    def ask_to_stop(self) -> None:
        self._fields[_STOP] = 1

    def ask_to_retire(self) -> None:
        self._fields[_RETIRE] = 1

    @property
    def is_asked_to_retire(self) -> bool:
        return bool(self._fields[_RETIRE])

    def claim(self, part: int) -> bool:
        """Return whether the worker may begin this part of its task."""
        self._fields[_CLAIMED] = part
        return not self._fields[_RECALLED]

    def offer_parts(self, first: int) -> None:
        self._fields[_CLAIMED], self._fields[_RECALLED] = first, 0

    def recall_parts(self) -> int | None:
        """Forbid new claims. A call made a moment later returns the last part that may run."""
        was_recalled, self._fields[_RECALLED] = self._fields[_RECALLED], 1
        return self._fields[_CLAIMED] if was_recalled else None
