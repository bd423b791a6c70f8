"""Bringing a stream back to where a dead worker left it.

Besides its `journal`, the worker keeps anchors: earlier places from which that can be run again.

- "state": the source's own `state_dict()`, taken at least one batch back so that it can be checked.
- "pass": the start of the latest pass that has produced a batch.
- "origin": the start of the worker's life, for sources that carry state from pass to pass.
- "edge": where the latest pass ended, or was cut short.

A replacement tries the `routes` from them. A failed attempt has spoilt the worker's copy of the
source, so each attempt gets a new worker.

`load_state_dict` may spoil a copy too: some sources then begin every later pass at that place. So
before the next pass such a worker retires in favour of a replay if that is affordable, and
otherwise checks where the pass begins.
"""

import contextlib
import math
import pickle
import time
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from sturdyloader.events.types import Inexact, InexactRecovery
from sturdyloader.policy import spelt
from sturdyloader.protocol.messages import CannotGoOn, RetireRequest, WorkerExit
from sturdyloader.protocol.tasks import Checkpoint, NewPass, Signal
from sturdyloader.randomness import rng
from sturdyloader.recovery import routes
from sturdyloader.recovery.checkpoint import ANCHORS, Anchor, OwnRecord, Progress
from sturdyloader.recovery.digest import Digest
from sturdyloader.recovery.journal import Journal
from sturdyloader.recovery.own_states import DrawReporter
from sturdyloader.recovery.recorders import Recorder
from sturdyloader.recovery.routes import Proof, Route
from sturdyloader.recovery.source_state import SourceStates
from sturdyloader.transport import exceptions
from sturdyloader.transport.arena import Arena

_STATE_SHARE = 0.025  # of a worker's time that state_dict() may take, and as much to check it
_DIFFERS = "given the same seeds, it produced other batches than before"
_STICKS = "its load_state_dict() also moves the start of later passes"


@dataclass(frozen=True)
class _Retry:
    steps: int
    count: int
    error: exceptions.PackedException


