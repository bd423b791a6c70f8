"""The iterator with workers that keeps a resume point, and can begin at a saved one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sturdyloader.dataloader.in_process import with_replacements
from sturdyloader.dataloader.iterators import WorkerIterator
from sturdyloader.dataloader.stateful import places
from sturdyloader.dataloader.stateful.point import Epoch, ResumePoint
from sturdyloader.dataloader.stateful.samplers import Cursor
from sturdyloader.dataloader.stateful.state_format import EpochState, State
from sturdyloader.engine.delivery import Result
from sturdyloader.engine.runtime import settings_of
from sturdyloader.engine.worker_group import WorkerGroup
from sturdyloader.protocol.position import Attempt, Journal, Position
from sturdyloader.protocol.tasks import JobSpec
from sturdyloader.randomness import rng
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
            for task_id in self._open_tasks:  # the next epoch goes on from where these end
                self._note_position(self._group.wait_for(task_id))
        super().before_epoch(first=first)
        self._point.before_batch = None
        if self._saved is not None and self._saved["epoch"] is None:
            # Persistent workers keep their seed, so the draw of a new one is undone.
            self._point.samplers.restore(self._saved["samplers"])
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
        point.before_last_batch, point.before_batch = point.before_batch, None
        return batch

    def next_batch(self) -> Any:
        try:
            return super().next_batch()
        except StopIteration:
            self._point.epoch = None
            raise

    def _start_workers(self, loader: AnyLoader) -> WorkerGroup:
        point, saved = self._point, self._saved
        point.positions = [Position(Journal())] * self._worker_count
        if (workers := saved and saved["workers"]) and workers["seeds"]:
            self.base_seed, self.shared_seed = workers["seeds"]
            point.positions = [places.import_position(place) for place in workers["places"]]
        elif saved and saved["epoch"]:  # other workers, which must not repeat the old numbers
            salt = rng.derive(saved["epoch"]["delivered"])
            point.positions = [Position(Journal(), salt=salt)] * self._worker_count
        point.seeds = self.base_seed, self.shared_seed
        return super()._start_workers(loader)

    def _spec(self) -> JobSpec:
        saved = self._saved
        attempt = Attempt(is_resume=bool(saved), between_epochs=bool(saved and not saved["epoch"]))
        return replace(super()._spec(), positions=tuple(self._point.positions), attempt=attempt)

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
        draws = seek(self, loader, epoch, then)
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
        self._note_position(result)
        return super()._advance(result)

    def _note_position(self, result: Result) -> None:
        if result.position is not None:
            self._point.positions[result.worker] = result.position


def seek(iterator: Any, loader: AnyLoader, epoch: Epoch, then: EpochState) -> dict[int, Any]:
    cursor, epoch.replacement_seed = epoch.cursor, then["spare seed"]

    def begin() -> Iterator[Any]:
        return with_replacements(torch_iterators.indices_of(loader), iterator, then["spare seed"])

    draws = cursor.seek(then["cursor"], begin, {number for number, _ in then["undelivered"]})
    iterator.wrap_sampler(lambda _: cursor)
    return draws
