"""Iterators that keep a resume point, and can begin at a saved one."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from sturdyloader.dataloader.iterable_job import IterableJob
from sturdyloader.dataloader.iterators import InProcessIterator, WorkerIterator, with_replacements
from sturdyloader.dataloader.stateful import places
from sturdyloader.dataloader.stateful.point import Epoch, ResumePoint
from sturdyloader.dataloader.stateful.samplers import Cursor
from sturdyloader.dataloader.stateful.state_format import EpochState, State, StreamState
from sturdyloader.engine.delivery import Result
from sturdyloader.engine.runtime import settings_of
from sturdyloader.engine.worker_group import WorkerGroup
from sturdyloader.errors import LoaderError
from sturdyloader.objects.checksum import fingerprint
from sturdyloader.protocol.tasks import JobSpec
from sturdyloader.randomness import rng
from sturdyloader.recovery import source_state
from sturdyloader.recovery.own_states import Restorer
from sturdyloader.torch_private import base_iterators as torch_iterators
from sturdyloader.torch_private.base_iterators import AnyLoader


class ResumableWorkers(WorkerIterator):
    def __init__(self, loader: AnyLoader, point: ResumePoint, saved: State | None) -> None:
        self._point = point
        self._saved = saved
        self._again: list[int] = []  # the numbers of the draws that are being submitted again
        super().__init__(loader, *settings_of(loader))
        self._saved = None

    def before_epoch(self, *, first: bool) -> None:
        if not first and self._group.is_open:
            with contextlib.suppress(LoaderError):
                for task_id in self._open_tasks:  # the next epoch goes on from where these end
                    self._note_checkpoint(self._group.wait_for(task_id))
        super().before_epoch(first=first)
        self._point.before_batch = None
        if self._saved is not None and self._saved["epoch"] is None:
            self._point.samplers.restore(
                self._saved["samplers"]
            )  # persistent workers keep their seed
        self._epoch = self._point.epoch = Epoch(Cursor(self._point.samplers), self.base_seed)

    def __next__(self) -> Any:
        point = self._point
        point.before_batch = point.before_batch or point.snapshot()
        try:
            batch = super().__next__()
        except KeyboardInterrupt:
            del self, point  # or a kept traceback would keep the workers running
            raise
        except Exception:
            if self._handover.is_settled:
                point.before_batch = None
            raise
        point.before_batch = None
        return batch

    def next_batch(self) -> Any:
        try:
            return super().next_batch()
        except StopIteration:
            self._point.epoch = None
            raise

    def _start_workers(self, loader: AnyLoader) -> WorkerGroup:
        point, saved = self._point, self._saved
        point.checkpoints, point.results = [{} for _ in range(self._worker_count)], 0
        if workers := saved and saved["workers"]:
            self.base_seed, self.shared_seed = workers["seeds"]
            point.checkpoints = [places.import_checkpoint(place) for place in workers["places"]]
            point.results = workers["results"]
        elif saved and saved["epoch"]:  # other workers, which must not repeat the old numbers
            self.base_seed = rng.derive(self.base_seed, saved["epoch"]["delivered"])
            point.checkpoints = [{"follows others": b"yes"} for _ in point.checkpoints]
        point.seeds = self.base_seed, self.shared_seed
        return super()._start_workers(loader)

    def _spec(self) -> JobSpec:
        # A generation that no worker has had, for the generators that a dataset owns.
        generation = self._point.results << 16
        checkpoints = tuple(self._point.checkpoints)
        return replace(super()._spec(), checkpoints=checkpoints, generation=generation)

    def _start_epoch(self, loader: AnyLoader, *, first: bool) -> None:
        epoch, saved = self._epoch, self._saved
        epoch.round_robin = self._round_robin
        if saved is None or saved["epoch"] is None:
            epoch.pass_seed = None if first and saved is None else self.shared_seed
            super()._start_epoch(loader, first=first and saved is None)
            return
        then = saved["epoch"]
        epoch.delivered, epoch.pass_seed = then["delivered"], then["pass seed"]
        same_workers = saved["workers"] is not None
        if same_workers:
            self._round_robin.turn, self._round_robin.active[:] = then["rota"]
            epoch.answered = set(then["answered"])
        if self.iterable:
            self._begin_passes(set(range(self._worker_count)) - epoch.answered, epoch.pass_seed)
        draws = _seek(self, loader, epoch, then)
        self._again = [number for number, _ in then["undelivered"]]
        for number, worker in then["undelivered"]:
            self._submit(
                draws[number], worker if same_workers else self._round_robin.next_in_turn()
            )
        if not self.iterable:
            for _ in range(self._window - len(draws)):
                self._submit_next()

    def _wrap(self, sampler: Iterator[Any]) -> Iterator[Any]:
        return self._epoch.cursor.follow(super()._wrap(sampler))

    def _submit(self, index: Any, worker: int) -> int:
        number = self._again.pop(0) if self._again else self._epoch.cursor.drawn - 1
        task_id = super()._submit(index, worker)
        self._epoch.undelivered[task_id] = number, worker
        return task_id

    def _advance(self, result: Result) -> Exception | None:
        epoch = self._epoch
        del epoch.undelivered[result.task_id]
        epoch.delivered += not result.ends_pass
        epoch.answered.add(result.worker)
        self._note_checkpoint(result)
        return super()._advance(result)

    def _note_checkpoint(self, result: Result) -> None:
        self._point.results += 1
        if result.checkpoint is not None:
            self._point.checkpoints[result.worker] = result.checkpoint


class ResumableInProcess(InProcessIterator):
    restorer: Restorer | None = None

    def __init__(self, loader: AnyLoader, point: ResumePoint, saved: State | None) -> None:
        self._point = point
        self._epoch = epoch = point.epoch = Epoch(Cursor(point.samplers))
        then = saved["epoch"] if saved else None
        stream = then["stream"] if then else None
        is_stream = isinstance(loader.dataset, IterableDataset)
        if then and stream:
            source_state.restore(loader.dataset, stream["start"] if stream["state"] is None else ())
            point.own.restore(places.import_states(stream["own"]))
            point.samplers.restore(then["cursor"]["start"])
        epoch.own_at_start = point.own.capture() if is_stream else {}
        epoch.dataset_at_start = source_state.snapshot(loader.dataset) if is_stream else ()
        super().__init__(loader, *settings_of(loader), needs_job=is_stream)
        self.wrap_sampler(epoch.cursor.follow)
        epoch.replacement_seed = self.base_seed
        epoch.job = self._job if isinstance(self._job, IterableJob) else None
        if saved and then:
            draws = _seek(self, loader, epoch, then)
            epoch.delivered = then["delivered"]
            # What workers had under way comes first.
            epoch.undelivered = {number: (number, 0) for number, _ in then["undelivered"]}
            again = [(number, draws[number]) for number in epoch.undelivered]
            self.wrap_sampler(lambda rest: itertools.chain(map(self._reissue, again), rest))
            if stream:
                self._find_place(stream, saved["dataset"], loader)

    def __next__(self) -> Any:
        point = self._point
        if self.iterable:
            point.is_lost = True  # half a batch cannot be put back into a stream
        else:
            point.before_batch = point.snapshot(with_generators=True)
        try:
            batch = super().__next__()
        except Exception as error:
            point.epoch = None if isinstance(error, StopIteration) else point.epoch
            point.before_batch, point.is_lost = None, False
            raise
        point.before_batch, point.is_lost = None, False
        return batch

    def _reissue(self, draw: tuple[int, Any]) -> Any:
        del self._epoch.undelivered[draw[0]]
        return draw[1]

    def _fetch(self, index: Any) -> Any:
        if self.iterable or self.restorer is None or self.restorer.is_done:
            batch = super()._fetch(index)
        else:
            index = list(index) if self.batched and isinstance(index, Iterator) else index
            batch = self.restorer.load(functools.partial(super()._fetch, index))
        self._epoch.delivered += 1
        if self.iterable:
            self._epoch.checksum = fingerprint(batch, self._epoch.checksum)
        return batch

    def _find_place(self, stream: StreamState, dataset: Any, loader: AnyLoader) -> None:
        epoch = self._epoch
        assert epoch.job is not None
        epoch.dataset_at_start, delivered = stream["start"], epoch.delivered
        if stream["ended"]:
            source_state.restore(loader.dataset, dataset)
            epoch.job.end()
        elif stream["state"] is not None:
            epoch.job.resume(stream["state"])
        else:
            index = [None] * (loader.batch_size or 1)
            for _ in range(epoch.cursor.drawn):
                with contextlib.suppress(Exception):  # the saved run has raised it already
                    self._fetch(index)
            if epoch.checksum != stream["checksum"]:
                raise LoaderError(
                    "the saved state cannot be resumed, because the dataset does not yield the "
                    "batches that it did then. Give it state_dict() and load_state_dict(). Or, if "
                    "it shares the global generators with the trainer, use num_workers=1."
                )
        epoch.delivered, epoch.checksum = delivered, stream["checksum"]


def _seek(iterator: Any, loader: AnyLoader, epoch: Epoch, then: EpochState) -> dict[int, Any]:
    cursor, epoch.replacement_seed = epoch.cursor, then["spare seed"]

    def begin() -> Iterator[Any]:
        return with_replacements(torch_iterators.indices_of(loader), iterator, then["spare seed"])

    draws = cursor.seek(then["cursor"], begin, {number for number, _ in then["undelivered"]})
    iterator.wrap_sampler(lambda _: cursor)
    return draws
