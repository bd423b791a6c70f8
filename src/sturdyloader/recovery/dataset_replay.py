"""The replay of a map-style dataset, where one batch mostly shows that a new copy will do."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sturdyloader.objects import counters, members
from sturdyloader.objects.graph import Node
from sturdyloader.objects.loading_code import LoadingCode
from sturdyloader.platform import CAN_FORK_AFTER_IMPORTS, fork_call
from sturdyloader.protocol.messages import RetireRequest, WorkerExit
from sturdyloader.protocol.position import Anchor, Journal, Position
from sturdyloader.recovery import routes
from sturdyloader.recovery.digest import Digest
from sturdyloader.recovery.rare_state import RareState, Search
from sturdyloader.recovery.replay import DIFFERS, Failed, Replay
from sturdyloader.recovery.routes import Route, Way
from sturdyloader.recovery.runner import MapRunner
from sturdyloader.recovery.seeds import SeedLog, depends_on_entropy

_FORK_SECONDS = 60.0
# Any other object differs only by its id, as one does that is made anew for each batch.
_VALUES = (np.ndarray, torch.Tensor, str, int, float, set, dict, *members.SEQUENCES)


class DatasetReplay(Replay[MapRunner]):
    _SOURCE, _COST = "dataset", "resets that state"
    _RETRIES = True

    def _routes(self) -> list[Route]:
        timeout = self._policy.replay_timeout
        return routes.for_dataset(self._position, timeout, has_copies=self._has_copies)

    def _travel(self, route: Route) -> None:
        latest, end = self._position.latest, self._position.progress.steps
        if route.way is Way.REPLAY:
            self._go_to(route.anchor)
            self._run(end)
            # A read that failed only the first time has left other draws and counts.
            self._runner.counts_with = dict(self._attempt.counts_with)
            latest = latest and latest._replace(state=None)
        elif (route.way is Way.WITNESS and self._check(route.anchor)) or not latest:
            self._run(end)
        if latest:
            self._go_to(latest)

    def _skip_to_position(self, route: Route) -> bool:
        if latest := self._position.latest:
            self._go_to(latest)
        return latest is not None

    def _start_over(self, salt: int) -> Position:
        self._report("it goes on with a new copy and new seeds. No sample is lost or repeated")
        return Position(Journal(), salt=salt)

    def _check(self, witness: Anchor) -> bool:
        """A cache changes only the first time that a batch is loaded. Other state does again.

        Return whether the batches since have to be loaded too.
        """
        assert witness.first is not None
        runner, parts, wanted = self._runner, self._job.parts(), witness.first.checksum
        (run,) = self._position.journal.steps(witness.before.steps, witness.first.steps)
        self._nodes: list[Node] = []

        def load() -> int | None:
            self._go_to(witness)
            self._step(run)
            return runner.checksum

        def changes_since(earlier: Digest) -> tuple[Digest, list[Node]]:
            self._nodes = []
            paths = set(earlier.differences(now := Digest.of(parts, nodes=self._nodes)))
            return now, [node for node in self._nodes if paths and node.path in paths]

        as_new, known = Digest.of(parts), {*runner.own.find(), *(witness.random or ({}, {}))[1]}
        sums, (after_one, set_up) = [load()], changes_since(as_new)
        # A generator that this very batch has made cannot be put back to before it.
        is_repeatable, moving = runner.own.find().keys() <= known, []
        after_batch = runner.capture() if sums[0] == wanted and not is_repeatable else None
        if sums[0] != wanted or set_up:
            sums.append(load())
            moving = changes_since(after_one)[1]
        self._code = LoadingCode(self._nodes)
        rare = RareState() if witness.state else self._rare_state(witness, set_up + moving, as_new)
        if witness.state is None and self._find_counters(witness, moving, as_new.numbers, rare):
            sums = [load()] if sums[0] == sums[-1] == wanted else [load(), load()]
        elif sums[0] != wanted == sums[-1]:  # the first load may have set things up
            sums = [sums[-1], load()]
        if runner.varies:
            return False
        if sums[0] == wanted and not is_repeatable:
            if not (after_batch and runner.undo_draws_since(after_batch)):
                raise Failed("it makes generators as it goes, and those cannot be put back")
        elif not sums[0] == sums[-1] == wanted:
            self._handles.refuse_if_read()
            if self._differs_from_itself(sums, load):
                runner.varies = True
                return False
            self._explain_difference(sums, set_up, as_new)
        self._replay_or_refuse(rare)
        return rare.needs_later_batches

    def _explain_difference(self, sums: list[int | None], set_up: list[Node], new: Digest) -> None:
        """Return only if the run may go on all the same."""
        if sums[0] != sums[-1]:
            raise Failed(f"{DIFFERS}, so it remembers something or has a generator out of sight")
        # The batch is steadily another one, which may be the trainer's or the user's doing.
        numbers = [node for node in set_up if type(node.value) in (int, float)]
        restored = self._runner.counts_with
        self._refuse_if_read([n for n in numbers if counters.slot_of(n) not in restored])
        why = "its batches differ, so its code, settings or data have changed"
        if not self._is_last_route:
            raise Failed(why)
        if not (self._attempt.between_epochs or new.has_shared_parts):
            self._go_on_if_resuming(why)

    def _find_counters(
        self, witness: Anchor, moving: list[Node], new: counters.Numbers, rare: RareState
    ) -> bool:
        """Return whether anchors now put some back. Nothing else that moves can be."""
        runner, latest = self._runner, (self._position.latest or witness).counters
        # An anchor lacks a number that had not moved yet, or that is one too many to be followed.
        lost = witness.counters.keys() - latest.keys()
        recorded = counters.dicts_of(latest) - counters.dicts_of(lost)
        slots = {node: counters.slot_of(node) for node in moving}
        moved = {slot for slot in slots.values() if slot} & runner.own.numbers().keys() - lost
        moved |= rare.counts
        moved = {slot for slot in moved if slot[1] != "item" or slot[0] in recorded}
        others = [n for n in moving if slots[n] not in moved and issubclass(type(n.value), _VALUES)]
        iterators = [node for node in self._nodes if counters.is_running_iterator(node.value)]
        self._refuse_if_read(others + iterators)
        dicts = counters.dicts_of(moved)
        runner.counts_with = (
            {slot: new.get(slot, new.get((slot[0], "class", slot[2]), 0)) for slot in moved}
            | {slot: None for slot in moved if slot[0] in dicts}
            | {slot: number for slot, number in new.items() if slot[0] in dicts}
        )
        return bool(moved)

    def _rare_state(self, witness: Anchor, touched: list[Node], new: Digest) -> RareState:
        position, now = self._position, self._runner.own.numbers()
        # The trainer draws between its own batches, and a stored state may lack their indices.
        has_rest = self._has_copies and position.journal.end >= position.progress.steps
        latest = position.latest or witness
        own = {slot for slot in now if now[slot] != new.numbers.get(slot)}
        filled = counters.dicts_of(own)
        moved = {
            slot
            for slot, number in (*witness.counters.items(), *latest.counters.items())
            if number != new.numbers.get(slot) and slot not in own and slot[0] not in filled
        }
        changed = {*witness.changed, *latest.changed}
        search = Search(self._code, self._nodes, touched, has_rest=has_rest)
        return search.find(changed, moved, latest.counters, is_shared=new.has_shared_parts)

    def _replay_or_refuse(self, rare: RareState) -> None:
        why = "it remembers {} from some of its batches"
        may_replay = self._has_copies and any(each.way is Way.REPLAY for each in self._routes())
        if rare.unchecked and may_replay and not self._is_last_route:
            attempt = self._attempt._replace(
                tried=routes.WITNESS_TRIES,
                seconds=time.monotonic() - self._began,
                why=why.format(rare.unchecked),
                counts_with=tuple(self._runner.counts_with.items()),
            )
            raise WorkerExit(RetireRequest(attempt))  # a replay needs a new copy
        if rare.lost:
            self._go_on_if_resuming(why.format(rare.lost))

    def _refuse_if_read(self, suspects: list[Node]) -> None:
        if node := next(filter(self._code.reads, suspects), None):
            raise Failed(f"it remembers {node.path} from one batch to the next")

    def _differs_from_itself(self, sums: list[int | None], load: Callable[[], Any]) -> bool:
        """Whether two copies with the same history give different batches."""
        if self._is_last_route:  # a few unseeded draws may have come out the same twice
            (seeds := SeedLog(Position(Journal()))).call(0, load)
            if seeds.is_unseeded:
                return True
        if self._has_copies:
            earlier = self._attempt.checksum
            self._attempt = self._attempt._replace(checksum=sums[0])
            return earlier not in (None, sums[0])
        if sums[0] == sums[-1]:
            return False

        def in_fork() -> Any:
            torch.set_num_threads(1)  # OpenMP hangs in a fork of a process that has used it
            return load()

        with contextlib.suppress(fork_call.NoAnswer, OSError):
            if CAN_FORK_AFTER_IMPORTS:
                return len({fork_call.call(in_fork, _FORK_SECONDS) for _ in range(2)}) > 1
        return depends_on_entropy(load)

    def _go_on_if_resuming(self, why: str) -> None:
        """Users edit their code between two runs, and move to other machines."""
        if not self._attempt.is_resume or self._policy.on_replay_failure == "raise":
            raise Failed(why)
        self._attempt = self._attempt._replace(why=why)
        self._report("it goes on with the remaining samples, whose values may differ")
