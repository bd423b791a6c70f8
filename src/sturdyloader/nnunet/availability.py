"""Which cases a worker may draw: those that have failed rest, and are then tried again."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable

from sturdyloader.bad_samples.error_handler import ErrorHandler
from sturdyloader.events.types import Notice
from sturdyloader.text.private_text import formatted
from sturdyloader.transport.exceptions import summary

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 600.0
_PROBE_SECONDS = 0.5
_WITNESSES = 3  # cases that were read last, all of which fail in an outage
_OUTAGE = (
    "{cause}. Samples that were just read fail too, so the storage seems to be away. Waiting for "
    "it{limit}"
)


class Availability:
    """Cases are known by their positions in the catalog."""

    def __init__(self, count: int, errors: ErrorHandler) -> None:
        self._count, self._errors = count, errors
        self._paused: dict[int, float] = {}  # until when
        self._failed_reads: Counter[int] = Counter()
        self._unreadable: set[int] = set()
        self._witnesses: deque[int] = deque(maxlen=_WITNESSES + 1)

    def available(self) -> set[int] | None:
        """Return the cases that may be drawn, or None if all may."""
        if not self._paused:
            return None
        now = time.monotonic()
        self._paused = {place: until for place, until in self._paused.items() if until > now}
        return set(range(self._count)) - set(self._paused)

    def is_last(self, position: int) -> bool:
        """Whether no other case is good. Unreadable ones are not, or two would take turns."""
        return len({*self._paused, *self._unreadable, position}) == self._count

    def ban(self, position: int) -> bool:
        """Never draw this case again. Return False if it was banned already."""
        before, self._paused[position] = self._paused.get(position), math.inf
        return before != math.inf

    def on_failure(self, position: int, *, is_unreadable: bool) -> None:
        """Pause the case. The pause starts short if it is unreadable, as a file may come back."""
        pause = _LONGEST_PAUSE
        if is_unreadable:
            pause = min(_FIRST_PAUSE * 2 ** min(self._failed_reads[position], 16), pause)
            self._failed_reads[position] += 1
            self._unreadable.add(position)
        self._paused[position] = time.monotonic() + pause

    def on_success(self, positions: Iterable[int]) -> set[int]:
        """Return those of these cases that were unreadable until now."""
        read = set(positions)
        self._witnesses.extend(read.difference(self._witnesses))
        back, self._unreadable = self._unreadable & read, self._unreadable - read
        return back

    def wait_out(self, position: int, error: Exception, can_read: Callable[[int], bool]) -> bool:
        """Return whether this failure was part of an outage, which is over now."""
        witnesses = [each for each in self._witnesses if each != position]
        if not witnesses or any(map(can_read, witnesses)):
            return False
        patience = self._errors.policy.stall_timeout
        limit = f", for up to {patience:g} s" if patience else ""
        text = formatted(_OUTAGE, cause=summary(error), limit=limit)
        self._errors.notify(Notice(text, "storage outage"))
        deadline = time.monotonic() + (patience or math.inf)
        while time.monotonic() < deadline:
            self._errors.pause(_PROBE_SECONDS)
            if any(map(can_read, witnesses)):
                return True
        self._witnesses.clear()
        return False
