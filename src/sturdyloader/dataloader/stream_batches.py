"""Making batches of an iterable dataset's items with checks, and around the bad ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sturdyloader.contract.samples import Subject
from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.loading import checking
from sturdyloader.loading.skipping import HOLE, Sieve
from sturdyloader.processes.status import Board, Phase
from sturdyloader.worker.error_handler import Triage

Item = tuple[int, Any]  # with its number in the stream


@dataclass
class StreamMending:
    """`finish` collates and checks, and `spare_copy` keeps an item safe from that."""

    sieve: Sieve
    finish: Callable[[list[Any], bool], Any]
    spare_copy: Callable[[Any], Any]
    board: Board
    triage: Triage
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
            copies = [(number, self.spare_copy(item)) for number, item in items]
            try:
                batch = self.finish([item for _, item in items], True)
            except Exception as error:
                failure = error
            else:
                self.sieve.note_good(copies[-1])
                return batch
            bad = self._leave_out_culprits(copies, failure)
            items = self._filled([HOLE if item[0] in bad else item for item in copies])

    def _top_up(self, items: list[Item], size: int) -> None:
        while len(items) < size and not self.has_ended:
            places: list[Any] = list(items)
            while len(places) < size and not self.has_ended:
                self.board.enter(Phase.LOAD, len(places))
                try:
                    item = self.sieve.take(lambda _: self._name(self.sieve.taken - 1))
                except StopIteration:
                    self.has_ended = True
                else:
                    places.append(item if item is HOLE else (self.sieve.taken - 1, item))
            items[:] = self._filled(places)

    def _filled(self, places: list[Any]) -> list[Item]:
        good = [item for item in places if item is not HOLE]
        if not self.sieve.fills_holes or len(good) == len(places):
            return good
        if not good:
            return [item for _ in places if (item := self.sieve.filling()) is not HOLE]
        return [
            checking.snapshot(good[place % len(good)]) if item is HOLE else item
            for place, item in enumerate(places)
        ]

    def _leave_out_culprits(self, items: list[Item], error: Exception) -> set[int]:
        is_check, bad = isinstance(error, BadBatch), set()
        if is_check or (self.triage.carries_on and not isinstance(error, LoaderError)):
            for position, (number, item) in enumerate(items):
                fault = error if len(items) == 1 else self._failure_of(item)
                if isinstance(fault, type(error)) and number not in bad:
                    bad.add(number)
                    self.board.enter(Phase.LOAD, position)
                    if isinstance(fault, BadBatch):
                        checking.blame(fault, self._name(number))
                    self.sieve.leave_out(fault, self._name(number))
        if bad:
            return bad
        if isinstance(error, BadBatch):
            checking.blame(error, Subject(f"the batch from {self._name(items[0][0]).text} on"))
        raise error

    def _failure_of(self, item: Any) -> Exception | None:
        try:
            self.finish([self.spare_copy(item)], False)
        except Exception as error:
            return error
        return None

    def _name(self, number: int) -> Subject:
        return Subject(f"item {number} of {self.stream}")
