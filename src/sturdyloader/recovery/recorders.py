"""Running a job's requests, and recording what a replacement needs."""

import pickle
import time
from typing import Any

from sturdyloader.errors import LoaderError
from sturdyloader.events.types import FirstDraws, GeneratorUsed, StreamBegan
from sturdyloader.objects.checksum import fingerprint
from sturdyloader.protocol.messages import RetireRequest, WorkerExit
from sturdyloader.protocol.position import Anchor, Attempt, Position, Progress, Update
from sturdyloader.protocol.tasks import NewPass, Signal
from sturdyloader.randomness import rng
from sturdyloader.randomness.own_generators import RandomState, States
from sturdyloader.randomness.watch import Watcher
from sturdyloader.recovery.dataset_replay import DatasetReplay
from sturdyloader.recovery.runner import MapRunner, Request, Runner, StreamRunner
from sturdyloader.recovery.shared_handles import SharedHandles
from sturdyloader.recovery.stream_replay import StreamReplay
from sturdyloader.transport import exceptions
from sturdyloader.transport.arena import Arena
from sturdyloader.worker.job import Job

_SHARE = 0.02  # of a worker's time that anchors may take
_BURST = 0.03  # seconds that they may take at once
_WITNESS_SECONDS = 0.1
_WITNESS_SHARE = 0.002
_MOST_PASSED_OVER = 8
_MOST_REPORTED = 32  # generators. With more, each record probably has its own
_STICKS = "its load_state_dict() also moves the start of later passes"
_UNSTICK = "Call its set_epoch() before each epoch, or resume from a state saved between two."


def restore(
    runner: Runner, position: Position, attempt: Attempt, handles: SharedHandles
) -> Position | None:
    """See `Replay.run`."""
    kind: Any = StreamReplay if isinstance(runner, StreamRunner) else DatasetReplay
    instead: Position | None = kind(runner, position, attempt, handles).run()
    return instead


class Recorder:
    """This one serves `Pool` and endless sources, which go on with new seeds."""

    def __init__(self, job: Job, position: Position, worker: int | None) -> None:
        self._job, self._position, self._worker = job, position, worker
        self._update: Update = {}

    def start(self, attempt: Attempt, handles: SharedHandles) -> None:
        """Open the job in a worker, and bring it to the position."""
        assert self._worker is not None
        self._job.open(self._worker, self._position.salt)

    def load(self, request: Request, arena: Arena) -> Any:
        return self._job.errors.with_retries(lambda: self._job.load(request(), arena), Signal.END)

    def take_update(self) -> Update:
        update, self._update = self._update, {}
        return update


class _Anchoring(Recorder):
    runner: Runner
    _affordable_at = 0.0
    _reported: frozenset[str] = frozenset()

    def start(self, attempt: Attempt, handles: SharedHandles) -> None:
        assert self._worker is not None
        position, self._attempt = self._position, attempt
        self.runner.open(self._worker)
        is_new = not (position.progress.steps or position.origin)
        if not is_new and (instead := restore(self.runner, position, attempt, handles)):
            raise WorkerExit(RetireRequest(Attempt(), instead))

    def _take_anchor(self, *, with_state: bool) -> Anchor | None:
        """Return None while anchors have used up their share of the time."""
        if (began := time.monotonic()) < self._affordable_at:
            return None
        anchor = self.runner.anchor(with_state=with_state)
        due = (
            max(self._affordable_at, began - _BURST / _SHARE) + (time.monotonic() - began) / _SHARE
        )
        # From an older one, the way would be too long.
        self._affordable_at = min(due, began + self._job.errors.policy.replay_timeout / 4)
        return anchor

    def _report_draws(self, before: States, after: States) -> None:
        """Let the trainer see whether all workers draw the same from a generator."""
        if len(self._reported) < _MOST_REPORTED and before != after:
            moved = {path for path in after if after[path] != before.get(path)} - self._reported
            self._reported |= moved
            for path in sorted(moved)[:_MOST_REPORTED]:
                checksum = fingerprint(pickle.loads(after[path]), 0)
                self._job.errors.notify(GeneratorUsed(path, checksum))


