"""The one procedure that brings a new copy of a source to a position, after a death or to resume.

Go to an anchor, run the requests since, and compare checksums. `routes` says which anchors to try.
A route that fails has spoilt the copy, so a worker then makes way for another, which goes on with
the `Attempt`. If none is left, the run stops, unless `on_replay_failure` is "reseed".
"""

import contextlib
import functools
import pickle
import time
from typing import Any, NoReturn

import torch

from sturdyloader.events.types import InexactRecovery
from sturdyloader.objects import counters, members
from sturdyloader.platform import CAN_FORK_AFTER_IMPORTS, fork_call
from sturdyloader.policy import spelt
from sturdyloader.protocol.messages import CannotGoOn, RetireRequest, WorkerExit
from sturdyloader.protocol.position import Anchor, Attempt, Journal, Position, Progress, Run
from sturdyloader.protocol.tasks import NewPass
from sturdyloader.randomness import rng
from sturdyloader.recovery import routes
from sturdyloader.recovery.digest import Digest
from sturdyloader.recovery.routes import Route, Way
from sturdyloader.recovery.runner import Runner, StreamRunner
from sturdyloader.recovery.shared_handles import InputNeeded, SharedHandles
from sturdyloader.text.units import counted
from sturdyloader.transport import codec
from sturdyloader.transport.arena import Arena

_DIFFERS = "given the same seeds, it produced other batches than before"
_TRIAL_BATCHES = 4
_STARTS_AT_ONE_PLACE = 2
_FORK_SECONDS = 60.0


class _Failed(Exception):
    """The route does not lead to the position. The text says why."""


