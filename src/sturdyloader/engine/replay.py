"""Bringing a stream back to where a dead worker left it.

The worker keeps a journal of its requests, a checksum of what the current pass has produced, and
anchors: earlier places from which the journal can be run again. A replacement tries them from the
nearest to the farthest:

1. the source's own `state_dict()`, taken at least one batch back so that it can be checked;
2. the start of the latest pass that has produced a batch;
3. the start of the worker's life, for sources that carry state from pass to pass;
4. the `state_dict()` again, unchecked, for sources that know their place but use fresh entropy.

A failed attempt has spoilt the worker's copy of the source, so each attempt gets a new worker.
"""

import contextlib
import itertools
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from sturdyloader.engine import randomness
from sturdyloader.engine.fingerprint import fingerprint
from sturdyloader.engine.job import NewPass
from sturdyloader.engine.messages import Checkpoint, Resignation, Unrecoverable
from sturdyloader.engine.recovery import Farewell, Recorder
from sturdyloader.transport import codec, exceptions
from sturdyloader.transport.arena import Arena

_STATE_SHARE = 0.05  # of a worker's time that state_dict() may take


@dataclass(frozen=True)
class _Progress:
    steps: int = 0
    checksum: int = 0
    batches: int = 0  # in the current pass, counting exceptions and end markers
    runs: int = 0  # of equal requests, in the journal
    salt: int = 0


@dataclass(frozen=True)
class _Anchor:
    before: _Progress
    generators: bytes | None = None
    state: bytes | None = None
    first: _Progress | None = None  # one batch later, to give up early on a different stream


@dataclass(frozen=True)
class _Retry:
    steps: int
    count: int
    error: exceptions.PackedException


