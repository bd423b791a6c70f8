"""Making batches of an iterable dataset's items with checks, and around the bad ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sturdyloader.contract.samples import SampleRef
from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.loading import checking
from sturdyloader.loading.skipping import HOLE, SkippingReader
from sturdyloader.processes.status import Phase, StatusPage
from sturdyloader.worker.error_handler import ErrorHandler

Item = tuple[int, Any]  # with its number in the stream


@dataclass
class StreamBatchBuilder:
    """`finish` collates and checks, and `backup` keeps an item safe from that."""

    reader: SkippingReader
    finish: Callable[[list[Any], bool], Any]
    backup: Callable[[Any], Any]
    page: StatusPage
    errors: ErrorHandler
    stream: str
    drop_last: bool
    has_ended: bool = False

    def batch(self, size: int) -> Any:
        """Raises `StopIteration` at the end."""
        items: list[Item] = []
        while True:
            self._top_up(items, size)
            if not items or (self.drop_last and len(items) < size):
                raise StopIteration
            copies = [(number, self.backup(item)) for number, item in items]
            try:
                batch = self.finish([item for _, item in items], True)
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
                self.page.enter(Phase.LOAD, len(places))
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
        is_check, bad = isinstance(error, BadBatch), set()
        if is_check or (self.errors.carries_on and not isinstance(error, LoaderError)):
            for position, (number, item) in enumerate(items):
                fault = error if len(items) == 1 else self._failure_of(item)
                if isinstance(fault, type(error)) and number not in bad:
                    bad.add(number)
                    self.page.enter(Phase.LOAD, position)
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

    def _failure_of(self, item: Any) -> Exception | None:
        try:
            self.finish([self.backup(item)], False)
        except Exception as error:
            return error
        return None

    def _name(self, number: int) -> SampleRef:
        return SampleRef(f"item {number} of {self.stream}")
