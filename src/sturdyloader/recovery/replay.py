"""The one procedure that brings a new copy of a source to a position, after a death or to resume.

Go to an anchor, run the requests since, and compare checksums. `routes` says which anchors to try.
A route that fails has spoilt the copy, so a worker then makes way for another, which goes on with
the `Attempt`. If none is left, the run stops, unless `on_replay_failure` is "reseed".
"""

import abc
import contextlib
import functools
import pickle
import time
from typing import Any, Generic, NoReturn, TypeVar

from sturdyloader.events.types import InexactRecovery
from sturdyloader.policy import spelt
from sturdyloader.protocol.messages import CannotGoOn, RetireRequest, WorkerExit
from sturdyloader.protocol.position import Anchor, Attempt, Position, Progress, Run
from sturdyloader.randomness import rng
from sturdyloader.recovery.routes import Route, Way
from sturdyloader.recovery.runner import Runner
from sturdyloader.recovery.shared_handles import InputNeeded, SharedHandles
from sturdyloader.transport.arena import Arena

DIFFERS = "given the same seeds, it produced other batches than before"
REMEDY = "Give it state_dict() and load_state_dict() that cover all it remembers"

_Runner = TypeVar("_Runner", bound=Runner)


class Failed(Exception):
    """The route does not lead to the position. The text says why."""


class Replay(abc.ABC, Generic[_Runner]):
    _SOURCE: str
    _COST: str  # of going on regardless
    _RETRIES: bool

    def __init__(
        self, runner: _Runner, position: Position, attempt: Attempt, handles: SharedHandles
    ) -> None:
        self._runner, self._job, self._policy = runner, runner.job, runner.job.errors.policy
        self._position, self._attempt, self._handles = position, attempt, handles
        self._has_copies = runner.worker is not None
        self._began = time.monotonic() - attempt.seconds
        setting = self._policy.on_replay_failure
        self._reseeds = setting == "reseed" or (setting == "auto" and self._job.may_forget)

    def run(self) -> Position | None:
        """Return None on arrival, or under "reseed" a position to start from instead."""
        plan = self._routes()
        for number in range(self._attempt.tried, len(plan)):
            self._route, self._is_last_route = plan[number], number + 1 == len(plan)
            try:
                self._follow(self._route)
            except Failed as failure:
                self._handles.refuse_if_read()
                facts: Any = {"why": str(failure), "seconds": time.monotonic() - self._began}
                self._attempt = self._attempt._replace(tried=number + 1, **facts)
            else:
                self._runner.now = self._position.progress
                return None
            if self._has_copies and not self._is_last_route:
                raise WorkerExit(RetireRequest(self._attempt))
        if self._attempt.why and self._has_copies and all(r.way is not Way.REPLAY for r in plan):
            why = f"{self._attempt.why}, and a replay is out of reach"
            self._attempt = self._attempt._replace(why=why)
        if self._attempt.error is not None:  # a new start would meet a lasting error for ever
            self._stop(f"{REMEDY}, or catch the error inside it.")
        if not self._reseeds:
            reseed = spelt("on_replay_failure", "reseed")
            self._stop(f"{REMEDY}. Or set {reseed} to go on regardless, which {self._COST}.")
        return self._start_over(rng.derive(self._position.salt, self._position.progress.steps, 1))

    @abc.abstractmethod
    def _routes(self) -> list[Route]: ...

    @abc.abstractmethod
    def _travel(self, route: Route) -> None:
        """Go to its anchor and on to the position, or raise `Failed`."""

    @abc.abstractmethod
    def _skip_to_position(self, route: Route) -> bool:
        """Get there without loading, if that is possible."""

    @abc.abstractmethod
    def _start_over(self, salt: int) -> Position: ...

    def _follow(self, route: Route) -> None:
        self._job.page.replaying = True
        try:
            with self._handles.keeping_input():
                self._travel(route)
        except InputNeeded as needed:  # reading on is exact if no item was in a dead worker's hands
            if not (needed.is_intact and self._skip_to_position(route)):
                raise Failed(needed.problem) from None
        finally:
            self._job.page.replaying = False

    def _go_to(self, anchor: Anchor) -> None:
        try:
            self._runner.go_to(anchor)
        except Exception as error:
            raise Failed(f"its load_state_dict() raised {type(error).__name__}") from error

    def _run(self, end: int, *more: Progress) -> None:
        """Run the journal up to that step, and compare each checksum that is known."""
        position, runner = self._position, self._runner
        anchors = position.origin, position.pass_start, position.witness
        marks = [*(each.first for each in anchors if each and each.first), *more]
        known = {mark.steps: mark.checksum for mark in marks}
        for run in position.journal.steps(runner.steps, end):
            wanted = None if self._route.way is Way.UNCHECKED else known.get(runner.steps + 1)
            self._step(run, checked=wanted is not None)
            if wanted not in (None, runner.checksum):
                raise Failed(self._attempt.why or DIFFERS)

    def _step(self, run: Run, *, checked: bool = True) -> bool:
        """Return whether it went without an exception. One counts in the checksum."""
        if time.monotonic() - self._began > self._route.until:
            raise Failed(self._too_slow())
        _, request, positions = run
        excluded: Any = dict.fromkeys(positions)
        self._job.errors.begin(excluded, retries=self._RETRIES)
        with contextlib.suppress(Exception):
            self._runner.step(functools.partial(pickle.loads, request), Arena(), checked=checked)
            return True
        return False

    def _too_slow(self) -> str:
        return f"a replay takes more than {spelt('replay_timeout', self._policy.replay_timeout)}"

    def _report(self, consequence: str) -> None:
        why = self._attempt.why or self._too_slow()
        cause = f"its {self._SOURCE} cannot be restored ({why})"
        self._job.errors.notify(InexactRecovery(cause, consequence))

    def _stop(self, advice: str) -> NoReturn:
        problem = f"its {self._SOURCE} cannot be restored: {self._attempt.why or self._too_slow()}"
        raise WorkerExit(CannotGoOn(problem, advice, self._attempt.error))
