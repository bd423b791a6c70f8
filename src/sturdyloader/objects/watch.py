"""Noticing what loading changes in a dataset, at a small part of the cost of a walk."""

import operator
from collections.abc import Callable, Container
from typing import Any

from sturdyloader.objects import counters, graph, members
from sturdyloader.objects.counters import Slot
from sturdyloader.objects.graph import Node
from sturdyloader.objects.members import Step

_MOST_NUMBERS = 256
_MOST_MEMBERS = 2048
_UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)


class Watch:
    """The first members that one walk has met. Its numbers may be counters."""

    def __init__(self) -> None:
        self._members: list[tuple[Node, Step]] = []  # by their owners, so that no value is kept
        self._numbers: dict[Slot, Node] = {}
        self._dicts: set[str] = set()  # that those lie in
        self._remembered: list[tuple[Callable[[Any, Any], Any], Any, Any, Any]] | None = None

    def add(self, node: Node) -> None:
        owner = node.parent
        if owner and type(owner.value) is not tuple and len(self._members) < _MOST_MEMBERS:
            self._members.append((owner, node.step))
        # A dict is followed whole or not at all, as half of its counts would pass for all.
        slot = counters.slot_of(node)
        if slot and (len(self._numbers) < _MOST_NUMBERS or slot[0] in self._dicts):
            self._numbers[slot] = node
            self._dicts |= counters.dicts_of([slot])

    def numbers(self, owners: Container[str] | None = None) -> dict[Slot, float]:
        nodes = [each for each in self._numbers.items() if owners is None or each[0][0] in owners]
        found = {slot: node.look_again_or_none() for slot, node in nodes}
        return {slot: value for slot, value in found.items() if type(value) in (int, float)}

    def remember_numbers(self, *, but: Container[str]) -> None:
        """For `has_changed_number`, except those of these owners."""
        self._remembered = []
        for (path, kind, key), node in self._numbers.items():
            if node.parent and path not in but:
                read, owner = node.step[1], node.parent.value
                if kind == "attribute":  # the same, in a tenth of the time
                    read, owner = operator.getitem, members.attributes(owner)
                self._remembered.append((read, owner, key, node.look_again_or_none()))

    def has_changed_number(self) -> bool:
        """Quicker than `numbers`, as it runs for every batch. With none remembered, it may have."""
        try:
            for read, owner, key, number in self._remembered or ():
                if read(owner, key) is not number:
                    return True
        except _UNREADABLE:
            return True
        return self._remembered is None

    def baseline(self) -> "Baseline":
        return Baseline(self._members)


class Baseline:
    """What some members hold now, to name later those that were assigned or resized."""

    def __init__(self, watched: list[tuple[Node, Step]]) -> None:
        self.changed: set[str] = set()
        self._marks = [(owner, step, _mark(owner, step)) for owner, step in watched]
        found = {owner: members.attributes(owner.value) for owner in {each for each, _ in watched}}
        self._names = [(owner, now, {*now}) for owner, now in found.items() if now is not None]

    def changes(self) -> tuple[str, ...]:
        """Return the paths of all that has differed at any call. An item gives its container's."""
        marks, self._marks = self._marks, []
        for each in marks:
            owner, step, mark = each
            if _mark(owner, step) == mark:
                self._marks.append(each)
            else:
                self.changed.add(Node(None, owner, step).named.path)
        for owner, now, names in self._names:
            self.changed.update(f"{owner.path}.{name}" for name in {*now} - names)
        return tuple(sorted(self.changed))


def _mark(owner: Node, step: Step) -> object:
    try:
        value = step[1](owner.value, step[2])
    except _UNREADABLE:
        return None
    if type(value) in graph.SCALARS:
        return type(value), value if value == value else "nan"
    if type(value) is set:
        return id(value), len(value)
    return id(value), members.is_container(value) and members.size(value)
