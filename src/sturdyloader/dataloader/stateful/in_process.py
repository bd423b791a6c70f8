"""The resumable iterator without workers. The trainer records and replays as a worker does."""

import contextlib
import itertools
from typing import Any

from sturdyloader.dataloader.iterators import InProcessIterator
from sturdyloader.dataloader.stateful import places
from sturdyloader.dataloader.stateful.point import Epoch, ResumePoint
from sturdyloader.dataloader.stateful.resumable import seek
from sturdyloader.dataloader.stateful.samplers import Cursor
from sturdyloader.dataloader.stateful.state_format import State
from sturdyloader.engine.runtime import settings_of
from sturdyloader.errors import LoaderError
from sturdyloader.protocol.messages import CannotGoOn, WorkerExit
from sturdyloader.protocol.position import Anchor, Attempt, Journal, Position, Progress, Record, Run
from sturdyloader.protocol.tasks import NewPass
from sturdyloader.randomness import rng
from sturdyloader.randomness.own_generators import RandomState
from sturdyloader.recovery.recorders import MapRecorder, StreamRecorder
from sturdyloader.recovery.replay import Replay
from sturdyloader.recovery.runner import MapRunner, Request, Runner, StreamRunner
from sturdyloader.recovery.shared_handles import SharedHandles
from sturdyloader.torch_private.base_iterators import AnyLoader
from sturdyloader.transport import codec
from sturdyloader.transport.arena import Arena

_MOST_GENERATORS = 64  # of the dataset's own, whose states are worth taking before each batch


