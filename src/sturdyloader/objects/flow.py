"""Whether what loading code keeps is a cache, or can make a sample depend on earlier ones.

A *miss test* is a condition or a `try` that decides whether something that it reads is written, as
in `if key not in self.cache`. A new copy fills again whatever is written only after such tests.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from types import CodeType
from typing import TypeVar

from sturdyloader.objects.bytecode import Name
from sturdyloader.objects.statements import Statement

_T = TypeVar("_T")


class Flow:
    """A function is taken to call every function that it names."""

    def __init__(self, bodies: Iterable[list[Statement]]) -> None:
        self._bodies = {body[0].code: body for body in bodies}
        self._all = [each for body in self._bodies.values() for each in body]
        named: defaultdict[object, list[CodeType]] = defaultdict(list)
        for code in self._bodies:
            named[code if code.co_name.startswith("<") else code.co_name].append(code)
        self._calls: dict[Statement, list[CodeType]] = {}
        self._callers: defaultdict[CodeType, list[Statement]] = defaultdict(list)
        for each in self._all:
            words = each.words("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
            words |= {step.argval for step in each.steps if type(step.argval) is CodeType}
            self._calls[each] = [code for word in words for code in named.get(word, ())]
            for code in self._calls[each]:
                if code is not each.code and not code.co_name.endswith("__"):
                    self._callers[code].append(each)

    def reads_old_value(self, names: set[Name], *, by_key: bool = False) -> bool:
        """Whether a sample may get to read what an earlier one has written.

        With `by_key`, a sample that has stored an item is taken to read only that one.
        """

        def goes_on(each: Statement) -> list[Statement]:
            within = _reach([each], self._called)
            is_new = any(names & (inner.writes if by_key else inner.overwrites) for inner in within)
            called = [self._bodies[code][0] for code in self._calls[each]]
            return called + each.handlers + each.following * (not is_new)

        entries = [body for code, body in self._bodies.items() if code not in self._callers]
        # A dataset may set up a transform and then call it, which names no function.
        setting = [
            {s for s in _reach(each, self._called) if s.overwrites & names} for each in entries
        ]
        every = set().union(*setting)
        starts = [body[0] for body, own in zip(entries, setting, strict=True) if own >= every]
        reading = {each for each in _reach(starts, goes_on) if each.reads & names}
        return any(not (each.only_reports or each in self._misses) for each in reading)

    def is_written_on_miss_only(self, names: set[Name], *, is_handle: bool) -> bool:
        """A cache may also be emptied, and a file or connection opened again, as after an error."""
        writing = {each for each in self._all if each.writes & names}
        others = writing - self._on_miss
        may_reset = is_handle or others < writing
        return all(may_reset and each.resets & names for each in others)

    def expects_misses(self, names: set[Name]) -> bool:
        """Whether it tests a container, or fills it only after a test."""
        is_tested = any(name in asked for asked in self._asked.values() for _, name in names)
        return is_tested or self.is_written_on_miss_only(names, is_handle=False)

    def scans_for_samples(self, names: set[Name], *, may_evict: bool) -> bool:
        """Whether it goes through a container, other than to measure a cache or make room in it."""
        scans = {each for each in self._all if each.scans & names and not each.only_reports}
        scans = scans.difference(*map(self._parts_of, self._misses))
        if may_evict:
            loops = {each for each in scans if "FOR_ITER" in _endings(each, *each.following)}
            scans -= self._on_miss | loops
        return any(self._is_own(each.code) for each in scans)

    def sometimes_writes(self, names: set[Name]) -> bool:
        """What every sample writes, and the checked batch left as it was, changes nothing."""

        def called_always(each: Statement) -> list[Statement]:
            bodies = (self._bodies[code] for code in self._calls[each])
            return [inner for body in bodies for inner in _ahead(body[0])[1]]

        entries = [body for code, body in self._bodies.items() if code not in self._callers]
        always = _reach((each for body in entries for each in _ahead(body[0])[1]), called_always)
        return any(
            each.writes & names and self._is_own(each.code) for each in {*self._all} - always
        )

    def _is_own(self, code: CodeType) -> bool:
        """Unlike `file.close()`, `self.close()` cannot be another class's method."""
        callers = self._callers.get(code)
        return not callers or any(code.co_name in each.own_names for each in callers)

    @functools.cached_property
    def _misses(self) -> dict[Statement, set[Statement]]:
        """The miss tests, and the statements that each decides on."""
        misses, written = {}, self._written(self._all)
        for test, asked in self._asked.items():
            if asked & written:
                decided = _decided_by(test)
                # The key of a cache may be noted after a hit too.
                later = _reach([test], lambda each: each.following)
                noted = {name for each in later for _, name in each.overwrites}
                filled = self._written(decided)
                only_calls = all(each.is_empty or each.ending == "POP_TOP" for each in decided)
                if asked & filled or (
                    asked & noted and test.is_condition and (filled or only_calls)
                ):
                    misses[test] = decided
        return misses

    @functools.cached_property
    def _on_miss(self) -> set[Statement]:
        found = {each for decided in self._misses.values() for each in decided}
        found |= {each for each in self._all if "setdefault" in each.words("_ATTR", "_METHOD")}
        while True:
            called = [code for code, callers in self._callers.items() if found >= {*callers}]
            if not (more := {each for code in called for each in self._bodies[code]} - found):
                return found
            found |= more

    def _parts_of(self, test: Statement) -> set[Statement]:
        """Return its line, the lines that give its variables their values, and all they call."""
        body, variables = self._bodies[test.code], test.words("LOAD_FAST")
        lines = {test.line, *(each.line for each in body if each.words("STORE_FAST") & variables)}
        return _reach([test, *(each for each in body if each.line in lines - {None})], self._called)

    @functools.cached_property
    def _asked(self) -> dict[Statement, set[object]]:
        tests = (each for each in self._all if each.is_condition or each.handlers)
        return {each: self._asked_by(each) for each in tests}

    def _asked_by(self, test: Statement) -> set[object]:
        """A constant may name an attribute, as for `hasattr`."""
        parts = self._parts_of(test) if test.is_condition else set()
        for handler in test.handlers:
            tried = range(test.line or 0, handler.line or 0)
            parts |= {each for each in self._bodies[test.code] if each.line in tried}
        reads: set[object] = {name for each in parts for _, name in each.reads}
        return reads.union(*(each.words("LOAD_CONST") for each in parts))

    def _written(self, some: Iterable[Statement]) -> set[object]:
        return {name for each in _reach(some, self._called) for _, name in each.writes}

    def _called(self, statement: Statement) -> list[Statement]:
        return [each for code in self._calls[statement] for each in self._bodies[code]]


