"""Which of a `Pool`'s calls may start. Like `decision`, this has no I/O and no clock."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from sturdyloader.memory.decision import last_reserve, reserve
from sturdyloader.platform.job_memory import Room

NEGLIGIBLE = 16 << 20
UNKNOWN_NEED = 1 << 30  # about what a call can fill before the next look at the memory
PATIENCE = 120.0  # seconds that a call waits for memory which others hold
_HISTORY = 32  # calls of one kind, of which the largest counts
_MOST_KINDS = 256


waiting_readers: set[object] = set()
"""One entry for each thread that is waiting for a call's result."""


class Running(NamedTuple):
    kind: str
    added: int  # bytes, when the free memory was measured
    is_steady: bool  # it has not grown for a while


class Admission:
    def __init__(self) -> None:
        self._needs: dict[str, deque[int]] = {}
        self._hard: Room | None = None
        self._room = self._most_room = 0  # for all calls together: now, and at best
        self._waiting_since: float | None = None

    def learn(self, kind: str, need: int) -> None:
        """From a call that has finished, or that was killed for memory."""
        if (needs := self._needs.get(kind)) is None:
            if len(self._needs) == _MOST_KINDS:
                del self._needs[next(iter(self._needs))]
            needs = self._needs[kind] = deque(maxlen=_HISTORY)
        needs.append(need)

    def need_of(self, kind: str) -> int | None:
        return max(self._needs[kind]) if kind in self._needs else None

    def note_room(
        self, hard: Room | None, added: int, now: float, *, has_all_workers: bool
    ) -> None:
        """`added` is what running calls have taken. A missing worker's room is not for calls."""
        self._hard, self._room = hard, hard.free + added if hard else 0
        # Without `added`, which is out of date if a call has just let go of its memory.
        if hard and has_all_workers:
            self._most_room = max(self._most_room, hard.free)
        if self._waiting_since is not None and now > self._waiting_since + PATIENCE:
            self._most_room, self._waiting_since = self._room, None  # it is gone for good

    @property
    def is_crowded(self) -> bool:
        """Whether something else, such as a neighbour or unread results, has taken much room."""
        return self._hard is not None and self._room < self._most_room * 3 / 4

    def lacked_room(self, added: int) -> bool:
        """Its own peak counts too, since a reading lags behind a call that grows fast."""
        return self.is_crowded and added < self._most_room * 3 / 4

    def must_wait(self, kind: str, now: float) -> bool:
        """Whether that call would be killed now, and may well fit later."""
        hard, need = self._hard, self.need_of(kind) or 0
        # Unread results stop short, so that calls fit again once they are read, even if the
        # caller's allocator keeps their memory.
        margin = (2 if waiting_readers else 5) * last_reserve(hard) if hard else 0
        is_waiting = bool(hard and self.is_crowded and hard.free < need + margin)
        self._waiting_since = (self._waiting_since or now) if is_waiting else None
        return is_waiting

    def fits(self, kind: str, room: Room, running: Collection[Running]) -> bool:
        """One call always does. Those that run have a right to what they have yet to take."""
        if not running or (need := self._need(kind, running)) < NEGLIGIBLE:
            return True
        promised = sum(max(self._need(each.kind, running) - each.added, 0) for each in running)
        return need + promised <= room.free - reserve(room)

    def _need(self, kind: str, running: Collection[Running]) -> int:
        alike = [each for each in running if each.kind == kind]
        is_known = kind in self._needs or any(each.is_steady for each in alike)
        seen = [self.need_of(kind) or 0, *(each.added for each in alike)]
        return max([*seen, 0 if is_known else UNKNOWN_NEED])
