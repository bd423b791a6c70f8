"""Reading a stream around its bad items."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from sturdyloader.bad_samples.error_handler import ErrorHandler
from sturdyloader.objects.walking import snapshot
from sturdyloader.protocol.samples import SampleRef
from sturdyloader.transport.exceptions import add_note

HOLE: Any = object()
"""Stands for an item that was left out."""

_PLAIN: tuple[Any, ...] = [], (), range(0), {}, {0: 0}.items(), {0: 0}.values()
_PLAIN_ITERATORS = {type(iter(each)) for each in _PLAIN}

_CANNOT_CONTINUE = (
    "sturdyloader: on_error cannot go on after this, because a generator that has raised is "
    "finished, and zip() and its like lose their place. Catch the error inside the dataset, or "
    "use an iterator class."
)


class SkippingReader:
    """Takes items from `source`, and accounts for those that are left out.

    To keep the count of a finite stream, the last good item fills a hole. Holes that come before
    any good item are made up for at the end.
    """

    def __init__(self, source: Iterator[Any], errors: ErrorHandler, *, finite: bool) -> None:
        self.taken = 0  # from the source, good or bad
        self.fills_holes = finite and errors.policy.on_error == "replace"
        self._source = source
        self._errors = errors
        self._last_good = HOLE
        self._owed = errors.failures_in_a_row = 0
        self._has_ended = False
        self._latest: Exception | None = None

    @property
    def is_in_step(self) -> bool:
        """Whether the source's own place is also the stream's."""
        return not self._owed and not self._has_ended

    def take(self, name: Callable[[Exception], SampleRef]) -> Any:
        """Return the next item or `HOLE`, or raise `StopIteration`."""
        if not self._has_ended:
            self.taken += 1
            try:
                return next(self._source)
            except StopIteration:
                self.taken -= 1
            except Exception as error:
                if self._errors.carries_on and cannot_continue(self._source, error):
                    add_note(error, _CANNOT_CONTINUE)
                    raise
                self.leave_out(error, name(error))
                return HOLE
        self._has_ended = self._owed > 0
        if not self._has_ended:
            raise StopIteration
        self._owed -= 1
        return HOLE

    def leave_out(self, error: Exception, *refs: SampleRef) -> None:
        """Or raise `error`, if that is not allowed."""
        if not (self._errors.may_draw_again() and self._errors.try_skip(error, *refs)):
            self._errors.failures_in_a_row = 0
            raise error
        self._latest = error if self._last_good is HOLE and self.fills_holes else None

    def note_good(self, item: Any) -> None:
        self._errors.failures_in_a_row = 0
        if self.fills_holes:
            self._last_good = snapshot(item)

    def filling(self) -> Any:
        """Return an item for a hole, or `HOLE` if the next one has to move up."""
        if self._last_good is not HOLE:
            return snapshot(self._last_good)
        if self._has_ended and self._latest is not None:  # nothing in the stream was good
            self._owed = 0
            raise self._latest
        self._owed += self.fills_holes
        return HOLE


def cannot_continue(source: Iterator[Any], error: Exception) -> bool:
    """Whether `source` may have lost items, or its place, when it raised `error` to the caller."""
    frames = list(traceback.walk_tb(error.__traceback__))[1:]
    seen, link = {id(error)}, error.__cause__ or error.__context__
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        frames += traceback.walk_tb(link.__traceback__)
        link = link.__cause__ or link.__context__
    in_generator = any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame, _ in frames)
    return in_generator or not _goes_on(source)


def _goes_on(iterator: Any) -> bool:
    if type(iterator) not in (map, filter):
        return inspect.isfunction(getattr(type(iterator), "__next__", None))
    _, *inner = iterator.__reduce__()[1]
    return {*map(type, inner)} <= _PLAIN_ITERATORS or (len(inner) == 1 and _goes_on(inner[0]))