def _decided_by(test: Statement) -> set[Statement]:
    """Return the statements that only one of its two sides may lead to, or must lead to."""
    if not test.is_condition:
        usual = _reach(test.following, lambda each: [] if each is test else each.following)
        return {each for side in test.handlers for each in _ahead(side, test)[0]} - usual - {test}
    (may, must), (other_may, other_must) = (_ahead(side, test) for side in test.following)
    decided = (may ^ other_may | must ^ other_must) - {test}
    return decided | {each for last in decided for each in last.following if each.stores_a_choice}


def _ahead(start: Statement, end: Statement | None = None) -> tuple[set[Statement], set[Statement]]:
    """Return those on any way and those on every way to a return, or round a loop to `end`."""
    passed, waiting = {start: {start}}, deque([start])
    while waiting:
        last = waiting.popleft()
        for each in last.following + last.handlers if last is not end else ():
            always = passed[last] | {each}
            if each not in passed or not passed[each] <= always:
                passed[each] = passed.get(each, always) & always
                waiting.append(each)
    ways = [passed[each] for each in passed if each is end or each.ending.startswith("RETURN_")]
    return {*passed}, set.intersection(*ways or [{*passed}])


def _endings(*some: Statement) -> set[str]:
    return {each.ending for each in some}


def _reach(starts: Iterable[_T], following: Callable[[_T], Iterable[_T]]) -> set[_T]:
    found = set(waiting := [*starts])
    while waiting:
        more = {*following(waiting.pop())} - found
        found |= more
        waiting += more
    return found
