"""Bringing a stream back to where a dead worker left it.

The worker keeps a journal of its requests, a checksum of what the current pass has produced, and
anchors: earlier places from which the journal can be run again. A replacement tries them from the
nearest to the farthest:

1. the source's own `state_dict()`, taken at least one batch back so that it can be checked;
2. the start of the latest pass that has produced a batch;
3. the start of the worker's life, for sources that carry state from pass to pass;
4. the `state_dict()` again, unchecked, for sources that know their place but use fresh entropy.

A failed attempt has spoilt the worker's copy of the source, so each attempt gets a new worker.

`load_state_dict` may spoil a copy too: some sources then begin every later pass at that place. So
before the next pass such a worker retires in favour of a replay if that is affordable, and
otherwise checks where the pass begins.
"""

import contextlib
import itertools
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from sturdyloader import rng
from sturdyloader.contract.messages import ReplayFailed, RetireRequest
from sturdyloader.contract.task import Checkpoint, NewPass, Signal
from sturdyloader.events.types import InexactRecovery
from sturdyloader.fingerprint import fingerprint
from sturdyloader.transport import codec, exceptions
from sturdyloader.transport.arena import Arena
from sturdyloader.worker.checkpoint import Anchor, Progress
from sturdyloader.worker.recorders import Recorder, WorkerExit

_STATE_SHARE = 0.05  # of a worker's time that state_dict() may take


@dataclass(frozen=True)
class _Retry:
    steps: int
    count: int
    error: exceptions.PackedException


