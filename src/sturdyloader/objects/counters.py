"""The numbers that a source counts with: where they lie, and putting them back.

A checksum shows such state only once it has affected a batch, and a schedule may take hours to.
"""

import inspect
import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from sturdyloader.objects import graph, members
from sturdyloader.objects.graph import Node

Slot = tuple[str, str, str | int]
"""Where a number lies: its owner's path, a key of `members.WRITERS`, and its name."""

Numbers = Mapping[Slot, float]


def slot_of(node: Node) -> Slot | None:
    """Return None unless it is a number that `restore` can put back."""
    if node.parent is None or node.is_data or not _is_plain(node.step[2], node.value):
        return None
    kind = members.KINDS.get(node.step[1])
    return (node.parent.path, kind, node.step[2]) if kind else None


def _is_plain(key: Any, value: Any) -> bool:
    return type(value) in (int, float) and type(key) in (str, int)


def dicts_of(slots: Iterable[Slot]) -> set[str]:
    """Return the paths of the dicts that those lie in."""
    return {path for path, kind, _ in slots if kind == "item"}


def restore(parts: Mapping[str, Any], numbers: Numbers, whole: Collection[str] = ()) -> None:
    """One whose owner this copy does not have is passed over.

    The dicts at the paths in `whole` lose all other numbers.
    """
    owners = defaultdict(list)  # an object and its classes have the same path
    for node in graph.Walk(parts, lambda _: False) if numbers or whole else ():
        owners[node.path].append(node.value)
    for path in whole:
        for counts in (each for each in owners[path] if isinstance(each, dict)):
            for key, value in [*counts.items()]:
                if _is_plain(key, value) and (path, "item", key) not in numbers:
                    del counts[key]
    for (path, kind, key), number in numbers.items():
        any(members.WRITERS[kind](owner, key, number) for owner in owners[path])


def is_running_iterator(value: Any) -> bool:
    """Whether it hides its place, as a generator or an `itertools.cycle` does."""
    if type(value) is types.GeneratorType:
        return inspect.getgeneratorstate(value) != inspect.GEN_CLOSED
    kind = type(value)
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")
