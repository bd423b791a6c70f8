"""Where a worker stands in its source, and how far its replacement has come in getting there.

A *step* is one request with its answer. The trainer keeps the requests, and the worker sends the
rest with its results. The source's own objects travel as bytes, which only workers unpickle.
"""

import bisect
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sturdyloader.objects.counters import Numbers, Slot
from sturdyloader.randomness.own_generators import RandomState

_MOST_BYTES = 4 << 20  # of requests that are kept for one worker
_OVERHEAD = 150  # bytes of the objects around each
_TRIM_STEPS = 4096
_NO_NUMBERS: Numbers = {}
_step_of = operator.itemgetter(0)

HOPELESS = 2.0
"""Times `replay_timeout`. A replay of what took longer than that is never tried."""

Seeds = dict[str, Any]
"""The seeds that one step took from the clock, by the function that gave each and a count."""

Update = dict[str, Any]
"""New values for some fields of a `Position`, and under "seeds" more for its journal."""


class Progress(NamedTuple):
    steps: int = 0
    answers: int = 0  # in the present pass
    checksum: int | None = 0  # of a stream's latest pass that has answers, or of one batch
    seconds: float = 0  # that the steps took


class Anchor(NamedTuple):
    """A place to which a new copy of the source can be brought without loading."""

    before: Progress
    random: RandomState | None = None
    state: bytes | None = None  # from the source's own `state_dict()`
    counters: Numbers = _NO_NUMBERS  # the numbers that loading has moved
    changed: tuple[str, ...] = ()  # the paths of all else that loading has changed
    first: Progress | None = None  # one answer later


Run = tuple[int, bytes, tuple[int, ...]]
"""A step, the request that repeats from there until the next run, and its excluded positions.

One is made for each batch, and a plain tuple costs the trainer least.
"""


@dataclass
class Journal:
    """It is only appended to, so positions can share it."""

    runs: list[Run] = field(default_factory=list)
    seeds: list[tuple[int, Seeds]] = field(default_factory=list)  # step -1 is the worker's start
    end: int = 0  # the step up to which it is known that the last run goes on

    def steps(self, first: int, end: int) -> Iterator[Run]:
        for step in range(first, end):
            yield self.runs[bisect.bisect_right(self.runs, step, key=_step_of) - 1]

    def part(self, first: int, end: int) -> "Journal":
        """Return a copy with what those steps need."""
        low = max(bisect.bisect_right(self.runs, first, key=_step_of) - 1, 0)
        runs = self.runs[low : bisect.bisect_left(self.runs, end, key=_step_of)]
        seeds = [each for each in self.seeds.copy() if each[0] < 0 or first <= each[0] < end]
        return Journal(runs, seeds, min(end, self.end))


class Position(NamedTuple):
    """What a replacement needs. `StatefulDataLoader` stores it."""

    journal: Journal
    progress: Progress = Progress()
    salt: int = 0  # other than 0, it asks for numbers that were not drawn before
    entropy: int | None = None  # from which a stream's unseeded generators are seeded
    origin: Anchor | None = None  # the worker's start
    pass_start: Anchor | None = None  # of the latest pass that has answers
    edge: Anchor | None = None  # the end of a pass, until the next one has an answer
    witness: Anchor | None = None  # a recent one, with the checksum of the batch after it
    latest: Anchor | None = None  # the present place, unless that was too dear to take
    varies: bool = False  # two new copies gave different batches, so there are no exact bytes
    new_starts: tuple[int, ...] = ()  # the answers after which this pass was begun again


class Attempt(NamedTuple):
    """What one worker tells the next while they recover. It ends with their first result."""

    tried: int = 0  # routes
    seconds: float = 0  # that those took
    why: str = ""  # the last one failed
    checksum: int | None = None  # that the witness's batch had in a new copy
    counts_with: tuple[tuple[Slot, float | None], ...] = ()  # the numbers that it had put back
    avoids_state: bool = False
    is_resume: bool = False
    between_epochs: bool = False  # the state was saved there, so the trainer may have moved on
    retries: int = 0  # of a stream's next step
    error: Any = None  # that it raised, packed
    draws: RandomState | None = None  # where the last probe has left the generators


class Record:
    """The position of a worker, as its results come in."""

    def __init__(self, position: Position, replay_timeout: float) -> None:
        self._steps = position.progress.steps
        self._journal = position.journal.part(0, self._steps)
        self._fields: dict[str, Any] = position._asdict()
        self._longest = HOPELESS * replay_timeout
        self._size = 0
        self.plain: list[bytes] = []  # appending here is `add` without the rest, and quicker

    def position(self) -> Position:
        self._enter(self.plain)
        progress = self._fields["progress"]._replace(steps=self._steps)
        fields: Any = self._fields | {"journal": self._journal, "progress": progress}
        return Position(**fields)

    def add(self, request: bytes, excluded: Mapping[int, Any], update: Update) -> None:
        if self.plain:
            self._enter(self.plain)
        self._enter([request], tuple(excluded))
        self._journal.seeds += update.pop("seeds", ())
        self._fields.update(update)
        if "witness" in update or "pass_start" in update or not self._steps % _TRIM_STEPS:
            self._trim()

    def _enter(self, requests: list[bytes], excluded: tuple[int, ...] = ()) -> None:
        runs = self._journal.runs
        for step, request in enumerate(requests, self._steps):
            if not runs or runs[-1][1] != request or runs[-1][2] != excluded:
                runs.append((step, request, excluded))
                self._size += len(request) + _OVERHEAD
        if requests:
            self._journal.end = self._steps = self._steps + len(requests)
        requests.clear()

    def _trim(self) -> None:
        """Forget the anchors from which a replay is out of reach, and the requests since them."""
        fields = self._fields
        if self._size > _MOST_BYTES and fields["origin"] is None:
            fields["pass_start"] = None
        if self._size > _MOST_BYTES or fields["progress"].seconds > self._longest:
            fields["origin"] = None
        if fields["origin"] is None:
            anchors = filter(None, map(fields.get, ("pass_start", "edge", "witness")))
            first = min((each.before.steps for each in anchors), default=self._steps)
            self._journal = self._journal.part(first, self._steps)
            self._size = sum(len(run[1]) + _OVERHEAD for run in self._journal.runs)