class ResumableInProcess(InProcessIterator):
    _recorder: MapRecorder | StreamRecorder

    def __init__(
        self, loader: AnyLoader, point: ResumePoint, saved: State | None, earlier: Runner | None
    ) -> None:
        """`earlier` has run the epoch before."""
        self._point = point
        self._epoch = epoch = point.epoch = Epoch(Cursor(point.samplers))
        then, workers = saved and saved["epoch"], saved and saved["workers"]
        position = places.import_position(workers["places"][0]) if workers else None
        if then and position and position.pass_start:  # its __iter__ may draw
            point.samplers.restore(then["cursor"]["start"])
        super().__init__(loader, *settings_of(loader), is_recorded=True)
        self.wrap_sampler(epoch.cursor.follow)
        epoch.replacement_seed = self.base_seed
        self._attempt = Attempt(is_resume=True, between_epochs=not then)
        if self.iterable:
            self._start_stream(position, earlier, is_under_way=bool(then))
        if then:
            draws = seek(self, loader, epoch, then)
            epoch.delivered = then["delivered"]
            # What workers had under way comes first.
            epoch.undelivered = {number: (number, 0) for number, _ in then["undelivered"]}
            again = [(number, draws[number]) for number in epoch.undelivered]
            self.wrap_sampler(lambda rest: itertools.chain(map(self._reissue, again), rest))
        if not self.iterable:
            self._start_dataset(position, earlier, follows_workers=bool(then and not position))
        elif then and position and position.pass_start:
            self._replay_pass(position)

    def __next__(self) -> Any:
        point, runner = self._point, self._recorder.runner
        # Half a batch cannot be put back into a stream, or into a dataset's own state.
        if self.iterable or self._has_state or runner.own.count > _MOST_GENERATORS:
            before, point.is_lost = point.snapshot(), True
        else:
            before = point.before_batch = point.snapshot(RandomState.capture(runner.own))
        try:
            batch = super().__next__()
        except Exception as error:
            point.epoch = None if isinstance(error, StopIteration) else point.epoch
            point.before_batch, point.is_lost = None, False
            raise
        point.before_last_batch, point.before_batch, point.is_lost = before, None, False
        return batch

    def _reissue(self, draw: tuple[int, Any]) -> Any:
        del self._epoch.undelivered[draw[0]]
        return draw[1]

    def _fetch(self, index: Any) -> Any:
        batch = super()._fetch(index)
        self._epoch.delivered += 1
        return batch

    def _run(self, request: Request, arena: Arena) -> Any:
        try:
            return self._recorder.load(request, arena)
        finally:
            update = self._recorder.take_update()
            if self.iterable:
                self._record.add(codec.dumps(request()), {}, update)
                self._point.positions = [self._record.position()]
            elif witness := update.get("witness"):
                self._point.positions = [_at_witness(witness, request())]

    def _use(self, recorder: MapRecorder | StreamRecorder, position: Position) -> None:
        self._recorder, self._point.runner = recorder, recorder.runner
        self._record = Record(position, self.policy.replay_timeout)
        self._point.positions = [position]
        self._has_state = recorder.runner.job.has_source_state()

    def _restore(self, position: Position) -> bool:
        """Return whether the source is there. Otherwise "reseed" goes on without it."""
        runner, generators = self._recorder.runner, rng.capture()
        try:
            return Replay(runner, position, self._attempt, SharedHandles(runner.job)).run() is None
        except WorkerExit as ending:
            refusal = ending.message
            assert isinstance(refusal, CannotGoOn)
            text = f"the saved state cannot be resumed, as {refusal.problem}.\n{refusal.advice}"
            raise LoaderError(text) from None
        finally:
            rng.restore(generators)
            runner.job.errors.begin()

    def _start_dataset(
        self, position: Position | None, earlier: Runner | None, *, follows_workers: bool
    ) -> None:
        assert self._job is not None
        self._use(MapRecorder(self._job, new := Position(Journal()), None), position or new)
        runner = self._recorder.runner
        if position is not None and not self._restore(position) and position.latest:
            runner.go_to(position.latest._replace(state=None))
        elif follows_workers:  # or it would repeat their draws
            runner.own.reseed(self._epoch.delivered)
        elif position is None and earlier is not None:
            runner.own.wait_for(earlier.own.waiting)

    def _start_stream(
        self, position: Position | None, earlier: Runner | None, *, is_under_way: bool
    ) -> None:
        assert self._job is not None
        start = position.pass_start if position and is_under_way else None
        new = Position(Journal())
        self._use(StreamRecorder(self._job, position if position and start else new, None), new)
        runner = self._recorder.runner
        assert isinstance(runner, StreamRunner)
        if start is not None:
            runner.go_to(_for_the_trainer(start))
            runner.step(lambda: NewPass(None), Arena())
            return
        if position and position.edge:
            own = position.edge.random.own if position.edge.random else {}
            edge = position.edge._replace(random=RandomState(rng.capture(), own))
            self._restore(Position(position.journal, edge.before, edge=edge))
            runner.steps = runner.answers = 0
            runner.seconds = 0
        elif isinstance(earlier, StreamRunner):
            edge = earlier.end_pass(is_whole=False)
            runner.counters, runner.changed = dict(edge.counters), edge.changed
        runner.seeds.arrive()
        if not is_under_way:  # or else its pass has ended already
            self._begin_pass()

    def _begin_pass(self) -> None:
        self._inline.load(NewPass(None), self._run)
        self._job.raise_if_failed()  # type: ignore[union-attr]

    def _replay_pass(self, position: Position) -> None:
        """The pass has been begun, and the sampler has put the global generators back."""
        runner, start = self._recorder.runner, position.pass_start
        assert isinstance(runner, StreamRunner) and start is not None
        begun = Anchor(runner.now._replace(seconds=start.before.seconds), first=start.first)
        is_there = self._restore(position._replace(pass_start=begun, edge=None))
        runner.seeds.arrive()
        if is_there:
            self._use(self._recorder, position._replace(edge=None, latest=None))
        else:
            runner.go_to(_for_the_trainer(start))
            self._begin_pass()


def present_position(position: Position, runner: Runner, random: RandomState | None) -> Position:
    """Add what the trainer's copy of the source can tell only now."""
    if isinstance(runner, MapRunner):
        state = runner.states.pickled(must_succeed=True)
        return position._replace(
            latest=Anchor(position.progress, random or runner.capture(), state)
        )
    assert isinstance(runner, StreamRunner)
    edge = runner.edge(is_whole=False)._replace(state=runner.states.of_dataset())
    if not runner.job.is_in_pass:
        return Position(position.journal, position.progress, edge=edge)
    latest = Anchor(runner.now, runner.capture(), runner.states.pickled(must_succeed=True))
    start = position.pass_start or position.edge
    return position._replace(pass_start=start, edge=edge, latest=latest)


def _at_witness(witness: Anchor, request: Any) -> Position:
    """The trainer draws between two batches, so no more than one can be loaded again."""
    with contextlib.suppress(Exception):  # an index need not be picklable without workers
        journal = Journal([Run(witness.before.steps, codec.dumps(request))])
        return Position(journal, witness.first or Progress(), witness=witness)
    return Position(Journal())


def _for_the_trainer(anchor: Anchor) -> Anchor:
    """The global generators are the trainer's, which has its own record of them."""
    return anchor._replace(random=anchor.random and anchor.random._replace(of_globals=None))
