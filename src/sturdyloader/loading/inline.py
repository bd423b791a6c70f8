"""Running a job in the caller's own thread, for loaders without workers."""

import os
from typing import Any

from sturdyloader.policy import Policy
from sturdyloader.pool.failures import Site
from sturdyloader.pool.metrics import Ledger
from sturdyloader.pool.runtime import Engine
from sturdyloader.processes.status import Board, Phase
from sturdyloader.transport.arena import Arena
from sturdyloader.transport.exceptions import add_note, with_notes_shown
from sturdyloader.worker.error_handler import Triage
from sturdyloader.worker.job import Job, Recovery, Signal, Traits
from sturdyloader.worker.meter import Meter


class Inline:
    """Checks, retries and `on_error` apply. Nothing survives a crash or a hang."""

    def __init__(self, job: Job, traits: Traits, policy: Policy, ledger: Ledger) -> None:
        self._job = job
        self._traits = traits
        self._ledger = ledger
        self._board = Board()
        self._triage = Triage(policy, self._board, ledger.warn)
        self._is_stream = traits.recovery is Recovery.REPLAY
        job.attach(self._board, self._triage)

    def load(self, request: Any) -> Any:
        """Return a batch or a `Signal`."""
        triage = self._triage
        triage.begin()
        self._board.slowest = 0, 0
        if self._is_stream:
            triage.retries_left = 0  # a retry would need a fresh copy of the stream
        try:
            batch = triage.with_retries(lambda: self._job.load(request, Arena()), Signal.END)
        except Exception as error:
            place, among = self._board.place(), self._board.cases()
            if subject := self._traits.subject(request, place.position, among):
                add_note(error, subject.note(_here()))
            self._board.enter(Phase.IDLE)
            self._admit(self._is_stream)
            raise with_notes_shown(error)  # noqa: B904 (it is the same error)
        self._board.enter(Phase.IDLE)
        seconds, position = self._board.slowest
        pace = self._ledger.pace
        if seconds > pace.slow_enough and (slow := self._traits.subject(request, position, ())):
            pace.note_slow(seconds, slow)
        if refused := self._admit(self._is_stream or batch is Signal.NOTHING):
            raise with_notes_shown(refused)
        return batch

    def _admit(self, shortens_epoch: bool) -> BaseException | None:
        omissions, self._triage.omissions = self._triage.omissions, []
        if not omissions:
            return None
        skips, policy = self._ledger.skips, self._triage.policy
        return skips.admit(omissions, policy, _here(), shortens_epoch=shortens_epoch)


class InlineTally:
    """Counts the batches that the caller loads itself. All of that time is waiting."""

    def __init__(self, engine: Engine, policy: Policy) -> None:
        self._engine = engine  # which makes the statistics, and would go with a dropped loader
        self._ledger = ledger = engine.ledger
        self._interval = policy.stats_interval
        self._meter = Meter(in_worker=False)
        self.begin = self._meter.begin
        ledger.pace.resume()

    def count(self) -> None:
        effort = self._meter.end()
        assert effort is not None
        self._ledger.pace.note_effort(0, effort)
        self._ledger.count_wait(effort[0])
        self._ledger.count_batch(self._interval)


def _here() -> str:
    return Site.here().of("the trainer's process", os.getpid())