class Replay:
    def __init__(
        self, runner: Runner, position: Position, attempt: Attempt, handles: SharedHandles
    ) -> None:
        self._runner, self._job, self._errors = runner, runner.job, runner.job.errors
        self._position, self._attempt, self._handles = position, attempt, handles
        self._policy = self._errors.policy
        self._is_stream, self._has_copies = (
            isinstance(runner, StreamRunner),
            runner.worker is not None,
        )
        self._began = time.monotonic() - attempt.seconds
        setting = self._policy.on_replay_failure
        self._reseeds = setting == "reseed" or (setting == "auto" and self._job.may_forget)
        self.varies = position.varies or (self._has_copies and self._policy.fetch_threads > 1)

    def run(self) -> Position | None:
        """Return None on arrival, or under "reseed" a position to start from instead."""
        if not (plan := self._routes()) and not self._is_stream and self._position.latest:
            # A stored state has no witness if its format is older, or its indices are objects.
            self._runner.go_to(self._position.latest)
            self._arrive()
            return None
        for number in range(self._attempt.tried, len(plan)):
            try:
                self._follow(plan[number])
                self._arrive()
                return None
            except _Failed as failure:
                self._handles.refuse_if_read()
                facts: Any = {"why": str(failure), "seconds": time.monotonic() - self._began}
                self._attempt = self._attempt._replace(tried=number + 1, **facts)
            if self._has_copies and number + 1 < len(plan):
                raise WorkerExit(RetireRequest(self._attempt))
        return self._give_up(is_too_slow=not any(each.way is Way.REPLAY for each in plan))

    def _routes(self) -> list[Route]:
        facts = self._position, self._policy.replay_timeout
        if not self._is_stream:
            return routes.for_dataset(*facts, has_copies=self._has_copies)
        options: Any = {"uses_state": not self._attempt.avoids_state, "reseeds": self._reseeds}
        return routes.for_stream(*facts, has_copies=self._has_copies, **options)

    def _arrive(self) -> None:
        runner, latest = self._runner, self._position.latest
        if self._is_stream and latest and latest.random:  # a second __iter__ may have drawn
            latest.random.restore(runner.own)
        runner.steps, runner.answers, runner.checksum, runner.seconds = self._position.progress

    # Following a route.

    def _follow(self, route: Route) -> None:
        self._route, way, anchor = route, route.way, route.anchor
        self._job.page.replaying = True
        try:
            with self._handles.keeping_input():
                if way is Way.WITNESS and not self._is_stream:
                    self._check_dataset(anchor)
                else:
                    if way is Way.EDGE and anchor.state is None:
                        self._check_edge(anchor)
                    self._go_to(anchor)
                self._run_on()
        except InputNeeded as needed:
            # Reading on is exact if nothing was in hand, and nothing has to be read again.
            place = anchor if way is Way.EDGE else not self._is_stream and self._position.latest
            if not (place and needed.is_intact):
                raise _Failed(needed.problem) from None
            self._go_to(place)
            self._run(self._position.progress.steps if way is Way.EDGE else 0)
        finally:
            self._job.page.replaying = False
        if way is Way.UNCHECKED:
            self._report(
                "it goes on from the source's own state_dict(), unchecked. Samples that the source "
                "held back, as in a shuffle buffer, may be lost, and others repeated"
            )

    def _run_on(self) -> None:
        way, anchor, _ = self._route
        latest = self._position.latest
        if way is not Way.REPLAY and latest and (latest.state or not self._is_stream):
            self._run(anchor.first.steps if anchor.first else 0)
            self._go_to(latest)
        else:
            self._run(self._position.progress.steps)

    def _go_to(self, anchor: Anchor) -> None:
        try:
            self._runner.go_to(anchor)
        except Exception as error:
            raise _Failed(f"its load_state_dict() raised {type(error).__name__}") from error

    def _run(self, end: int) -> None:
        """Run the journal up to that step, and compare each checksum that is known."""
        position, runner = self._position, self._runner
        anchors = position.origin, position.pass_start, position.witness
        marks = [each.first for each in anchors if each and each.first]
        marks += [position.progress] if self._is_stream else []
        known = {
            mark.steps: mark.checksum for mark in marks if self._route.way is not Way.UNCHECKED
        }
        for run in position.journal.steps(runner.steps, end):
            wanted = known.get(runner.steps + 1)
            self._step(run, checked=wanted is not None)
            if wanted not in (None, runner.checksum):
                raise _Failed(self._attempt.why or _DIFFERS)

    def _step(self, run: Run, *, checked: bool = True) -> bool:
        """Return whether it went without an exception. One counts in the checksum."""
        if time.monotonic() - self._began > self._route.until:
            raise _Failed(self._too_slow())
        request, runner = functools.partial(pickle.loads, run.request), self._runner
        excluded: Any = dict.fromkeys(run.excluded)
        self._errors.begin(excluded)
        if isinstance(runner, StreamRunner):
            self._errors.retries_left = 0  # what was left out then is left out again
            if runner.is_in_pass and isinstance(request(), NewPass):
                runner.end_pass(is_whole=not self._job.is_in_pass)
        with contextlib.suppress(Exception):
            runner.step(request, Arena(), checked=checked)
            return True
        return False

    # Showing that a new copy will do.

    def _check_dataset(self, witness: Anchor) -> None:
        """A cache changes only the first time that a batch is loaded. Other state does again."""
        assert witness.first is not None
        runner, parts, wanted = self._runner, self._job.parts(), witness.first.checksum
        (run,) = self._position.journal.steps(witness.before.steps, witness.first.steps)

        def load() -> int | None:
            self._go_to(witness)
            self._step(run)
            return runner.checksum

        as_new, sizes, known = Digest.of(parts), [counters.Sizes(parts)], runner.own.find().keys()
        sums = [load()]
        sizes.append(counters.Sizes(parts))
        suspects = sizes[1].iterators()
        # A generator that this very batch made cannot be put back to before it.
        is_repeatable = runner.own.find().keys() <= {*known, *(witness.random or ({},) * 2)[1]}
        if sums[0] != wanted or as_new.differences(Digest.of(parts)):
            sums.append(load())
            sizes.append(counters.Sizes(parts))
            suspects += sizes[2].changed_since(sizes[1], int, dict, *members.SEQUENCES)
        if witness.state is None and (path := sizes[-1].first_read(suspects)):
            raise _Failed(f"it remembers {path} from one batch to the next")
        if sums[0] != wanted == sums[-1]:  # the first load may have set things up
            sums = [sums[-1], load()]
        if self.varies or (sums[0] == wanted and (sums[-1] == wanted or not is_repeatable)):
            return
        self._handles.refuse_if_read()
        if self._differs_from_itself(sums, load):
            self.varies = True
        elif sums[0] != sums[-1]:
            raise _Failed(f"{_DIFFERS}, so it remembers something or has a generator out of sight")
        elif path := sizes[1].first_read(sizes[1].changed_since(sizes[0], int, float)):
            raise _Failed(f"it remembers {path} from one batch to the next")
        elif not (self._attempt.between_epochs or as_new.has_shared_parts):
            self._go_on_if_resuming(
                "its batches differ, so its code, settings or data have changed"
            )

    def _differs_from_itself(self, sums: list[int | None], load: Any) -> bool:
        if self._has_copies:
            earlier, self._attempt = (
                self._attempt.checksum,
                self._attempt._replace(checksum=sums[0]),
            )
            if earlier is None and sums[0] != sums[-1]:
                raise _Failed(_DIFFERS)
            return earlier not in (None, sums[0])
        if sums[0] == sums[-1]:
            return False

        def in_fork() -> Any:
            torch.set_num_threads(1)  # OpenMP hangs in a fork of a process that has used it
            return load()

        with contextlib.suppress(fork_call.NoAnswer, OSError):
            if CAN_FORK_AFTER_IMPORTS:
                return len({fork_call.call(in_fork, _FORK_SECONDS) for _ in range(2)}) > 1
        self._go_on_if_resuming("it has unseeded randomness, or else state that was not saved")
        return True

    def _go_on_if_resuming(self, why: str) -> None:
        """Users edit their code between two runs, and move to other machines."""
        if not self._attempt.is_resume or self._policy.on_replay_failure == "raise":
            raise _Failed(why)
        self._attempt = self._attempt._replace(why=why)
        self._report("it goes on with the remaining samples, whose values may differ")

    def _check_edge(self, edge: Anchor) -> None:
        """No batch of the next pass is known. So begin it again and again, and compare."""
        runs, parts = self._position.journal.runs, self._job.parts()
        fetches = [run for run in runs if not isinstance(pickle.loads(run.request), NewPass)]
        trial = [Run(0, codec.dumps(NewPass(None))), *fetches[-1:] * _TRIAL_BATCHES]
        as_new, sums = Digest.of(parts), list[int | None]()
        while len(sums) < 2 or (len(sums) == 2 and sums[0] != sums[1]):
            self._go_to(edge)
            sums.append(self._runner.checksum if all(map(self._step, trial)) else None)
        if sums[-1] is None or sums[-1] != sums[-2]:
            raise _Failed("each pass depends on the one before, or is random in a way of its own")
        tried = as_new.differences(Digest.of(parts))
        for name in edge.changed:  # one that changes only late in a pass
            if name not in tried and not any(path.startswith(name) for path in edge.counters):
                raise _Failed(f"it carries {name} from one pass to the next")

    # Stopping, or going on regardless.

    def _too_slow(self) -> str:
        return f"a replay takes more than {spelt('replay_timeout', self._policy.replay_timeout)}"

    def _problem(self) -> str:
        return f"its {'stream' if self._is_stream else 'dataset'} cannot be restored"

    def _report(self, consequence: str) -> None:
        cause = f"{self._problem()} ({self._attempt.why or self._too_slow()})"
        self._errors.notify(InexactRecovery(cause, consequence))

    def _give_up(self, *, is_too_slow: bool) -> Position:
        position, attempt, answers = self._position, self._attempt, self._position.progress.answers
        if attempt.why and is_too_slow and self._has_copies:
            self._attempt = attempt._replace(why=f"{attempt.why}, and a replay is out of reach")
        remedy = "Give it state_dict() and load_state_dict() that cover all it remembers"
        if attempt.error is not None:  # a new start would meet a lasting error again and again
            self._stop(f"{remedy}, or catch the error inside it.")
        if not self._reseeds:
            cost = "may lose or repeat samples" if self._is_stream else "resets that state"
            reseed = spelt("on_replay_failure", "reseed")
            self._stop(f"{remedy}. Or set {reseed} to go on regardless, which {cost}.")
        salt = rng.derive(position.salt, position.progress.steps, 1)
        if not self._is_stream:
            self._report("it goes on with a new copy and new seeds. No sample is lost or repeated")
            return Position(Journal(), salt=salt)
        starts = position.new_starts
        if starts.count(answers) >= _STARTS_AT_ONE_PLACE or len(starts) > self._policy.max_restarts:
            again = counted(len(starts), "time")
            self._stop(f"Its pass has been begun again {again}, and may never end. {remedy}.")
        return self._start_over(salt)

    def _start_over(self, salt: int) -> Position:
        position, edge = self._position, self._position.edge
        answers = 0 if edge else position.progress.answers
        self._report(
            f"it begins its pass again with new seeds. Up to {answers:,} batches are repeated, and "
            "what it had taken from a live feed is lost"
            if answers
            else "it begins its next pass with new seeds, and without what the last one left for it"
        )
        runs = reversed(position.journal.runs)
        begin = next((run for run in runs if isinstance(pickle.loads(run.request), NewPass)), None)
        is_over = edge is not None and position.progress.answers > 0
        begun = [begin._replace(step=0)] if begin and not is_over else []
        start = edge or position.pass_start
        return Position(
            Journal(begun),
            Progress(len(begun)),
            salt,
            origin=Anchor(Progress(), counters=start.counters if start else {}),
            new_starts=(*position.new_starts, answers) if answers else (),
        )

    def _stop(self, advice: str) -> NoReturn:
        problem = f"{self._problem()}: {self._attempt.why or self._too_slow()}"
        raise WorkerExit(CannotGoOn(problem, advice, self._attempt.error))
