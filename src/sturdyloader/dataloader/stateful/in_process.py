"""The resumable iterator without workers. The trainer records and replays as a worker does."""

import contextlib
import itertools
from typing import Any

from torch.utils.data import IterableDataset

from sturdyloader.dataloader.in_process import InProcessIterator
from sturdyloader.dataloader.iterable_job import IterableJob
from sturdyloader.dataloader.map_job import MapJob
from sturdyloader.dataloader.stateful import places
from sturdyloader.dataloader.stateful.point import Epoch, ResumePoint
from sturdyloader.dataloader.stateful.resumable import seek
from sturdyloader.dataloader.stateful.samplers import Cursor
from sturdyloader.dataloader.stateful.state_format import State
from sturdyloader.engine.inline import Inline
from sturdyloader.engine.runtime import runtime_of, settings_of
from sturdyloader.errors import LoaderError
from sturdyloader.protocol.messages import CannotGoOn, WorkerExit
from sturdyloader.protocol.position import Anchor, Attempt, Journal, Position, Progress, Record
from sturdyloader.protocol.tasks import NewPass, Recovery
from sturdyloader.randomness import rng
from sturdyloader.randomness.own_generators import RandomState
from sturdyloader.recovery.recorders import MapRecorder, StreamRecorder, restore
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
        """`saved` is from mid-epoch. Otherwise `earlier` has run or restored the last epoch."""
        self._point = point
        self._epoch = epoch = point.epoch = Epoch(Cursor(point.samplers))
        then, workers = saved["epoch"] if saved else None, saved and saved["workers"]
        position = places.import_position(workers["places"][0]) if workers else None
        if then and position and position.pass_start:  # its __iter__ may draw
            point.samplers.restore(then["cursor"]["start"])
        super().__init__(loader, *settings_of(loader), is_recorded=True)
        self.wrap_sampler(epoch.cursor.follow)
        epoch.replacement_seed, at_start = self.base_seed, rng.capture()
        if then:
            draws = seek(self, loader, epoch, then)
            epoch.delivered = then["delivered"]
            # What workers had under way comes first.
            epoch.undelivered = {number: (number, 0) for number, _ in then["undelivered"]}
            again = [(number, draws[number]) for number in epoch.undelivered]
            self.wrap_sampler(lambda rest: itertools.chain(map(self._reissue, again), rest))
        assert self._job is not None
        new = Position(Journal())
        self._recorder = (StreamRecorder if self.iterable else MapRecorder)(
            self._job, position or new, None
        )
        runner = point.runner = self._recorder.runner
        self._has_state = self._job.has_source_state()
        self._begin_record(new)
        if isinstance(runner, StreamRunner) and position:
            self._resume_stream(runner, position, at_start)
        elif isinstance(runner, StreamRunner):
            if isinstance(earlier, StreamRunner):  # whose iterator may still be in use
                edge = earlier.edge(is_whole=False)
                runner.counters, runner.changed = edge.counters, edge.changed
                runner.resumed_at = earlier.resumed_at
            self._begin_pass()
        elif position:
            _restore_dataset(runner, position, between_epochs=False)
            point.positions = [position]
        elif then:  # or it would repeat the draws of the workers that saved the state
            runner.own.reseed(epoch.delivered)
        elif isinstance(earlier, MapRunner) and isinstance(runner, MapRunner):
            runner.own.wait_for(earlier.own.waiting)
            earlier.watch_what_has_moved()  # since its last anchor
            runner.watched, runner.counts_with = earlier.watched, earlier.counts_with
            runner.watch_what_has_moved()
            runner.baseline.changed.update(earlier.baseline.changes())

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

    def _begin_record(self, position: Position) -> None:
        self._record = Record(position, self.policy.replay_timeout)
        self._point.positions = [position]

    def _begin_pass(self) -> None:
        assert isinstance(self._job, IterableJob)
        self._inline.load(NewPass(None), self._run)
        self._job.raise_if_failed()

    def _resume_stream(self, runner: StreamRunner, position: Position, at_start: bytes) -> None:
        if (start := position.pass_start) is None:  # the source has ended already
            _restore_edge(runner, position)
            self._begin_record(position)
            return
        start = _with_globals(start, at_start)
        runner.at_first_fetch = rng.capture()  # the sampler has put them there
        is_there = _restore(runner, position._replace(pass_start=start, edge=None))
        runner.at_first_fetch = None
        runner.seeds.arrive()
        if is_there:
            self._begin_record(position._replace(edge=None, latest=None))
        else:
            runner.go_to(start._replace(random=None))
            self._begin_pass()


