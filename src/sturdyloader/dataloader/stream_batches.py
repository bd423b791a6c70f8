"""Making batches of an iterable dataset's items with checks, and around the bad ones."""

from dataclasses import dataclass
from typing import Any

from sturdyloader.contract.samples import SampleRef
from sturdyloader.dataloader.dataset_job import DatasetJob
from sturdyloader.errors import BadBatch
from sturdyloader.loading import checking, culprits
from sturdyloader.loading.skipping import HOLE, SkippingReader
from sturdyloader.processes.status import Phase

Item = tuple[int, Any]  # with its number in the stream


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
            checking.snapshot(good[place % len(good)]) if item is HOLE else item
            for place, item in enumerate(places)
        ]

    def _leave_out_culprits(self, items: list[Item], error: Exception) -> set[int]:
        def try_alone(position: int) -> None:
            self._finish([self.job.backup(items[position][1])], final=False)

        bad: set[int] = set()
        if culprits.is_searchable(error, self.job.errors.carries_on):
            search = culprits.failing_alone(range(len(items)), try_alone, type(error))
            for position, fault in search if len(items) > 1 else [(0, error)]:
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
