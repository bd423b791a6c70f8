"""Loading batches from an iterable dataset, with checks and around its bad items."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterDataPipe

from sturdyloader.bad_samples import checking, culprits
from sturdyloader.bad_samples.skipping import HOLE, SkippingReader
from sturdyloader.dataloader.dataset_job import DatasetJob
from sturdyloader.errors import BadBatch
from sturdyloader.objects import walking
from sturdyloader.protocol.samples import SampleRef
from sturdyloader.protocol.status_page import Phase, StatusPage
from sturdyloader.protocol.tasks import NewPass, Signal
from sturdyloader.recovery import source_state
from sturdyloader.torch_private import base_iterators as torch_iterators
from sturdyloader.torch_private import worker_setup as torch_workers
from sturdyloader.transport.arena import Arena

_LOAD = Phase.LOAD


Item = tuple[int, Any]  # with its number in the stream


class IterableJob(DatasetJob):
    """A request is the number of samples in a batch, or `NewPass`."""

    _fetcher: Any = None
    _iterator: Any = None
    _failure: Exception | None = None
    _builder: "StreamBatchBuilder | None" = None

    def adopt(self, fetcher: Any) -> None:
        """Go on with a pass that torch has begun."""
        self._fetcher, self._iterator = fetcher, torch_iterators.iterator_of(fetcher)
        if self._is_guarded:
            reader = SkippingReader(self._iterator, self.errors, finite=True)
            self._builder = StreamBatchBuilder(self, reader, self.stream_name)

    @property
    def is_in_pass(self) -> bool:
        builder = self._builder
        return not (self._fetcher is None or self._fetcher.ended or (builder and builder.has_ended))

    def end_pass(self) -> None:
        self._fetcher = self._failure = self._iterator = self._builder = None

    def has_source_state(self) -> bool:
        if isinstance(self.dataset, IterDataPipe):
            return False
        return source_state.is_kept(self.dataset) or source_state.is_kept(self._iterator)

    def source_state(self, *, of_pass: bool = True) -> Any:
        """Between passes, only the dataset has one."""
        builder = self._builder
        if not self.has_source_state():
            return None
        if not (of_pass and self.is_in_pass):
            return (state, (), None) if (state := source_state.save(self.dataset)) else None
        if builder is not None and not builder.reader.is_in_step:
            return None
        states = source_state.save(self.dataset), source_state.save(self._distinct_iterator())
        return (*states, builder.reader.taken if builder else 0)

    def resume(self, state: Any) -> None:
        source_state.restore(self.dataset, state[0])
        if state[2] is None:
            return
        self._begin()
        source_state.restore(self._distinct_iterator(), state[1])
        if self._builder is not None:
            self._builder.reader.taken = state[2]

    def load(self, request: Any, arena: Arena) -> Any:
        self._arena = arena
        if isinstance(request, NewPass):
            self.page.enter(_LOAD)
            torch_workers.seed_data_pipe(self.dataset, request.seed)
            self._begin()
            return None
        self.raise_if_failed()
        if self._fetcher is not None:
            self.page.enter(_LOAD)
            try:
                if self._builder is not None:
                    return self._builder.batch(request)
                return self._fetcher.fetch(_Positions(request, self.page))
            except StopIteration:
                self._fetcher = None
        return Signal.END

    def raise_if_failed(self) -> None:
        """Raise what `__iter__` has raised, once."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def _begin(self) -> None:
        self.end_pass()
        arguments = self.dataset, self.batched, self.finish, self.drop_last
        try:
            self.adopt(torch_iterators.iterable_fetcher(*arguments))
        except Exception as error:  # this request has no result, so the next one carries it
            self._failure = error

    def _distinct_iterator(self) -> Any:
        return None if self._iterator is self.dataset else self._iterator


@dataclass(frozen=True)
class _Positions:
    """Stands for a batch's indices, and notes each step as torch's fetcher takes it."""

    count: int
    page: StatusPage

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[None]:
        for position in range(self.count):
            self.page.enter(_LOAD, position)
            yield None


@dataclass
class StreamBatchBuilder:
    job: DatasetJob
    reader: SkippingReader
    stream: str  # its name in messages
    has_ended: bool = False

    def batch(self, size: int) -> Any:
        """Raises `StopIteration` at the end."""
        items: list[Item] = []
        while True:
            self._top_up(items, size)
            if not items or (self.job.drop_last and len(items) < size):
                raise StopIteration
            copies = [(number, self.job.backup(item)) for number, item in items]
            try:
                batch = self._finish([item for _, item in items], final=True)
            except Exception as error:
                failure = error
            else:
                self.reader.note_good(copies[-1])
                return batch
            bad = self._leave_out_culprits(copies, failure)
            items = self._filled([HOLE if item[0] in bad else item for item in copies])

    def _top_up(self, items: list[Item], size: int) -> None:
        while len(items) < size and not self.has_ended:
            places: list[Any] = list(items)
            while len(places) < size and not self.has_ended:
                self.job.page.enter(Phase.LOAD, len(places))
                try:
                    item = self.reader.take(lambda _: self._name(self.reader.taken - 1))
                except StopIteration:
                    self.has_ended = True
                else:
                    places.append(item if item is HOLE else (self.reader.taken - 1, item))
            items[:] = self._filled(places)

    def _filled(self, places: list[Any]) -> list[Item]:
        good = [item for item in places if item is not HOLE]
        if not self.reader.fills_holes or len(good) == len(places):
            return good
        if not good:
            return [item for _ in places if (item := self.reader.filling()) is not HOLE]
        return [
            walking.snapshot(good[place % len(good)]) if item is HOLE else item
            for place, item in enumerate(places)
        ]

    def _leave_out_culprits(self, items: list[Item], error: Exception) -> set[int]:
        def try_alone(position: int) -> None:
            self._finish([self.job.backup(items[position][1])], final=False)

        bad: set[int] = set()
        positions, carries_on = range(len(items)), self.job.errors.carries_on
        for position, fault in culprits.behind(error, positions, try_alone, carries_on=carries_on):
            if (number := items[position][0]) not in bad:
                bad.add(number)
                self.job.page.enter(Phase.LOAD, position)
                if isinstance(fault, BadBatch):
                    checking.attach_sample(fault, self._name(number))
                self.reader.leave_out(fault, self._name(number))
        if bad:
            return bad
        if isinstance(error, BadBatch):
            checking.attach_sample(
                error, SampleRef(f"the batch from {self._name(items[0][0]).text} on")
            )
        raise error

    def _finish(self, items: list[Any], *, final: bool) -> Any:
        return self.job.finish(items if self.job.batched else items[0], final)

    def _name(self, number: int) -> SampleRef:
        return SampleRef(f"item {number} of {self.stream}")