class StreamRecorder(Recorder):
    def start(self) -> None:
        self._update: Checkpoint = {}
        self._last_run: tuple[bytes, int] = b"", 0
        self._open_anchors: dict[str, Anchor] = {}
        self._state_due = 0.0
        self._has_state = "state" in self._config.checkpoint
        self._resumed = False
        self._resumed_at: int | None = None  # a checksum of the state one batch after resuming
        goal: Progress = self._read("progress") or Progress()
        self._job.open(self._config.worker, goal.salt)
        self._now = Progress(goal.salt)
        if goal.steps == 0:
            self._open_anchors["origin"] = Anchor(self._now)
            return
        self._restore(goal)
        self._now, self._last_run = goal, self._read(f"run {goal.runs - 1}")
        self._write("attempt", 0)
        if goal.answers == 0:  # these wait for the pass's first answer
            self._open_anchors = self._read("open") or {}

    def load(self, request: bytes, arena: Arena) -> Any:
        decoded, before = pickle.loads(request), self._now
        if isinstance(decoded, NewPass):
            if self._resumed and self._can_afford_replay(before) and not self._avoids_state(before):
                self._retire({"avoid state at": before.steps})
            self._open_anchors["pass"] = Anchor(before, rng.capture())
        elif before.answers and time.monotonic() >= self._state_due:
            self._anchor_state()
        if retry := self._retry_at(before):
            self._errors.retries_left -= retry.count
        try:
            product = self._step(decoded, arena)
        except Exception as error:
            self._retire_to_retry(error, before)
            self._record(request)
            raise
        begins_pass = self._now.answers == 1 and self._resumed_at is not None
        if begins_pass and self._state_checksum() == self._resumed_at:
            self._start_over(before, "its load_state_dict() also moves the start of later passes")
        self._record(request)
        return product

    def checkpoint_update(self) -> Checkpoint:
        update, self._update = self._update, {}
        return update

    def _step(self, request: Any, arena: Arena) -> Any:
        now, began = self._now, time.monotonic()
        if isinstance(request, NewPass):
            self._job.load(request, arena)
            seconds = now.seconds + time.monotonic() - began
            self._now = replace(now, steps=now.steps + 1, answers=0, seconds=seconds)
            return None
        product, gap = None, True
        try:
            product = self._job.load(request, arena)
            gap = product is Signal.END
        except Exception as error:
            product = type(error).__qualname__
            raise
        finally:
            self._now = Progress(
                now.salt,
                now.steps + 1,
                now.runs,
                now.answers + 1,
                fingerprint(product, now.checksum if now.answers else 0),
                now.gaps + gap,
                now.seconds + time.monotonic() - began,
            )
        return product

    def _record(self, request: bytes) -> None:
        if request == self._last_run[0]:
            self._last_run = request, self._last_run[1] + 1
        else:
            self._last_run = request, 1
            self._now = replace(self._now, runs=self._now.runs + 1)
        self._write(f"run {self._now.runs - 1}", self._last_run)
        self._write("progress", self._now)
        if self._has_state:  # resuming runs __iter__ again, which may draw numbers
            self._update["generators"] = rng.capture()
        if self._now.answers == 0:
            self._write("open", self._open_anchors)
            return
        if "pass" in self._open_anchors and self._has_state:
            self._write("state", None)  # it belongs to an earlier pass
            self._state_due = 0
        for name, anchor in self._open_anchors.items():
            self._write(name, replace(anchor, first=self._now))
        self._open_anchors = {}

    def _anchor_state(self) -> None:
        began = time.monotonic()
        # A source whose state cannot be had or sent is still replayed from further back.
        with contextlib.suppress(Exception):
            if (state := self._job.source_state()) is not None:
                saved = codec.dumps(state)
                self._open_anchors["state"] = Anchor(self._now, rng.capture(), saved)
                self._has_state = True
        self._state_due = began + (time.monotonic() - began) / _STATE_SHARE

    def _state_checksum(self) -> int | None:
        with contextlib.suppress(Exception):
            if (state := self._job.source_state()) is not None:
                return fingerprint(state, 0)
        return None

    def _restore(self, goal: Progress) -> None:
        attempt: int = self._read("attempt") or 0
        routes = self._routes(goal)
        anchor, checked = routes[attempt]
        self._page.replaying = True
        same = None if self._config.replay_hung else self._replay(anchor, goal, checked)
        self._page.replaying = False
        if same is None:
            seconds = self._config.policy.replay_timeout
            self._give_up(goal, f"replaying it takes more than Policy(replay_timeout={seconds:g})")
        if not same and attempt + 1 < len(routes):
            self._retire({"attempt": attempt + 1})
        if not same:
            self._give_up(goal, "given the same seeds, it produced other batches than before")
        if self._resumed:
            rng.restore(self._config.checkpoint["generators"])
        if not checked:
            self._errors.notify(InexactRecovery(None))

    def _routes(self, goal: Progress) -> list[tuple[Anchor, bool]]:
        state, latest_pass = self._read("state"), self._read("pass")
        origin = self._read("origin") or Anchor(Progress(goal.salt))
        replays = [origin]
        if latest_pass and latest_pass.before.steps:
            # Earlier passes may differ for good reason, such as set_epoch().
            replays = [latest_pass, replace(origin, first=latest_pass.first)]
        if state is None:
            return [(anchor, True) for anchor in replays]
        anchors = [*replays, state] if self._avoids_state(goal) else [state, *replays]
        return [*((anchor, True) for anchor in anchors), (state, False)]

    def _avoids_state(self, goal: Progress) -> bool:
        between_passes = goal.answers == 0 and self._can_afford_replay(goal)
        return between_passes or self._read("avoid state at") == goal.steps

    def _can_afford_replay(self, goal: Progress) -> bool:
        return goal.seconds < self._config.policy.replay_timeout / 4

    def _replay(self, anchor: Anchor, goal: Progress, checked: bool) -> bool | None:
        """Return whether the stream was the same, or None if the time ran out."""
        deadline = time.monotonic() + self._config.policy.replay_timeout
        if anchor.state is not None:
            self._resumed = True
            try:
                self._job.resume(pickle.loads(anchor.state))
            except Exception:
                return False
        if anchor.generators is not None:
            rng.restore(anchor.generators)
        self._now = anchor.before
        for request in itertools.islice(self._journal(goal), anchor.before.steps, None):
            if time.monotonic() > deadline:
                return None
            self._errors.begin()
            self._errors.retries_left = 0  # what was left out then is left out again
            with contextlib.suppress(Exception):  # it counts as a gap
                self._step(pickle.loads(request), Arena())
            if anchor.first is not None and self._now.steps == anchor.first.steps:
                if checked and self._now.checksum != anchor.first.checksum:
                    return False
                if self._resumed:
                    self._resumed_at = self._state_checksum()
        if checked:
            return self._now.checksum == goal.checksum
        return self._now.gaps == goal.gaps

    def _journal(self, goal: Progress) -> Iterator[bytes]:
        for run in range(goal.runs):
            yield from itertools.repeat(*self._read(f"run {run}"))

    def _retire_to_retry(self, error: Exception, before: Progress) -> None:
        """A stream that has raised may have ended or moved on, so a retry needs a replay."""
        retry = self._retry_at(before)
        count = retry.count + 1 if retry else 1
        if count <= self._config.policy.retries:
            self._errors.pause_before_retry(error, count)
            self._retire({"retry": _Retry(before.steps, count, exceptions.pack(error))})

    def _retry_at(self, place: Progress) -> _Retry | None:
        retry: _Retry | None = self._read("retry")
        return retry if retry and retry.steps == place.steps else None

    def _give_up(self, goal: Progress, why: str) -> NoReturn:
        # Starting over for a retry would meet a lasting error again and again.
        retry = self._retry_at(goal)
        if retry or self._config.policy.on_replay_failure == "raise":
            raise WorkerExit(ReplayFailed(why, retry.error if retry else None))
        self._start_over(goal, why)

    def _start_over(self, place: Progress, why: str) -> NoReturn:
        self._errors.notify(InexactRecovery(why))
        runs = (self._read(f"run {run}") for run in reversed(range(place.runs)))
        requests = itertools.chain([self._last_run[0]], (run[0] for run in runs if run))
        new_pass = next((r for r in requests if r and isinstance(pickle.loads(r), NewPass)), None)
        steps = int(new_pass is not None)
        stale = "state", "pass", "origin", "open", "retry", "avoid state at"
        progress = Progress(self._config.generation, steps, runs=steps)
        self._retire({**dict.fromkeys(stale), "run 0": (new_pass, 1), "progress": progress})

    def _retire(self, changes: dict[str, Any]) -> NoReturn:
        """End this worker. Its successor starts from the last result, with these `changes`."""
        self._update = {}
        for name, value in {"attempt": 0, **changes}.items():
            self._write(name, value)
        raise WorkerExit(RetireRequest(self._update))

    def _read(self, name: str) -> Any:
        """Return what the predecessors recorded under `name`."""
        saved = self._config.checkpoint.get(name)
        return None if saved is None else pickle.loads(saved)

    def _write(self, name: str, value: Any) -> None:
        self._update[name] = pickle.dumps(value, 5)