def restore_between_epochs(loader: Any, position: Position) -> Runner:
    """Do it as the state is loaded, since the trainer may then set its dataset's next epoch."""
    is_stream, (policy, checks) = isinstance(loader.dataset, IterableDataset), settings_of(loader)
    facts = loader.collate_fn, checks, loader.batch_sampler is not None, loader.drop_last
    job = (IterableJob if is_stream else MapJob)(loader.dataset, *facts)
    Inline(job, Recovery(), policy, runtime_of(loader))
    runner = (StreamRunner if is_stream else MapRunner)(job, position, None)
    if is_stream:
        _restore_edge(runner, position)
    else:
        _restore_dataset(runner, position, between_epochs=True)
    return runner


def _restore_edge(runner: Runner, position: Position) -> None:
    if position.edge is not None:
        edge = _with_globals(position.edge, rng.capture())
        _restore(runner, Position(position.journal, edge.before, edge=edge), between_epochs=True)


def _restore_dataset(runner: Runner, position: Position, *, between_epochs: bool) -> None:
    if not _restore(runner, position, between_epochs=between_epochs) and position.latest:
        runner.go_to(_with_globals(position.latest, None)._replace(state=None))


def _restore(runner: Runner, position: Position, *, between_epochs: bool = False) -> bool:
    """Return whether the source is there. Otherwise "reseed" goes on without it."""
    attempt, generators = Attempt(is_resume=True, between_epochs=between_epochs), rng.capture()
    try:
        return restore(runner, position, attempt, SharedHandles(runner.job)) is None
    except WorkerExit as ending:
        refusal = ending.message
        assert isinstance(refusal, CannotGoOn)
        text = f"the saved state cannot be resumed, as {refusal.problem}.\n{refusal.advice}"
        raise LoaderError(text) from None
    finally:
        rng.restore(generators)


def present_position(position: Position, runner: Runner, random: RandomState | None) -> Position:
    """Add what the trainer's copy of the source can tell only now."""
    if isinstance(runner, MapRunner):
        latest = runner.anchor(with_state=False)._replace(before=position.progress)
        state = runner.states.pickled(must_succeed=True)
        latest = latest._replace(state=state, changed=runner.baseline.changes())
        return position._replace(latest=latest._replace(random=random or latest.random))
    assert isinstance(runner, StreamRunner)
    state = runner.states.pickled(of_pass=False, must_succeed=True)
    edge = runner.edge(is_whole=False)._replace(state=state)
    if not runner.job.is_in_pass:
        return Position(position.journal, position.progress, edge=edge)
    latest = Anchor(runner.now, runner.capture(), runner.states.pickled(must_succeed=True))
    start = position.pass_start or position.edge
    return position._replace(pass_start=start, edge=edge, latest=latest)


def _at_witness(witness: Anchor, request: Any) -> Position:
    """The trainer draws between two batches, so no more than one can be loaded again."""
    with contextlib.suppress(Exception):  # an index need not be picklable without workers
        journal = Journal([(witness.before.steps, codec.dumps(request), ())])
        return Position(journal, witness.first or Progress(), witness=witness)
    return Position(Journal())


def _with_globals(anchor: Anchor, generators: bytes | None) -> Anchor:
    """The global generators are the trainer's, which has its own record of them."""
    return anchor._replace(
        random=RandomState(generators, anchor.random.own if anchor.random else {})
    )
