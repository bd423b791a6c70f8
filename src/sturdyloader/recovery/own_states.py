"""A dataset's own generators: restoring them in a new copy, and noticing when workers share them.

The copy may make or seed some of them only when it loads. So a batch in which that can have
happened is thrown away, and loaded again once the generators have their states.
"""

import pickle
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from sturdyloader.events.types import Event, GeneratorUsed
from sturdyloader.objects.checksum import fingerprint
from sturdyloader.randomness import rng
from sturdyloader.randomness.own_generators import OwnGenerators, States

_MOST = 32  # generators. With more, each record probably has its own


class HiddenRandomness(Exception):
    """A batch came out differently each time, although all known generators were the same."""


class Restorer:
    def __init__(
        self, own: OwnGenerators, saved: States, *, is_complete: bool, entropy: tuple[int, ...]
    ) -> None:
        """Generators that `saved` may have missed are seeded from `entropy`, lest they repeat."""
        self._own, self._entropy = own, entropy
        self._is_complete = is_complete
        self._is_first = True
        self._has_states = bool(saved)
        found = own.find()
        own.restore(saved)
        self.waiting = {path: state for path, state in saved.items() if path not in found}
        if not is_complete or self.waiting:
            own.reseed(found.keys() - saved.keys(), *entropy)

    @property
    def is_done(self) -> bool:
        return not (self._is_first or self.waiting)

    def load(self, load: Callable[[], Any], should_compare: Callable[[], bool] = bool) -> Any:
        """If `should_compare()` after the first load, look for `HiddenRandomness` too."""
        own, is_first = self._own, self._is_first
        generators, states = rng.capture(), own.capture() | self.waiting
        outcome = _Outcome(load)
        found = own.find(search=is_first)
        has_arrived = any(path in found for path in self.waiting)
        self.waiting = {path: state for path, state in self.waiting.items() if path not in found}
        self._is_first = False

        unknown = found.keys() - states.keys()
        if unknown and (self.waiting or (is_first and not self._is_complete)):
            own.reseed(unknown, *self._entropy)
            states, self.waiting = own.capture() | states, {}
        elif unknown and not has_arrived:
            return outcome.unwrap()  # it made them as an undisturbed run does, and just once
        elif not has_arrived and not (is_first and (self._has_states or should_compare())):
            return outcome.unwrap()

        compares = is_first and should_compare() and states.keys() >= found.keys()
        for _ in range(2):  # the first load may have differed only because it set things up
            checksum = compares and outcome.checksum()
            rng.restore(generators)
            own.restore(states)
            outcome = _Outcome(load)
            if not compares or outcome.checksum() == checksum:
                return outcome.unwrap()
        raise HiddenRandomness


class _Outcome:
    def __init__(self, load: Callable[[], Any]) -> None:
        self._batch, self._errors = None, []
        try:
            self._batch = load()
        except Exception as error:
            self._errors.append(error)

    def checksum(self) -> int:
        return fingerprint([self._batch, [type(error).__name__ for error in self._errors]], 0)

    def unwrap(self) -> Any:
        if self._errors:
            raise self._errors.pop()  # or it would be in a cycle with its own traceback
        return self._batch


class DrawReporter:
    """Make it before the first batch. It reports each generator once."""

    def __init__(self, own: OwnGenerators, notify: Callable[[Event], None]) -> None:
        self._own, self._notify = own, notify
        self.at_start = own.capture()
        self._reported: set[str] = set()

    def report(self, moved: Iterable[str]) -> None:
        if len(self._reported) >= _MOST or not (paths := sorted(set(moved) - self._reported)):
            return
        found = self._own.find()
        for path in paths[:_MOST]:
            self._reported.add(path)
            # Its state now, as one that is seeded for each sample begins alike in all workers.
            state = pickle.dumps(rng.get_state(found[path]), 5)
            self._notify(GeneratorUsed(path, zlib.crc32(state)))