class MapRecorder(_Anchoring):
    """A position is mostly just the generators' states. The witness shows whether it is."""

    runner: MapRunner
    _latest: Anchor | None = None
    _origin: Anchor | None = None  # until it has been sent
    _first_random: RandomState | None = None  # until the first batch is done

    def __init__(self, job: Job, position: Position, worker: int | None) -> None:
        super().__init__(job, position, worker)
        self.runner = MapRunner(job, position, worker)
        self._has_state = job.has_source_state()
        self._loaded = self._passed_over = self._due_step = 0
        self._due = 0.0

    def start(self, attempt: Attempt, handles: SharedHandles) -> None:
        super().start(attempt, handles)
        self._watcher = Watcher()
        self._latest = self._update["latest"] = self._take_anchor(with_state=self._has_state)
        assert self._latest is not None and self._latest.random is not None
        self._own_at_start, self._update["varies"] = self._latest.random.own, self.runner.varies
        if not self.runner.steps:
            self._origin = self._latest._replace(state=None, counters={})
            self._first_random = self._latest.random

    def load(self, request: Request, arena: Arena) -> Any:
        self._loaded += 1
        if self._loaded < self._due_step and self.runner.ended_at < self._due:
            return self.runner.step(request, arena, checked=False)
        # The trainer draws between two batches that it loads itself.
        anchor = self._take_anchor(with_state=True) if self._worker is None else self._latest
        if anchor is None:
            return self.runner.step(request, arena, checked=False)
        began, is_clean = time.monotonic(), False
        anchor = anchor._replace(before=self.runner.now, counters=self.runner.own.numbers())
        try:
            batch = self.runner.step(request, arena, checked=True)
            is_clean = not self._job.errors.skips
            return batch
        finally:
            self._note_witness(anchor._replace(first=self.runner.now), is_clean, began)

    def take_update(self) -> Update:
        latest, first, self._first_random = self._latest, self._first_random, None
        if first is not None and self._worker is not None:
            now = self.runner.capture()  # an anchor may be too dear, in one worker and not another
            self._job.errors.notify(FirstDraws(first.drawn_until(now)))
            self._report_draws(first.own, now.own)
        if self._worker is None:
            pass
        elif (
            latest
            and not (self._has_state or self.runner.watched)
            and self.runner.own.are_still_none()
            and not self.runner.own.watch.has_changed_number()
        ):
            if self._watcher.has_moved() and (state := RandomState(rng.capture(), {})) != latest[1]:
                self._latest = self._update["latest"] = Anchor(latest.before, state)
        else:
            self._latest = anchor = self._take_anchor(with_state=self._has_state)
            if not (latest and anchor and latest[1:] == anchor[1:]) and (latest or anchor):
                self._update["latest"] = anchor
            if anchor and anchor.random and not self._position.progress.steps:
                self._report_draws(self._own_at_start, anchor.random.own)
        update, self._update = self._update, {}
        return update

    def _note_witness(self, witness: Anchor, is_clean: bool, began: float) -> None:
        """A batch in which something failed may not fail again, so a clean one is preferred."""
        self._passed_over += 1
        if not is_clean and self._loaded > 2 and self._passed_over < _MOST_PASSED_OVER:
            return
        self.runner.watch_what_has_moved()
        before, watched = witness.counters, self.runner.watched
        numbers = {slot: before[slot] for slot in before if slot[0] in watched}
        witness = witness._replace(counters=numbers, changed=self.runner.baseline.changes())
        self._update |= {"witness": witness, "progress": witness.first}
        if self._origin is not None:
            self._update["origin"], self._origin = self._origin._replace(first=witness.first), None
        assert witness.first is not None
        now = time.monotonic()
        checking = now - began - (witness.first.seconds - witness.before.seconds)
        # State shows more clearly after many batches, however quick those are.
        self._passed_over, self._due_step = 0, 4 * self._loaded - 2
        self._due = now + max(_WITNESS_SECONDS, checking / _WITNESS_SHARE)


