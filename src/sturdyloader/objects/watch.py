"""Noticing what loading changes in a dataset, at a small part of the cost of a walk."""

import operator
from collections.abc import Callable, Container
from typing import Any

from sturdyloader.objects import counters, graph, members
from sturdyloader.objects.counters import Slot
from sturdyloader.objects.graph import Node

_MOST_NUMBERS = 256
_MOST_MEMBERS = 2048
_UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)


class Watch:
    """The first members that a walk has met, in its order. Their numbers may be counters."""

    def __init__(self, nodes: list[Node]) -> None:
        bare: dict[Node, Node] = {}  # without their values, which loading may want to free
        for node in nodes[:_MOST_MEMBERS]:
            if node.parent is None or node.parent in bare:
                owner = node.parent and bare[node.parent]
                bare[node] = Node(None, owner, node.step) if owner else node
        self._members = [*bare.values()]
        self._numbers: dict[Slot, Node] = {}
        dicts: set[str] = set()  # each is followed whole, as half of its counts would pass for all
        for node in nodes:
            slot = counters.slot_of(node)
            if slot and (len(self._numbers) < _MOST_NUMBERS or slot[0] in dicts):
                self._numbers.setdefault(slot, node)  # and not the default that it hides
                dicts |= counters.dicts_of([slot])
        self._remembered: list[tuple[Callable[[Any, Any], Any], Any, Any, Any]] | None = None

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

    def __init__(self, nodes: list[Node]) -> None:
        self.changed: set[str] = set()
        self._marks: dict[Node, object] = {}
        self._sizes: dict[Node, int] = {}  # when they were first seen to differ
        self._names: dict[Node, set[str]] = {}  # of attributes
        values: dict[Node | None, Any] = {}
        for node in nodes:
            value = values[node] = _read(node, values)
            self._marks[node] = _mark(value)
            is_object = type(value) not in graph.SCALARS and not members.is_code(value)
            if is_object and (found := members.attributes(value)) is not None:
                self._names[node] = {*found}

    def changes(self) -> tuple[str, ...]:
        """Return the paths of all that has differed at any call. An item gives its container's.

        A container that was filled in more than one go also gives the `size_of` its path.
        """
        same: dict[Node | None, Any] = {None: None}
        for node, mark in self._marks.items():
            if node.parent not in same:  # it has gone with its owner
                continue
            if _mark(value := _read(node, same)) != mark:
                self.changed.add(node.named.path)
                if self._sizes.setdefault(node, size := _size(value)) != size:
                    self.changed.add(size_of(node.named.path))
                continue
            same[node] = value
            if node in self._names:
                added = {*(members.attributes(value) or ())} - self._names[node]
                self.changed.update(f"{node.path}.{name}" for name in added)
        return tuple(sorted(self.changed))


def size_of(path: str) -> str:
    return f"len({path})"


def _read(node: Node, owners: dict[Node | None, Any]) -> Any:
    try:
        return node.step[1](owners[node.parent], node.step[2]) if node.parent else node.value
    except _UNREADABLE:
        return None


def _mark(value: Any) -> object:
    if (kind := type(value)) in graph.SCALARS:
        return kind, value if value == value else "nan"
    if kind is set:
        return id(value), len(value), len(value) <= _MOST_MEMBERS and hash(frozenset(value))
    return id(value), _size(value)


def _size(value: Any) -> int:
    return len(value) if type(value) is set else members.is_container(value) and members.size(value)
