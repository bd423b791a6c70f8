"""Reading a stream around its bad items."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sturdyloader.engine.subjects import Subject
from sturdyloader.engine.triage import MOST_IN_A_ROW, Triage
from sturdyloader.frontends.inspection import expendable
from sturdyloader.transport.exceptions import add_note

_NO_ITEM = object()


class Sieve:
    """An iterator over the good items of `source`.

    `prepare` finishes an item and `verify` checks it; either may raise. `name` says which samples
    go with an item that failed, or with `None` if the source itself raised. To keep the count of a
    finite stream, the next good item is repeated, or at the end the last one.
    """

    def __init__(
        self,
        source: Iterator[Any],
        triage: Triage,
        *,
        prepare: Callable[[Any], Any] = lambda item: item,
        verify: Callable[[Any], None],
        name: Callable[[Any, Exception], Sequence[Subject]],
        finite: bool,
    ) -> None:
        self.source = source
        self.taken = 0  # from the source, good or bad
        self._triage = triage
        self._prepare = prepare
        self._verify = verify
        self._name = name
        self._repeats = finite and triage.policy.on_error == "replace"
        self._owed = 0
        self._last: Any = _NO_ITEM
        self._may_repeat = self._has_ended = False

    @property
    def is_level(self) -> bool:
        """Whether the source's own place is also this iterator's."""
        return not self._owed and not self._has_ended

    def __iter__(self) -> "Sieve":
        return self

    def __next__(self) -> Any:
        if self._owed and self._may_repeat:
            self._owed -= 1
            return expendable(self._last)
        if self._has_ended:
            self._has_ended = False
            raise StopIteration
        self._may_repeat = False
        item = self._next_good()
        if not self._repeats:
            return item
        self._last, self._may_repeat = item, True
        return expendable(item)

    def _next_good(self) -> Any:
        latest = None
        for count in range(1, MOST_IN_A_ROW + 1):
            item = None
            self.taken += 1
            try:
                item = next(self.source)
                item = self._prepare(item)
                if self._triage.carries_on:
                    self._verify(item)
                return item
            except StopIteration:
                self.taken -= 1
                if not self._owed:
                    raise
                break
            except Exception as error:
                if not self._triage.carries_on or count == MOST_IN_A_ROW:
                    raise
                if item is None and has_finished(self.source, error):
                    add_note(error, _FINISHED)
                    raise
                if not self._triage.excuses(error, *self._name(item, error)):
                    raise
                latest = error
            self._owed += self._repeats
        if self._last is _NO_ITEM:
            self._owed = 0
            raise latest or StopIteration
        self._owed, self._has_ended = self._owed - 1, True
        self._verify(self._last)  # the source may have written to it since
        return self._last


def has_finished(source: Iterator[Any], error: Exception) -> bool:
    """Whether `source` may have dropped its remaining items when it raised `error` to us."""
    frames = list(traceback.walk_tb(error.__traceback__))[1:]
    return type(source).__module__ == "itertools" or any(
        frame.f_code.co_flags & inspect.CO_GENERATOR for frame, _ in frames
    )


_FINISHED = (
    "sturdyloader: a generator that has raised is finished, so on_error cannot go on after this. "
    "Catch the error inside the generator, or use an iterator class."
)