class StreamRecorder(Recorder):
    def start(self) -> None:
        self._saved = self._welcome.checkpoint
        self._update: Checkpoint = {}
        self._last_run: tuple[bytes, int] = b"", 0
        self._open_anchors: dict[str, _Anchor] = {}
        self._state_due = 0.0
        goal: _Progress = self._read("progress") or _Progress()
        self._job.open(self._welcome.worker, goal.salt, self._board)
        self._now = _Progress(salt=goal.salt)
        if goal.steps == 0:
            self._open_anchors["origin"] = _Anchor(self._now)
            return
        self._restore(goal)
        self._now, self._last_run = goal, self._read(f"run {goal.runs - 1}")
        self._write("attempt", 0)
        if goal.batches == 0:  # these wait for the pass's first batch
            self._open_anchors = self._read("open") or {}

    def load(self, request: bytes, arena: Arena) -> Any:
        decoded = pickle.loads(request)
        if isinstance(decoded, NewPass):
            self._open_anchors["pass"] = _Anchor(self._now, randomness.capture())
        elif self._now.steps and time.monotonic() >= self._state_due:
            self._anchor_state()
        steps = self._now.steps
        try:
            product = self._step(decoded, arena)
        except Exception as error:
            self._resign_to_retry(error, steps)
            self._record(request)
            raise
        self._record(request)
        return product

    def _restore(self, goal: _Progress) -> None:
        attempt: int = self._read("attempt") or 0
        routes = self._routes(goal)
        anchor, checked = routes[attempt]
        self._board.replaying = True
        try:
            same = self._replay(anchor, goal, checked)
        except TimeoutError:
            seconds = self._welcome.policy.replay_timeout
            self._give_up(goal, f"replaying it takes more than Policy(replay_timeout={seconds:g})")
        self._board.replaying = False
        if not same and attempt + 1 < len(routes):
            raise Farewell(Resignation({"attempt": pickle.dumps(attempt + 1)}))
        if not same:
            self._give_up(goal, "given the same seeds, it produced other batches than before")
        if not checked:
            self._notify(
                "inexact recovery",
                "its source does not repeat exactly, so it goes on from the source's own "
                "state_dict(), unchecked",
            )

    def _resign_to_retry(self, error: Exception, steps: int) -> None:
        """A stream that has raised may have ended or moved on, so a retry needs a replay."""
        retry = self._retry_at(steps)
        count = retry.count + 1 if retry else 1
        if count <= self._welcome.policy.retries:
            self._pause_before_retry(error, count)
            retry = _Retry(steps, count, exceptions.pack(error))
            raise Farewell(Resignation({"retry": pickle.dumps(retry), "attempt": pickle.dumps(0)}))

    def _retry_at(self, steps: int) -> _Retry | None:
        retry: _Retry | None = self._read("retry")
        return retry if retry and retry.steps == steps else None

    def checkpoint_update(self) -> Checkpoint:
        update, self._update = self._update, {}
        return update

    def _step(self, request: Any, arena: Arena) -> Any:
        now = self._now
        if isinstance(request, NewPass):
            self._now = replace(now, steps=now.steps + 1, batches=0)
            return self._job.load(request, arena)
        product = None
        try:
            product = self._job.load(request, arena)
        except Exception as error:
            product = type(error).__qualname__
            raise
        finally:
            checksum = fingerprint(product, now.checksum if now.batches else 0)
            self._now = _Progress(now.steps + 1, checksum, now.batches + 1, now.runs, now.salt)
        return product

    def _record(self, request: bytes) -> None:
        if request == self._last_run[0]:
            self._last_run = request, self._last_run[1] + 1
        else:
            self._last_run = request, 1
            self._now = replace(self._now, runs=self._now.runs + 1)
        self._write(f"run {self._now.runs - 1}", self._last_run)
        self._write("progress", self._now)
        if self._now.batches == 0:
            self._write("open", self._open_anchors)
            return
        for name, anchor in self._open_anchors.items():
            self._write(name, replace(anchor, first=self._now))
        if "pass" in self._open_anchors and "state" not in self._open_anchors:
            self._write("state", None)  # it belongs to an earlier pass
        self._open_anchors = {}

    def _anchor_state(self) -> None:
        began = time.monotonic()
        # A source whose state cannot be had or sent is still replayed from further back.
        with contextlib.suppress(Exception):
            if (state := self._job.source_state()) is not None:
                saved = codec.dumps(state)
                self._open_anchors["state"] = _Anchor(self._now, randomness.capture(), saved)
        self._state_due = began + (time.monotonic() - began) / _STATE_SHARE

    def _routes(self, goal: _Progress) -> list[tuple[_Anchor, bool]]:
        state, latest_pass = self._read("state"), self._read("pass")
        routes = [(state, True)] if state else []
        if latest_pass and latest_pass.before.steps:
            routes.append((latest_pass, True))
        origin = self._read("origin") or _Anchor(_Progress(salt=goal.salt))
        if latest_pass:  # earlier passes may differ for good reason, such as set_epoch()
            origin = replace(origin, first=latest_pass.first)
        return [*routes, (origin, True), *([(state, False)] if state else [])]

    def _replay(self, anchor: _Anchor, goal: _Progress, checked: bool) -> bool:
        deadline = time.monotonic() + self._welcome.policy.replay_timeout
        if anchor.state is not None:
            try:
                self._job.resume(pickle.loads(anchor.state))
            except Exception:
                return False
        if anchor.generators is not None:
            randomness.restore(anchor.generators)
        self._now = anchor.before
        for request in itertools.islice(self._journal(goal), anchor.before.steps, None):
            with contextlib.suppress(Exception):  # it is part of the checksum
                self._step(pickle.loads(request), Arena())
            first = anchor.first
            is_first = first is not None and self._now.steps == first.steps
            if checked and first and is_first and self._now.checksum != first.checksum:
                return False
            if time.monotonic() > deadline and self._now.steps < goal.steps:
                raise TimeoutError
        return not checked or self._now.checksum == goal.checksum

    def _journal(self, goal: _Progress) -> Iterator[bytes]:
        for run in range(goal.runs):
            yield from itertools.repeat(*self._read(f"run {run}"))

    def _give_up(self, goal: _Progress, why: str) -> NoReturn:
        if self._welcome.policy.on_replay_failure == "raise":
            retry = self._retry_at(goal.steps)
            raise Farewell(Unrecoverable(why, retry.error if retry else None))
        self._notify(
            "inexact recovery",
            f"its source cannot be restored ({why}), so it starts over with a new seed",
        )
        runs = (self._read(f"run {run}")[0] for run in reversed(range(goal.runs)))
        new_pass = next((run for run in runs if isinstance(pickle.loads(run), NewPass)), None)
        steps = int(new_pass is not None)
        for name in ("attempt", "state", "pass", "origin", "open"):
            self._write(name, None)
        self._write("run 0", (new_pass, 1))
        self._write("progress", _Progress(steps, runs=steps, salt=self._welcome.generation))
        raise Farewell(Resignation(self.checkpoint_update()))

    def _read(self, name: str) -> Any:
        return pickle.loads(self._saved[name]) if name in self._saved else None

    def _write(self, name: str, value: Any) -> None:
        self._update[name] = pickle.dumps(value, 5)
