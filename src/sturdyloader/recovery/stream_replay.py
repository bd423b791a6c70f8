"""The replay of a stream, and the check that lets one begin its next pass without a replay."""

import pickle

from sturdyloader.objects import members
from sturdyloader.objects.checksum import fingerprint
from sturdyloader.objects.graph import Node
from sturdyloader.protocol.position import Anchor, Journal, Position, Progress, Run
from sturdyloader.protocol.tasks import NewPass, Signal
from sturdyloader.recovery import routes
from sturdyloader.recovery.digest import Digest
from sturdyloader.recovery.replay import REMEDY, Failed, Replay
from sturdyloader.recovery.routes import Route, Way
from sturdyloader.recovery.runner import StreamRunner
from sturdyloader.text.units import counted
from sturdyloader.transport import codec

_TRIAL_BATCHES = 4
_STARTS_AT_ONE_PLACE = 2


class StreamReplay(Replay[StreamRunner]):
    _SOURCE, _COST = "stream", "may lose or repeat samples"
    _RETRIES = False  # what was left out then is left out again

    def _routes(self) -> list[Route]:
        return routes.for_stream(
            self._position,
            self._policy.replay_timeout,
            has_copies=self._has_copies,
            uses_state=not self._attempt.avoids_state,
            reseeds=self._reseeds,
        )

    def _travel(self, route: Route) -> None:
        (way, anchor, _), runner = route, self._runner
        goal, latest = self._position.progress, self._position.latest
        if way is Way.EDGE:
            self._check_edge(anchor)
        self._go_to(anchor)
        # Only the trainer can tell the state at its very position.
        if way is not Way.REPLAY and latest and latest.state and anchor.first:
            self._run(anchor.first.steps)
            self._go_to(latest)
        self._run(goal.steps, goal)
        state = latest.state if latest and way is Way.REPLAY and not anchor.state else None
        if state and runner.states.checksum() != fingerprint(pickle.loads(state), 0):
            raise Failed("a replay leaves it with another state_dict()")
        if latest and latest.random:  # a second __iter__ may have drawn
            latest.random.restore(runner.own)
        if way is Way.UNCHECKED:
            self._report(
                "it goes on from the source's own state_dict(), unchecked. Samples that the source "
                "held back, as in a shuffle buffer, may be lost, and others repeated"
            )

    def _skip_to_position(self, route: Route) -> bool:
        if route.way is Way.EDGE:
            self._go_to(route.anchor)
            self._run(self._position.progress.steps)
        return route.way is Way.EDGE

    def _step(self, run: Run, *, checked: bool = True) -> bool:
        if self._runner.is_in_pass and _begins_pass(run):
            self._runner.end_pass(is_whole=not self._job.is_in_pass)
        return super()._step(run)

    def _check_edge(self, edge: Anchor) -> None:
        """No batch of the next pass is known. So begin it again and again, and compare."""
        runner, parts = self._runner, self._job.parts()
        fetches = [run for run in self._position.journal.runs if not _begins_pass(run)]
        trial = [(0, codec.dumps(NewPass(None)), ()), *fetches[-1:] * _TRIAL_BATCHES]
        if edge.state is not None:
            self._go_to(edge)
            if all(map(self._step, trial[:2])) and runner.checksum == fingerprint(Signal.END, 0):
                raise Failed("its state_dict() from the end of a pass makes the next one empty")
            return
        before: list[Node] = []
        after: list[Node] = []
        as_new, sums = Digest.of(parts, is_quick=True, nodes=before), list[int | None]()
        while len(sums) < 2 or (len(sums) == 2 and sums[0] != sums[1]):
            self._go_to(edge)
            sums.append(runner.checksum if all(map(self._step, trial)) else None)
        if sums[-1] is None or sums[-1] != sums[-2]:
            raise Failed("each pass depends on the one before, or is random in a way of its own")
        # The trials say nothing about what changes only late in a pass, unless they made it anew.
        known = set(as_new.differences(Digest.of(parts, is_quick=True, nodes=after)))
        old = {id(node.value) for node in before}
        known |= {n.path for n in after if members.is_container(n.value) and id(n.value) not in old}
        known |= {f"{owner}.{name}" for owner, _, name in edge.counters}
        known |= {f"{owner}[{name!r}]" for owner, _, name in edge.counters}
        for path in edge.changed:
            if not any(path == each or path.startswith((f"{each}.", f"{each}[")) for each in known):
                raise Failed(f"it carries {path} from one pass to the next")

    def _start_over(self, salt: int) -> Position:
        position, edge, starts = self._position, self._position.edge, self._position.new_starts
        answers = 0 if edge else position.progress.answers
        if starts.count(answers) >= _STARTS_AT_ONE_PLACE or len(starts) > self._policy.max_restarts:
            again = counted(len(starts), "time")
            self._stop(f"Its pass has been begun again {again}, and may never end. {REMEDY}.")
        self._report(
            f"it begins its pass again with new seeds. Up to {answers:,} batches are repeated, and "
            "what it had taken from a live feed is lost"
            if answers
            else "it begins its next pass with new seeds, and without what the last one left for it"
        )
        begin = next(filter(_begins_pass, reversed(position.journal.runs)), None)
        begun = [(0, *begin[1:])] if begin and not (edge and position.progress.answers) else []
        start = edge or position.pass_start
        return Position(
            Journal(begun),
            Progress(len(begun)),
            salt,
            origin=Anchor(Progress(), counters=start.counters if start else {}),
            new_starts=(*starts, answers) if answers else (),
        )


def _begins_pass(run: Run) -> bool:
    return isinstance(pickle.loads(run[1]), NewPass)
