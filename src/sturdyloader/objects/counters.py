"""What a source remembers in plain sight: numbers that it counts with, and containers it fills.

A checksum shows such state only once it has affected a batch, and a schedule may take hours to.
"""

import inspect
import types
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from sturdyloader.objects import bytecode, graph, members
from sturdyloader.objects.graph import Node

Slot = tuple[str, str, str | int]
"""Where a number lies: its owner's path, a key of `members.WRITERS`, and its name."""

Numbers = Mapping[Slot, float]

_ENTRIES = {"__getitem__", "__getitems__", "__call__", "__next__", "forward", "apply", "transform"}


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


def first_read(suspects: list[Node], nodes: Iterable[Node]) -> str | None:
    """Name a suspect that the code among `nodes` reads. Adding to a container is not reading."""
    functions = [node for node in nodes if type(node.value) is types.FunctionType and suspects]
    reads = {each for owner, code in _used(functions) for each in bytecode.reads(owner, code)}
    return next((node.path for node in suspects if reads & _ways_to(node)), None)


class Counting:
    """What the code among `nodes` counts with: numbers that it works out from their old value.

    One that is only assigned is mostly the key of a cache, and means nothing without that.
    """

    def __init__(self, nodes: list[Node]) -> None:
        used = _used([node for node in nodes if type(node.value) is types.FunctionType])
        changes = [each for owner, code in used for each in {*bytecode.changes(owner, code)}]
        self._counts = [name for name, is_count in changes if is_count]
        self._others = {name for name, is_count in changes if not is_count} - {*self._counts}
        self._reads = Counter(name for each in used for _, name in bytecode.reads(*each))
        self._nodes, self._owners = nodes, {node.path: node for node in reversed(nodes)}

    def matters(self, slot: Slot) -> bool:
        """Whether it is a count that is read for more than counting on."""
        path, kind, key = slot
        if (owner := self._owners.get(path)) is None:
            return False
        ways = _ways_to(owner) if kind == "item" else _ways_through(owner.value, key)
        suffix = bytecode.ITEM * (kind == "item")
        times = sum(self._counts.count((each, f"{name}{suffix}")) for each, name in ways)
        return 0 < times < max(self._reads[name] for _, name in ways)

    def stands_alone(self, slot: Slot) -> bool:
        """Whether its object changes in no other way. Or it may be a cache's size or place."""
        owner = self._owners[slot[0]]
        holder = (owner.parent or owner) if slot[1] == "item" else owner
        beside = {node.step[2] for node in self._nodes if node.parent is holder}
        classes = {each for each, _ in _ways_through(holder.value, "")} - {""}
        changed = (name for each, name in self._others if each in classes or name in beside)
        return not any(self._reads[name] for name in changed)


def _ways_to(node: Node) -> set[bytecode.Name]:
    """Return how code reaches it, or the container that it is in."""
    while node.parent and node.step[0].startswith("["):
        node = node.parent
    key, owner = node.step[2], node.parent and node.parent.value
    return _ways_through(owner, key[-1] if type(key) is tuple else key)


def _ways_through(owner: Any, name: Any) -> set[bytecode.Name]:
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    return {("", name), *((each.__name__, name) for each in classes)}


def _used(functions: list[Node]) -> list[tuple[str, types.CodeType]]:
    """Return code with its class's name, but no method that loading never names."""
    methods: dict[str, list[tuple[str, types.CodeType]]] = {}
    used = []
    for node in functions:
        *_, owner, name = f".{node.value.__qualname__}".replace("<locals>", "").split(".")
        is_bound = node.parent is not None and type(node.parent.value) is types.MethodType
        if owner and name not in _ENTRIES and not is_bound:
            methods.setdefault(name, []).append((owner, node.value.__code__))
        else:
            used.append((owner, node.value.__code__))
    for owner, code in used:  # which grows
        used += [(owner, each) for each in code.co_consts if isinstance(each, types.CodeType)]
        used += [each for name in code.co_names for each in methods.pop(name, ())]
    return used