class StreamRecorder(Recorder):
    def start(self) -> None:
        config, own = self._config, self._errors.own
        self._journal = journal = Journal(self._job, config.checkpoint)
        self._states = SourceStates(self._job, self._page)
        self._own_record = OwnRecord(own, config.checkpoint)
        self._open_anchors: dict[str, Anchor] = {}
        self._state_due = 0.0
        self._has_state = "state" in config.checkpoint
        self._resumed = False
        self._resumed_at: int | None = None  # a checksum of the state one batch after resuming
        self._is_in_pass = False

        journal.open_job(config.worker)
        self._as_new = Digest.of(self._job.parts())
        self._draws = DrawReporter(own, self._errors.notify)
        self._before_second_batch: dict[str, bytes] = {}
        if journal.goal.steps == 0:
            self._open_anchors["origin"] = Anchor(journal.now)
            return
        self._restore(journal.goal)
        journal.arrive()
        journal.write("attempt", 0)
        journal.write("too slow", None)
        edge = journal.read("edge")
        self._is_in_pass = bool(edge) and not (
            journal.goal.answers and routes.is_between_passes(edge, journal.goal)
        )
        if journal.goal.answers == 0:  # these wait for the pass's first answer
            self._open_anchors = journal.read("open") or {}

    def load(self, request: bytes, arena: Arena) -> Any:
        journal = self._journal
        decoded, before = pickle.loads(request), journal.now
        if isinstance(decoded, NewPass):
            if self._resumed and self._can_afford_replay(before) and not self._avoids_state(before):
                self._retire({"avoid state at": before.steps})
            self._open_anchors["pass"] = self._mark_edge()
            self._is_in_pass = True
        elif before.answers and time.monotonic() >= self._state_due:
            self._anchor_state()
        if retry := self._retry_at(before):
            self._errors.retries_left -= retry.count
        try:
            product = journal.step(decoded, arena, with_parts="state" in self._open_anchors)
        except Exception as error:
            self._retire_to_retry(error, before)
            self._record(request)
            raise
        begins_pass = journal.now.answers == 1 and self._resumed_at is not None
        if begins_pass and self._states.checksum() == self._resumed_at:
            self._give_up(before, _STICKS)
        self._record(request)
        if product is Signal.END and self._is_in_pass:
            self._is_in_pass = False
            self._mark_edge()
        return product

    def checkpoint_update(self) -> Checkpoint:
        update, self._journal.update = self._journal.update, {}
        return update

    # Recording.

    def _record(self, request: bytes) -> None:
        journal = self._journal
        journal.record(request)
        if self._has_state:  # resuming runs __iter__ again, which may draw numbers
            journal.update |= {"generators": rng.capture()} | self._own_record.update()
        if journal.now.answers == 0:
            journal.write("open", self._open_anchors)
            return
        if journal.now.steps <= 3:
            self._report_draws()
        if "pass" in self._open_anchors and self._has_state:
            journal.write("state", None)  # it belongs to an earlier pass
            self._state_due = 0
        for name, anchor in self._open_anchors.items():
            if name == "state":
                checksum, parts = self._states.checksum(), tuple(journal.latest_parts)
                anchor = replace(anchor, state_at_first=checksum, parts_at_first=parts)
            journal.write(name, replace(anchor, first=journal.now))
        self._open_anchors = {}

    def _report_draws(self) -> None:
        """Workers rightly share a shuffle at a pass's start, so only the second batch counts."""
        before, self._before_second_batch = self._before_second_batch, self._errors.own.capture()
        if self._journal.now.answers == 2:
            now = self._before_second_batch
            self._draws.report(
                path for path in before if now.get(path, before[path]) != before[path]
            )

    def _anchor(self, **facts: Any) -> Anchor:
        return Anchor(self._journal.now, rng.capture(), own=self._errors.own.capture(), **facts)

    def _mark_edge(self) -> Anchor:
        anchor = self._anchor()
        is_as_new = anchor.before.steps == 0 or (
            self._as_new.is_complete
            and (now := Digest.of(self._job.parts())).is_complete
            and not now.difference(self._as_new)
        )
        self._journal.write("edge", replace(anchor, is_as_new=is_as_new))
        return anchor

    def _anchor_state(self) -> None:
        began = time.monotonic()
        if (state := self._states.pickled()) is not None:
            self._open_anchors["state"] = self._anchor(state=state)
            self._has_state = True
        longest = self._config.policy.replay_timeout / 4  # an older state would be of no use
        self._state_due = began + min((time.monotonic() - began) / _STATE_SHARE, longest)

    # Restoring.

    def _restore(self, goal: Progress) -> None:
        journal, timeout = self._journal, self._config.policy.replay_timeout
        too_slow: float = math.inf if journal.read("too slow") is None else journal.read("too slow")
        # What took far longer than allowed is not tried, unless there is no other way.
        hopeless = math.inf if self._setting == "raise" else 2 * timeout
        why, has_hung = _DIFFERS, self._config.replay_hung
        for attempt, route in enumerate(self._routes(goal)):
            seconds = goal.seconds - route.anchor.before.seconds
            if (
                has_hung
                and attempt >= (journal.read("attempt") or 0)
                and seconds < min(too_slow, hopeless)
            ):
                too_slow, has_hung = seconds, False
            if seconds >= min(too_slow, hopeless):
                why = f"replaying it takes more than {spelt('replay_timeout', timeout)}"
            elif attempt >= (journal.read("attempt") or 0):
                self._page.replaying = True
                has_arrived = self._follow(route, goal)
                self._page.replaying = False
                if has_arrived:
                    break
                self._handles.refuse_if_read()
                slow = seconds if has_arrived is None else too_slow
                self._retire({"attempt": attempt + 1, "too slow": slow})
        else:
            self._give_up(goal, why)
        if self._resumed:
            rng.restore(self._config.checkpoint["generators"])
            self._errors.own.restore(self._own_record.saved)
        if route.way is not None:
            self._errors.notify(
                InexactRecovery(f"its source cannot be restored ({why})", route.way)
            )

    @property
    def _setting(self) -> str:
        return self._config.policy.on_replay_failure

    def _routes(self, goal: Progress) -> list[Route]:
        found = routes.routes(
            {name: self._journal.read(name) for name in ANCHORS},
            goal,
            setting=self._setting,
            has_other_ranks=self._config.has_other_ranks,
            avoids_state=self._avoids_state(goal),
            is_replay_quick=self._can_afford_replay(goal),
        )
        is_resuming = self._journal.read("saved at") == goal.steps
        return [each for each in found if not (is_resuming and each.way is Inexact.SKIPPED_AHEAD)]

    def _avoids_state(self, goal: Progress) -> bool:
        between_passes = goal.answers == 0 and self._can_afford_replay(goal)
        return between_passes or self._journal.read("avoid state at") == goal.steps

    def _can_afford_replay(self, goal: Progress) -> bool:
        return goal.seconds < self._config.policy.replay_timeout / 4

    def _follow(self, route: Route, goal: Progress) -> bool | None:
        """Return whether the route's proof holds, or None if the time ran out."""
        journal, anchor, proof = self._journal, route.anchor, route.proof
        deadline = time.monotonic() + self._config.policy.replay_timeout
        if anchor.state is not None:
            self._resumed = journal.has_just_resumed = True
            try:
                self._job.resume(pickle.loads(anchor.state))
            except Exception:
                return False
        # Earlier passes that come out differently must not pass that on through the generators.
        later = filter(None, (journal.read("pass"), journal.read("edge")))
        stops = {each.before.steps: each for each in (*later, anchor)}
        journal.now = anchor.before
        for request in journal.requests(anchor.before.steps):
            if time.monotonic() > deadline:
                return None
            self._go_to(stops.get(journal.now.steps), proof is not Proof.ALL)
            self._errors.begin()
            self._errors.retries_left = 0  # what was left out then is left out again
            with contextlib.suppress(Exception):  # it counts as a gap
                journal.step(request, Arena(), with_parts=proof is Proof.PLACE)
            if self._shows_a_difference(route):
                return False
        if proof is Proof.ALL and journal.now.checksum != goal.checksum:
            return False
        self._go_to(stops.get(journal.now.steps), True)
        return proof in (Proof.ALL, Proof.NOTHING) or journal.now.gaps == goal.gaps

    def _shows_a_difference(self, route: Route) -> bool:
        """Asked after each step, to give up early."""
        (anchor, proof, _), now = route, self._journal.now
        if anchor.first is None or now.steps < anchor.first.steps:
            return False
        if proof is Proof.A_FIELD:
            return self._journal.shares_no_field()
        if now.steps > anchor.first.steps:
            return False
        if self._resumed:
            self._resumed_at = self._states.checksum()
        if proof is Proof.PLACE:
            is_alike = self._resumed_at is not None and self._resumed_at == anchor.state_at_first
            return not (is_alike and self._journal.repeats_a_field(anchor.parts_at_first))
        return proof is Proof.ALL and now.checksum != anchor.first.checksum

    def _go_to(self, anchor: Anchor | None, with_counts: bool) -> None:
        if anchor is not None and anchor.generators is not None:
            rng.restore(anchor.generators)
            self._errors.own.restore(anchor.own)
            self._journal.now = anchor.before if with_counts else self._journal.now

    # Ending.

    def _retire_to_retry(self, error: Exception, before: Progress) -> None:
        """A stream that has raised may have ended or moved on, so a retry needs a replay."""
        retry = self._retry_at(before)
        count = retry.count + 1 if retry else 1
        if count <= self._config.policy.retries:
            self._errors.pause_before_retry(error, count)
            self._retire({"retry": _Retry(before.steps, count, exceptions.pack(error))})

    def _retry_at(self, place: Progress) -> _Retry | None:
        retry: _Retry | None = self._journal.read("retry")
        return retry if retry and retry.steps == place.steps else None

    def _give_up(self, place: Progress, why: str) -> NoReturn:
        retry = self._retry_at(place)
        if advice := self._why_not_start_over(place, is_retry=retry is not None):
            problem = f"its stream cannot be restored: {why}"
            raise WorkerExit(CannotGoOn(problem, advice, retry.error if retry else None))
        way = Inexact.STARTED_OVER if place.answers else Inexact.NEW_PASS
        self._errors.notify(InexactRecovery(f"its source cannot be restored ({why})", way))
        stale = dict.fromkeys((*ANCHORS, "open", "retry", "avoid state at", "saved at"))
        self._retire(stale | self._journal.from_scratch(self._config.generation + 1))

    def _why_not_start_over(self, place: Progress, *, is_retry: bool) -> str | None:
        remedy = (
            "Raise replay_timeout if that is the cause"
            if self._has_state
            else "Give the source state_dict() and load_state_dict()"
        )
        if is_retry:  # it would meet a lasting error again and again
            return f"{remedy}, or catch the error inside the source."
        if self._setting == "raise":
            return f"{remedy}, or set {spelt('on_replay_failure', 'auto')} to go on inexactly."
        if self._setting == "reseed" or place.answers == 0:
            return None
        reseed = f"set {spelt('on_replay_failure', 'reseed')} to begin that worker's pass again"
        if self._journal.read("saved at") == place.steps:
            return f"Resume with the same data. {remedy}, or {reseed}, which may repeat samples."
        if self._config.has_other_ranks:
            return (
                "Going on would change this rank's number of batches, and the others would wait "
                f"for ever. {remedy} or, if the trainer counts its own steps, {reseed}."
            )
        return None

    def _retire(self, changes: dict[str, Any]) -> NoReturn:
        """End this worker. Its successor starts from the last result, with these `changes`."""
        self._journal.update = {}
        for name, value in {"attempt": 0, "too slow": None, **changes}.items():
            self._journal.write(name, value)
        raise WorkerExit(RetireRequest(self._journal.update))
