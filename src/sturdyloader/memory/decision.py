"""What to do about a reading of the job's memory. There is no I/O here, and no clock.

When any limit comes close, a loader prefetches less and lets fewer workers load at once. Only when
a hard limit is about to be passed are workers that have grown replaced, and in the end one is
killed. A job that is close to its limit and gets no closer is left alone.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sturdyloader.platform.job_memory import Room, Rooms

LEAST = 32 << 20
"""Bytes that a worker or its task must have taken for any step to be worth it."""

_LEAST_FALL = 4 << 20
_TREND_SECONDS = 0.1  # which is also about the time that a worker takes to retire
_KILL_SECONDS = 0.04  # from one reading until a worker that is killed after the next stops growing
_RETIRING_TASKS = 3
_CALM_SECONDS = 5.0  # with room for one more batch, after which one more may run
_EFFECT_SECONDS = 0.5


def reserve(room: Room) -> int:
    """Return the bytes that are not planned with."""
    return min(max(room.limit // 16, 2 * LEAST), 4 << 30)


def last_reserve(room: Room) -> int:
    """Return the free bytes below which the limit counts as passed."""
    return min(max(room.limit // 64, LEAST), 512 << 20)


class Use(NamedTuple):
    """One worker's part of a reading."""

    seat: int
    added: int = 0  # by the task that it runs
    since: float | None = None  # when that began
    grown: int = 0  # between its tasks. A replacement would not have that
    step: int = 0  # its latest growth for one task
    would_shrink: bool = True  # or else its predecessor came back as large
    is_retiring: bool = False
    is_dying: bool = False


class Reading(NamedTuple):
    time: float
    rooms: Rooms
    uses: Sequence[Use]
    rivals: int = 1  # loaders and ranks that may be about to take as much
    batch: int = 0  # bytes, of which the allocator may keep two


@dataclass
class Decision:
    prefetches_less: bool = False
    replace: list[int] = field(default_factory=list)  # seats
    kill: int | None = None
    is_blameless: bool = False  # the task of the worker to kill did not have all the room there is


class Decider:
    def __init__(self, seats: int) -> None:
        self.at_once = self._seats = seats  # workers of a loader that may load
        self._history: deque[Reading] = deque()
        self._lowest = {"soft": math.inf, "hard": math.inf}  # since memory was last given back
        self._need = 0  # of one batch, the most seen since memory was last short
        self._changed_at = self._calm_since = -math.inf
        self._patience = _CALM_SECONDS

    @property
    def filling(self) -> float:
        """The bytes a second that running tasks have lately been allocating."""
        if not self._history:
            return 0
        first, last = self._history[0], self._history[-1]
        rise = sum(use.added for use in last.uses) - sum(use.added for use in first.uses)
        return rise / max(last.time - first.time, _TREND_SECONDS) if rise > _LEAST_FALL else 0

    def decide(self, reading: Reading) -> Decision:
        history, (soft, hard), decision = self._history, reading.rooms, Decision()
        history.append(reading)
        while len(history) > 2 and history[1].time < reading.time - _TREND_SECONDS:
            history.popleft()
        is_falling = self._is_falling("soft", soft, reading)
        is_short = is_falling and self._free_in("soft", _KILL_SECONDS) < reserve(soft) / 2
        if hard and self._is_falling("hard", hard, reading):
            decision.replace = self._to_replace(reading, hard)
            # Half of the last reserve is for the time that a worker takes to leave by itself.
            is_leaving = decision.replace or any(use.is_retiring for use in reading.uses)
            if self._free_in("hard", _KILL_SECONDS) < last_reserve(hard) / (2 if is_leaving else 1):
                self._choose_victim(reading, hard, decision)
        decision.prefetches_less = is_short or bool(decision.replace)
        self._hold_back(reading, is_short=is_short, has_killed=decision.kill is not None)
        return decision

    def _is_falling(self, name: str, room: Room, reading: Reading) -> bool:
        if any(use.is_retiring or use.is_dying for use in reading.uses):
            self._lowest[name] = math.inf
        elif room.free > self._lowest[name] + room.limit // 4:  # something large has ended
            self._lowest[name] = room.free
        if is_falling := room.free < self._lowest[name] - _LEAST_FALL:
            self._lowest[name] = room.free
        return is_falling

    def _free_in(self, name: str, seconds: float) -> float:
        """Return what will be free by then, if it goes on falling."""
        first, last = self._history[0], self._history[-1]
        now: Room = getattr(last.rooms, name)
        fall = max((getattr(first.rooms, name) or now).free - now.free, 0)
        return now.free - fall * seconds / max(last.time - first.time, _TREND_SECONDS)

    def _to_replace(self, reading: Reading, hard: Room) -> list[int]:
        uses, seats = reading.uses, []
        growth = _RETIRING_TASKS * sum(use.step for use in uses) * reading.rivals
        lacking = last_reserve(hard) + growth - self._free_in("hard", _TREND_SECONDS)
        if lacking <= 0:
            return []
        lacking += reserve(hard) - sum(use.grown for use in uses if use.is_retiring)
        for use in sorted(uses, key=lambda use: -use.grown):
            helps = use.would_shrink and use.grown >= LEAST + 2 * reading.batch
            if lacking > 0 and helps and not (use.is_retiring or use.is_dying):
                lacking -= use.grown
                seats.append(use.seat)
        return seats

    def _choose_victim(self, reading: Reading, hard: Room, decision: Decision) -> None:
        uses = reading.uses
        # A dying worker's memory is about to come free. And the trainer alone may be too large.
        ours = sum(use.added + use.grown for use in uses)
        if not uses or any(use.is_dying for use in uses) or hard.free + ours <= LEAST:
            return
        least = max(max(use.added for use in uses) / 4, LEAST)
        large = [use for use in uses if use.added >= least]
        victim = max(uses, key=lambda use: use.added + use.grown)
        if len(large) > 1:
            victim = max(large, key=lambda use: use.since or 0)  # it loses least
        if victim.added + victim.grown >= LEAST:
            decision.kill = victim.seat
            decision.is_blameless = len(large) > 1 or victim.added < victim.grown

    def _hold_back(self, reading: Reading, *, is_short: bool, has_killed: bool) -> None:
        now, soft = reading.time, reading.rooms.soft
        if not is_short and self.at_once == self._seats:
            return
        busy = [use for use in reading.uses if use.since is not None]
        large = sum(use.added >= LEAST for use in busy)
        self._need = max([self._need, *(use.added for use in busy)])
        is_waiting = now < self._changed_at + _EFFECT_SECONDS or any(
            use.is_retiring or use.is_dying for use in reading.uses
        )
        if is_short and large > 1 and (has_killed or not is_waiting):
            at_most = large if has_killed else min(len(busy), self.at_once)
            self.at_once, self._changed_at = max(min(at_most - 1, self.at_once), 1), now
        if is_short or soft.free < self._need + reserve(soft):
            self._calm_since = now
        elif now > self._calm_since + self._patience:
            self._calm_since, self._patience = now, min(2 * self._patience, 600)
            self.at_once += 1
            self._need *= self.at_once < self._seats
