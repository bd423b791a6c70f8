"""What a source remembers in plain sight: numbers that it counts with, and lists that it fills.

A checksum shows such state only once it has affected a batch, and a schedule may take hours to.
"""

import dis
import inspect
import types
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sturdyloader.objects import graph, members
from sturdyloader.objects.graph import Node

_ENTRIES = {"__getitem__", "__getitems__", "__call__", "__next__", "forward", "apply", "transform"}
_ADDING = {"append", "appendleft", "extend", "add", "update"}
_PLACES = ("ATTR", "GLOBAL", "DEREF")

Read = tuple[str, str]
"""The class through whose `self` a name is read, if any, and that name."""


def numbers(parts: Mapping[str, Any]) -> dict[str, int]:
    """Return, by path, the integers that `restore` can put back."""
    return {path: node.value for path, node in _integers(parts).items()}


def restore(parts: Mapping[str, Any], values: Mapping[str, int]) -> None:
    owners = dict(reversed(_nodes(parts))) if values else {}
    for path, value in values.items():
        owner, _, name = path.rpartition(".")
        if owner in owners and (found := members.attributes(owners[owner].value)) is not None:
            found[name] = value


def _integers(parts: Mapping[str, Any]) -> dict[str, Node]:
    """An instance's attribute hides its class's, which has the same path."""
    found = reversed(_nodes(parts))
    return {path: node for path, node in found if type(node.value) is int and _is_attribute(node)}


class Sizes:
    """The integers in a dataset, and the lengths of its containers."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._nodes = _nodes(parts)
        self._sizes: dict[str, float] = {}
        for path, node in reversed(self._nodes):
            if type(node.value) in (int, float):
                self._sizes[path] = node.value
            elif members.is_container(node.value):
                self._sizes[path] = members.size(node.value)

    def changed_since(self, earlier: "Sizes", *kinds: type) -> list[Node]:
        return [
            node
            for path, node in self._nodes
            if issubclass(type(node.value), kinds)
            and self._sizes.get(path) != earlier._sizes.get(path)
        ]

    def iterators(self) -> list[Node]:
        """Return those that hide their place, such as a generator or an `itertools.cycle`."""
        return [node for _, node in self._nodes if _is_running_iterator(node.value)]

    def first_read(self, suspects: Iterable[Node]) -> str | None:
        """Name one that the dataset's code reads. Counting up or adding to it is not reading."""
        functions = [node for _, node in self._nodes if type(node.value) is types.FunctionType]
        suspects = list(suspects)
        reads = {
            each
            for owner, code in _used(functions if suspects else [])
            for each in _reads(owner, code)
        }
        return next((node.path for node in suspects if reads & _ways_to(node)), None)


def _nodes(parts: Mapping[str, Any]) -> list[tuple[str, Node]]:
    return [(node.path, node) for node in graph.Walk(parts, lambda _: False) if not node.is_data]


def _is_attribute(node: Node) -> bool:
    return node.step[0] == ".{}"


def _ways_to(node: Node) -> set[Read]:
    """Return how code reaches it, or the container that it is in."""
    while node.parent and node.step[0].startswith("["):
        node = node.parent
    key, owner = node.step[2], node.parent and node.parent.value
    name = key[-1] if type(key) is tuple else key
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    return {("", name), *((each.__name__, name) for each in classes)}


def _is_running_iterator(value: Any) -> bool:
    if type(value) is types.GeneratorType:
        return inspect.getgeneratorstate(value) != inspect.GEN_CLOSED
    kind = type(value)
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")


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


def _reads(owner: str, code: types.CodeType) -> Iterator[Read]:
    reads: Counter[Read] = Counter()
    writes: Counter[str] = Counter()
    steps = list(dis.get_instructions(code))
    for before, step, after in zip(steps[-1:] + steps, steps, steps[1:], strict=False):
        action, _, place = step.opname.partition("_")
        is_adding = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _ADDING
        if place in _PLACES and action == "LOAD" and not is_adding:
            is_own = before.argval == "self" or before.opname in ("COPY", "DUP_TOP")
            reads[owner * (is_own and place == "ATTR"), step.argval] += 1
        elif place in _PLACES and action == "STORE":
            writes[step.argval] += 1
    return (read for read, count in reads.items() if count > writes[read[1]])