class StreamRecorder(_Anchoring):
    runner: StreamRunner

    def __init__(self, job: Job, position: Position, worker: int | None) -> None:
        super().__init__(job, position, worker)
        self.runner = StreamRunner(job, position, worker)
        self._attempt = Attempt()
        self._edge = None if worker is None else position.edge
        self._origin: Anchor | None = None
        self._has_state = position.witness is not None
        self._due = 0.0
        self._update["entropy"] = self.runner.seeds.entropy

    def start(self, attempt: Attempt, handles: SharedHandles) -> None:
        super().start(attempt, handles)
        self.runner.seeds.arrive()
        origin, self._watcher = self._position.origin, Watcher()
        if origin is None and not self.runner.steps:
            origin = self._update["origin"] = self.runner.anchor(with_state=False)
        self._origin = origin if origin and not origin.first else None
        self._own_before: States = {}

    def load(self, request: Request, arena: Arena) -> Any:
        runner, errors, witness = self.runner, self._job.errors, None
        if isinstance(decoded := request(), NewPass):
            self._set_edge(is_whole=False)
        elif runner.answers and time.monotonic() >= self._due and self._can_tell_its_place():
            witness = self._take_anchor(with_state=True)
        errors.retries_left = max(errors.retries_left - self._attempt.retries, 0)
        try:
            product = runner.step(lambda: decoded, arena)
        except Exception as error:
            self._retire_to_retry(error)
            self._record(witness)
            raise
        if runner.is_stuck(product):
            if self._worker is None:
                raise LoaderError(f"the stream cannot begin a new pass: {_STICKS}. {_UNSTICK}")
            raise WorkerExit(RetireRequest(Attempt(avoids_state=True, why=_STICKS)))
        self._record(witness)
        if product is Signal.END and runner.is_in_pass:
            self._set_edge(is_whole=True)
            self._update["new_starts"] = ()
        return product

    def _can_tell_its_place(self) -> bool:
        return self._job.has_source_state() and self._job.is_in_pass

    def _set_edge(self, *, is_whole: bool) -> None:
        edge = self.runner.end_pass(is_whole=is_whole)
        if self._worker is None:  # the trainer's copy is never new
            edge = edge._replace(state=self.runner.states.pickled(of_pass=False))
        self._edge = self._update["edge"] = edge

    def _record(self, witness: Anchor | None) -> None:
        runner, update, now = self.runner, self._update, self.runner.now
        self._attempt = Attempt()
        update["progress"] = now
        if runner.seeds.unsent:
            update["seeds"], runner.seeds.unsent = runner.seeds.unsent, []
        if now.answers == 1:
            if self._origin is not None:
                update["origin"], self._origin = self._origin._replace(first=now), None
            if self._edge is not None:
                update["pass_start"] = self._edge._replace(first=now)
            self._edge = update["edge"] = update["witness"] = None
            self._due = 0
        if witness is not None and witness.state is not None:
            update["witness"], self._has_state = witness._replace(first=now), True
            if now.answers > _MOST_PASSED_OVER:  # by then, a buffer shows
                self._due = time.monotonic() + _WITNESS_SECONDS
        if self._worker is None:
            return
        if self._has_state and (self._watcher.has_moved() or not runner.own.are_still_none()):
            update["latest"] = Anchor(Progress(), runner.capture())
        if now.answers == 2 and now.steps <= 3 and runner.is_in_pass and now.checksum is not None:
            self._job.errors.notify(StreamBegan(now.checksum))
        # Workers rightly share a shuffle at a pass's start, so only the second batch counts.
        if now.answers and now.steps <= 3:
            before, own = self._own_before, runner.own.capture()
            self._own_before = own
            self._report_draws(before, {path: own[path] for path in own if path in before})

    def _retire_to_retry(self, error: Exception) -> None:
        """A stream that has raised may have ended or moved on, so a retry needs a replay."""
        count = self._attempt.retries + 1
        if count <= self._job.errors.policy.retries and self._worker is not None:
            self._job.errors.pause_before_retry(error, count)
            raise WorkerExit(RetireRequest(Attempt(retries=count, error=exceptions.pack(error))))
